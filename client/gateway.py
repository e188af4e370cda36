"""The client that the HTTP gateway uses. It is not public."""

import asyncio
import secrets
import time
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ..base.errors import BrokerUnavailable, TaskRejected
from ..broker.entries import new_names
from ..broker.estimates import Estimate
from ..broker.redis.calls import MAX_TASKS
from ..broker.redis.errors import RedisRefuses
from ..config import ClientSettings
from .asynchronous import AsyncTask, _wait, submit
from .encoding import encode_id, options_or_refusal
from .jobs.control import Jobs
from .jobs.reading import JobResults, RowResult
from .jobs.upload import Upload
from .session import Session
from .streaming import ChunkReader, Place
from .tracked import TrackedTask

_RECONNECT_S = 2.0
_WEIGH_EVERY_S = 0.1


class GatewayClient:
    """A client of one queue that acts for many callers.

    Unlike AsyncQueue, it names tasks as it is told, joins a stream midway, and never holds one of
    the loop's threads for the length of an outage.
    """

    def __init__(self, name: str, settings: ClientSettings) -> None:
        self._session = Session(name, settings)
        self.jobs = Jobs(self._session)
        self._outage_s = settings.redis_outage_s
        self._look_up_locks = weakref.WeakValueDictionary[bytes, asyncio.Lock]()

    async def submit(self, value: object, options: Mapping[str, object]) -> AsyncTask:
        if isinstance(value, TaskRejected):
            raise value
        return await submit(self._session, value, options)

    async def submit_all(
        self,
        values: Sequence[object],
        options: Mapping[str, object],
        id_prefix: str,
        as_rows: bool = False,
    ) -> list[AsyncTask | TaskRejected]:
        """A task or a refusal for each value. The ids tell nothing of other calls.

        If Redis fails midway, the tasks that it may have taken are returned, and the rest refused.
        A value that is a refusal already stands as it is. Rows are tasks whose ids no caller sees.
        """
        sendable = [value for value in values if not isinstance(value, TaskRejected)]
        sent = iter(await self._send(sendable, options, id_prefix, as_rows))
        return [value if isinstance(value, TaskRejected) else next(sent) for value in values]

    async def _send(
        self, values: Sequence[object], options: Mapping[str, object], id_prefix: str, as_rows: bool
    ) -> list[AsyncTask | TaskRejected]:
        fresh_id = encode_id(id_prefix + secrets.token_hex(12))
        checked = options_or_refusal(options)
        if len(values) == 1:  # It can share its entry with those of other callers.
            try:
                return [await submit(self._session, values[0], options, fresh_id)]
            except TaskRejected as refusal:
                return [refusal]
        send = partial(self._session.submit_all, keep_part=True, shows_ids=not as_rows)
        outcomes = await asyncio.to_thread(send, values, checked, new_names(id_prefix))
        return [t if isinstance(t, TaskRejected) else AsyncTask(self._session, t) for t in outcomes]

    def task(self, task_id: str) -> AsyncTask:
        return AsyncTask(self._session, TrackedTask(encode_id(task_id)))

    def begin_job(self, options: Mapping[str, object], metadata: bytes) -> Upload:
        return Upload(self._session, options, metadata)

    def job_results(self, job_id: str) -> JobResults:
        """For a job that has ended."""
        return JobResults(self._session, job_id, wait=False, with_kept=True, patient=False)

    def ended_task(self, row: RowResult) -> AsyncTask:
        """A job's row as a task, for its `details` and for `output`."""
        tracked = TrackedTask(b"")
        tracked.result = row.fields, row.output
        return AsyncTask(self._session, tracked)

    async def wait(
        self, tasks: Sequence[AsyncTask], most_bytes: int = 0, until_failure: bool = False
    ) -> bool:
        """Wait until all have ended. Returns False as soon as several outputs exceed the limit.

        With `until_failure`, the first task that does not succeed raises its error.
        """

        async def each() -> None:
            for task in tasks:
                await _wait(self._session, task._tracked, None)
                result = task._tracked.result
                if until_failure and result and result[0]["status"] != "ok":
                    output(task)

        if len(tasks) == 1:
            await each()
            return True
        waiting = asyncio.create_task(each())
        try:
            while output_bytes(tasks) <= most_bytes:
                if waiting.done():
                    waiting.result()
                    return True
                await asyncio.wait([waiting], timeout=_WEIGH_EVERY_S)
            return False
        finally:
            waiting.cancel()
            await asyncio.gather(waiting, return_exceptions=True)

    async def statuses(self, tasks: Sequence[AsyncTask], most_bytes: int) -> list[str | None]:
        """After a final status, `result` does not wait.

        None stands for a task that is gone, or that comes after `most_bytes` of outputs.
        """
        statuses: list[str | None] = []
        count = 1  # A look-up brings outputs, so the first tell how many to ask for next.
        while most_bytes > 0 and (page := tasks[len(statuses) : len(statuses) + count]):
            tracked = [task._tracked for task in page]
            if all(one.result for one in tracked):
                statuses += self._session.statuses(tracked)  # It makes no round trip.
            else:
                statuses += await asyncio.to_thread(self._session.statuses, tracked)
            most_bytes -= (weight := output_bytes(page))
            count = max(1, min(MAX_TASKS, most_bytes * count // (weight + 1)))
        return statuses + [None] * (len(tasks) - len(statuses))

    async def estimate(self, task: AsyncTask) -> Estimate | None:
        """For a task whose status the caller has just asked for, which spares a round trip."""
        return await asyncio.to_thread(self._session.estimate_admitted, task._tracked)

    async def check(self, task: AsyncTask) -> None:
        """Raise TaskNotFound if there is no such task, and keep nothing of its result."""
        await self._look_without_output(task, self.task(task.id).status)

    def chunks(self, task: AsyncTask, after: Place) -> AsyncGenerator[tuple[Any, Place], None]:
        """Each later chunk, with the place after it, until the task ends in any way."""
        own = self.task(task.id)
        return own._chunks(after, partial(self._fetch, own))

    async def discard(self, tasks: Sequence[AsyncTask]) -> None:
        """Cancel those that have not ended, and free the results of all."""
        await asyncio.to_thread(self._session.discard, [task._tracked for task in tasks])

    def close(self) -> None:
        self._session.close()

    async def _fetch(self, task: AsyncTask, reading: ChunkReader) -> None:
        give_up_at = time.monotonic() + self._outage_s
        while True:
            try:
                return await self._look_without_output(
                    task, partial(asyncio.to_thread, reading.fetch, False)
                )
            except BrokerUnavailable as error:
                if isinstance(error, RedisRefuses) or time.monotonic() > give_up_at:
                    raise
            await asyncio.sleep(_RECONNECT_S)

    async def _look_without_output(
        self, task: AsyncTask, look: Callable[[], Awaitable[object]]
    ) -> None:
        """Any look at an ended task brings its output. Its readers take turns, and drop that."""
        async with self._look_up_locks.setdefault(task._tracked.id, asyncio.Lock()):
            await look()
            drop_output(task)


def output(task: AsyncTask) -> Any:
    """What `result` gives for a task that is known to have ended. Any thread may call it."""
    return task._tracked.output()


def result_fields(task: AsyncTask) -> dict[str, str]:
    """Those of a task that is known to have ended."""
    assert task._tracked.result
    return task._tracked.result[0]


def output_bytes(tasks: Sequence[AsyncTask]) -> int:
    return sum(len(result[1]) for task in tasks if (result := task._tracked.result))


def drop_output(task: AsyncTask) -> None:
    """Free the output of a task that has ended, and keep its details."""
    if result := task._tracked.result:
        task._tracked.result = result[0], b""
