"""The inputs that a `map` has read, until they are sent."""

from collections.abc import Awaitable, Callable

from .drivers import Driver

LINGER_S = 0.01


class Intake:
    """Gathers inputs so that they share a round trip, but holds none for longer than `LINGER_S`.

    The caller reads its inputs itself, since an iterator may be bound to its thread. When the time
    is up, what has been read is sent in the background, and the caller reads on meanwhile.
    """

    def __init__(self, driver: Driver, send: Callable[[list[object]], Awaitable[None]]) -> None:
        self.values: list[object] = []
        self.overdue = False
        """The time is up, so what is appended now waits for `set_timer` or `flush`."""
        self._driver = driver
        self._send = send
        self._sending = driver.lock()
        self._is_timed = False
        self._error: Exception | None = None

    def set_timer(self) -> None:
        """Have the values sent soon. If an earlier send has failed, its error is raised."""
        if self._error:
            raise self._error
        self.overdue = False
        if not self._is_timed:
            self._is_timed = True
            self._driver.start("inputs", self._flush_when_due)

    async def flush(self) -> None:
        """Return once all values have been sent."""
        async with self._sending:
            if self._error:
                raise self._error
            await self._send_values()

    async def close(self) -> None:
        """Drop what is left. Once this returns, nothing more is sent."""
        async with self._sending:
            self.values.clear()

    async def _flush_when_due(self) -> None:
        await self._driver.sleep(LINGER_S)
        async with self._sending:
            self._is_timed, self.overdue = False, True
            try:
                if not self._error:
                    await self._send_values()
            except Exception as error:
                self._error = error

    async def _send_values(self) -> None:
        if values := self.values[:]:
            del self.values[: len(values)]  # The caller may have appended since.
            await self._send(values)
