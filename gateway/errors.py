"""Errors have a status that says whose they are, and OpenAI's shape but on Anthropic's routes."""

import json
import math
import re
import time
from collections.abc import Mapping
from datetime import datetime
from http import HTTPStatus
from typing import Any

import msgspec
import structlog
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from ..base import errors
from . import limits
from .access.record import current_request

log = structlog.get_logger()

FORESEEN = (HTTPException, RequestValidationError, errors.JitneyError)
RETRY_LATER = {"Retry-After": "1"}
_FINAL = {"x-should-retry": "false"}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}
_PROMPT_TOO_LONG = re.compile(r"the prompt has \d+ (?:tokens|characters)\b.*, but \D+(\d+) tokens")
"""How `generate` says so. The number is the limit."""


class Fault(BaseModel):
    """What went wrong with a request."""

    message: str
    type: str
    param: str | None = Field(description="The field at fault, if it is known.")
    code: str = Field(description="A stable word, such as `queue_full`.")


class ErrorBody(BaseModel):
    """The answer to a request that failed."""

    error: Fault


RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "The request is refused."},
    "5XX": {"model": ErrorBody, "description": "Redis or the handler has failed."},
}


class ApiError(HTTPException):
    """An error as the caller gets it. Its size is bounded, whatever its message quotes."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, shorten(message, limits.MAX_MESSAGE_CHARACTERS), headers)
        self.code = code
        self.param = param

    def fault(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status_code < 500 else "server_error"
        kind = _TYPES.get(self.status_code, usual)
        return {"message": self.detail, "type": kind, "param": self.param, "code": self.code}

    def body(self) -> bytes:
        # json escapes the lone surrogates that a message may quote.
        return json.dumps({"error": self.fault()}).encode()

    def response(self) -> Response:
        current_request.get().code = self.code
        return Response(self.body(), self.status_code, self.headers, "application/json")


class ServerRefusal(ApiError):
    """A 4xx from the server behind a `proxy` queue. The caller gets its status and body."""

    def __init__(self, code: str, said: str) -> None:
        super().__init__(int(code.removeprefix("http_")), code, "")
        self._said = said
        try:
            self._line = msgspec.json.format(said, indent=-1).encode()
        except (msgspec.DecodeError, RecursionError):
            self._line = ApiError(self.status_code, code, said).body()
            self.headers = {"Content-Type": "text/plain; charset=utf-8"}

    def fault(self) -> dict[str, Any]:
        """What the server has said of the error, as far as it has the usual shape."""
        match json.loads(self._line):
            case {"error": {"message": str()} as said} | ({"message": str()} as said):
                return {**super().fault(), **said}
        return super().fault() | {"message": self._said}

    def body(self) -> bytes:
        """The server's answer as one line of JSON, as a server-sent event needs it."""
        return self._line

    def response(self) -> Response:
        current_request.get().code = self.code
        return Response(self._said, self.status_code, self.headers, "application/json")


class AnthropicError(ApiError):
    """An error in the shape of Anthropic's API. It keeps `param` and `code` besides."""

    def __init__(self, error: ApiError) -> None:
        self._fault, headers = error.fault(), {"Request-Id": current_request.get().request_id}
        headers |= {} if isinstance(error, ServerRefusal) else error.headers or {}
        super().__init__(error.status_code, error.code, error.detail, error.param, headers)

    def body(self) -> bytes:
        usual = "invalid_request_error" if self.status_code < 500 else "api_error"
        fault = self._fault | {"type": _ANTHROPIC_TYPES.get(self.status_code, usual)}
        request_id = current_request.get().request_id
        return json.dumps({"type": "error", "error": fault, "request_id": request_id}).encode()


def shorten(text: str, limit: int = limits.MAX_QUOTED_CHARACTERS) -> str:
    """Cut the middle out of a long text, since a message ends with its fix."""
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-limit // 2 + 3 :]}"


def explain(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            code = HTTPStatus(error.status_code).name.lower()
            return ApiError(error.status_code, code, error.detail, headers=error.headers)
        case RequestValidationError():
            return _invalid(error.errors()[0])
        case errors.QueueFull():
            full = "Redis is at its maxmemory" if error.code == "redis_full" else str(error)
            return ApiError(429, error.code, full, headers=RETRY_LATER)
        case errors.TaskRejected(code="over_budget"):
            ends = datetime.fromisoformat(str(error).rpartition(" ")[2]).timestamp()
            # OpenAI's clients would try again at once, since they ignore a wait of over a minute.
            headers = {"Retry-After": str(max(1, math.ceil(ends - time.time())))}
            return ApiError(429, error.code, str(error), headers=headers | _FINAL)
        case errors.TaskRejected():
            return ApiError(409 if error.code == "id_conflict" else 400, error.code, str(error))
        case errors.TaskNotFound():
            return ApiError(404, "task_not_found", str(error))
        case errors.TaskFailed(code="invalid_input"):
            if limit := _PROMPT_TOO_LONG.match(error.message):
                # Frameworks shorten a chat when they see this code, or one of these three phrases.
                message = (
                    f"This model's maximum context length is {limit[1]} tokens. "
                    f"The prompt is too long, and exceeds the context window: {error.message}"
                )
                return ApiError(400, "context_length_exceeded", message)
            return ApiError(400, error.code, error.message)
        case errors.TaskFailed() if re.fullmatch(r"http_4\d\d", error.code):
            return ServerRefusal(error.code, error.message)
        case errors.TaskFailed():
            # The worker has made what attempts were due; OpenAI's clients would add their own.
            return ApiError(502, error.code, str(error), headers=_FINAL)
        case errors.TaskCancelled():
            return ApiError(409, "cancelled", str(error))
        case errors.StreamRestarted():
            return ApiError(502, "restarted", "the answer started over; send the request again")
        case errors.BrokerUnavailable():
            log.warning("redis_unavailable", error=str(error))  # Its address is not for callers.
            return ApiError(503, "redis_unavailable", "Redis is unavailable", headers=RETRY_LATER)
    log.error("internal_error", error_type=type(error).__name__)
    return ApiError(500, "internal_error", "the gateway met an internal error; see its log")


def _response(error: Exception, path: str) -> Response:
    explained = explain(error)
    return (AnthropicError(explained) if path.startswith("/v1/messages") else explained).response()


async def answer(request: Request, error: Exception) -> Response:
    return _response(error, request.scope["path"])


async def answer_error(error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
    """Answer outside FastAPI. An error that nobody foresaw is raised again, for the log."""
    await _response(error, scope["path"])(scope, receive, send)
    if not isinstance(error, FORESEEN):
        raise error


def _invalid(fault: Mapping[str, Any]) -> ApiError:
    param = ".".join(map(str, fault["loc"][1:])) or None
    reason = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        return ApiError(400, "unsupported_parameter", f"{param} is not supported", param)
    return ApiError(400, "invalid_request", f"{param or 'the body'}: {reason}", param)
