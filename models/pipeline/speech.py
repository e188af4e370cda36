"""What speech recognition needs beyond other pipelines: long sounds, and Whisper's hints."""

from collections.abc import Generator
from typing import Any, TypeVar

from .pauses import split_at_pauses
from .sounds import Sound
from .texts import is_too_long
from .whisper import Transcription, language_code

_Result = TypeVar("_Result")
Steps = Generator[None, None, _Result]
"""Work that yields between two windows of a sound, where it can be paused or cancelled."""

WINDOW_S = 30
_HINTS = ("language", "prompt", "temperature")


def is_whisper(pipe: Any) -> bool:
    return bool(pipe.type == "seq2seq_whisper")


def is_ctc(pipe: Any) -> bool:
    return bool(pipe.type.startswith("ctc"))


def speech_parameters(
    pipe: Any, sound: Sound, given: dict[str, Any], truncates: bool
) -> tuple[dict[str, Any], bool]:
    """The parameters for `transcribe`, and whether the prompt was truncated."""
    own = {name: value for name, value in given.items() if name not in _HINTS or value}
    if not is_whisper(pipe):
        language, known = own.pop("language", None), own.pop("model_language")
        if language and language != known:
            raise ValueError(
                f"this model cannot use language {language[:100]!r}; leave it out. If the model "
                "is made for that language, name it in the queue's option language"
            )
        for name in _HINTS if is_ctc(pipe) else (*_HINTS, "return_timestamps"):
            if own.get(name):
                raise ValueError(
                    f"this model cannot use {name}, which is for Whisper; leave it out"
                )
        if timestamps := own.pop("return_timestamps", None):
            own["return_timestamps"] = "word" if timestamps is True else timestamps
        return own, False
    if len(sound) > pipe.feature_extractor.n_samples:
        own["return_timestamps"] = own.get("return_timestamps") or True
    if own.get("return_timestamps") == "word" and not getattr(
        pipe.model.generation_config, "alignment_heads", None
    ):
        raise ValueError("this model cannot time words, so return_timestamps cannot be 'word'")
    if "language" in own:
        own["language"] = language_code(pipe, own["language"])
    if "prompt" not in own:
        return own, False
    start, *ids = pipe.tokenizer.get_prompt_ids(own.pop("prompt")).tolist()
    limit = pipe.model.config.max_target_positions // 2 - 1  # The rest is for the transcript.
    own["prompt_ids"] = [start, *ids[-limit:]]
    return own, is_too_long("the prompt", len(ids), limit, truncates)


def transcribe(pipe: Any, sounds: list[Sound], parameters: dict[str, Any]) -> Steps[list[Any]]:
    """For each sound its transcript, or the `ValueError` that says why it has none."""
    if is_whisper(pipe):
        return (yield from Transcription(pipe, sounds, parameters).steps())
    own = {name: value for name, value in parameters.items() if name != "return_language"}
    read, outputs = _read_in_pieces if is_ctc(pipe) else _read_in_windows, []
    for sound in sounds:
        outputs.append((yield from read(pipe, sound, own)))
    if parameters.get("return_language"):  # Only Whisper can tell it.
        for chunk in (chunk for output in outputs for chunk in output.get("chunks", ())):
            chunk["language"] = None
    return outputs


def _read_in_pieces(pipe: Any, sound: Sound, parameters: dict[str, Any]) -> Steps[Any]:
    """What calling the pipeline does, but a piece at a time.

    Attention over a long sound in one piece would take all memory.
    """
    before, during, after = pipe._sanitize_parameters(**{"chunk_length_s": WINDOW_S} | parameters)
    pieces: list[Any] = []
    for piece in pipe.preprocess(sound, **pipe._preprocess_params | before):
        if pieces:
            yield
        pieces.append(pipe.forward(piece, **pipe._forward_params | during))
    return pipe.postprocess(pieces, **pipe._postprocess_params | after)


def _read_in_windows(pipe: Any, sound: Sound, parameters: dict[str, Any]) -> Steps[Any]:
    """A model that generates its transcript would stop at its limit in tokens."""
    texts: list[str] = []
    for window in split_at_pauses(sound, pipe.feature_extractor.sampling_rate, WINDOW_S):
        if texts:
            yield
        texts.append(pipe(sound[window], **parameters)["text"].strip())
    return {"text": " ".join(filter(None, texts))}
