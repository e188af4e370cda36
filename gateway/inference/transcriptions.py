"""OpenAI's route for speech recognition, where a model is a queue and a request is one task."""

import asyncio
import html
import zlib
from collections.abc import AsyncGenerator
from typing import Literal

import msgspec
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from ..errors import ApiError, shorten
from ..http.responses import json_response
from ..http.routing import UploadRoute
from ..http.shapes import Shape
from ..http.uploads import Upload
from ..outputs import output
from .openai.answers import Json, usage_total, wrong_kind
from .openai.shapes import PassedRequest
from .submission import Submission

_MAX_FIELDS = 32
_PIECE_BYTES = 2**16
_GRANULARITIES = "timestamp_granularities[]"


class _FormRoute(UploadRoute):
    """A route for a form. A web page can post one anywhere, but the guard refuses its origin."""

    def check_type(self, upload: Upload) -> None:
        if upload.media_type != "multipart/form-data":
            raise ApiError(415, "not_a_form", "send the body as multipart/form-data")


router = APIRouter(prefix="/v1", tags=["OpenAI"], route_class=_FormRoute)


class TranscriptionRequest(Shape):
    """A request for the words in a sound."""

    model: str
    """A queue."""
    file: bytes = Field(json_schema_extra={"format": "binary"})
    language: str | None = None
    prompt: str | None = None
    temperature: float = Field(default=0, ge=0, le=1)
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"

    @classmethod
    def _is_ignored(cls, name: str, value: object) -> bool:
        return value == "" or (name, value) in (("stream", "false"), (_GRANULARITIES, "segment"))

    def passed(self) -> PassedRequest:
        """With no parameters the input is the bare file, which a user's own handler expects."""
        given = self.model_dump(
            include={"language", "prompt", "temperature"}, exclude_defaults=True
        )
        if self.response_format not in ("json", "text"):
            given["return_timestamps"] = True
        if self.response_format == "verbose_json":
            given["return_language"] = True
        value = {"inputs": self.file, "parameters": given} if given else self.file
        return PassedRequest(model=self.model, input=value)


_FORM = {"multipart/form-data": {"schema": TranscriptionRequest.model_json_schema()}}


@router.post(
    "/audio/transcriptions",
    responses={200: {"content": {"text/plain": {}}}},
    openapi_extra={"requestBody": {"required": True, "content": _FORM}},
)
async def transcriptions(request: Upload) -> Response:
    """Write down the speech in a sound file."""
    form = TranscriptionRequest.read(await _read_form(request), from_text=True)
    body, kind, temperature = form.passed(), form.response_format, form.temperature
    del form  # The file must not stay in memory while its task waits.
    submission = Submission(request)
    await submission.submit(body)
    await submission.wait_for_results()
    text, chunks = _read_transcript(body.model, output(submission.tasks[0]))
    seconds = usage_total(submission.tasks, "sound_ms") / 1000
    segments = [_segment(number, chunk, seconds) for number, chunk in enumerate(chunks)]
    if kind == "text":
        return PlainTextResponse(text + "\n")
    if kind in ("srt", "vtt"):
        return PlainTextResponse(_subtitles(segments, kind))
    answer: Json = {"text": text, "usage": {"type": "duration", "seconds": seconds}}
    if kind == "verbose_json":
        language = next(filter(None, (chunk.language for chunk in chunks)), "")
        segments = [one | _scores(one["text"], temperature) for one in segments]
        answer |= {"language": language, "duration": seconds, "segments": segments}
    return json_response(answer)


async def _read_form(request: Upload) -> dict[str, object]:
    body = await request.raw()

    async def pieces() -> AsyncGenerator[bytes, None]:
        for start in range(0, len(body), _PIECE_BYTES):
            yield bytes(body[start : start + _PIECE_BYTES])
            await asyncio.sleep(0)  # Other requests go on meanwhile.

    parser = MultiPartParser(request.headers, pieces(), max_files=1, max_fields=_MAX_FIELDS)
    parser.spool_max_size = len(body)  # Nothing goes to the disk.
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise ApiError(400, "invalid_request", f"the form cannot be read: {error}") from None
    fields: dict[str, object] = {}
    for name, value in form.multi_items():
        if fields.get(name, value) != value and not name.endswith("[]"):
            shown = shorten(name)
            raise ApiError(400, "invalid_request", f"{shown} has two values; send one", shown)
        if name != _GRANULARITIES or fields.get(name, "segment") == "segment":
            fields[name] = await value.read() if isinstance(value, UploadFile) else value
    await form.close()
    if isinstance(fields.get("file"), str):
        raise ApiError(400, "invalid_request", "file: send the file itself, not a text", "file")
    return fields


class _Chunk(msgspec.Struct):
    """A stretch of a transcript, with its start and its end in seconds."""

    text: str
    timestamp: tuple[float | None, float | None] = (None, None)
    language: str | None = None


class _Transcript(msgspec.Struct):
    """The output of a handler that recognises speech."""

    text: str
    chunks: list[_Chunk] | None = None


def _read_transcript(model: str, value: object) -> tuple[str, list[_Chunk]]:
    try:
        whole = msgspec.convert(value, _Transcript)
    except msgspec.ValidationError as error:
        raise wrong_kind(model, f"transcriptions: {error}") from None
    chunks = [_Chunk(whole.text)] if whole.chunks is None else whole.chunks
    return whole.text.strip(), [chunk for chunk in chunks if chunk.text.strip()]


def _segment(number: int, chunk: _Chunk, seconds: float) -> Json:
    start, end = chunk.timestamp  # A handler may give no end to words that the sound cuts off.
    text = " ".join(chunk.text.split())  # An empty line would end a subtitle.
    end = seconds if end is None else end
    return {"id": number, "start": start or 0.0, "end": end, "text": text}


def _scores(text: str, temperature: float) -> Json:
    """The other fields that OpenAI's type requires of a segment.

    A handler reports no tokens or probabilities, so those have values that no filter drops.
    """
    data = text.encode(errors="replace")
    known = {"temperature": temperature, "compression_ratio": len(data) / len(zlib.compress(data))}
    return known | {"seek": 0, "tokens": [], "avg_logprob": 0.0, "no_speech_prob": 0.0}


def _subtitles(segments: list[Json], kind: str) -> str:
    def clock(seconds: float) -> str:
        minutes, ms = divmod(round(seconds * 1000), 60_000)
        mark = "," if kind == "srt" else "."
        return f"{minutes // 60:02}:{minutes % 60:02}:{ms // 1000:02}{mark}{ms % 1000:03}"

    def escape(text: str) -> str:
        """WebVTT reads `<` and `&` as markup, and `-->` as the times of another cue."""
        return html.escape(text, quote=False) if kind == "vtt" else text

    cues = [
        f"{number}\n{clock(one['start'])} --> {clock(one['end'])}\n{escape(one['text'])}\n\n"
        for number, one in enumerate(segments, 1)
    ]
    return ("WEBVTT\n\n" if kind == "vtt" else "") + "".join(cues)
