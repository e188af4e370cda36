"""The state of one call of `map`. Queue and AsyncQueue each drive it with their own waits."""

import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping
from itertools import islice

import msgspec

from ..base.backoff import Backoff
from ..base.errors import JitneyError, ModelVersionChanged, QueueFull, TaskRejected
from ..base.values.codec import MAX_DEPTH
from ..base.versions import OneVersion
from ..broker.redis.calls import MAX_BYTES, MAX_TASKS
from . import intake
from .byte_budget import ByteBudget
from .core.encoding import encode_input, options_or_refusal
from .core.session import Session
from .core.tracked import TrackedTask
from .waiting import Wait

_NO_OUTPUT = "map has no next output"
_PLAIN = (dict, list, int, float)


class Window:
    """The inputs of a `map` whose outputs have not been taken, in order, and never too many.

    Both their count and their bytes are bounded. An input that finds the queue full keeps its
    place, and is sent again. In the background only `_send_new` runs, which adds rows at one end
    while the caller takes them from the other.
    """

    def __init__(
        self,
        session: Session,
        size: int,
        options: Mapping[str, object],
        return_exceptions: bool,
        timeout: float | None = None,
    ) -> None:
        if size < 1:
            raise ValueError(f"window must be at least 1, not {size}")
        self._session = session
        self._size = size
        self._wait = Wait(session, timeout)
        self._is_timed = timeout is not None
        self._return_exceptions = return_exceptions
        self._options = options_or_refusal(options)
        self._budget = ByteBudget(session.driver, session.keys.queue, options)
        self._intake = intake.Intake(session.driver, self._send_new)
        self._has_more, self._is_late = True, False
        self._read = self._sent = self._taken = 0
        self._rows: deque[TrackedTask | TaskRejected | None] = deque()
        self._unsent: dict[int, object] = {}
        """The inputs whose rows are None, by their place among all the inputs."""
        self._to_free: list[TrackedTask] = []
        self._bytes_to_free = 0
        self._backoff = Backoff(first_s=0.002, max_s=0.25)
        self._version = OneVersion()
        self.fields: Mapping[str, str] = {}
        """Those of the result that was taken last. Neighbours share them."""

    def __bool__(self) -> bool:
        return self._has_more or self._taken < self._read

    @property
    def room(self) -> bool:
        """Whether to read inputs now. It waits for a quarter, so that they share a round trip."""
        has_places = 4 * (self._read - self._taken) <= 3 * self._size
        return self._has_more and has_places and not self._unsent and self._budget.has_room

    def read(self, inputs: Iterator[object]) -> None:
        """Read until there is no room, or until it is time to look for outputs."""
        self._intake.set_timer()
        for value in inputs:
            if not self._add(value):
                return
        self._has_more = False

    async def read_async(self, inputs: AsyncIterator[object]) -> None:
        """Inputs that are slow to come may never let the loop run, so this also reads the clock."""
        self._intake.set_timer()
        send_at = time.monotonic() + intake.LINGER_S
        async for value in inputs:
            if not self._add(value):
                return
            if time.monotonic() > send_at:
                self._is_late = True
                return
        self._has_more = False

    @property
    def must_send(self) -> bool:
        if self._bytes_to_free > MAX_BYTES or self._is_late:
            return True
        return not self.room and (self._sent < self._read or self._first_is_unsent())

    async def send(self) -> float:
        """Free the results taken, and send new inputs or else unsent ones. Returns a pause in s."""
        has_new = self._sent < self._read
        await self._intake.flush()
        await self._free_results()
        self._bytes_to_free, self._is_late = 0, False
        if not has_new and (due := dict(islice(self._unsent.items(), MAX_TASKS))):
            outcomes = await self._session.submit_all(
                [*due.values()], self._options, shows_ids=False
            )
            for place, outcome in zip(due, outcomes, strict=True):
                if not isinstance(outcome, QueueFull):
                    self._rows[place - self._taken] = outcome
                    del self._unsent[place]
        if not self._first_is_unsent():
            return self._backoff.reset()
        await self._wait.check(_NO_OUTPUT)
        return self._backoff.next_s()

    async def wait(self) -> None:
        """Wait for the next output, unless there is something else to do."""
        first = self._rows[0] if self._rows and not self.room else None
        if isinstance(first, TrackedTask):
            left_s = self._wait.left_s() if self._is_timed else None
            await self._session.wait(first, left_s, self._timed_out)

    def take(self) -> Iterator[object]:
        """The outputs, or errors, that are ready, until it is time to send again."""
        # After the last input, no room opens that could be filled.
        until_room = len(self._rows) - 3 * self._size // 4
        lacks_bytes = not self._budget.has_room
        for _ in range(until_room if until_room > 0 else len(self._rows)):
            outcome = self._rows[0]
            if outcome is None or self._bytes_to_free > MAX_BYTES:
                return
            if isinstance(outcome, TrackedTask):
                if outcome.result is None:
                    return
                if outcome.result[0] is not self.fields:
                    self.fields = outcome.result[0]
                    self._version.check(self.fields)
                self._to_free.append(outcome)
                self._bytes_to_free += len(outcome.result[1])
            else:
                self.fields = {}
            self._rows.popleft()
            self._taken += 1
            self._budget.remove_oldest()
            self._wait.restart()
            try:
                if isinstance(outcome, TaskRejected):
                    raise outcome
                output = outcome.output(self._session.convert)
            except JitneyError as error:
                if not self._return_exceptions:
                    raise
                output = error
            yield output
            if lacks_bytes and self.room:
                return

    async def close(self) -> None:
        """Nobody will read what is still in flight, so cancel it."""
        await self._intake.close()
        unread = [row for row in self._rows if isinstance(row, TrackedTask)]
        await self._session.discard(self._to_free + unread)

    async def _timed_out(self, task: TrackedTask, _: float | None) -> TimeoutError:
        return await self._wait.timed_out(_NO_OUTPUT, task.id)

    def _add(self, value: object) -> bool:
        """Take one input. Returns whether to read another."""
        if type(value) is str:
            size = len(value if value.isascii() else value.encode(errors="replace"))
        elif type(value) is bytes:
            size = len(value)
        else:
            value, size = _encoded(value)
        has_bytes = self._budget.add(size)
        self._read += 1
        self._intake.values.append(value)
        if self._read - self._taken == self._size or self._intake.overdue or not has_bytes:
            self._intake.set_timer()
            return False
        return True

    def _first_is_unsent(self) -> bool:
        return bool(self._rows) and self._rows[0] is None

    async def _send_new(self, values: list[object]) -> None:
        outcomes = await self._session.submit_all(values, self._options, shows_ids=False)
        rows = [None if isinstance(one, QueueFull) else one for one in outcomes]
        if not all(rows):
            self._unsent |= {self._sent + at: values[at] for at, row in enumerate(rows) if not row}
        await self._budget.fit_to_workers()
        self._rows.extend(rows)
        self._sent += len(values)
        await self._free_results()

    async def _free_results(self) -> None:
        tasks = self._to_free[:]
        del self._to_free[: len(tasks)]
        await self._session.discard(tasks)


class RunsWindow(Window):
    """Gives the outputs that are ready in lists, so that they can be written together."""

    def take(self) -> Iterator[tuple[list[object], Mapping[str, str]]]:
        run: list[object] = []
        fields = self.fields
        try:
            for outcome in super().take():
                if run and self.fields is not fields:
                    yield run, fields
                    run = []
                fields = self.fields
                run.append(outcome)
        except ModelVersionChanged:
            yield run, fields
            raise
        if run:
            yield run, fields


def _encoded(value: object) -> tuple[object, int]:
    """An input in a form that is not encoded again, and its bytes."""
    try:  # For a small row of plain values, the codec's checks would cost more than encoding does.
        payload = msgspec.msgpack.encode(value) if type(value) in _PLAIN else b""
    except Exception:  # The codec knows more types, and explains any fault.
        payload = b""
    if not 0 < len(payload) <= MAX_DEPTH:
        try:
            payload = encode_input(value, payload)
        except TaskRejected:  # It keeps its place, and is refused when it is to be sent.
            return value, 0
    return msgspec.Raw(payload), len(payload)
