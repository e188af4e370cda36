"""The tasks that one inference request submits. They are discarded when the request ends."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Response

from ...client import AsyncTask
from ...client.gateway import GatewayClient, output, output_bytes
from .. import limits
from ..callers import Calling
from ..errors import ApiError
from ..holds import HoldWatch
from ..queues import Known
from ..responses import build, json_response, while_connected
from ..uploads import Upload
from .answers import Json
from .embeddings import EmbeddingRequest
from .shapes import ChatRequest, CompletionRequest, PassedRequest

T = TypeVar("T")


class Submission:
    """The tasks of one request, with their client. Both are set by `submit`."""

    client: GatewayClient

    def __init__(self, request: Upload, queues: Known, caller: Calling) -> None:
        self._request = request
        self.stop: asyncio.Event = request.app.state.drained
        self.tasks: list[AsyncTask] = []
        self._queues = queues
        self._caller = caller
        self._holds: HoldWatch | None = None

    async def is_for_proxy(self, fields: object) -> bool:
        model = fields.get("model") if isinstance(fields, dict) else None
        return isinstance(model, str) and await self._queues.is_proxy(model)

    async def submit(
        self,
        body: EmbeddingRequest | CompletionRequest | ChatRequest | PassedRequest,
        stream: bool = False,
    ) -> None:
        self.client = await self._queues.get(body.model, "model")
        self._holds = await self._queues.hold_watch(body.model)
        options = self._caller.confine({"stream": stream})
        outcomes = await self.client.submit_all(
            body.inputs(), options, self._caller.prefix, as_rows=True
        )
        self._request.release(body)
        self.tasks = [outcome for outcome in outcomes if isinstance(outcome, AsyncTask)]
        for outcome in outcomes:
            if not isinstance(outcome, AsyncTask):
                raise outcome
        if stream:  # New handles leave the later results in Redis until their turn.
            self.tasks[1:] = [self.client.task(task.id) for task in self.tasks[1:]]

    async def answer(self, shape: Callable[[Sequence[AsyncTask], Iterable[Any]], Json]) -> Response:
        tasks, most = self.tasks, limits.MAX_ANSWER_BYTES
        if not await self.wait_for(self.client.wait(tasks, most, until_failure=True)):
            message = f"the outputs are over the limit of {most} bytes; send fewer texts at once"
            raise ApiError(400, "answer_too_large", message)
        return await build(
            output_bytes(tasks), lambda: json_response(shape(tasks, map(output, tasks)))
        )

    async def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """Raises CutShort if the caller leaves first, or the gateway stops.

        It raises Held if the queue's server will not take the request soon.
        """
        if self._holds:
            work = self._holds.unless_held(work, self.tasks[0])
        return await while_connected(self._request.receive, work, self.stop)


async def _submission(request: Upload, queues: Known, caller: Calling) -> AsyncIterator[Submission]:
    submission = Submission(request, queues, caller)
    try:
        yield submission
    finally:  # This runs once the answer has been sent, has failed, or has lost its caller.
        if submission.tasks:
            await submission.client.discard(submission.tasks)


NewSubmission = Annotated[Submission, Depends(_submission)]
