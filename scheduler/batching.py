"""When a batch closes. A task is never passed for its size, and arrivals never extend a wait."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ..base.records import HeldTask

Reason = Literal["full", "preferred", "timeout"]


@dataclass(frozen=True)
class Policy:
    max_size: int
    wait_s: float = 0.0
    preferred: Sequence[int] = ()

    @property
    def usual_size(self) -> int:
        """The size of a batch under a backlog. Only a timeout lets one pass a preferred size."""
        return max(self.preferred) if self.preferred and not self.wait_s else self.max_size


@dataclass(slots=True)
class Run:
    """The longest stretch of one batch key that fits a batch, and what of it may leave."""

    tasks: list[HeldTask]
    full: bool
    """No arrival could add to what leaves."""
    due: list[HeldTask]
    reason: Reason = "timeout"
    due_at: float = math.inf


def runs(line: Iterable[HeldTask], policy: Policy, now: float) -> Iterator[Run]:
    """One run for each batch key, in the order of the keys' first tasks."""
    by_key: dict[bytes, list[HeldTask]] = {}
    for task in line:
        if task.batch_key in by_key:
            by_key[task.batch_key].append(task)
        else:
            by_key[task.batch_key] = [task]
    return (_run(tasks, policy, now) for tasks in by_key.values())


def _run(line: list[HeldTask], policy: Policy, now: float) -> Run:
    if line[0].alone:
        return Run(line[:1], True, line[:1], "full")

    limit = policy.max_size
    preferred = policy.preferred or (limit,)
    largest = max(preferred)
    total = length = mark = 0
    oldest = math.inf
    for task in line:
        grown = total + task.size
        if grown > limit or task.alone:
            break
        if grown > largest and not mark:
            mark = length
        total = grown
        length += 1
        if total in preferred:
            mark = length
        if task.admitted_at < oldest:
            oldest = task.admitted_at

    tasks = line[:length]
    full = length < len(line) or total == limit
    settled = full or total >= policy.usual_size
    due_at = oldest + policy.wait_s
    overdue = policy.wait_s > 0 and now >= due_at
    if 0 < mark < length and not overdue:
        return Run(tasks, settled, tasks[:mark], "preferred")
    if full:
        return Run(tasks, settled, tasks, "full")
    if mark == length or total >= largest:
        return Run(tasks, settled, tasks, "preferred")
    if overdue or policy.wait_s == 0:
        return Run(tasks, settled, tasks, "timeout")
    return Run(tasks, settled, [], due_at=due_at)
