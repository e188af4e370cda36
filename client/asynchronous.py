"""The client for asyncio. Round trips to Redis run in threads; waiting for a result takes none."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Mapping,
)
from contextlib import aclosing, closing, suppress
from functools import partial
from typing import Any, Self, Unpack

from ..base.options import BulkOptions, JobOptions, TaskOptions
from ..broker.estimates import Estimate
from ..broker.jobs import JobStatus
from .encoding import check_inputs, encode_id, options_or_refusal
from .handles import JobHandle, TaskHandle, all_admitted
from .jobs import retrying
from .jobs.reading import JobEnd, JobResults, outputs
from .jobs.upload import Upload
from .results import Waiter
from .session import Session
from .streaming import START, ChunkReader, Place
from .tracked import TrackedTask
from .waiting import TimedOut
from .waking import end, one_shot, waker
from .window import Window

Inputs = Iterable[object] | AsyncIterable[object]


class AsyncTask(TaskHandle):
    """One submitted task. Its methods are those of `Task`, to be awaited."""

    __slots__ = ()

    async def result(self, timeout: float | None = None) -> Any:
        await _wait(self._session, self._tracked, timeout)
        return self._tracked.output()

    async def stream(self, timeout: float | None = None) -> AsyncGenerator[Any, None]:
        async with aclosing(self._chunks(START, _fetch, timeout)) as chunks:
            async for chunk, _ in chunks:
                yield chunk
        self._tracked.output()

    async def _chunks(
        self,
        after: Place,
        fetch: Callable[[ChunkReader], Awaitable[None]],
        timeout: float | None = None,
    ) -> AsyncGenerator[tuple[Any, Place], None]:
        pushed = asyncio.Event()
        reading = ChunkReader(self._session, self._tracked, waker(pushed.set), after, timeout)
        with closing(reading):
            while reading.ready or not reading.ended:
                if reading.ready:
                    yield reading.ready.popleft(), reading.place
                elif reading.must_fetch or not await _is_set(pushed, reading.wait_s):
                    await fetch(reading)
                else:
                    pushed.clear()
                    reading.take_pushed()

    async def status(self) -> str:
        return await asyncio.to_thread(self._session.status, self._tracked)

    async def estimate(self) -> Estimate | None:
        return await asyncio.to_thread(self._session.estimate, self._tracked)

    async def cancel(self) -> bool:
        return await asyncio.to_thread(self._session.cancel, self._tracked)

    async def forget(self) -> bool:
        return await asyncio.to_thread(self._session.forget, self._tracked)


class AsyncJob(JobHandle):
    """One submitted job. Its methods are those of `Job`, for `await` and `async for`."""

    async def status(self) -> JobStatus:
        return (await asyncio.to_thread(self._jobs.info, self.id)).status

    async def wait(self, timeout: float | None = None) -> JobStatus:
        end = JobEnd(self._session, self.id, timeout)
        while not (status := await asyncio.to_thread(end.look)):  # noqa: ASYNC110
            await asyncio.sleep(end.pause_s)
        return status

    async def results(
        self, return_exceptions: bool = False, timeout: float | None = None
    ) -> AsyncGenerator[Any, None]:
        reading = JobResults(self._session, self.id, timeout=timeout)
        while reading.has_more:
            await asyncio.sleep(reading.pause_s)
            for output in outputs(await asyncio.to_thread(reading.fetch), return_exceptions):
                yield output

    async def cancel(self) -> bool:
        info = await asyncio.to_thread(self._jobs.cancel, self.id)
        return info.status["state"] == "cancelled"

    async def retry(self) -> int:
        return await asyncio.to_thread(retrying.retry, self._session, self.id)

    async def delete(self) -> None:
        await asyncio.to_thread(self._jobs.delete, self.id)


class AsyncQueue:
    """A producer for one queue, with the methods of `Queue`. Many event loops may share one."""

    def __init__(self, name: str, url: str | None = None) -> None:
        self._session = Session(name, url, logs=True)

    async def submit(self, input: object, **options: Unpack[TaskOptions]) -> AsyncTask:
        return await submit(self._session, input, options)

    async def submit_many(self, inputs: Inputs, **options: Unpack[BulkOptions]) -> list[AsyncTask]:
        check_inputs(inputs)
        checked = options_or_refusal(options)
        values = [value async for value in _each(inputs)]
        outcomes = await asyncio.to_thread(self._session.submit_all, values, checked)
        return all_admitted(outcomes, partial(AsyncTask, self._session))

    def map(
        self,
        inputs: Inputs,
        window: int = 1024,
        *,
        return_exceptions: bool = False,
        timeout: float | None = None,
        **options: Unpack[BulkOptions],
    ) -> AsyncGenerator[Any, None]:
        check_inputs(inputs)
        state = Window(self._session, window, options, return_exceptions, timeout)
        return self._map(_each(inputs), state)

    async def _map(
        self, inputs: AsyncIterator[object], window: Window
    ) -> AsyncGenerator[Any, None]:
        try:
            while window:
                if window.room:
                    await window.read_async(inputs)
                if window.must_send:
                    await asyncio.sleep(await _send(window))
                elif task := window.awaited():
                    await _wait(self._session, task, window.left_s, window.timed_out)
                for output in window.take():
                    yield output
        finally:
            await asyncio.to_thread(window.close)

    async def submit_job(self, inputs: Inputs, **options: Unpack[JobOptions]) -> AsyncJob:
        check_inputs(inputs)
        upload = Upload(self._session, options)
        async for value in _each(inputs):
            if upload.add(value):
                await asyncio.to_thread(upload.send)
        return self.job(await asyncio.to_thread(upload.finish))

    def job(self, job_id: str) -> AsyncJob:
        return AsyncJob(self._session, job_id)

    def task(self, task_id: str) -> AsyncTask:
        return AsyncTask(self._session, TrackedTask(encode_id(task_id)))

    async def close(self) -> None:
        self._session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def submit(
    session: Session, value: object, options: Mapping[str, object], fresh_id: bytes = b""
) -> AsyncTask:
    if session.must_drain(options.get("id")):
        await asyncio.to_thread(session.drain)
    sent, wake = one_shot()
    task, submission = session.submit(value, options, wake, may_block=False, fresh_id=fresh_id)
    await sent
    if submission.error:
        raise submission.error
    return AsyncTask(session, task)


async def _fetch(reading: ChunkReader) -> None:
    await asyncio.to_thread(reading.fetch)


async def _each(inputs: Inputs) -> AsyncIterator[object]:
    if isinstance(inputs, AsyncIterable):
        async for value in inputs:
            yield value
    else:
        for value in inputs:
            yield value


async def _send(window: Window) -> float:
    """If we are cancelled, let the thread finish first: it is still changing the window."""
    sending = asyncio.ensure_future(asyncio.to_thread(window.send))
    try:
        return await asyncio.shield(sending)
    except asyncio.CancelledError:
        await asyncio.gather(sending, return_exceptions=True)
        raise


async def _is_set(event: asyncio.Event, timeout: float | None) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
    return event.is_set()


async def _wait(
    session: Session, task: TrackedTask, timeout: float | None, timed_out: TimedOut | None = None
) -> None:
    if task.result:
        return
    arrived, wake = one_shot()
    reader, waiter = session.reader, Waiter(wake)
    if not reader.add_waiter(task, waiter):
        return
    timer = None if timeout is None else arrived.get_loop().call_later(timeout, end, arrived)
    try:
        if session.must_follow(task):
            await asyncio.to_thread(session.follow, task)
        if not task.result:
            await arrived
    finally:
        reader.remove_waiter(task, waiter)
        if timer:
            timer.cancel()
    if waiter.error and not task.result:
        raise waiter.error
    if not task.result:
        raise await asyncio.to_thread(timed_out or session.timed_out, task, timeout)
