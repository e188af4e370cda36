"""Turns the reply of lua/worker/pull.lua into the tasks that a worker now holds."""

import math
import time
from collections.abc import Collection
from itertools import count, repeat
from typing import Any, Literal, NamedTuple

from ...base.options import PRIORITIES, as_bytes, decode_options
from ...base.records import HeldTask, Progress, Standing
from ..entries import ids_of
from ..payloads import Payloads, decode_column

_ALONE, _ON_TRIAL = 1, 2


class Pulled(NamedTuple):
    """What a pull brought."""

    tasks: list[HeldTask]
    idle_elsewhere: bool
    stopped: Literal["", "capped", "trial", "throttled", "paused", "limits"]
    """Why it left tasks that had room: the call is full, a trial is next, the queue is at its rate
    or paused, or its limits are missing."""
    is_rated: bool = False
    """Whether a rate limit is in force, which may be another worker's."""
    first_left: int | None = None
    """The highest priority, but for `low`, whose tasks are left in Redis only for lack of room."""

    def streams(self) -> Collection[tuple[str, int]]:
        """The entry and offset of each streaming task, which this worker may have held before."""
        return {(task.entry, task.offset) for task in self.tasks if task.progress}


class _PulledRange(NamedTuple):
    """Neighbouring tasks, as the script returns them. Times are ms on Redis's clock."""

    entry: bytes
    first: int
    ticket: int
    options: bytes
    instance: bytes
    since_ms: int
    deadline_ms: int
    attempts: int
    suspicion: int
    epoch: int
    resume_states: list[list[bytes]]
    ids: bytes
    traceparents: bytes
    cost_ns: int
    is_measured: int
    is_failing: int
    offsets: bytes
    data: bytes


class PullReader:
    """Reads one worker's pulls from one queue.

    Each task gets a key that no other has had, and its times move to the worker's own clock.
    """

    def __init__(self) -> None:
        self._task_keys = count()
        self.clock_offset = 0.0
        """The monotonic clock less Redis's. It ignores small changes, so it rarely moves."""

    def read(self, reply: list[Any]) -> Pulled:
        redis_us, idle_elsewhere, stopped, is_rated, first_left, ranges = reply
        offset = time.monotonic() - redis_us / 1e6
        if abs(offset - self.clock_offset) > 0.1:
            self.clock_offset = offset
        tasks: list[HeldTask] = []
        for pulled in ranges:
            tasks += self._tasks_of(_PulledRange(*pulled), offset, redis_us // 1000)
        left = first_left if first_left >= 0 else None
        return Pulled(tasks, bool(idle_elsewhere), stopped.decode(), bool(is_rated), left)

    def _tasks_of(self, pulled: _PulledRange, clock_offset: float, now_ms: int) -> list[HeldTask]:
        options, inputs = decode_options(pulled.options), Payloads(*pulled[-2:]).items()
        shared = (
            pulled.since_ms / 1000 + clock_offset,
            pulled.deadline_ms / 1000 + clock_offset if pulled.deadline_ms else math.inf,
            options.codec,
            PRIORITIES.index(options.priority),
            as_bytes(options.tenant),
            options.size,
            as_bytes(options.batch_key),
            pulled.instance.decode(),
            options.traceparent,
            options,
            pulled.entry.decode(),
            Standing(pulled.cost_ns / 1e9, bool(pulled.is_measured), bool(pulled.is_failing)),
            now_ms,
        )
        ids = ids_of(pulled.entry, pulled.first, len(inputs), pulled.ids)
        own = self._task_keys, count(pulled.ticket), ids, inputs
        tasks = list(map(HeldTask, *own, *map(repeat, shared), count(pulled.first)))
        for task, traceparent in zip(tasks, decode_column(pulled.traceparents), strict=False):
            task.traceparent = traceparent.decode()
        for task, states in zip(tasks, pulled.resume_states, strict=False):
            task.progress = Progress(pulled.epoch, len(states), states)
        for task in tasks if pulled.attempts or pulled.suspicion else ():
            task.attempts = pulled.attempts
            task.alone, task.on_trial = pulled.suspicion >= _ALONE, pulled.suspicion == _ON_TRIAL
        return tasks
