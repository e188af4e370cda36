"""Waking coroutines from other threads. Wake-ups that come close together share a system call."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from functools import partial


class _Bell:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._due: deque[Callable[[], object]] = deque()
        self._rung = False

    def ring(self, action: Callable[[], object]) -> None:
        self._due.append(action)
        if not self._rung:
            self._rung = True
            try:
                self.loop.call_soon_threadsafe(self._answer)
            except RuntimeError:  # The loop has closed.
                self._due.clear()
                self._rung = False

    def _answer(self) -> None:
        self._rung = False  # Before the first action is taken, or one could be left behind.
        while self._due:
            self._due.popleft()()


_this_thread = threading.local()


def waker(action: Callable[[], object]) -> Callable[[], None]:
    """A function for any thread, which has `action` called on the loop that is running now."""
    loop = asyncio.get_running_loop()
    bell: _Bell | None = getattr(_this_thread, "bell", None)
    if bell is None or bell.loop is not loop:
        bell = _this_thread.bell = _Bell(loop)
    return partial(bell.ring, action)


def signal() -> tuple[asyncio.Future[None], Callable[[], None]]:
    """A future, and a function for any thread that ends it."""
    future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    return future, waker(partial(end, future))


def end(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
