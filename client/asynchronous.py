"""The client for asyncio. It runs on redis.asyncio, in whichever event loop calls it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable
from contextlib import closing
from functools import partial
from typing import Any, Generic, Literal, Self, Unpack, overload

from ..base.errors import JitneyError
from ..base.options import BulkOptions, JobOptions, TaskOptions
from ..broker.estimates import Estimate
from ..broker.jobs import JobStatus
from ..config import ClientSettings
from .core.encoding import check_inputs, encode_id, options_or_refusal
from .core.session import Session
from .core.tracked import TrackedTask
from .drivers.loops import LoopDriver
from .handles import In, JobHandle, Out, T, TaskHandle, all_admitted
from .jobs import retrying
from .jobs.reading import JobResults, outputs, wait_for_end
from .jobs.upload import Upload
from .streaming import ChunkReader
from .window import Window

Inputs = Iterable[T] | AsyncIterable[T]


class AsyncTask(TaskHandle, Generic[Out]):
    """A `Task` for asyncio. Await its methods, and read `stream` with `async for`."""

    __slots__ = ()

    async def result(self, timeout: float | None = None) -> Out:
        await self.session.wait(self.tracked, timeout)
        output: Out = self.tracked.output(self.session.convert)
        return output

    async def stream(self, timeout: float | None = None) -> AsyncGenerator[Any, None]:
        with closing(ChunkReader(self.session, self.tracked, timeout=timeout)) as reading:
            while await reading.fill():
                yield reading.ready.popleft()
        self.tracked.output()

    async def status(self) -> str:
        return await self.session.status(self.tracked)

    async def estimate(self) -> Estimate | None:
        return await self.session.estimate(self.tracked)

    async def cancel(self) -> bool:
        return await self.session.cancel(self.tracked)

    async def forget(self) -> bool:
        return await self.session.forget(self.tracked)


class AsyncJob(JobHandle, Generic[Out]):
    """A `Job` for asyncio. Await its methods, and read `results` with `async for`."""

    async def status(self) -> JobStatus:
        return (await self._jobs.info(self.id)).status

    async def wait(self, timeout: float | None = None) -> JobStatus:
        return await wait_for_end(self.session, self.id, timeout)

    @overload
    def results(
        self, return_exceptions: Literal[False] = False, timeout: float | None = None
    ) -> AsyncGenerator[Out, None]: ...

    @overload
    def results(
        self, return_exceptions: bool, timeout: float | None = None
    ) -> AsyncGenerator[Out | JitneyError, None]: ...

    async def results(
        self, return_exceptions: bool = False, timeout: float | None = None
    ) -> AsyncGenerator[Any, None]:
        reading = JobResults(self.session, self.id, timeout=timeout)
        while reading.has_more:
            for output in outputs(await reading.fetch(), return_exceptions, self.session.convert):
                yield output

    async def cancel(self) -> bool:
        info = await self._jobs.cancel(self.id)
        return info.status["state"] == "cancelled"

    async def retry(self) -> int:
        return await retrying.retry(self.session, self.id)

    async def delete(self) -> None:
        await self._jobs.delete(self.id)


class AsyncQueue(Generic[In, Out]):
    """A `Queue` for asyncio, with the same methods. Several event loops may share one.

    Await each method but `task` and `job`, read `map` with `async for`, and close it with `async
    with`. `map`, `submit_many` and `submit_job` also take async iterables.
    """

    def __init__(
        self, name: str, url: str | ClientSettings | None = None, *, output: type[Out] | None = None
    ) -> None:
        self.session = Session(name, url, logs=True, new_driver=LoopDriver, output=output)

    async def submit(self, input: In, **options: Unpack[TaskOptions]) -> AsyncTask[Out]:
        return AsyncTask(self.session, await self.session.submit(input, options))

    async def submit_many(
        self, inputs: Inputs[In], **options: Unpack[BulkOptions]
    ) -> list[AsyncTask[Out]]:
        check_inputs(inputs)
        checked = options_or_refusal(options)
        values = [value async for value in _each(inputs)]
        outcomes = await self.session.submit_all(values, checked)
        return all_admitted(outcomes, partial(AsyncTask, self.session))

    @overload
    def map(
        self,
        inputs: Inputs[In],
        window: int = 1024,
        *,
        return_exceptions: Literal[False] = False,
        timeout: float | None = None,
        **options: Unpack[BulkOptions],
    ) -> AsyncGenerator[Out, None]: ...

    @overload
    def map(
        self,
        inputs: Inputs[In],
        window: int = 1024,
        *,
        return_exceptions: bool,
        timeout: float | None = None,
        **options: Unpack[BulkOptions],
    ) -> AsyncGenerator[Out | JitneyError, None]: ...

    def map(
        self,
        inputs: Inputs[In],
        window: int = 1024,
        *,
        return_exceptions: bool = False,
        timeout: float | None = None,
        **options: Unpack[BulkOptions],
    ) -> AsyncGenerator[Any, None]:
        check_inputs(inputs)
        state = Window(self.session, window, options, return_exceptions, timeout)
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
                else:
                    await window.wait()
                for output in window.take():
                    yield output
        finally:
            await window.close()

    async def submit_job(self, inputs: Inputs[In], **options: Unpack[JobOptions]) -> AsyncJob[Out]:
        check_inputs(inputs)
        upload = Upload(self.session, options)
        async for value in _each(inputs):
            if upload.add(value):
                await upload.send()
        return self.job(await upload.finish())

    def job(self, job_id: str) -> AsyncJob[Out]:
        return AsyncJob(self.session, job_id)

    def task(self, task_id: str) -> AsyncTask[Out]:
        return AsyncTask(self.session, TrackedTask(encode_id(task_id)))

    async def close(self) -> None:
        self.session.close()
        assert isinstance(self.session.driver, LoopDriver)
        await self.session.driver.wait_closed()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _each(inputs: Inputs[object]) -> AsyncIterator[object]:
    if isinstance(inputs, AsyncIterable):
        async for value in inputs:
            yield value
    else:
        for value in inputs:
            yield value


async def _send(window: Window) -> float:
    """If we are cancelled, finish first, or the tasks that were just sent would run on unseen."""
    sending = asyncio.ensure_future(window.send())
    try:
        return await asyncio.shield(sending)
    except asyncio.CancelledError:
        await asyncio.gather(sending, return_exceptions=True)
        raise
