"""Decides which waiting tasks form a batch, and when that batch may leave.

A task is never passed over for its size, and arrivals never extend a wait.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ..base.records import HeldTask

Reason = Literal["full", "preferred", "timeout"]


@dataclass(frozen=True)
class BatchPolicy:
    """A queue's settings for the size of its batches, the wait for them, and how they overlap."""

    max_size: int
    wait_s: float = 0.0
    preferred: Sequence[int] = ()
    concurrency: int = 1
    """The batches that an instance's handler runs at once."""
    overlaps: bool = False
    """Other batches are worked on beside those: by hooks, or between the steps of a long one."""
    unbatched: bool = False
    """Each task is a batch of its own, whatever its size."""
    latency_target_s: float | None = None

    @property
    def usual_size(self) -> int:
        """The size of a batch under a backlog. Only a timeout lets one pass a preferred size."""
        if self.unbatched:
            return 1
        return max(self.preferred) if self.preferred and not self.wait_s else self.max_size


@dataclass(slots=True)
class Candidate:
    """The longest stretch of one batch key that fits a batch, and what of it may leave."""

    tasks: list[HeldTask]
    full: bool
    """No arrival could add to what leaves."""
    due: list[HeldTask]
    reason: Reason = "timeout"
    due_at: float = math.inf
    is_shared: bool = False
    """It is no tenant's own."""
    filler: bytes | None = None
    """The tenant whose own tasks fill up a shared batch."""
    is_owed: bool = False
    """It is a lower priority's share, so no higher one passes it."""


def candidates(waiting: Iterable[HeldTask], policy: BatchPolicy, now: float) -> Iterator[Candidate]:
    """One candidate for each batch key, in the order of the keys' first tasks."""
    by_key: dict[bytes, list[HeldTask]] = {}
    for task in waiting:
        if task.batch_key in by_key:
            by_key[task.batch_key].append(task)
        else:
            by_key[task.batch_key] = [task]
    return (candidate_of(tasks, policy, now) for tasks in by_key.values())


def candidate_of(waiting: list[HeldTask], policy: BatchPolicy, now: float) -> Candidate:
    """For tasks that may share a batch. The first is taken even if it is over the limit."""
    if waiting[0].alone or policy.unbatched:
        return Candidate(waiting[:1], True, waiting[:1], "full")

    limit = policy.max_size
    preferred = policy.preferred or (limit,)
    largest = max(preferred)
    total = length = mark = 0
    oldest = math.inf
    for task in waiting:
        grown = total + task.size
        if (length and grown > limit) or task.alone:
            break
        if grown > largest and not mark:
            mark = length
        total = grown
        length += 1
        if total in preferred:
            mark = length
        if task.admitted_at < oldest:
            oldest = task.admitted_at

    tasks = waiting[:length]
    full = length < len(waiting) or total >= limit
    settled = full or total >= policy.usual_size
    due_at = oldest + policy.wait_s
    overdue = policy.wait_s > 0 and now >= due_at
    if 0 < mark < length and not overdue:
        return Candidate(tasks, settled, tasks[:mark], "preferred")
    if full:
        return Candidate(tasks, settled, tasks, "full")
    if mark == length or total >= largest:
        return Candidate(tasks, settled, tasks, "preferred")
    if overdue or policy.wait_s == 0:
        return Candidate(tasks, settled, tasks, "timeout")
    return Candidate(tasks, settled, [], due_at=due_at)
