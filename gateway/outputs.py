"""Reads the results of a request's tasks, and keeps the memory that their outputs take bounded."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from ..broker.redis.calls import MAX_TASKS
from ..client import AsyncTask
from ..client.core.tracked import TrackedTask
from ..client.streaming import ChunkReader, Place

_WEIGH_EVERY_S = 0.1
_LOOKS = weakref.WeakValueDictionary[tuple[str, bytes], asyncio.Lock]()
"""By queue and id, the lock of those who look at a task without wanting its output."""


def output(task: AsyncTask) -> Any:
    """The output of a task that has ended, or its error raised. Any thread may call this."""
    return task.tracked.output()


def result_fields(task: AsyncTask) -> dict[str, str]:
    """The result fields, such as `status`, of a task that has ended."""
    assert task.tracked.result
    return task.tracked.result[0]


def output_bytes(tasks: Sequence[AsyncTask]) -> int:
    return sum(len(result[1]) for task in tasks if (result := task.tracked.result))


def drop_output(task: AsyncTask) -> None:
    """Free the output of a task that has ended, and keep its details."""
    if result := task.tracked.result:
        task.tracked.result = result[0], b""


async def wait_for_all(
    tasks: Sequence[AsyncTask], max_bytes: int = 0, until_failure: bool = False
) -> bool:
    """Wait until all tasks have ended, and return True.

    With several tasks, it returns False as soon as their outputs together exceed `max_bytes`. With
    `until_failure`, the first task that does not succeed raises its error.
    """
    if len(tasks) == 1:
        await _wait_for_each(tasks, until_failure)
        return True
    waiting = asyncio.create_task(_wait_for_each(tasks, until_failure))
    try:
        while output_bytes(tasks) <= max_bytes:
            if waiting.done():
                waiting.result()
                return True
            await asyncio.wait([waiting], timeout=_WEIGH_EVERY_S)
        return False
    finally:
        waiting.cancel()
        await asyncio.gather(waiting, return_exceptions=True)


async def statuses_of(tasks: Sequence[AsyncTask], max_bytes: int) -> list[str | None]:
    """Look up each task's status. A task that has ended also gets its result.

    The status is None for a task that is gone, and for those that are not looked up because the
    outputs so far have reached `max_bytes`.
    """
    if len(tasks) == 1 and (result := tasks[0].tracked.result):
        return [result[0]["status"]]
    statuses: list[str | None] = []
    count = 1  # A look-up brings outputs, so the first tell how many to ask for next.
    while max_bytes > 0 and (page := tasks[len(statuses) : len(statuses) + count]):
        statuses += await page[0].session.statuses([task.tracked for task in page])
        max_bytes -= (weight := output_bytes(page))
        count = max(1, min(MAX_TASKS, max_bytes * count // (weight + 1)))
    return statuses + [None] * (len(tasks) - len(statuses))


async def check_exists(task: AsyncTask) -> None:
    """Raise TaskNotFound if there is no such task, and keep nothing of its result."""
    await _look_without_output(task, _twin(task).status)


async def chunks_of(task: AsyncTask, after: Place) -> AsyncGenerator[tuple[Any, Place], None]:
    """Each later chunk, with the place after it, until the task ends in any way."""
    own = _twin(task)
    with closing(ChunkReader(own.session, own.tracked, after)) as reading:
        fetch = partial(_look_without_output, own, reading.fetch)
        while await reading.fill(fetch):
            yield reading.ready.popleft(), reading.place


async def _wait_for_each(tasks: Sequence[AsyncTask], until_failure: bool) -> None:
    for task in tasks:
        await task.session.wait(task.tracked)
        if until_failure and result_fields(task)["status"] != "ok":
            output(task)


def _twin(task: AsyncTask) -> AsyncTask:
    """Another handle on the task, which has no result yet."""
    return AsyncTask(task.session, TrackedTask(task.tracked.id))


async def _look_without_output(task: AsyncTask, look: Callable[[], Awaitable[object]]) -> None:
    """Run `look`, and drop the output that it fetches if the task has ended.

    Readers of one task take turns, so that only one copy of its output is in memory at a time.
    """
    async with _LOOKS.setdefault((task.session.keys.queue, task.tracked.id), asyncio.Lock()):
        await look()
        drop_output(task)
