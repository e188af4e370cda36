"""Whisper on sounds of any length, without the words that it makes up.

Whisper writes something for any window, even a silent one, and can fall into a loop. transformers
has thresholds against both, but they keep the scores of every step and lose the times after a
skipped window. So each sound is cut at its pauses, and the windows of all sounds share passes.
"""

import re
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from .pauses import split_at_pauses
from .sounds import Sound

_NO_SPEECH, _MIN_LOGPROB = 0.6, -1.0
"""OpenAI's rule: a window has no speech if Whisper says so, and is also unsure of its words."""
_MIN_PEAK = 0.01
"""A quieter window is amplified to this, since Whisper's features have a floor."""
_MIN_SPLIT_S = 4
_MIN_LOOP_TOKENS = 48
_START_TOKENS = 4
"""They begin a transcript, and name its language, its task and whether it has timestamps."""


class _Window(NamedTuple):
    """A part of one of the sounds in a call."""

    sound: int
    start: int
    """The place of its first sample in that sound."""
    samples: Sound


class _Draft(NamedTuple):
    """What the model wrote for a window."""

    output: dict[str, Any]
    is_speech: bool
    loops: bool
    is_cut_off: bool


def language_code(pipe: Any, name: str) -> str:
    """The code of a language, given as a code or by its English name, that the model knows."""
    code = TO_LANGUAGE_CODE.get(name.lower(), name.lower())
    if code not in (_languages(pipe) or ["en"]):
        raise ValueError(f"the model knows no language {name[:100]!r}; give a code such as 'en'")
    return code


def _languages(pipe: Any) -> dict[str, int]:
    """The token for each language's code. A model for English alone has none."""
    config = pipe.model.generation_config
    known = getattr(config, "lang_to_id", {}) if getattr(config, "is_multilingual", True) else {}
    return {name.strip("<|>"): token for name, token in known.items()}


def _saved_choices(pipe: Any) -> dict[str, str]:
    """The language and the task that a fine-tuned checkpoint asks for, by name or by token."""
    config = pipe.model.generation_config
    tables = {"language": _languages(pipe), "task": getattr(config, "task_to_id", {})}
    if named := {key: value for key in tables if (value := getattr(config, key, None))}:
        return named
    pairs = getattr(config, "forced_decoder_ids", None) or getattr(
        pipe.model.config, "forced_decoder_ids", None
    )
    forced = {token for _, token in pairs or ()}
    return {key: name for key, table in tables.items() for name in table if table[name] in forced}


