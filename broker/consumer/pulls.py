"""Turns the reply of lua/holder/pull.lua into the tasks that a worker now holds."""

import time
from collections.abc import Sequence
from itertools import count
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from ...base.records import HeldTask, Progress
from ..wire import read_body, read_pack

_ALONE, _ON_TRIAL = 1, 2
_PRESENT = b"wr"
"""The states of the rows that are still in their pack."""


class Pulled(NamedTuple):
    """What a pull brought."""

    tasks: list[HeldTask]
    idle_elsewhere: bool
    stopped: Literal["", "capped", "trial", "throttled", "paused", "limits"]
    """Why it left tasks that had room: the call is full, a trial is next, the queue is at its rate
    or paused, or its limits are missing."""
    resumed: Sequence[int] = ()
    """The entries that had been held before, which this worker may think that it still holds."""
    is_rated: bool = False
    """Whether a rate limit is in force, which may be another worker's."""


class PullReader:
    """Reads one worker's pulls from one queue.

    Each task gets a key that no other has had, and its times move to the worker's own clock.
    """

    def __init__(self) -> None:
        self._task_keys = count()
        self.clock_offset = 0.0
        """The monotonic clock less Redis's. It ignores the jitter of trips, so it rarely moves."""

    def read(self, reply: list[Any]) -> Pulled:
        redis_us, idle_elsewhere, stopped, flat, marks, streams, aimed, shrunk, is_rated = reply
        offset = time.monotonic() - redis_us / 1e6
        if abs(offset - self.clock_offset) > 0.1:
            self.clock_offset = offset
        states = {int(entry): letters for entry, letters in shrunk}
        tasks: list[HeldTask] = []
        for entry_id, body in zip(flat[::2], flat[1::2], strict=True):
            entry = int(entry_id[:-2])
            tasks += self._tasks_of(entry, body, offset, states.get(entry, b""))
        for task in filter(attrgetter("instance"), tasks):
            if b"%d" % task.entry not in aimed:
                task.instance = ""
        if marks:
            marked = {int(ticket): (attempts, suspicion) for ticket, attempts, suspicion in marks}
            for task in tasks:
                task.attempts, suspicion = marked.get(task.entry, (0, 0))
                task.alone, task.on_trial = suspicion >= _ALONE, suspicion == _ON_TRIAL
        if streams:
            logs = {int(entry): (header, resume) for entry, header, resume in streams}
            for task in (task for task in tasks if task.entry in logs):
                header, resume = logs[task.entry]
                task.progress = Progress(int(header.split()[0]), len(resume), resume)
        resumed = [*states, *(int(entry) for entry, _, _ in streams)]
        return Pulled(tasks, bool(idle_elsewhere), stopped.decode(), resumed, bool(is_rated))

    def _tasks_of(self, entry: int, body: bytes, offset: float, states: bytes) -> list[HeldTask]:
        """The task of an entry, or those rows of a pack that `states` does not rule out."""
        terms, task_id, payload = read_body(body)
        since, expires, keys = terms.since + offset, terms.expires + offset, self._task_keys
        if not terms.rows:
            ticket, options = terms.place or entry, terms[2:-2]
            return [HeldTask(next(keys), ticket, task_id, payload, since, expires, *options, entry)]
        own = terms._replace(size=terms.size // terms.rows, instance="")
        shared = (since, expires, *own[2:-2], entry, True)
        rows = [
            HeldTask(next(keys), ticket, row_id, row_input, *shared)
            for ticket, (row_id, row_input) in enumerate(read_pack(task_id, payload), entry)
        ]
        return [row for row in rows if states[row.ticket - entry] in _PRESENT] if states else rows
