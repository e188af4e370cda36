"""What callers send to the Files and Batch API, and the files that they are told of."""

from typing import Annotated, Any, Literal, Self

import msgspec
from fastapi.exceptions import RequestValidationError
from pydantic import Field, StringConstraints

from ..errors import ApiError, shorten
from ..http.shapes import Shape
from ..inference.openai.embeddings import EmbeddingRequest
from ..inference.openai.responses_request import ResponseRequest
from ..inference.openai.shapes import ChatRequest, CompletionRequest

Endpoint = Literal["/v1/embeddings", "/v1/completions", "/v1/chat/completions", "/v1/responses"]
_Key = Annotated[str, StringConstraints(max_length=64)]
_Text = Annotated[str, StringConstraints(max_length=512)]
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_PARAMETERS = {
    name
    for body in (EmbeddingRequest, CompletionRequest, ChatRequest, ResponseRequest)
    for name in body.model_fields
}


class Expiry(Shape):
    """When a file is deleted, if that is to be sooner than job_ttl_s."""

    anchor: Literal["created_at"]
    seconds: int = Field(ge=1, le=2**31)

    def check(self, param: str, max_s: float) -> None:
        """Refuse a time that is longer than job_ttl_s, since the file would go before it is up."""
        if self.seconds > max_s:
            message = f"{param} asks for {self.seconds} seconds, but job_ttl_s is {max_s:.0f}"
            raise ApiError(400, "invalid_request", f"{message}; ask for no more than that", param)


class FileFields(Shape):
    """The fields that come with an uploaded file."""

    purpose: Literal["batch"]
    expires_after: Expiry | None = None

    @classmethod
    def from_form(cls, parts: dict[str, str]) -> Self:
        given = ((name, f"expires_after[{name}]") for name in Expiry.model_fields)
        expiry = {name: parts.pop(part) for name, part in given if part in parts}
        return cls.read({"expires_after": expiry or None} | parts, from_text=True)


class BatchRequest(Shape):
    """A request to run each line of an uploaded file."""

    input_file_id: str
    endpoint: Endpoint
    completion_window: str = Field("24h", pattern=r"^[1-9][0-9]{0,5}[smhd]$")
    """How long the batch may take, such as 90m, 24h or 7d. After that it expires."""
    metadata: Annotated[dict[_Key, _Text], Field(max_length=16)] | None = None
    output_expires_after: Expiry | None = None


class RequestLine(Shape):
    """One line of a batch's input file. Other keys are the caller's own, and are passed over.

    A parameter of the request is refused there, since it belongs in `body`.
    """

    custom_id: _Text
    method: Literal["POST"]
    url: str
    body: dict[str, Any]

    @classmethod
    def read(cls, fields: object, from_text: bool = False) -> Self:
        if isinstance(fields, dict) and (misplaced := fields.keys() & _PARAMETERS):
            fault = {"type": "value_error", "msg": "put it in the line's body, not beside it"}
            raise RequestValidationError([fault | {"loc": ("body", min(misplaced))}])
        return super().read(fields, from_text)

    @classmethod
    def _is_ignored(cls, name: str, value: object) -> bool:
        return name not in cls.__pydantic_fields__


class FileObject(msgspec.Struct):
    """A file, as OpenAI describes one."""

    id: str
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    object: str = "file"
    status: str = "processed"


def window_seconds(completion_window: str) -> int:
    return int(completion_window[:-1]) * _UNIT_SECONDS[completion_window[-1]]


def not_found(kind: str, name: str) -> ApiError:
    message = f"there is no {kind} {shorten(name)!r}: the id is wrong, or it expired or was deleted"
    return ApiError(404, f"{kind}_not_found", message)