class Transcription:
    """One call: sounds that share their parameters, and what has been written for them so far."""

    def __init__(self, pipe: Any, sounds: list[Sound], parameters: dict[str, Any]) -> None:
        self._pipe, self._sounds, self._config = pipe, sounds, pipe.model.generation_config
        self._rate = pipe.feature_extractor.sampling_rate
        self._options = options = dict(parameters)
        self._tells_language = options.pop("return_language", False)
        self._timestamps = options.pop("return_timestamps", False) or getattr(
            self._config, "return_timestamps", False
        )
        saved = _saved_choices(pipe)
        language = options.pop("language", None) or saved.get("language")
        if _languages(pipe):
            options.setdefault("task", saved.get("task", "transcribe"))
        code = language_code(pipe, language.strip("<|>")) if language else ""
        self._codes = [code if _languages(pipe) else "en"] * len(sounds)
        room = pipe.model.config.max_target_positions - _START_TOKENS
        if prompt := options.get("prompt_ids"):
            options["prompt_ids"] = torch.tensor(prompt, device=pipe.device)
            room -= len(prompt)
        self._max_new_tokens = options.get("max_new_tokens") or self._config.max_new_tokens
        self._max_tokens = min(room, self._max_new_tokens or room)

    @torch.no_grad()
    def steps(self) -> Generator[None, None, list[dict[str, Any] | ValueError]]:
        """Yields between passes. Returns each sound's transcript, or why it has none."""
        seconds = self._pipe.feature_extractor.chunk_length
        wholes = [_Window(place, 0, sound) for place, sound in enumerate(self._sounds)]
        waiting = [window for whole in wholes for window in self._split(whole, seconds)]
        written: list[dict[int, dict[str, Any]]] = [{} for _ in wholes]
        errors: dict[int, ValueError] = {}
        while waiting:
            windows, waiting = waiting[: len(wholes)], waiting[len(wholes) :]
            for window, draft in self._write(windows):
                seconds = len(window.samples) / self._rate
                if not draft.is_speech:
                    continue
                # Half a window has fewer words, and fewer repeats if they were really spoken.
                if (draft.loops or draft.is_cut_off) and seconds > _MIN_SPLIT_S:
                    waiting[:0] = self._split(window, 2 * seconds / 3)
                elif draft.is_cut_off and not draft.loops:
                    errors[window.sound] = ValueError(
                        f"{seconds:.1f} s of the sound take more than {self._max_tokens} tokens; "
                        "raise max_new_tokens"
                    )
                else:
                    written[window.sound][window.start] = self._place(window, draft)
            if waiting:
                yield
        return [errors.get(place) or self._join(place, one) for place, one in enumerate(written)]

    def _split(self, whole: _Window, max_seconds: float) -> list[_Window]:
        return [
            _Window(whole.sound, whole.start + part.start, whole.samples[part])
            for part in split_at_pauses(whole.samples, self._rate, max_seconds)
        ]

    def _write(self, windows: list[_Window]) -> Iterator[tuple[_Window, _Draft]]:
        pipe = self._pipe
        inputs = pipe.feature_extractor(
            [one.samples * max(1, _MIN_PEAK / np.abs(one.samples).max()) for one in windows],
            sampling_rate=self._rate,
            return_tensors="pt",
            return_attention_mask=True,
        ).to(pipe.device, pipe.dtype)
        encoded = pipe.model.get_encoder()(inputs["input_features"])[0]
        starts = [[self._config.decoder_start_token_id]] * len(windows)
        chances = self._logprobs(encoded, starts)[:, 0].exp().cpu()
        doubts = (chances[:, self._config.no_timestamps_token_id - 1] > _NO_SPEECH).tolist()
        # A sound's language is that of its first window with speech.
        known, groups = _languages(pipe), defaultdict(list)
        for row, window in enumerate(windows):
            if not (code := self._codes[window.sound]):
                code = list(known)[int(chances[row, list(known.values())].argmax())]
            groups[code].append(row)
        for code, rows in groups.items():
            outputs = self._generate({k: v[rows] for k, v in inputs.items()}, encoded[rows], code)
            for number, row in enumerate(rows):
                output = {name: [value[number]] for name, value in outputs.items()}
                draft = self._read(output, code, encoded[row] if doubts[row] else None)
                if draft.is_speech:
                    self._codes[windows[row].sound] = self._codes[windows[row].sound] or code
                yield windows[row], draft

    def _generate(self, inputs: dict[str, Any], encoded: Tensor, code: str) -> dict[str, Any]:
        options = self._options | {
            "return_timestamps": self._timestamps,
            "stopping_criteria": StoppingCriteriaList([_EndLoops(self._config)]),
        }
        if _languages(self._pipe):
            options["language"] = code
        if self._max_new_tokens:
            options["max_new_tokens"] = self._max_tokens
        else:  # This counts the prompt too. It replaces the pipeline's limit of 256 new tokens.
            options["max_length"] = self._pipe.model.config.max_target_positions
        with _already_encoded(self._pipe.model.get_encoder(), inputs["input_features"], encoded):
            outputs = self._pipe.forward(inputs | {"is_last": True}, **options)
        return {name: outputs[name] for name in ("tokens", "token_timestamps") if name in outputs}

    def _read(self, output: dict[str, Any], code: str, doubted: Tensor | None) -> _Draft:
        """`doubted` is the window's encoding, if the model thinks that it has no speech."""
        tokens = output["tokens"][0]
        end = self._config.eos_token_id
        words = [token for token in tokens.tolist() if token < end]
        length, loops = int((tokens != end).sum()), _loops(words)
        is_speech = bool(words)
        if is_speech and doubted is not None:
            # The model grows sure of a loop as it goes, so only the start of one is evidence.
            sample = words[:4] if loops else [*words, end][: self._max_tokens]
            is_speech = self._mean_logprob(doubted, code, sample) >= _MIN_LOGPROB
        decoded = self._pipe.postprocess(
            [output | {"tokens": tokens[None]}], return_timestamps=self._timestamps
        )
        return _Draft(decoded, is_speech, loops, length >= self._max_tokens)

    def _mean_logprob(self, encoded: Tensor, code: str, tokens: list[int]) -> float:
        config, known = self._config, _languages(self._pipe)
        named = [known[code], config.task_to_id[self._options["task"]]] if known else []
        start = [config.decoder_start_token_id, *named, config.no_timestamps_token_id]
        logprobs = self._logprobs(encoded[None], [start + tokens[:-1]])[0, len(start) - 1 :]
        return float(logprobs[range(len(tokens)), tokens].mean())

    def _logprobs(self, encoded: Tensor, tokens: list[list[int]]) -> Tensor:
        ids = torch.tensor(tokens, device=encoded.device)
        output = self._pipe.model(
            encoder_outputs=(encoded,), decoder_input_ids=ids, use_cache=False
        )
        return torch.log_softmax(output.logits.float(), dim=-1)

    def _place(self, window: _Window, draft: _Draft) -> dict[str, Any]:
        """A window's text, and its chunks with their times in the whole sound."""
        text, chunks = draft.output["text"], draft.output.get("chunks")
        if draft.loops:  # Nobody says so much in so short a window, so the phrase is kept once.
            text, chunks = _without_loop(text), None
        offset, seconds = window.start / self._rate, len(window.samples) / self._rate

        def placed(chunk: dict[str, Any]) -> dict[str, Any]:
            start, end = chunk["timestamp"]
            times = (start or 0, seconds if end is None else end)
            return chunk | {"timestamp": tuple(round(offset + min(t, seconds), 2) for t in times)}

        chunks = chunks or [{"text": text, "timestamp": (None, None)}]
        return {"text": text, "chunks": [placed(one) for one in chunks if one["text"].strip()]}

    def _join(self, place: int, written: dict[int, dict[str, Any]]) -> dict[str, Any]:
        parts = [written[start] for start in sorted(written)]
        output: dict[str, Any] = {"text": "".join(part["text"] for part in parts)}
        if self._timestamps or self._tells_language:
            told = {"language": LANGUAGES.get(self._codes[place])} if self._tells_language else {}
            output["chunks"] = [chunk | told for part in parts for chunk in part["chunks"]]
        return output


