"""A timeout for a coroutine that waits often, and seldom for as long as it may."""

import asyncio
import math
from typing import Any, Self


class ReusedTimeout:
    """Like `asyncio.timeout_at`, for one wait after another: `with timeout.at(deadline): ...`.

    asyncio sets and cancels a timer for each wait. This one leaves its timer running, and sets
    another only if that would ring too late, or has rung too early.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()  # Each look-up would cost a system call.
        self._deadline = self._rings_at = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[Any] | None = None
        self._has_expired = False

    def at(self, deadline: float) -> Self:
        """The deadline is on the event loop's clock, and may be infinite."""
        self._deadline = deadline
        return self

    def __enter__(self) -> None:
        self._task = asyncio.current_task(self._loop)
        if self._deadline < self._rings_at:
            self._set_timer()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task, self._task = self._task, None
        has_expired, self._has_expired = self._has_expired, False
        if task and has_expired and not task.uncancel() and kind is asyncio.CancelledError:
            raise TimeoutError from None

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._rings_at = self._deadline
        self._timer = self._loop.call_at(self._rings_at, self._ring)

    def _ring(self) -> None:
        rang_at, self._rings_at = self._rings_at, math.inf
        if self._task and self._deadline <= rang_at:
            self._has_expired = True
            self._task.cancel()
        elif self._task and self._deadline < math.inf:
            self._set_timer()
