"""The driver of `AsyncQueue`. It has connections and tasks of its own in each event loop."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine, Sequence
from contextlib import nullcontext, suppress
from typing import Any, Generic

from ...broker.redis.async_connection import AsyncConnections
from ...broker.redis.calls import Call, T
from ...broker.redis.url import RedisUrl
from .interface import Driver, Item, SendAll, Work

_CLOSE_WAIT_S = 1.0


class LoopDriver(Driver):
    """Any number of event loops may use one, one after another or at once."""

    def __init__(self, url: str, queue: str) -> None:
        super().__init__(url, queue)
        RedisUrl(url)  # A wrong one is refused at once.
        self._loops: dict[asyncio.AbstractEventLoop, _InLoop] = {}
        self._closed = False

    async def pipeline(
        self,
        calls: Sequence[Call[Any]],
        retry_s: float = 0,
        repeated: bool = False,
        queue: str = "",
    ) -> list[Any]:
        here = self.in_this_loop()
        answers = await here.connections.pipeline(queue or self._queue, calls, retry_s, repeated)
        if here.keeper.done():  # Nothing else would close them.
            await here.connections.close()
        return answers

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def signal(self) -> "_Signal":
        return _Signal()

    def lock(self) -> asyncio.Lock:
        return asyncio.Lock()

    def batcher(self, name: str, send_all: SendAll[Item]) -> "_Batcher[Item]":
        return _Batcher(self, name, send_all)

    def start(self, name: str, work: Work) -> None:
        self.in_this_loop().start(name, work())

    def keep_running(self, name: str, work: Work) -> None:
        here = self.in_this_loop()
        if name not in here.lasting or here.lasting[name].done():
            if here.keeper.done():  # The program has cancelled all its tasks, and gone on.
                here.start_keeper()
            here.lasting[name] = here.start(name, work())

    def apart(self) -> nullcontext[Driver]:
        return nullcontext(self)

    async def run_blocking(self, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)

    def close(self) -> None:
        self._closed = True
        for one in list(self._loops.values()):
            one.closing.set()

    async def wait_closed(self) -> None:
        """If Redis is down, this gives up after a moment, and the closing goes on by itself."""
        if here := self._loops.get(asyncio.get_running_loop()):
            await asyncio.wait([here.keeper], timeout=_CLOSE_WAIT_S)

    def in_this_loop(self) -> "_InLoop":
        loop = asyncio.get_running_loop()
        if loop not in self._loops:
            for closed in [other for other in list(self._loops) if other.is_closed()]:
                self._loops.pop(closed, None)
            self._loops[loop] = _InLoop(loop, self._url)
            if self._closed:
                self._loops[loop].closing.set()
        return self._loops[loop]


class _InLoop:
    """What a driver has in one loop. Its keeper closes it all, when the loop or the client ends."""

    def __init__(self, loop: asyncio.AbstractEventLoop, url: str) -> None:
        self._loop = loop
        self._tasks: set[asyncio.Task[None]] = set()
        self.connections = AsyncConnections(url)
        self.lasting: dict[str, asyncio.Task[None]] = {}
        self.unsent: dict[object, list[Any]] = {}
        """For each batcher that is sending, the items for its next round trip."""
        self.start_keeper()

    def start_keeper(self) -> None:
        self.closing = _Signal()
        self.keeper = self._create_task("keeper", self._keep())

    def start(self, name: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._create_task(name, work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _create_task(self, name: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """It works for all callers, so it has the context of none."""
        task = self._loop.create_task(work, name=f"jitney-{name}", context=contextvars.Context())
        # A program that drops its loop with the client open has done nothing wrong.
        task._log_destroy_pending = False  # type: ignore[attr-defined]
        return task

    async def _keep(self) -> None:
        with suppress(asyncio.CancelledError):  # asyncio.run ends so.
            await self.closing.wait()
            for task in self.lasting.values():
                task.cancel()
            while self._tasks:
                await asyncio.wait(self._tasks)
        await self.connections.close()


class _Signal:
    __slots__ = ("_future", "_loop", "_thread")

    def __init__(self) -> None:
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._future: asyncio.Future[bool] = self._loop.create_future()

    def set(self) -> None:
        try:
            if threading.get_ident() == self._thread:
                self._end(True)
            else:
                self._loop.call_soon_threadsafe(self._end, True)
        except RuntimeError:
            pass  # The loop has closed.

    async def wait(self, timeout: float | None = None) -> bool:
        if timeout is None:
            return await self._future
        timer = self._loop.call_later(timeout, self._end, False)
        try:
            return await self._future
        finally:
            timer.cancel()

    def _end(self, is_set: bool) -> None:
        if not self._future.done():
            self._future.set_result(is_set)


class _Batcher(Generic[Item]):
    """A task sends for all callers of a loop, so one that is cancelled disturbs no other."""

    def __init__(self, driver: LoopDriver, name: str, send_all: SendAll[Item]) -> None:
        self._driver, self._name, self._send_all = driver, name, send_all

    async def add(self, item: Item) -> None:
        here = self._driver.in_this_loop()
        if self in here.unsent:
            here.unsent[self].append(item)
        else:
            here.unsent[self] = [item]
            sending = here.start(self._name, self._send(here.unsent))
            sending.add_done_callback(lambda task: task.cancelled() and here.unsent.pop(self, None))

    async def _send(self, unsent: dict[object, list[Any]]) -> None:
        while items := unsent[self]:
            unsent[self] = []
            await self._send_all(items, self._driver)
        del unsent[self]
