"""The client for threads."""

import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, Generic, Literal, Self, Unpack, overload

from ..base.errors import JitneyError
from ..base.options import BulkOptions, JobOptions, TaskOptions
from ..broker.estimates import Estimate
from ..broker.jobs import JobStatus
from .core.encoding import check_inputs, encode_id, options_or_refusal
from .core.session import Session
from .core.tracked import TrackedTask
from .drivers import block
from .handles import In, JobHandle, Out, TaskHandle, all_admitted
from .jobs import retrying
from .jobs.reading import JobResults, outputs, wait_for_end
from .jobs.upload import Upload
from .streaming import ChunkReader
from .window import RunsWindow, Window


class Task(TaskHandle, Generic[Out]):
    """One submitted task."""

    __slots__ = ()

    def result(self, timeout: float | None = None) -> Out:
        """Wait for the output, or raise the task's error. After TimeoutError the task goes on."""
        if not self.tracked.result:
            block(self.session.wait(self.tracked, timeout))
        output: Out = self.tracked.output(self.session.convert)
        return output

    def stream(self, timeout: float | None = None) -> Generator[Any, None, None]:
        """Yield the task's chunks, from the first, and raise its error if it ends in one.

        `timeout` is the longest wait for the next chunk. After TimeoutError the task goes on.
        """
        with closing(ChunkReader(self.session, self.tracked, timeout=timeout)) as reading:
            while block(reading.fill()):
                yield reading.ready.popleft()
        self.tracked.output()

    def status(self) -> str:
        """delayed, waiting, running, ok, error, rejected, expired or cancelled."""
        return block(self.session.status(self.tracked))

    def estimate(self) -> Estimate | None:
        """How many tasks will start first, and the seconds until this does. None once it has."""
        return block(self.session.estimate(self.tracked))

    def cancel(self) -> bool:
        """End the task as cancelled. Returns False if it had already ended in another way."""
        return block(self.session.cancel(self.tracked))

    def forget(self) -> bool:
        """Free an ended task's result and id in Redis now. Returns False if it has not ended."""
        return block(self.session.forget(self.tracked))


class Job(JobHandle, Generic[Out]):
    """Many inputs that Redis keeps, with their results, so that no client has to stay."""

    def status(self) -> JobStatus:
        """Its id, state, total, ok, failed and eta_s, and `error` if jitney has stopped it."""
        return block(self._jobs.info(self.id)).status

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Wait until it is done or cancelled. After TimeoutError the job goes on."""
        return block(wait_for_end(self.session, self.id, timeout))

    @overload
    def results(
        self, return_exceptions: Literal[False] = False, timeout: float | None = None
    ) -> Generator[Out, None, None]: ...

    @overload
    def results(
        self, return_exceptions: bool, timeout: float | None = None
    ) -> Generator[Out | JitneyError, None, None]: ...

    def results(
        self, return_exceptions: bool = False, timeout: float | None = None
    ) -> Generator[Any, None, None]:
        """Yield the outputs in order, from the first, and wait for rows that have not ended.

        `timeout` is the longest wait for the next output. After TimeoutError the job goes on.
        """
        for results in JobResults(self.session, self.id, timeout=timeout):
            yield from outputs(results, return_exceptions, self.session.convert)

    def cancel(self) -> bool:
        """Cancel the rows that have not ended. Returns False if the job was done already."""
        return block(self._jobs.cancel(self.id)).status["state"] == "cancelled"

    def retry(self) -> int:
        """Run the failed rows of a job that is done again, in their places. Returns how many."""
        return block(retrying.retry(self.session, self.id))

    def delete(self) -> None:
        """Cancel it, and free its results. Nothing happens if it is gone already."""
        block(self._jobs.delete(self.id))


class Queue(Generic[In, Out]):
    """A producer for one queue. It is thread-safe, survives fork, and connects on first use."""

    def __init__(
        self, name: str, url: str | None = None, *, output: type[Out] | None = None
    ) -> None:
        """With `output`, each output is validated as that type, as a handler's input is."""
        self.session = Session(name, url, logs=True, output=output)

    def submit(self, input: In, **options: Unpack[TaskOptions]) -> Task[Out]:
        """Send one task, and return once Redis has it."""
        return Task(self.session, block(self.session.submit(input, options)))

    def submit_many(self, inputs: Iterable[In], **options: Unpack[BulkOptions]) -> list[Task[Out]]:
        """Send many tasks together. A TaskRejected tells which were admitted all the same."""
        check_inputs(inputs)
        checked = options_or_refusal(options)
        outcomes = block(self.session.submit_all(list(inputs), checked))
        return all_admitted(outcomes, partial(Task, self.session))

    @overload
    def map(
        self,
        inputs: Iterable[In],
        window: int = 1024,
        *,
        return_exceptions: Literal[False] = False,
        timeout: float | None = None,
        **options: Unpack[BulkOptions],
    ) -> Generator[Out, None, None]: ...

    @overload
    def map(
        self,
        inputs: Iterable[In],
        window: int = 1024,
        *,
        return_exceptions: bool,
        timeout: float | None = None,
        **options: Unpack[BulkOptions],
    ) -> Generator[Out | JitneyError, None, None]: ...

    def map(
        self,
        inputs: Iterable[In],
        window: int = 1024,
        *,
        return_exceptions: bool = False,
        timeout: float | None = None,
        **options: Unpack[BulkOptions],
    ) -> Generator[Any, None, None]:
        """Yield the outputs in order, with at most `window` tasks in flight.

        `timeout` is the longest wait for the next output. TimeoutError cancels what is in flight.
        So does ModelVersionChanged, which `return_exceptions` does not hold back.
        """
        check_inputs(inputs)
        state = Window(self.session, window, options, return_exceptions, timeout)
        return self._map(iter(inputs), state)

    def _map(self, inputs: Iterator[object], window: Window) -> Generator[Any, None, None]:
        try:
            while window:
                if window.room:
                    window.read(inputs)
                if window.must_send:
                    if pause_s := block(window.send()):
                        time.sleep(pause_s)
                else:
                    block(window.wait())
                yield from window.take()
        finally:
            block(window.close())

    def submit_job(self, inputs: Iterable[In], **options: Unpack[JobOptions]) -> Job[Out]:
        """Hand over all the inputs, and return once Redis has them. Priority is low by default."""
        check_inputs(inputs)
        upload = Upload(self.session, options)
        for value in inputs:
            if upload.add(value):
                block(upload.send())
        return self.job(block(upload.finish()))

    def job(self, job_id: str) -> Job[Out]:
        """A handle on a job that anyone submitted. An unknown id raises when it is used."""
        return Job(self.session, job_id)

    def task(self, task_id: str) -> Task[Out]:
        """A handle on a task that anyone submitted. An unknown id raises when it is used."""
        return Task(self.session, TrackedTask(encode_id(task_id)))

    def close(self) -> None:
        """End all waits and drop the connections. Submitted tasks go on."""
        self.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def map_in_runs(
    queue: Queue, inputs: Iterator[object], window: int, options: BulkOptions
) -> Generator[tuple[list[object], Mapping[str, str]], None, None]:
    """For `jitney map`: lists of outputs and errors, with the fields that their results share."""
    return queue._map(inputs, RunsWindow(queue.session, window, options, return_exceptions=True))
