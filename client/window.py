"""The state of one map: the inputs in flight, in order, and never more than the window."""

from collections import deque
from collections.abc import Mapping

from ..base.errors import JitneyError, QueueFull, TaskRejected
from .session import Session, wire_options
from .slot import Slot


class Window:
    def __init__(
        self, session: Session, size: int, options: Mapping[str, object], return_exceptions: bool
    ) -> None:
        if size < 1:
            raise ValueError(f"window must be at least 1, not {size}")
        self._session = session
        self._size = size
        self._return_exceptions = return_exceptions
        self._options = wire_options(options)
        self._flight: deque[Slot | TaskRejected | _Unsent] = deque()
        self._unsent: deque[_Unsent] = deque()
        self._read: list[bytes] = []
        self._read_bytes = 0
        self._pause_s = 0.0

    def __bool__(self) -> bool:
        return bool(self._flight)

    @property
    def room(self) -> int:
        """How many inputs to take now. It waits for a quarter, so that they share a trip."""
        free = self._size - len(self._flight)
        return free if 4 * free >= self._size and not self._unsent else 0

    @property
    def must_send(self) -> bool:
        """Whether `send` is due even with no new input."""
        return self._head() is None or self._read_bytes > _MOST_UNFREED_BYTES

    def send(self, values: list[object]) -> float:
        """Submit new inputs, or some that found the queue full. Returns how long to pause."""
        self._session.discard(self._read)
        self._read, self._read_bytes = [], 0
        if values:
            outcomes = self._session.submit_all(values, self._options)
            for value, outcome in zip(values, outcomes, strict=True):
                if isinstance(outcome, QueueFull):
                    self._unsent.append(_Unsent(value))
                self._flight.append(self._unsent[-1] if isinstance(outcome, QueueFull) else outcome)
        elif self._unsent:
            again = [self._unsent.popleft() for _ in range(min(len(self._unsent), _MOST_RESENT))]
            outcomes = self._session.submit_all([unsent.value for unsent in again], self._options)
            for unsent, outcome in zip(reversed(again), reversed(outcomes), strict=True):
                if isinstance(outcome, QueueFull):
                    self._unsent.appendleft(unsent)
                else:
                    unsent.outcome = outcome
        full = bool(self._flight) and self._head() is None
        self._pause_s = min(2 * self._pause_s + 0.002, 0.25) if full else 0.0
        return self._pause_s

    def awaited(self) -> Slot | None:
        """The task to wait for before `take`, if any. Call it only when `must_send` is false."""
        head = self._head()
        return head if isinstance(head, Slot) else None

    def take(self) -> object:
        """The next output, or its error."""
        head = self._head()
        self._flight.popleft()
        try:
            if isinstance(head, TaskRejected):
                raise head
            assert head
            assert head.result
            self._read.append(head.id)
            self._read_bytes += len(head.result[1])
            return head.output()
        except JitneyError as error:
            if self._return_exceptions:
                return error
            raise

    def close(self) -> None:
        """Nobody will read what is still in flight, so cancel it."""
        entries = (e.outcome if isinstance(e, _Unsent) else e for e in self._flight)
        self._session.discard(self._read, [e.id for e in entries if isinstance(e, Slot)])

    def _head(self) -> Slot | TaskRejected | None:
        head = self._flight[0]
        return head.outcome if isinstance(head, _Unsent) else head


class _Unsent:
    """An input that found the queue full, and what became of it since."""

    def __init__(self, value: object) -> None:
        self.value = value
        self.outcome: Slot | TaskRejected | None = None


_MOST_RESENT = 128
_MOST_UNFREED_BYTES = 8 * 2**20
