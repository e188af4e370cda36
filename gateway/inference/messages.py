"""Anthropic's routes. Only a `proxy` queue takes them, and its server gets the body whole."""

from typing import Any

from fastapi import APIRouter, Response
from pydantic import ConfigDict

from ..access.record import current_request
from ..errors import ApiError
from ..headers import header
from ..http.routing import UploadRoute, takes
from ..http.shapes import Shape
from ..http.uploads import Upload
from .passing import pass_on
from .streams import AnthropicEvents
from .submission import Submission

router = APIRouter(prefix="/v1/messages", tags=["Anthropic"], route_class=UploadRoute)

_HEADERS = ("anthropic-version", "anthropic-beta")
_EVENTS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


class MessagesRequest(Shape):
    """Any request of Anthropic's. The server judges the fields other than `model`."""

    model_config = ConfigDict(extra="allow")

    model: str
    """A queue with the proxy handler."""

    @classmethod
    def _is_ignored(cls, name: str, value: object) -> bool:
        return name != "model"


@router.post("", responses=_EVENTS, dependencies=takes(MessagesRequest))
async def messages(request: Upload) -> Response:
    """Have the server behind a proxy's queue answer a conversation."""
    return await _pass_on("/messages", request)


@router.post("/count_tokens", dependencies=takes(MessagesRequest))
async def count_tokens(request: Upload) -> Response:
    """Have the server behind a proxy's queue count the tokens of a conversation."""
    return await _pass_on("/messages/count_tokens", request)


async def _pass_on(path: str, request: Upload) -> Response:
    fields, submission = await request.fields(), Submission(request)
    model = MessagesRequest.read(fields).model
    await submission.queues.get(model, "model")
    if not await submission.queues.is_proxy(model):
        message = (
            f"Anthropic's routes need a queue with the proxy handler, and {model!r} has another; "
            "use /v1/chat/completions or /v1/responses"
        )
        raise ApiError(400, "wrong_model", message, "model")
    given = {name: value for name in _HEADERS if (value := header(request.scope, name.encode()))}
    response = await pass_on(path, fields, submission, AnthropicEvents(), given)
    response.headers["Request-Id"] = current_request.get().request_id
    return response
