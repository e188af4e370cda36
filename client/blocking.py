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
    """A handle on one task. `Queue.submit`, `submit_many` and `task` return it."""

    __slots__ = ()

    def result(self, timeout: float | None = None) -> Out:
        """Wait for the task to end, and return its output or raise its error.

        After `timeout` seconds this raises `TimeoutError`, and the task goes on.
        """
        if not self.tracked.result:
            block(self.session.wait(self.tracked, timeout))
        output: Out = self.tracked.output(self.session.convert)
        return output

    def stream(self, timeout: float | None = None) -> Generator[Any, None, None]:
        """Yield the chunks of a task that was sent with `stream=True`, from the first one.

        If the task fails, its error is raised after the last chunk. If the handler starts over
        after a chunk has been yielded, `StreamRestarted` is raised; call this again to read the new
        attempt. `timeout` is the longest wait for the next chunk, in seconds. After `TimeoutError`
        the task goes on.
        """
        with closing(ChunkReader(self.session, self.tracked, timeout=timeout)) as reading:
            while block(reading.fill()):
                yield reading.ready.popleft()
        self.tracked.output()

    def status(self) -> str:
        """Return `delayed`, `waiting` or `running`, or else how the task has ended.

        That is `ok`, `error`, `rejected`, `expired` or `cancelled`.
        """
        return block(self.session.status(self.tracked))

    def estimate(self) -> Estimate | None:
        """Return the task's place in the queue and expected wait, or None once it has started."""
        return block(self.session.estimate(self.tracked))

    def cancel(self) -> bool:
        """End the task as cancelled. Returns False if it had already ended in another way."""
        return block(self.session.cancel(self.tracked))

    def forget(self) -> bool:
        """Free the result, chunks and id of a task in Redis now. Returns False if it has not ended.

        This handle keeps the result. Sending the id again then runs a new task.
        """
        return block(self.session.forget(self.tracked))


class Job(JobHandle, Generic[Out]):
    """A handle on a job: a dataset that Redis keeps with its results, so that no client must stay.

    `Queue.submit_job` and `Queue.job` return it.
    """

    def status(self) -> JobStatus:
        """Return the job's state, and how many of its rows have succeeded and failed."""
        return block(self._jobs.info(self.id)).status

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Wait until the job is done or cancelled, and return its final status.

        After `timeout` seconds this raises `TimeoutError`, and the job goes on.
        """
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

        You can read them as often as you like. A failed row raises its error, or with
        `return_exceptions` yields it. `timeout` is the longest wait for the next output, in
        seconds. After `TimeoutError` the job goes on.
        """
        for results in JobResults(self.session, self.id, timeout=timeout):
            yield from outputs(results, return_exceptions, self.session.convert)

    def cancel(self) -> bool:
        """Cancel the rows that have not ended. Returns False if the job was done already."""
        return block(self._jobs.cancel(self.id)).status["state"] == "cancelled"

    def retry(self) -> int:
        """Run the failed rows again, once the job is done. Returns how many there are.

        Each new result takes the place of its row's error.
        """
        return block(retrying.retry(self.session, self.id))

    def delete(self) -> None:
        """Cancel the job, and free its results. Nothing happens if it is gone already."""
        block(self._jobs.delete(self.id))


class Queue(Generic[In, Out]):
    """A client that sends tasks to one queue and reads their results.

    It is thread-safe, survives `fork`, and connects on first use, so keep one for each queue. At
    the end of a `with` block it closes.
    """

    def __init__(
        self, name: str, url: str | None = None, *, output: type[Out] | None = None
    ) -> None:
        """`url` says where Redis is, and defaults to the setting `redis_url`.

        With `output`, each output is validated as that type, as a handler's input is.
        """
        self.session = Session(name, url, logs=True, output=output)

    def submit(self, input: In, **options: Unpack[TaskOptions]) -> Task[Out]:
        """Send one task, and return once Redis has it. Raises `TaskRejected` if it is refused.

        Besides the options of any task, it takes an `id` of your choice. Sending the same id and
        input again runs the task once.
        """
        return Task(self.session, block(self.session.submit(input, options)))

    def submit_many(self, inputs: Iterable[In], **options: Unpack[BulkOptions]) -> list[Task[Out]]:
        """Send many tasks in a few round trips, and return them in order.

        Every input that can be admitted is. If any is refused, this raises a `TaskRejected` whose
        `admitted` and `refused` tell which is which.
        """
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
        """Send the inputs as they are needed, and yield their outputs in order.

        At most `window` tasks are in flight, and fewer if their inputs pass 64 MiB. When the queue
        is full, it waits for room. Each result is freed once it has been yielded.

        A failed task raises its error, or with `return_exceptions` yields it. `timeout` is the
        longest wait for the next output, in seconds. `TimeoutError` and `ModelVersionChanged` are
        always raised. After an error, or if you stop early, what is in flight is cancelled.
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
        """Hand over a whole dataset as a job, and return once Redis has every row.

        Its priority is `low` by default. `result_ttl` keeps it for less than `job_ttl_s`.
        """
        check_inputs(inputs)
        upload = Upload(self.session, options)
        for value in inputs:
            if upload.add(value):
                block(upload.send())
        return self.job(block(upload.finish()))

    def job(self, job_id: str) -> Job[Out]:
        """Return a handle on anyone's job. An unknown id raises `TaskNotFound` when it is used."""
        return Job(self.session, job_id)

    def task(self, task_id: str) -> Task[Out]:
        """Return a handle on anyone's task. An unknown id raises `TaskNotFound` when it is used."""
        return Task(self.session, TrackedTask(encode_id(task_id)))

    def close(self) -> None:
        """End all waits and drop the connections. Submitted tasks go on; later submits raise."""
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
