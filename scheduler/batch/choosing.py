"""Which of the batches that a worker could form goes next.

A batch has one priority and one batch key. A tenant that has a full batch waiting gets a batch of
its own, so its time can be measured and its failures stay its own. So does a tenant that keeps
failing. All other tenants share batches.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from operator import attrgetter

from ...base.records import HeldTask
from ..batching import BatchPolicy, Candidate, candidate_of
from ..interface import Batch
from ..priorities import LEVELS, Shares
from .latency import LatencyTarget

_PRIORITY, _SIZE = attrgetter("priority"), attrgetter("size")
_KEY_AND_TENANT = attrgetter("batch_key", "tenant")
_MAX_FILLED_IN_A_ROW = 7
"""After so many, a shared batch runs as it is, so that both kinds of batch are measured again."""
_MAX_FILLING = 2
"""What fills up a shared batch may take so many times as long as such a batch takes without it."""

_Group = tuple[bytes, bytes | None]
"""A batch key, and the tenant whose own batch it is, or None for a shared one."""
_Limits = Mapping[bytes, int]
"""The size to which a latency target keeps each tenant's batches. It is empty if none does."""


class BatchChooser:
    """Orders the candidates for one worker's batches, and learns from the batches that have run."""

    def __init__(self, policy: BatchPolicy) -> None:
        self._policy = policy
        self.shares = Shares()
        self.latency = LatencyTarget(policy.latency_target_s) if policy.latency_target_s else None
        self.first_left: int | None = None
        """The highest priority that the last pull has left in Redis for lack of room."""
        self._shared_s = 0.0
        """The time of the last shared batch that was not filled up."""
        self._filled_in_a_row = 0
        self._unit_s = math.inf
        """The time of the last batch, for each unit of its size."""

    def candidates(self, waiting: Iterable[HeldTask], now: float) -> Iterator[Candidate]:
        """Those that may leave, now or later, in their order. `waiting` is sorted by priority."""
        levels = {priority: list(tasks) for priority, tasks in groupby(waiting, _PRIORITY)}
        top = min(*levels, LEVELS[-1] if self.first_left is None else self.first_left, LEVELS[-1])
        if levels.keys() <= {top}:
            return self._of_level(levels[top], now) if levels else iter(())
        found = {priority: list(self._of_level(tasks, now)) for priority, tasks in levels.items()}
        own = found.pop(top, [])
        lower = [one for priority in sorted(found, reverse=True) for one in found[priority]]
        for priority, of_level in found.items():
            # Cheaper ones behind the first would spend the savings before they covered it.
            if first := next((one for one in of_level if one.due), None):
                seconds = sum(task.size * self._cost_s(task) for task in first.due)
                first.is_owed = self.shares.is_owed(priority, seconds)
        if own and not any(one.due for one in own) and any(one.due for one in lower):
            # Waiting for more would let a lower priority's batch start, and cost all of its time.
            own[0].due = own[0].tasks
        owed, pending = (one for one in lower if one.is_owed), (one for one in lower if not one.due)
        return iter([*owed, *own, *(pending if own else ())])

    def assigned(self, batch: Batch) -> None:
        if batch.is_owed:
            self.shares.spend(batch.priority, batch.estimate_s)
        if batch.is_shared:
            self._filled_in_a_row = 0 if batch.filler is None else self._filled_in_a_row + 1

    def revoked(self, batch: Batch) -> None:
        if batch.is_owed:
            self.shares.spend(batch.priority, -batch.estimate_s)

    def record(
        self, batch: Batch, seconds: float, now: float, waiting: Mapping[int, float]
    ) -> None:
        """The handler is done with a batch. `waiting` is as `Shares.earn` takes it."""
        if batch.is_owed:
            self.shares.spend(batch.priority, seconds - batch.estimate_s)
        else:
            self.shares.forfeit(batch.priority)
        self.shares.earn(batch.priority, seconds, waiting)
        self._unit_s = seconds / sum(part.size for part in batch.parts.values())
        if batch.is_shared and batch.filler is None:
            self._shared_s = seconds
        if self.latency:
            self.latency.record(batch, seconds, now)

    def _cost_s(self, task: HeldTask) -> float:
        """Until a tenant has run, its cost is a guess. One that is too high would keep it so."""
        standing = task.standing
        return standing.cost_s if standing.is_measured else min(standing.cost_s, self._unit_s)

    def _of_level(self, tasks: list[HeldTask], now: float) -> Iterator[Candidate]:
        target = None if self._policy.unbatched else self.latency
        limits = target.size_limits(tasks, now) if target else {}
        groups = _groups(tasks, lambda task: self._policy_for([task], limits).usual_size)
        for (key, tenant), members in groups.items():
            candidate = candidate_of(members, self._policy_for(members, limits), now)
            if tenant is None:
                others = (own for (other, _), own in groups.items() if other == key)
                fillers = (
                    [own for own in others if own is not members] if not candidate.full else []
                )
                candidate = self._filled(members, fillers, limits, now) or candidate
                candidate.is_shared = True
            yield candidate

    def _policy_for(self, tasks: list[HeldTask], limits: _Limits) -> BatchPolicy:
        policy = self._policy
        limit = min(limits[task.tenant] for task in tasks) if limits else policy.max_size
        if limit >= policy.max_size:
            return policy
        preferred = [size for size in policy.preferred if size <= limit]
        return replace(policy, max_size=limit, preferred=preferred)

    def _filled(
        self, shared: list[HeldTask], fillers: list[list[HeldTask]], limits: _Limits, now: float
    ) -> Candidate | None:
        """Fill up a shared batch from a tenant's own, if that slows it little.

        Or each few tasks of small tenants would cost the device the overhead of a whole batch.
        """
        for own in fillers if self._filled_in_a_row < _MAX_FILLED_IN_A_ROW else ():
            standing = own[-1].standing
            if standing.is_measured and not standing.is_failing:
                candidate = candidate_of(shared + own, self._policy_for(shared + own, limits), now)
                size = sum(map(_SIZE, candidate.due[len(shared) :]))
                if size and size * standing.cost_s <= _MAX_FILLING * self._shared_s:
                    candidate.filler = own[0].tenant
                    return candidate
        return None


def _groups(
    tasks: list[HeldTask], full_size_for: Callable[[HeldTask], int]
) -> dict[_Group, list[HeldTask]]:
    """The tasks that may share a batch, in the order of each group's first."""
    runs = [(group, list(run)) for group, run in groupby(tasks, _KEY_AND_TENANT)]
    missing: dict[_Group, int] = {}
    for group, run in runs:
        size = missing[group] if group in missing else full_size_for(run[0])
        missing[group] = 0 if run[-1].standing.is_failing else size - sum(map(_SIZE, run))
    groups: dict[_Group, list[HeldTask]] = {}
    for group, run in runs:
        groups.setdefault(group if missing[group] <= 0 else (group[0], None), []).extend(run)
    return groups
