"""From the lines of a batch's file to the rows of its job.

A request has a row for each task that the same request to its own route would make. A line that is
refused has one row, which has failed from the start.
"""

import io
import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from fastapi.exceptions import RequestValidationError

from ...base.errors import TaskRejected
from ...files.readers.text import decoded
from .. import limits
from ..errors import ApiError, explain, shorten
from ..http.parsing import parse
from ..http.uploads import BULKY
from ..inference.openai.embeddings import EmbeddingRequest
from ..inference.openai.responses_request import ResponseRequest
from ..inference.openai.shapes import ChatRequest, CompletionRequest
from .shapes import Endpoint, RequestLine

Body = EmbeddingRequest | CompletionRequest | ChatRequest | ResponseRequest

_BODIES: dict[Endpoint, tuple[type[Body], dict[str, object]]] = {
    "/v1/embeddings": (EmbeddingRequest, {"input": "-"}),
    "/v1/completions": (CompletionRequest, {"prompt": "-"}),
    "/v1/chat/completions": (ChatRequest, {"messages": [{"role": "user", "content": "-"}]}),
    "/v1/responses": (ResponseRequest, {"input": "-"}),
}
"""Each endpoint's shape, and what stands in for the texts of a request whose answer is made."""
_LINES_FOR_MODEL, _MAX_NAMES = 1000, 20
_MAX_LINES = 500_000


class Kept(msgspec.Struct, array_like=True):
    """What a request's answer needs besides its rows' results. It is kept with the first row."""

    custom_id: str | None
    rows: int = 1
    options: msgspec.Raw = msgspec.Raw(b"null")
    """The body without its texts, or null for a proxy's."""
    refusal: tuple[int, str, str, str | None] | None = None
    """The arguments of the ApiError, if the line was refused."""

    def body(self, endpoint: Endpoint) -> Body | None:
        shape, texts = _BODIES[endpoint]
        options = msgspec.json.decode(self.options)
        return options and shape.read(options | texts)


class Line(NamedTuple):
    """A line that is not blank, as far as it can be read without knowing its model."""

    number: int
    custom_id: str | None
    body: dict[str, Any] | ApiError


def read_lines(file: io.BufferedReader, endpoint: Endpoint, max_bytes: int) -> Iterator[Line]:
    """A line of over `max_bytes` is refused, and is never held whole."""
    text = decoded(file, None)
    try:
        for number in range(1, _MAX_LINES + 2):
            if not (line := text.readline(max_bytes + 1)):
                return
            data = bytearray(line.removeprefix("\ufeff"), "utf-8", "surrogateescape")
            while line and line[-1] not in "\r\n":
                line = text.readline(limits.SMALL_BODY_BYTES)
            if len(data) > max_bytes:
                message = f"it is over max_body_bytes, which is {max_bytes}"
                yield Line(number, None, ApiError(413, "body_too_large", message))
            elif data and not data.isspace():
                yield _read_line(number, data, endpoint)
    except UnicodeError as error:
        raise ApiError(400, "invalid_request", f"the file is not text: {error}") from None
    message = f"the file has over {_MAX_LINES} lines, blank ones included; split it"
    raise ApiError(400, "batch_too_large", message, "input_file_id")


def model_names(lines: Iterator[Line]) -> list[str]:
    """The models that the first lines name. Raises ApiError if there is none."""
    names, fault = dict[str, None](), None
    for number, _, body in islice(lines, _LINES_FOR_MODEL):
        if isinstance(body, ApiError):
            fault = fault or f"line {number}: {body.detail}"
        elif len(names) < _MAX_NAMES:
            names[shorten(body["model"], limits.MAX_OPTION_BYTES)] = None
    if not names:
        message = f"the file does not begin with requests; {fault or 'it is blank'}"
        raise ApiError(400, "invalid_request", message, "input_file_id")
    return list(names)


