"""The threads on which an instance runs `preprocess` and `postprocess`."""

import itertools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import PriorityQueue
from typing import Any, TypeVar

from ....base.host import devices

T = TypeVar("T")
_Job = tuple[bool, int, weakref.ref[Future[Any]], Callable[[], Any]]


class HookPool:
    """Runs calls in order, urgent ones first. With no threads, the caller runs them at once.

    A call is skipped if nobody holds its future any more, so a revoked batch costs no more work.
    """

    def __init__(self, threads: int, device: str) -> None:
        self._threads = threads
        self._jobs: PriorityQueue[_Job] = PriorityQueue()
        self._order = itertools.count()
        for _ in range(threads):
            threading.Thread(
                target=self._work, args=[device], name="jitney-hook", daemon=True
            ).start()

    def submit(self, call: Callable[[], T], urgent: bool = False) -> Future[T]:
        future: Future[T] = Future()
        if self._threads:
            self._jobs.put((not urgent, next(self._order), weakref.ref(future), call))
        else:
            future.set_result(call())
        return future

    def _work(self, device: str) -> None:
        devices.select(device)  # torch keeps a current device for each thread.
        while True:
            self._run(self._jobs.get())

    @staticmethod
    def _run(job: _Job) -> None:
        _, _, held, call = job
        if (future := held()) and future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
