"""The driver of `Queue`. Its coroutines block their thread, and never suspend."""

import queue
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Generic

from ...broker.redis.calls import Call, T
from ...broker.redis.connection import Connection, Connections
from .interface import Driver, Item, SendAll, Work
from .thread_starts import start_thread


def block(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that awaits only a ThreadDriver, and return its result."""
    try:
        work.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    work.close()
    raise RuntimeError("a coroutine has suspended, which needs an event loop")


class ThreadDriver(Driver):
    """Any number of threads may share one."""

    def __init__(self, url: str, queue: str, connection: Connection | None = None) -> None:
        super().__init__(url, queue)
        self._own = connection or Connection(url, queue)
        self._others = Connections(url)
        self._batchers: list[_Batcher[Any]] = []
        self._running: set[str] = set()

    async def pipeline(
        self,
        calls: Sequence[Call[Any]],
        retry_s: float = 0,
        repeated: bool = False,
        queue: str = "",
    ) -> list[Any]:
        connection = self._own if queue in ("", self._queue) else self._others[queue]
        return connection.pipeline(calls, retry_s, repeated)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    def signal(self) -> "_Signal":
        return _Signal()

    def lock(self) -> "_Lock":
        return _Lock()

    def batcher(self, name: str, send_all: SendAll[Item]) -> "_Batcher[Item]":
        self._batchers.append(_Batcher(self, name, send_all))
        return self._batchers[-1]

    def start(self, name: str, work: Work) -> None:
        start_thread(name, lambda: block(work()))

    def keep_running(self, name: str, work: Work) -> None:
        if name not in self._running:
            self.start(name, work)
            self._running.add(name)

    @contextmanager
    def apart(self) -> Iterator["ThreadDriver"]:
        twin = ThreadDriver(self._url, self._queue, self._own.copy())
        try:
            yield twin
        finally:
            twin.close()

    async def run_blocking(self, function: Callable[[], T]) -> T:
        return function()

    def close(self) -> None:
        for batcher in self._batchers:
            batcher.close()
        self._own.close()
        self._others.close()


class _Signal:
    __slots__ = ("_unset",)

    def __init__(self) -> None:
        self._unset = threading.Lock()
        self._unset.acquire()

    def set(self) -> None:
        with suppress(RuntimeError):  # It is set already.
            self._unset.release()

    async def wait(self, timeout: float | None = None) -> bool:
        seconds = -1 if timeout is None else min(max(0, timeout), threading.TIMEOUT_MAX)
        return self._unset.acquire(timeout=seconds)


class _Lock:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


class _Batcher(Generic[Item]):
    """A caller that finds no round trip under way makes its own. A thread sends for the others.

    That thread shares no lock with any caller, so one that a signal interrupts, or that submits
    from a signal's handler, holds up no one.
    """

    def __init__(self, driver: ThreadDriver, name: str, send_all: SendAll[Item]) -> None:
        self._driver, self._name, self._send_all = driver, name, send_all
        self._caller_sending = threading.Lock()
        self._waiting: queue.SimpleQueue[Item | None] = queue.SimpleQueue()
        self._has_thread = self._thread_sending = self._closed = False

    async def add(self, item: Item) -> None:
        if not self._thread_sending and self._caller_sending.acquire(blocking=False):
            try:
                await self._send_all([item], self._driver)
            finally:
                self._caller_sending.release()
            return
        self._waiting.put(item)
        if not self._has_thread or self._closed:  # A race may start two, which does no harm.
            self._driver.start(self._name, self._run)
            self._has_thread = True

    def close(self) -> None:
        """End the thread, once it has sent what waits."""
        self._closed = True
        self._waiting.put(None)

    async def _run(self) -> None:
        with self._driver.apart() as driver:
            while True:
                waiting = [self._waiting.get()]
                self._thread_sending, is_last = True, self._closed
                with suppress(queue.Empty):
                    while True:
                        waiting.append(self._waiting.get_nowait())
                await self._send_all([one for one in waiting if one is not None], driver)
                waiting.clear()  # Or their payloads would stay until the next item comes.
                self._thread_sending = False
                if self._closed:
                    self._waiting.put(None)  # It may have taken the one that close() left.
                if is_last:
                    return
