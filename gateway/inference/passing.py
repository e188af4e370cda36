"""Requests to a `proxy` queue, which go to its server whole. Its handler checks them."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from fastapi import Response

from ...client.streaming import START
from ..errors import ApiError
from ..outputs import chunks_of
from .openai.answers import Json
from .openai.shapes import PassedRequest
from .streams import ChatEvents
from .submission import Submission


async def pass_on(
    path: str,
    fields: Any,
    submission: Submission,
    form: ChatEvents,
    headers: Mapping[str, str] | None = None,
) -> Response:
    is_streamed = bool(fields.get("stream"))
    value = {"path": path, "body": fields} | ({"headers": headers} if headers else {})
    await submission.submit(PassedRequest(model=fields["model"], input=value), is_streamed)
    if is_streamed and (stream := await submission.stream(_server_events(submission), form)):
        return stream
    return await submission.answer(lambda _, outputs: next(iter(outputs)))


async def _server_events(submission: Submission) -> AsyncGenerator[Json, None]:
    (task,) = submission.tasks
    has_events = False
    async with aclosing(chunks_of(task, START)) as chunks:
        async for server_event, _ in chunks:
            has_events = True
            yield server_event
    await task.result()
    if not has_events and submission.is_streaming:
        message = "the server's answer is no stream; send the request without stream"
        raise ApiError(502, "bad_answer", message)
