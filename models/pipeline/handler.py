"""The built-in `pipeline` handler: an item in, what the pipeline makes of it out.

Items share a forward pass only where that cannot change their outputs.
"""

from collections import defaultdict
from functools import partial
from typing import Any, Literal

import structlog

from ...base.engine import SAMPLED, Failing, Metered, Pausing
from ..lengths import LongText
from ..options import check_count
from ..precision import Overflow, check_dtype
from ..quiet import quiet_libraries
from .items import MAX_DECODED, Item, Limits, read_item, sample_input
from .loading import ignores_padding, load, read_architectures
from .options import check_long_media, check_long_text, prepare
from .outputs import is_finite, overflow, require_finite_logits, with_images_as_png
from .requests import Request, read_media
from .sounds import guess_seconds
from .speech import WINDOW_S, Steps, transcribe
from .tasks import GENERATION, SPEECH, TASKS, choose_task
from .texts import full_length_text

log = structlog.get_logger()

_Usage = list[dict[str, int]]
_LONG_TO_DECODE_S = 120
"""Decoding a longer sound is a step of its own."""


class Pipeline(Metered, Pausing):
    """Serves `transformers.pipeline(task, model)`. Other options are parameters of every call."""

    def __init__(
        self,
        device: str = "cpu",
        model: str = "",
        *,
        task: str | None = None,
        dtype: str = "auto",
        long_text: LongText = "refuse",
        long_media: Literal["refuse", "truncate"] = "refuse",
        max_pixels: int = 60_000_000,
        max_seconds: int = 3600,
        **options: Any,
    ) -> None:
        if not model:
            raise ValueError(
                "it needs --model: a model's folder, or its name on the Hugging Face Hub"
            )
        sizes = check_count("max_pixels", max_pixels), check_count("max_seconds", max_seconds)

        def configure(pipe: Any) -> None:
            self._defaults = prepare(pipe, self._name, options)

        with quiet_libraries():
            self._name = choose_task(model, task, read_architectures(model))
            self._task = TASKS[self._name]
            self._limits = Limits(
                *sizes,
                check_long_text(long_text, self._name),
                check_long_media(long_media, self._name),
            )
            self._mixes_sizes = self._task.mixes_sizes
            dtype = check_dtype(dtype)
            self._pipe = load(model, self._name, device, dtype, configure, self._run_sample)
            self._run_sample(self._pipe)  # A bad option stops the start.
            if self._task.takes == "text":
                self._try_full_length()
            if self._mixes_sizes and self._task.takes == "text" and not self._ignores_padding():
                self._mixes_sizes = False
                detail = "the model cannot ignore padding, so each text takes a pass of its own"
                log.warning("texts_unbatched", model=model, detail=detail)
        self._pipe.model.register_forward_hook(require_finite_logits)
        log.info("pipeline_loaded", model=model, device=device, task=self._name)

    def __call__(self, requests: list[Request]) -> list[Any]:
        outputs: list[Any] = self.all_steps(requests)
        return outputs

    def steps(self, inputs: list[Request]) -> Steps[list[Any]]:
        steps = self._read_and_run(inputs)
        while True:
            with quiet_libraries():
                try:
                    next(steps)
                except StopIteration as stop:
                    outputs, self.usage = stop.value
                    return list(outputs)
            yield

    def length_class(self, input: Request) -> int:
        """Sounds of one window are a class, and each further class is twice as long."""
        if self._name != SPEECH:
            return 0
        try:
            seconds = guess_seconds(read_media(input.inputs), self._rate)
        except ValueError:
            return 0  # It fails as soon as it is read.
        return int(seconds / WINDOW_S).bit_length()

    @property
    def _rate(self) -> int:
        return int(self._pipe.feature_extractor.sampling_rate)

    def _read_and_run(self, requests: list[Request]) -> Steps[tuple[list[Any], _Usage]]:
        outputs: dict[int, Any] = {}
        items: dict[int, Item] = {}
        usage: _Usage = [{} for _ in requests]
        for place, request in enumerate(requests):
            try:
                item = read_item(self._pipe, self._name, self._defaults, self._limits, request)
            except ValueError as error:
                outputs[place] = Failing.for_input(error)
                continue
            sampled = {SAMPLED: 1} if self._samples(item.parameters) else {}
            items[place], usage[place] = item, item.usage | sampled
            if self._name == SPEECH and item.size > _LONG_TO_DECODE_S * self._rate:
                yield
            if sum(one.size for one in items.values()) >= MAX_DECODED:
                outputs, items = outputs | (yield from self._run_all(items)), {}
        outputs |= yield from self._run_all(items)
        return [outputs[place] for place in range(len(requests))], usage

    def _samples(self, parameters: dict[str, Any]) -> bool:
        """Whether the output is drawn at random. A pipeline takes no seed."""
        if self._name == GENERATION:  # Its pipeline samples by default.
            return parameters.get("do_sample") is not False
        saved = getattr(self._pipe.model, "generation_config", None)
        by_default = getattr(saved, "do_sample", False)
        return bool(parameters.get("do_sample", by_default) or parameters.get("temperature"))

    def _run_all(self, items: dict[int, Item]) -> Steps[dict[int, Any]]:
        groups: dict[object, list[int]] = defaultdict(list)
        for place, item in items.items():
            # Texts are padded to the longest of their pass, so a pass takes those of like length.
            length = max(item.size, 128).bit_length() if self._task.takes == "text" else 0
            shape = None if self._mixes_sizes else item.shape
            groups[repr(item.parameters), shape, length].append(place)
        outputs: dict[int, Any] = {}
        for places in groups.values():
            results = yield from self._run_checked([items[place] for place in places])
            outputs.update(zip(places, results, strict=True))
        return outputs

    def _run_checked(self, items: list[Item]) -> Steps[list[Any]]:
        """An item whose numbers are not finite fails alone. Its pass is halved to find it."""
        try:
            return list(map(_as_sent, (yield from self._pass(self._pipe, items))))
        except Overflow:
            if not (half := len(items) // 2):
                return [overflow()]
        first = yield from self._run_checked(items[:half])
        return first + (yield from self._run_checked(items[half:]))

    def _run(self, pipe: Any, items: list[Item]) -> None:
        """For the trials at load, whose outputs nobody reads."""
        for _ in self._pass(pipe, items):
            pass

    def _pass(self, pipe: Any, items: list[Item]) -> Steps[list[Any]]:
        values, parameters = [item.value for item in items], items[0].parameters
        if self._name == SPEECH:
            return (yield from transcribe(pipe, values, parameters))
        outputs: list[Any] = pipe(values, **parameters, batch_size=len(values))
        return [outputs] if self._name == "fill-mask" and len(values) == 1 else outputs

    def _try_full_length(self) -> None:
        """A text past the true limit would raise, and on a GPU it would cost a reload."""
        item, tokenizer = self._sample(self._pipe), self._pipe.tokenizer
        if not (text := full_length_text(tokenizer, item.value)):
            return
        parameters = item.parameters | ({"max_new_tokens": 1} if self._name == GENERATION else {})
        try:
            self._run(self._pipe, [item._replace(value=text, parameters=parameters)])
        except (IndexError, RuntimeError) as error:
            raise ValueError(
                f"the model fails on a text of {tokenizer.model_max_length} tokens, which its "
                f"files give as its limit; set the option max_length to fewer\n{error}"
            ) from error

    def _ignores_padding(self) -> bool:
        short = self._sample(self._pipe)
        long = short._replace(value=f"{short.value} Is there room for one more? Or for two more?")
        run = partial(self._run, self._pipe)
        return ignores_padding(self._pipe, partial(run, [short]), partial(run, [short, long]))

    def _run_sample(self, pipe: Any) -> None:
        self._run(pipe, [self._sample(pipe)])

    def _sample(self, pipe: Any) -> Item:
        # With a second label, a pass of two would hold only the first text.
        labels = {"candidate_labels": ["a"]} if "zero-shot" in self._name else {}
        request = Request.model_validate(
            {"inputs": sample_input(pipe, self._name), "parameters": labels}
        )
        # The sample may pass a low limit, but a prompt among the options may not.
        truncates = self._limits.truncates or self._name != SPEECH
        limits = self._limits._replace(max_pixels=MAX_DECODED, truncates=truncates)
        return read_item(pipe, self._name, self._defaults, limits, request)


def _as_sent(output: Any) -> Any:
    if isinstance(output, ValueError):
        return Failing.for_input(output)
    return with_images_as_png(output) if is_finite(output) else overflow()
