"""The state of one map: the inputs in flight, in order, and never more than the window."""

from collections import deque
from collections.abc import Iterator, Mapping

from ..base.errors import JitneyError, QueueFull, TaskRejected
from .encoding import wire_options
from .session import Session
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
                    self._flight.append(self._unsent[-1])
                else:
                    self._flight.append(outcome)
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

    def take(self) -> Iterator[object]:
        """The outputs, or errors, that are ready, until it is time to send again."""
        flight, read = self._flight, self._read
        # After the last input, no room opens that could be filled.
        until_room = len(flight) - 3 * self._size // 4
        for _ in range(until_room if until_room > 0 else len(flight)):
            head = flight[0]
            outcome = head.outcome if isinstance(head, _Unsent) else head
            result = outcome.result if isinstance(outcome, Slot) else outcome
            if result is None or self._read_bytes > _MOST_UNFREED_BYTES:
                return
            flight.popleft()
            try:
                if isinstance(result, TaskRejected):
                    raise result
                assert isinstance(outcome, Slot)
                read.append(outcome.id)
                self._read_bytes += len(result[1])
                output = outcome.output()
            except JitneyError as error:
                if not self._return_exceptions:
                    raise
                output = error
            yield output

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