class Requests:
    """Turns the lines of one file into rows for one model, and counts them."""

    def __init__(self, endpoint: Endpoint, model: str, built_in: str) -> None:
        self.total = self.refused = self._rows = 0
        self._endpoint, self._model, self._built_in = endpoint, model, built_in
        self._first_lines: dict[str, int] = {}

    def rows(self, line: Line) -> Iterator[tuple[object, bytes]]:
        """Each row's input, and the bytes to keep with it."""
        try:
            inputs, kept = self._accept(line)
        except (ApiError, RequestValidationError, TaskRejected) as error:
            fault = explain(error)
            message = _sendable(f"line {line.number}: {fault.detail}")
            refusal = fault.status_code, fault.code, message, fault.param and _sendable(fault.param)
            inputs, kept = [TaskRejected(message)], Kept(line.custom_id, refusal=refusal)
            self.refused += 1
        self.total, self._rows = self.total + 1, self._rows + len(inputs)
        if self.total > limits.MAX_BATCH_REQUESTS or self._rows > limits.MAX_BATCH_TEXTS:
            message = (
                f"at line {line.number}, the file has over {limits.MAX_BATCH_REQUESTS} requests, "
                f"or over {limits.MAX_BATCH_TEXTS} texts in them; split it"
            )
            raise ApiError(400, "batch_too_large", message, "input_file_id")
        for index, value in enumerate(inputs):
            yield value, b"" if index else msgspec.json.encode(kept)

    def _accept(self, line: Line) -> tuple[Sequence[object], Kept]:
        number, custom_id, fields = line
        if isinstance(fields, ApiError):
            raise fields
        assert custom_id is not None
        if (first := self._first_lines.setdefault(custom_id, number)) != number:
            message = f"line {first} has the same custom_id; give each request its own"
            raise ApiError(400, "duplicate_custom_id", message, "custom_id")
        if fields["model"] != self._model:
            message = (
                f"the batch is for the model {self._model!r}, not {shorten(fields['model'])!r}; "
                "give each model a file of its own"
            )
            raise ApiError(400, "mismatched_model", message, "model")
        if fields.get("stream"):
            raise ApiError(400, "unsupported_parameter", "a batch cannot stream", "stream")
        if self._built_in == "proxy":
            return [{"path": self._endpoint.removeprefix("/v1"), "body": fields}], Kept(custom_id)
        body = _BODIES[self._endpoint][0].read(fields)
        inputs = body.for_handler(self._built_in).inputs()
        try:
            options = body.model_dump_json(exclude=set(BULKY), exclude_defaults=True, by_alias=True)
        except ValueError as error:  # As for half a surrogate pair.
            raise TaskRejected(f"the request cannot be stored: {error}") from None
        return inputs, Kept(custom_id, len(inputs), msgspec.Raw(options))


def _read_line(number: int, data: bytearray, endpoint: Endpoint) -> Line:
    try:
        fields = json.loads(data) if len(data) <= limits.SMALL_BODY_BYTES else parse(data, None)
    except (ValueError, RecursionError) as error:
        reason = (
            f"{error.msg} at character {error.pos}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        return Line(number, None, ApiError(400, "invalid_json", f"it is not JSON: {reason}"))
    except ApiError as error:
        return Line(number, None, error)
    if not isinstance(fields, dict):
        message = "it is not a JSON object; put one request on each line"
        return Line(number, None, ApiError(400, "invalid_request", message))
    try:
        request = RequestLine.read(fields)
    except RequestValidationError as error:
        custom_id = fields.get("custom_id")
        shown = _sendable(shorten(custom_id, 512)) if isinstance(custom_id, str) else None
        return Line(number, shown, explain(error))
    body: dict[str, Any] | ApiError = request.body
    if request.url != endpoint:
        message = f"the batch is for {endpoint}, not {shorten(request.url)!r}"
        body = ApiError(400, "mismatched_url", message, "url")
    elif not isinstance(request.body.get("model"), str):
        body = ApiError(400, "invalid_request", "body.model must name a model", "model")
    return Line(number, request.custom_id, body)


def _sendable(text: str) -> str:
    """Escape half a surrogate pair, which JSON may hold and UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()
