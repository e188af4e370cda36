"""The client for threads."""

import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, Self, Unpack

from ..base.options import BulkOptions, JobOptions, TaskOptions
from ..broker.estimates import Estimate
from ..broker.jobs import JobStatus
from .encoding import check_inputs, encode_id, options_or_refusal
from .handles import JobHandle, TaskHandle, all_admitted
from .jobs.reading import JobEnd, JobResults, outputs
from .jobs.upload import Upload
from .results import Waiter
from .session import Session
from .streaming import ChunkReader
from .tracked import TrackedTask
from .waiting import TimedOut
from .window import RunsWindow, Window


class Task(TaskHandle):
    """One submitted task."""

    __slots__ = ()

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the output, or raise the task's error. After TimeoutError the task goes on."""
        _wait(self._session, self._tracked, timeout)
        return self._tracked.output()

    def stream(self, timeout: float | None = None) -> Generator[Any, None, None]:
        """Yield the task's chunks, from the first, and raise its error if it ends in one.

        `timeout` is the longest wait for the next chunk. After TimeoutError the task goes on.
        """
        pushed = threading.Event()
        reading = ChunkReader(self._session, self._tracked, pushed.set, timeout=timeout)
        with closing(reading):
            while reading.ready or not reading.ended:
                if reading.ready:
                    yield reading.ready.popleft()
                elif reading.must_fetch or not pushed.wait(reading.wait_s):
                    reading.fetch()
                else:
                    pushed.clear()
                    reading.take_pushed()
        self._tracked.output()

    def status(self) -> str:
        """delayed, waiting, running, ok, error, rejected, expired or cancelled."""
        return self._session.status(self._tracked)

    def estimate(self) -> Estimate | None:
        """How many tasks will start first, and the seconds until this does. None once it has."""
        return self._session.estimate(self._tracked)

    def cancel(self) -> bool:
        """End the task as cancelled. Returns False if it had already ended in another way."""
        return self._session.cancel(self._tracked)

    def forget(self) -> bool:
        """Free an ended task's result and id in Redis now. Returns False if it has not ended."""
        return self._session.forget(self._tracked)


class Job(JobHandle):
    """Many inputs that Redis keeps, with their results, so that no client has to stay."""

    def status(self) -> JobStatus:
        """Its id, state, total, ok, failed and eta_s, and `error` if jitney has stopped it."""
        return self._jobs.info(self.id).status

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Wait until it is done or cancelled. After TimeoutError the job goes on."""
        end = JobEnd(self._session, self.id, timeout)
        while not (status := end.look()):
            time.sleep(end.pause_s)
        return status

    def results(
        self, return_exceptions: bool = False, timeout: float | None = None
    ) -> Generator[Any, None, None]:
        """Yield the outputs in order, from the first, and wait for rows that have not ended.

        `timeout` is the longest wait for the next output. After TimeoutError the job goes on.
        """
        for results in JobResults(self._session, self.id, timeout=timeout):
            yield from outputs(results, return_exceptions)

    def cancel(self) -> bool:
        """Cancel the rows that have not ended. Returns False if the job was done already."""
        return self._jobs.cancel(self.id).status["state"] == "cancelled"

    def delete(self) -> None:
        """Cancel it, and free its results. Nothing happens if it is gone already."""
        self._jobs.delete(self.id)


class Queue:
    """A producer for one queue. It is thread-safe, survives fork, and connects on first use."""

    def __init__(self, name: str, url: str | None = None) -> None:
        self._session = Session(name, url, logs=True)

    def submit(self, input: object, **options: Unpack[TaskOptions]) -> Task:
        """Send one task, and return once Redis has it."""
        if self._session.must_drain(options.get("id")):
            self._session.drain()
        sent = threading.Lock()
        sent.acquire()
        task, submission = self._session.submit(input, options, sent.release, may_block=True)
        sent.acquire()
        if submission.error:
            raise submission.error
        return Task(self._session, task)

    def submit_many(self, inputs: Iterable[object], **options: Unpack[BulkOptions]) -> list[Task]:
        """Send many tasks together. A TaskRejected tells which were admitted all the same."""
        check_inputs(inputs)
        checked = options_or_refusal(options)
        outcomes = self._session.submit_all(list(inputs), checked)
        return all_admitted(outcomes, partial(Task, self._session))

    def map(
        self,
        inputs: Iterable[object],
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
        state = Window(self._session, window, options, return_exceptions, timeout)
        return self._map(iter(inputs), state)

    def _map(self, inputs: Iterator[object], window: Window) -> Generator[Any, None, None]:
        try:
            while window:
                if window.room:
                    window.read(inputs)
                if window.must_send:
                    if pause_s := window.send():
                        time.sleep(pause_s)
                elif task := window.awaited():
                    _wait(self._session, task, window.left_s, window.timed_out)
                yield from window.take()
        finally:
            window.close()

    def submit_job(self, inputs: Iterable[object], **options: Unpack[JobOptions]) -> Job:
        """Hand over all the inputs, and return once Redis has them. Priority is low by default."""
        check_inputs(inputs)
        upload = Upload(self._session, options)
        for value in inputs:
            if upload.add(value):
                upload.send()
        return self.job(upload.finish())

    def job(self, job_id: str) -> Job:
        """A handle on a job that anyone submitted. An unknown id raises when it is used."""
        return Job(self._session, job_id)

    def task(self, task_id: str) -> Task:
        """A handle on a task that anyone submitted. An unknown id raises when it is used."""
        return Task(self._session, TrackedTask(encode_id(task_id)))

    def close(self) -> None:
        """End all waits and drop the connections. Submitted tasks go on."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def map_in_runs(
    queue: Queue, inputs: Iterator[object], window: int, options: BulkOptions
) -> Generator[tuple[list[object], Mapping[str, str]], None, None]:
    """For `jitney map`: lists of outputs and errors, with the fields that their results share."""
    return queue._map(inputs, RunsWindow(queue._session, window, options, return_exceptions=True))


def _wait(
    session: Session, task: TrackedTask, timeout: float | None, timed_out: TimedOut | None = None
) -> None:
    if task.result:
        return
    arrived = threading.Lock()
    arrived.acquire()
    reader, waiter = session.reader, Waiter(arrived.release)
    if not reader.add_waiter(task, waiter):
        return
    try:
        if session.must_follow(task):
            session.follow(task)
        left = -1 if timeout is None else max(0, waiter.since + timeout - time.monotonic())
        if not task.result and not arrived.acquire(timeout=min(left, threading.TIMEOUT_MAX)):
            raise (timed_out or session.timed_out)(task, timeout)
    finally:
        reader.remove_waiter(task, waiter)
    if waiter.error:
        raise waiter.error