@contextmanager
def _already_encoded(encoder: Any, features: Tensor, encoded: Any) -> Iterator[None]:
    """Spare the encoder a second pass over the same windows.

    Giving `generate` the encoding would not do: it may go on from the middle of a window.
    """
    forward = encoder.forward

    @wraps(forward)
    def reuse(input_features: Tensor, **options: Any) -> Any:
        if torch.equal(input_features, features):
            return BaseModelOutput(encoded)
        return forward(input_features, **options)

    encoder.forward = reuse
    try:
        yield
    finally:
        encoder.forward = forward


def _loops(tokens: list[int]) -> bool:
    """Whether the text ends in a phrase that it has repeated at least three times."""
    for size in range(_MIN_LOOP_TOKENS, len(tokens) + 1, _MIN_LOOP_TOKENS):
        tail = tokens[-size:]
        if len(set(zip(tail, tail[1:], tail[2:], strict=False))) <= size / 3:
            return True
    return False


def _without_loop(text: str) -> str:
    """The text up to the end of its loop's first turn. A short repeat, as in 1000, is no loop."""
    repeats = re.finditer(r"(.+?)\1{2,}", text, re.DOTALL)
    if not (loop := max(repeats, key=lambda repeat: len(repeat[0]), default=None)):
        return text
    rest_of_word = max(0, loop[1].find(" "))  # The repeat may begin in the middle of a word.
    return text[: loop.end(1) + rest_of_word]


class _EndLoops(StoppingCriteria):
    """Stops a transcript that loops, which would otherwise go on to the limit in tokens."""

    def __init__(self, config: Any) -> None:
        self._start, self._end = config.decoder_start_token_id, config.eos_token_id

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        if input_ids.shape[1] % 16:  # Reading the tokens makes a GPU wait.
            return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        rows = [row[row.index(self._start) :] for row in input_ids.tolist()]  # after the prompt
        loops = [_loops([token for token in row if token < self._end]) for row in rows]
        return torch.tensor(loops, device=input_ids.device)
