"""The built-in `embed` handler: a text in, a vector out.

The vector equals what sentence-transformers gives for the same model, prompt and precision.
"""

from collections import defaultdict
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PlainValidator, PositiveInt, TypeAdapter
from sentence_transformers.base.modules import Router
from sentence_transformers.sentence_transformer.modules import Normalize
from torch import nn

from ...base.engine import Failing
from ...config.built_ins import BUILT_INS
from ..lengths import LongText, TextTooLong
from ..quiet import quiet_libraries
from .calls import would_be_opened
from .encoding import Batch, Encoding
from .loading import load
from .probe import PROBES
from .prompts import Prompt
from .runner import Options, Piece, Runner, Tokenised

DEFAULT_MODEL = BUILT_INS["embed"].default_model


class Request(BaseModel):
    """A text, with what its task wants in place of the queue's options and the model's width."""

    model_config = ConfigDict(extra="forbid")

    text: str
    prompt: str | None = None
    prompt_name: str | None = None
    dimensions: PositiveInt | None = None
    long_text: LongText | None = None


_TEXT = TypeAdapter(str)


def _read(value: object) -> str | Request:
    # A plain union would report each fault twice, once for either form.
    is_request = isinstance(value, dict | Request)
    return Request.model_validate(value) if is_request else _TEXT.validate_python(value)


Input = Annotated[str | Request, PlainValidator(_read)]


@dataclass
class _Batch(Batch):
    """It also has what tokenising finds out about the inputs, by their places."""

    truncated: set[int] = field(default_factory=set)
    spans: dict[int, list[slice]] = field(default_factory=dict)
    """Where the texts that had to be split were cut."""


class Embed(Encoding[_Batch]):
    """Embeds each text with `model`: a name on the Hugging Face Hub, or a folder.

    `prompt` goes before every text whose task names no other; `prompt_name` picks one of the
    model's own prompts instead, and with it the model's way to treat queries or documents.
    `long_text` says what happens to a text that has more tokens than the model reads.
    `pass_tokens` is the most tokens in one forward pass, which bounds memory.
    """

    def __init__(
        self,
        device: str = "cpu",
        model: str = DEFAULT_MODEL,
        *,
        dtype: str = "auto",
        prompt: str | None = None,
        prompt_name: str | None = None,
        long_text: LongText = "refuse",
        pass_tokens: int | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        _check_options(prompt, prompt_name, long_text)
        options = Options.checked(dtype, pass_tokens, cuda_graphs)
        with quiet_libraries():
            self._model, self._prompts = load(model, device, options.dtype, prompt, prompt_name)
            runner = Runner(self._model, self._prompts.routes, PROBES, options)
        super().__init__(runner, "embed_path_chosen", model, device)
        self._long_text = long_text

    def __call__(self, inputs: list[Input]) -> Any:
        """An array with a row for each input, or a list if some have another output or fail."""
        return self.all_steps(inputs)

    def steps(self, inputs: list[Input]) -> Generator[None, None, Any]:
        if not inputs:
            no_rows, self.usage = self([""])[:0], []
            return no_rows
        vectors: list[list[NDArray[np.float32]]] = [[] for _ in inputs]
        batch = yield from self._encode(inputs, lambda piece, row: vectors[piece.place].append(row))
        for place in batch.truncated:
            self.usage[place]["truncated"] = 1
        are_texts = all(isinstance(one, str) for one in inputs)
        if are_texts and not batch.refused and self._long_text != "split":
            return np.array([vector for [vector] in vectors])
        return [self._output(batch, place, own) for place, own in enumerate(vectors)]

    def prepare(self, inputs: list[Input]) -> tuple[_Batch, Iterator[Tokenised]]:
        batch = _Batch(inputs)
        groups: dict[Prompt, list[Piece]] = defaultdict(list)
        for place, one in enumerate(inputs):
            try:
                piece = Piece(place, _text_of(one), self._prompt_of(one))
            except ValueError as error:
                batch.refused[place] = Failing.for_input(error)
            else:
                groups[piece.prompt].append(piece)

        def fit(piece: Piece) -> list[Piece]:
            try:
                return self._fit(batch, piece)
            except TextTooLong as error:
                batch.refused[piece.place] = Failing.for_input(error)
                return []

        pieces = [piece for group in groups.values() for piece in group]
        return batch, self._runner.tokenise(pieces, fit)

    def _fit(self, batch: _Batch, piece: Piece) -> list[Piece]:
        """What runs in place of a text that may be too long."""
        long_text = self._long_text_of(batch.inputs[piece.place])
        if piece.prompt.text and (taken := self._runner.measure_without_text(piece)).is_over:
            raise TextTooLong(f"the prompt alone has {taken}; shorten it")
        length = self._runner.measure(piece, exactly=long_text == "refuse")
        if not length.is_over:
            return [piece]
        if long_text == "truncate":
            batch.truncated.add(piece.place)
            return [piece._replace(text=self._runner.clip(piece.text))]
        if long_text == "split":
            spans = batch.spans[piece.place] = self._runner.parts(piece)
            return [piece._replace(text=piece.text[span]) for span in spans]
        raise TextTooLong(
            f"the text{' with its prompt' if piece.prompt.text else ''} has {length}; set "
            "long_text to truncate to embed only what fits, or to split to embed it in parts"
        )

    def _long_text_of(self, one: Input) -> LongText:
        return self._long_text if isinstance(one, str) else one.long_text or self._long_text

    def _prompt_of(self, one: Input) -> Prompt:
        if isinstance(one, str):
            return self._prompts.default
        # The library measures a prompt by running it alone, and there it cannot be marked as text.
        if one.prompt and would_be_opened(self._model, one.prompt):
            raise ValueError("the model would open this prompt as a path or URL; reword it")
        return self._prompts.for_task(one.prompt, one.prompt_name)

    def _output(self, batch: _Batch, place: int, vectors: list[NDArray[np.float32]]) -> object:
        if place in batch.refused:
            return batch.refused[place]
        one, width = batch.inputs[place], len(vectors[0])
        if isinstance(one, Request) and one.dimensions and one.dimensions != width:
            if one.dimensions > width:
                message = f"dimensions is {one.dimensions}; it can be at most the model's {width}"
                return Failing.for_input(ValueError(message))
            vectors = [vector[: one.dimensions] for vector in vectors]
            if _normalises(self._model, self._prompt_of(one).task):
                vectors = [vector / (np.linalg.norm(vector) or 1) for vector in vectors]
        if self._long_text_of(one) != "split":
            return vectors[0]
        spans = batch.spans.get(place, [slice(0, len(_text_of(one)))])
        return [
            {"start": span.start, "end": span.stop, "vector": vector}
            for span, vector in zip(spans, vectors, strict=True)
        ]


def _text_of(one: Input) -> str:
    return one if isinstance(one, str) else one.text


def _normalises(modules: nn.Sequential, task: str | None) -> bool:
    """Whether the route for this task ends by giving its vector the length 1."""
    last: Any = modules[-1]
    if isinstance(last, Router):
        route: Any = last.sub_modules[str(last._resolve_route(task=task, modality="text"))]
        return _normalises(route, task)
    return isinstance(last, Normalize)


def _check_options(prompt: object, prompt_name: object, long_text: object) -> None:
    for name, value in (("prompt", prompt), ("prompt_name", prompt_name)):
        if value is not None and not isinstance(value, str):
            raise TypeError(f"{name} must be a string, not {value!r}")
    if long_text not in get_args(LongText):
        choices = ", ".join(get_args(LongText))
        raise ValueError(f"long_text must be one of {choices}, not {long_text!r}")
