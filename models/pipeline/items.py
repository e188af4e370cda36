"""Reads a task's input into an item that the pipeline can run, or says why it cannot."""

from typing import Any, NamedTuple

import numpy as np

from .images import SeveralFrames, read_image
from .options import parameter_names
from .requests import Request, read_media, read_text
from .sounds import read_sound
from .speech import is_whisper, speech_parameters
from .tasks import GENERATION, SPEECH, TASKS
from .texts import check_labels, check_text, tokens_left

MAX_DECODED = 2**26
"""Once items have so many characters, pixels or samples, they run before more are read."""


class Item(NamedTuple):
    """A decoded input, ready for the pipeline."""

    value: Any
    parameters: dict[str, Any]
    size: int
    """Its characters, pixels or samples."""
    shape: object
    """Items of one shape need no padding to share a pass."""
    usage: dict[str, int]


class Limits(NamedTuple):
    """What the queue's options allow of an input."""

    max_pixels: int
    max_seconds: int
    truncates: bool
    truncates_media: bool


def read_item(
    pipe: Any, task: str, defaults: dict[str, Any], limits: Limits, request: Request
) -> Item:
    """It raises `ValueError` for an input that the model cannot take."""
    parameters = _read_parameters(pipe, task, defaults, request)
    read = {"text": _read_text, "image": _read_image, "sound": _read_sound}[TASKS[task].takes]
    return read(pipe, task, request.inputs, parameters, limits)


def sample_input(pipe: Any, task: str) -> Any:
    """The input that the checks at load run on."""
    if TASKS[task].takes == "text":
        last = pipe.tokenizer.mask_token if task == "fill-mask" else "full"
        return f"A shared taxi leaves when it is {last}."
    if TASKS[task].takes == "image":
        return np.repeat(np.arange(256, dtype=np.uint8)[:, None], 256, axis=1)
    # A steady tone would count as silence, and never reach the model.
    ticks = np.arange(rate := pipe.feature_extractor.sampling_rate)
    return np.sin(ticks / 8) * np.hanning(rate) / 4


def _read_parameters(
    pipe: Any, task: str, defaults: dict[str, Any], request: Request
) -> dict[str, Any]:
    given, known = request.parameters.model_dump(exclude_unset=True), parameter_names(pipe, task)
    if unknown := given.keys() - known:
        raise ValueError(
            f"{task} has no parameter {min(unknown)}; it takes {', '.join(known) or 'none'}"
        )
    parameters = defaults | given
    if "candidate_labels" in known and "candidate_labels" not in parameters:
        raise ValueError('give the labels: {"inputs": ..., "parameters": {"candidate_labels"}}')
    if task == "fill-mask" and not 0 < (parameters.get("top_k", 1) or 0) <= len(pipe.tokenizer):
        raise ValueError(f"top_k must be a number from 1 to {len(pipe.tokenizer)}")
    if task == "image-classification" and parameters.get("top_k", 1) is None:
        parameters["top_k"] = pipe.model.config.num_labels  # as for texts and sounds
    return parameters


def _read_text(
    pipe: Any, task: str, inputs: Any, parameters: dict[str, Any], limits: Limits
) -> Item:
    value = read_text(inputs, task == "text-classification")
    size = len(str(value))
    if task == GENERATION and parameters["max_new_tokens"] is None:
        text = f"{parameters.get('prefix', '')}{value}"
        parameters["max_new_tokens"] = tokens_left(pipe.tokenizer, text)
    truncated = check_text(pipe.tokenizer, task, value, parameters, limits.truncates)
    if (repeated := size * len(parameters.get("candidate_labels", ()))) > MAX_DECODED:
        raise ValueError(
            f"the text, repeated for each label, comes to {repeated} characters; "
            f"the limit is {MAX_DECODED}, so shorten it"
        )
    return Item(value, parameters, size, object(), _truncation(truncated))


def _read_image(
    pipe: Any, task: str, inputs: Any, parameters: dict[str, Any], limits: Limits
) -> Item:
    has_labels = "candidate_labels" in parameters
    truncated = has_labels and check_labels(pipe.tokenizer, parameters, limits.truncates)
    try:
        image = read_image(source := read_media(inputs), limits.max_pixels)
    except SeveralFrames:
        if not limits.truncates_media:
            raise
        image, truncated = read_image(source, limits.max_pixels, first_frame=True), True
    return Item(image, parameters, image.width * image.height, image.size, _truncation(truncated))


def _read_sound(
    pipe: Any, task: str, inputs: Any, parameters: dict[str, Any], limits: Limits
) -> Item:
    rate = pipe.feature_extractor.sampling_rate
    sound, missing_ms = read_sound(read_media(inputs), rate, limits.max_seconds)
    usage = {"sound_ms": round(1000 * len(sound) / rate)}
    usage |= {"missing_ms": missing_ms} if missing_ms else {}
    if task != SPEECH:
        limit = _samples_heard(pipe.feature_extractor) or len(sound)
        if (truncated := len(sound) > limit) and not limits.truncates_media:
            raise ValueError(
                f"the sound is {len(sound) / rate:.2f} s long, and the model hears only "
                f"{limit / rate:.2f} s; send it in parts, or give the queue the option "
                "long_media=truncate to read its start"
            )
        heard = sound[:limit]
        return Item(heard, parameters, len(sound), len(heard), usage | _truncation(truncated))
    parameters, truncated = speech_parameters(pipe, sound, parameters, limits.truncates)
    shape = None if is_whisper(pipe) else object()  # Whisper pads every window to 30 s.
    return Item(sound, parameters, len(sound), shape, usage | _truncation(truncated))


def _samples_heard(extractor: Any) -> int | None:
    """Whisper's and AST's features have a fixed length, and the rest of a sound would be cut."""
    if frames := getattr(extractor, "max_length", None):  # AST's last 25 ms, and start each 10 ms.
        return int((10 * frames + 15) * extractor.sampling_rate // 1000)
    return getattr(extractor, "n_samples", None)


def _truncation(truncated: bool) -> dict[str, int]:
    return {"truncated": 1} if truncated else {}
