"""The inputs that a `map` has read, until they are sent."""

import threading
import time
from collections.abc import Callable

from .threads import start_thread

LINGER_S = 0.01


class Intake:
    """Gathers inputs so that they share a round trip, but holds none for longer than `LINGER_S`.

    The caller reads its inputs in its own thread, since an iterator may be bound to that. When the
    time is up, another thread sends what has been read, and the caller reads on meanwhile.
    """

    def __init__(self, send: Callable[[list[object]], object]) -> None:
        self.values: list[object] = []
        self.overdue = False
        """The time is up, so what is appended now waits for `set_timer` or `flush`."""
        self._send = send
        self._sending = threading.Lock()
        self._is_timed = False
        self._error: Exception | None = None

    def set_timer(self) -> None:
        """Have the values sent soon. If an earlier send has failed, its error is raised."""
        if self._error:
            raise self._error
        self.overdue = False
        if not self._is_timed:
            self._is_timed = True
            start_thread("inputs", self._flush_when_due)

    def flush(self) -> None:
        """Return once all values have been sent."""
        with self._sending:
            if self._error:
                raise self._error
            self._send_values()

    def close(self) -> None:
        """Drop what is left. Once this returns, nothing more is sent."""
        with self._sending:
            self.values.clear()

    def _flush_when_due(self) -> None:
        time.sleep(LINGER_S)
        with self._sending:
            self._is_timed, self.overdue = False, True
            try:
                if not self._error:
                    self._send_values()
            except Exception as error:
                self._error = error

    def _send_values(self) -> None:
        if values := self.values[:]:
            del self.values[: len(values)]  # The caller may have appended since.
            self._send(values)
