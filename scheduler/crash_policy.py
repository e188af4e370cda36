"""Who is blamed when a process dies, so that only the input that killed it spends attempts.

A task that shared a crash with others becomes a suspect, and runs alone. After a second shared
crash it is on trial, and a worker holds only one such task at a time. When a whole worker dies,
lua/worker/upkeep.lua judges in its place, and only a task that is on trial spends an attempt.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from ..base.records import HeldTask
from .batching import BatchPolicy
from .interface import Batch, Scheduler


class Blame(NamedTuple):
    """What becomes of the tasks of an instance that has died. Each is in one list at most."""

    guilty: list[HeldTask]
    """It ran alone, and spends an attempt."""
    suspects: list[HeldTask]
    """They ran together. Running each alone finds the cause in one more crash."""
    innocent: list[HeldTask]


def blame(batches: Iterable[Batch], not_running: Collection[int]) -> Blame:
    """`not_running` has the numbers of the batches that cannot have caused the death."""
    ran: list[HeldTask] = []
    innocent: list[HeldTask] = []
    for batch in batches:
        (innocent if batch.number in not_running else ran).extend(batch.tasks.values())
    return Blame(ran, [], innocent) if len(ran) == 1 else Blame([], ran, innocent)


def resumes_alone(sequence: HeldTask) -> bool:
    """Sequences are long, so one crash is too little reason to run them one by one."""
    return sequence.on_trial


def needs_whole_instance(task: HeldTask, policy: BatchPolicy) -> bool:
    """Whether no other batch may share the task's instance, since it would share the blame.

    Concurrent batches are spared after one crash, as sequences are: one by one, they would take
    `concurrency` times as long.
    """
    return task.on_trial if policy.concurrency > 1 else task.alone and policy.overlaps


class Trials:
    """Lets a worker hold one task on trial at a time, since two would share the blame again."""

    def __init__(self) -> None:
        self._queue: str | None = None

    def may_pull(self, queue: str, scheduler: Scheduler, is_next: bool) -> bool:
        """Whether the queue's next pull may bring one. `is_next` tells that one waits in Redis."""
        if self._queue != queue and (self._queue or not is_next):
            return False
        holds_one = any(task.on_trial for task in scheduler.held())
        wanted = is_next and not holds_one and scheduler.could_start_alone()
        self._queue = queue if wanted or holds_one else None
        return wanted
