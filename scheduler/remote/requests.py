"""The scheduler for a handler that sends each task to another server, as a request of its own."""

import math
from collections.abc import Callable, Iterator
from itertools import chain

from ...base.records import Demand, HeldTask
from ..batch.batches import MAX_BYTES_AHEAD, BatchScheduler
from ..batch.instance_batches import InstanceBatches
from ..batching import BatchPolicy, Candidate
from ..interface import Batch, BatchPlan
from .throttle import Throttle

_LEAD_S = 0.25
"""While requests are slowed, the worker holds only the tasks that it can send within this time."""
_MAX_RESTING = 256


class RequestScheduler(BatchScheduler):
    """Starts tasks only as fast as the server takes them. Redis keeps the others, in their order.

    A task that the server has refused returns to the front of the queue, and so is soon pulled
    again. It then rests here until it is due, and the tasks behind it go first. That is how probes
    rotate among tasks, and why a few bad inputs cannot block a queue.

    A resting task reserves nothing of the queue's `rate_limit`, or no other could pass it. So when
    it falls due it goes through Redis once more, which lets it out at that rate.
    """

    def __init__(
        self,
        policy: BatchPolicy,
        revoke: Callable[[Batch], bool],
        acquire: Callable[[str], bool] | None,
        throttle: Throttle,
    ) -> None:
        super().__init__(policy, revoke, acquire)
        self.throttle = throttle
        self._suspects = self.throttle.suspects
        self._resting: list[HeldTask] = []
        self._allowance = math.inf
        """How many requests could be sent within the lead, as of the last plan."""
        self._is_troubled = False
        self._planned_at = -math.inf

    def held(self) -> Iterator[HeldTask]:
        return chain(super().held(), self._resting)

    def resting(self) -> set[HeldTask]:
        return set(self._resting)

    def add(self, tasks: list[HeldTask]) -> None:
        self._resting += filter(self._must_rest, tasks)
        super().add([task for task in tasks if not self._must_rest(task)])

    def remove(self, instance: str) -> list[Batch]:
        batches = super().remove(instance)
        for batch in batches:
            for task in batch.tasks.values():
                self.throttle.ended(task)
        return batches

    def withdraw(self, unwanted: Callable[[HeldTask], bool], now: float) -> list[HeldTask]:
        return self._take_resting(unwanted) + super().withdraw(unwanted, now)

    def demand(self) -> Demand:
        free = super().demand()
        if self._allowance == math.inf and not (self._resting or self._is_troubled):
            return free
        room = int(max(0, min(free.room, self._allowance - len(self._waiting))))
        if self.throttle.is_probing and room:  # Reach past the tasks that have been tried.
            room += max(0, min(len(self._suspects), _MAX_RESTING) - len(self._resting))
        if self._rests_too_much():
            room = 0
        pinned_room = {instance: min(own, room) for instance, own in free.pinned_room.items()}
        idle_room = min(free.idle_room, room)
        return Demand(room, idle_room, pinned_room, free.idle and room > 0, free.batch_size)

    def plan(self, now: float) -> BatchPlan:
        self.throttle.advance(now)
        self._planned_at = now
        if self.throttle.is_probing and now >= self.throttle.next_at and not self._waiting:
            self._wake_probe(now)
        plan = super().plan(now)
        plan.expired += self._take_resting(lambda task: task.deadline <= now)
        self._is_troubled = self.throttle.is_troubled(now)
        self._allowance, next_at = self._allowed_soon(now), self.throttle.next_at
        if not self._allowance:
            plan.returned = self.withdraw(lambda _: True, now)
        elif len(self._waiting) > 2 * self._allowance:
            plan.returned = self._waiting.trim(int(self._allowance))
        plan.returned += self._take_resting(lambda task: not self._must_rest(task))
        times = [self.throttle.advance(now), next_at - _LEAD_S, next_at]
        for task in self._resting:
            times += self._suspects.due_at(task), task.deadline
        plan.wake_at = min([plan.wake_at, *(moment for moment in times if moment > now)])
        return plan

    def _allowed_soon(self, now: float) -> float:
        next_at = self.throttle.next_at
        if now < next_at - _LEAD_S:
            return 0
        return 1 if self.throttle.is_probing else 1 + _LEAD_S * self.throttle.rate

    def _must_rest(self, task: HeldTask) -> bool:
        if task not in self._suspects:
            return False
        return self.throttle.is_probing or self._suspects.due_at(task) > self._planned_at

    def _wake_probe(self, now: float) -> None:
        """With no untried task at hand, the probe is the one that was tried longest ago."""
        due = [task for task in self._resting if self._suspects.due_at(task) <= now]
        if not due and self._rests_too_much():  # There is no room to pull an untried one.
            due = self._resting
        if due:
            probe = min(due, key=self._suspects.last_tried_at)
            self._resting.remove(probe)
            super().add([probe])

    def _rests_too_much(self) -> bool:
        size = sum(len(task.input) for task in self._resting)
        return len(self._resting) >= _MAX_RESTING or size > MAX_BYTES_AHEAD

    def _take_resting(self, wanted: Callable[[HeldTask], bool]) -> list[HeldTask]:
        taken = list(filter(wanted, self._resting))
        if taken:
            self._resting = [task for task in self._resting if not wanted(task)]
        return taken

    def _serve(self, instance: InstanceBatches, plan: BatchPlan, now: float) -> bool:
        return now >= self.throttle.next_at and super()._serve(instance, plan, now)

    def _stage(self, instance: InstanceBatches, plan: BatchPlan, now: float) -> None:
        """A staged task starts as soon as a slot is free, so none is staged while we hold back."""
        if self._allowed_soon(now) == math.inf and not self.throttle.is_troubled(now):
            super()._stage(instance, plan, now)

    def _start(self, instance: InstanceBatches, batch: Batch, now: float) -> None:
        super()._start(instance, batch, now)
        for task in batch.tasks.values():
            self.throttle.sent(task, now)

    def _is_exclusive(self, candidate: Candidate) -> bool:
        return super()._is_exclusive(candidate) or self._suspects.runs_alone(candidate.tasks[0])

    def _idle(self) -> list[InstanceBatches]:
        """A worker whose server is in trouble leaves the tasks to any whose server is not."""
        return [] if self._is_troubled else super()._idle()
