"""The tasks that one inference request submits. They are discarded when the request ends."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

from fastapi import Response

from ...base.errors import ModelVersionChanged
from ...base.versions import OneVersion
from ...client import AsyncQueue, AsyncTask
from .. import limits, sending
from ..auth.callers import caller_of
from ..errors import ApiError
from ..holds import HoldWatch
from ..http.responses import EventStream, build, json_response, note_versions, while_connected
from ..http.uploads import Upload
from ..outputs import output, output_bytes, result_fields, wait_for_all
from ..queues import queues_of
from .openai.answers import Json
from .openai.embeddings import EmbeddingRequest
from .openai.shapes import ChatRequest, CompletionRequest, PassedRequest
from .reruns import MAX_RERUNS, KeptInputs, send_again
from .streams import ChatEvents

T = TypeVar("T")


class Submission:
    """The tasks of one request, from their submission until the request ends.

    A route calls `submit`, which sets `client` and `tasks`. It then calls `answer` or `stream`.
    """

    client: AsyncQueue

    def __init__(self, request: Upload) -> None:
        """Read the request's body first, since the body may name a priority."""
        self._request = request
        self.stop: asyncio.Event = request.app.state.drained
        self.tasks: list[AsyncTask] = []
        self.is_streaming = False
        """Whether the answer has begun as a stream."""
        self.queues = queues_of(request)
        self._caller = caller_of(request)
        self._holds: HoldWatch | None = None
        self._first_piece: asyncio.Task[Json | None] | None = None
        self._kept: KeptInputs = request.app.state.kept_inputs
        request.on_end = self._close

    async def is_for_proxy(self, fields: object) -> bool:
        model = fields.get("model") if isinstance(fields, dict) else None
        return isinstance(model, str) and await self.queues.is_proxy(model)

    async def submit(
        self,
        body: EmbeddingRequest | CompletionRequest | ChatRequest | PassedRequest,
        stream: bool = False,
    ) -> None:
        self.client = await self.queues.get(body.model, "model")
        self._holds = await self.queues.hold_watch(body.model)
        inputs = body.inputs()
        try:
            await self._send(inputs, stream)
            if len(inputs) > 1 and not stream:
                self._kept.keep(self, inputs)
        finally:
            self._request.release(body)
        if stream:  # New handles leave the later results in Redis until their turn.
            self.tasks[1:] = [self.client.task(task.id) for task in self.tasks[1:]]

    async def answer(self, shape: Callable[[Sequence[AsyncTask], Iterable[Any]], Json]) -> Response:
        """Wait for all results, and answer with the JSON that `shape` makes of their outputs."""
        await self.wait_for_results()
        tasks = self.tasks
        return await build(
            output_bytes(tasks), lambda: json_response(shape(tasks, map(output, tasks)))
        )

    async def stream(self, pieces: AsyncGenerator[Json, None], form: ChatEvents) -> Response | None:
        """The pieces as events, or None if there turn out to be none.

        The status goes out with the first piece, so that a bad prompt is still a 400. If that
        piece is long in coming, the stream begins without it, and an error is then an event.
        """
        first = self._first_piece = asyncio.create_task(self._unless_held(_first_of(pieces)))
        waiting = asyncio.wait([first], timeout=limits.FIRST_BYTE_S)
        await while_connected(self._request.receive, waiting, self.stop)
        if first.done() and first.result() is None:
            return None
        self.is_streaming = True
        return EventStream(form.write(first, pieces), self.stop, form.error)

    async def wait_for_results(self) -> None:
        """Wait until all tasks have succeeded, or raise the error of the first that has not."""
        await self._wait_for_one_version()
        note_versions(result_fields(task).get("model_version") for task in self.tasks)

    async def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """Raises CutShort if the caller leaves first, or the gateway stops.

        It raises Held if the queue's server will not take the request soon.
        """
        return await while_connected(self._request.receive, self._unless_held(work), self.stop)

    def _unless_held(self, work: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        return self._holds.unless_held(work, self.tasks[0]) if self._holds else work

    async def _close(self) -> None:
        if self._first_piece:
            self._first_piece.cancel()
            await asyncio.gather(self._first_piece, return_exceptions=True)
        self._kept.drop(self)
        if self.tasks:
            await self._discard()

    async def _discard(self) -> None:
        await self.client.session.discard_soon([task.tracked for task in self.tasks])

    async def _send(self, inputs: Sequence[object], stream: bool = False) -> None:
        options = self._caller.confine({"stream": stream})
        outcomes = await sending.submit_all(self.client, inputs, options, None)
        self.tasks[:] = [outcome for outcome in outcomes if isinstance(outcome, AsyncTask)]
        for outcome in outcomes:
            if not isinstance(outcome, AsyncTask):
                raise outcome

    async def _wait_for_one_version(self, reruns: int = MAX_RERUNS) -> None:
        max_bytes, version = limits.MAX_ANSWER_BYTES, OneVersion()
        if not await self.wait_for(wait_for_all(self.tasks, max_bytes, until_failure=True)):
            message = (
                f"the outputs are over the limit of {max_bytes} bytes; send fewer texts at once"
            )
            raise ApiError(400, "answer_too_large", message)
        try:
            for task in self.tasks:
                version.check(result_fields(task))
            return
        except ModelVersionChanged as error:
            if not (reruns and (inputs := self._kept.of(self))):
                raise send_again(error) from None
        await self._discard()
        await self._send(inputs)
        await self._wait_for_one_version(reruns - 1)


async def _first_of(pieces: AsyncGenerator[Json, None]) -> Json | None:
    return await anext(pieces, None)
