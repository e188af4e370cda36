"""Whether the server answers at all, which is known even while there are no tasks."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

_UP_EVERY_S, _DOWN_EVERY_S = 5.0, 0.5


class ServerWatch:
    """Follows the server by its answers, and by asking it while there are none.

    `ask` returns why the server is down, or "". `tell` gets the same at each change.
    """

    def __init__(self, ask: Callable[[], Awaitable[str]], tell: Callable[[str], None]) -> None:
        self._ask = ask
        self._tell = tell
        self._asking = asyncio.Lock()
        self._is_up: bool | None = None
        self._known_at = self._asked_at = -math.inf

    async def run(self) -> None:
        while True:
            if not self._is_up or time.monotonic() - self._known_at >= _UP_EVERY_S:
                await self.is_up()
            await asyncio.sleep(_DOWN_EVERY_S)

    def record(self, why_down: str) -> None:
        self._known_at = time.monotonic()
        if self._is_up != (not why_down):
            self._is_up = not why_down
            self._tell(why_down)

    async def is_up(self) -> bool:
        """The answer to a question that began after this call. Waiting callers share one."""
        called_at = time.monotonic()
        async with self._asking:
            if self._asked_at < called_at:
                began_at = time.monotonic()
                self.record(await self._ask())
                self._asked_at = began_at
        return bool(self._is_up)
