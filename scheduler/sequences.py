"""The scheduler for handlers that generate text, where tasks join at every step."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from ..base.records import Demand, HeldTask
from .affinity import SeenPrompts, fingerprints
from .batching import BatchPolicy, candidates
from .crash_policy import resumes_alone
from .interface import Batch, BatchPlan, Scheduler
from .local_queue import SHARED

_MAX_JOINS = 64
"""Batches that may pile up before an instance within one step; its socket holds only so many."""


@dataclass(slots=True, eq=False)
class _Instance:
    """What the scheduler has given to one instance."""

    id: str
    open: bool = True
    running: dict[int, Batch] = field(default_factory=dict)
    """Each running task's key, and the batch that it joined with."""
    joins: int = 0
    """Batches given to it since its last step."""
    seen: SeenPrompts = field(default_factory=SeenPrompts)

    def accepts(self, task: HeldTask) -> bool:
        for key, batch in self.running.items():
            mate = batch.tasks[key]
            return not (task.alone or mate.alone) and task.batch_key == mate.batch_key
        return True


class SequenceScheduler(Scheduler):
    """Gives each instance as many sequences as it has free slots, which are its consumer count.

    Nothing is staged, and the wait timeout holds only an instance that runs nothing.
    """

    def __init__(self, policy: BatchPolicy, prefix_aware: bool) -> None:
        super().__init__(policy, policy.max_size)
        self._prefix_aware = prefix_aware
        self._instances: dict[str, _Instance] = {}
        self._declined = False
        """What was next could not join our sequences, so our free slots do not make us idle."""

    def open(self, instance: str) -> None:
        self._instances[instance] = _Instance(instance)

    def close(self, instance: str, now: float) -> None:
        self._instances[instance].open = False
        self._waiting.share(instance)

    def remove(self, instance: str) -> list[Batch]:
        self._waiting.share(instance)
        return list(dict.fromkeys(self._instances.pop(instance).running.values()))

    def consumers(self, instance: str) -> int:
        known = self._instances[instance]
        return known.open * self._policy.max_size - len(known.running)

    def is_busy(self, instance: str) -> bool:
        return instance in self._instances and bool(self._instances[instance].running)

    def could_start_alone(self) -> bool:
        return not self._waiting and any(not instance.running for instance in self._open())

    def add(self, tasks: list[HeldTask]) -> None:
        for task in tasks:
            task.alone = resumes_alone(task)
        self._waiting.add(tasks, [instance.id for instance in self._open()])

    def finish(self, instance: str, keys: Collection[int], now: float) -> list[HeldTask]:
        self._instances[instance].joins = 0
        self._declined &= not keys
        running = self._instances[instance].running
        return [running.pop(key).tasks.pop(key) for key in keys]

    def withdraw(self, unwanted: Callable[[HeldTask], bool], now: float) -> list[HeldTask]:
        return self._waiting.remove(unwanted)

    def surplus(self, now: float) -> list[HeldTask]:
        if any(not instance.running for instance in self._open()):
            return []
        surplus = self._waiting.remove(lambda task: task.instance == SHARED)
        self._declined |= bool(surplus)
        return surplus

    def batches(self) -> Iterator[Batch]:
        joined = (batch for one in self._instances.values() for batch in one.running.values())
        return iter(dict.fromkeys(joined))

    def demand(self) -> Demand:
        free = {instance.id: self._free(instance) for instance in self._open()}
        pinned_room = {id_: max(0, slots - self._waiting.total(id_)) for id_, slots in free.items()}
        room = max(0, sum(pinned_room.values()) - self._waiting.total())
        empty = any(not instance.running for instance in self._open())
        idle = empty or (room > 0 and not self._waiting and not self._declined)
        return Demand(room, room * idle, pinned_room, idle, batch_size=1)

    def plan(self, now: float) -> BatchPlan:
        plan = BatchPlan()
        if not self._waiting:
            return plan
        plan.expired = self._waiting.remove(lambda task: task.deadline <= now)
        takers = [instance for instance in self._open() if self._may_take(instance, plan, now)]
        joining: dict[str, Batch] = {}
        for task in list(self._waiting):
            usable = [instance for instance in takers if task.instance in (SHARED, instance.id)]
            able = [one for one in usable if self._free(one) and one.accepts(task)]
            if not able:
                # Nothing passes it, so these instances drain until one can take it.
                takers = [instance for instance in takers if instance not in usable]
                continue
            chosen = self._choose(able, task)
            if chosen.id not in joining:
                joining[chosen.id] = Batch(next(self._numbers), chosen.id, {}, "timeout", now)
            task.started_at = now
            joining[chosen.id].tasks[task.key] = task
            chosen.running[task.key] = joining[chosen.id]

        for batch in joining.values():
            self._instances[batch.instance].joins += 1
            self._waiting.take(list(batch.tasks.values()))
        plan.send, plan.started = list(joining.values()), list(joining.values())
        plan.wake_at = min(plan.wake_at, self._waiting.next_deadline())
        return plan

    def _may_take(self, instance: _Instance, plan: BatchPlan, now: float) -> bool:
        if instance.running:
            return instance.joins < _MAX_JOINS
        pending = list(candidates(self._waiting.usable_by(SHARED, instance.id), self._policy, now))
        if any(one.due for one in pending):
            return True
        plan.wake_at = min([plan.wake_at, *(one.due_at for one in pending)])
        return False

    def _choose(self, able: list[_Instance], task: HeldTask) -> _Instance:
        """Of the instances with a free slot: one that has the prefix, or else the least busy."""
        if not self._prefix_aware or len(self._instances) == 1:
            return max(able, key=self._free)
        prints = fingerprints(task)
        chosen = max(able, key=lambda one: (one.seen.overlap(prints), self._free(one)))
        chosen.seen.add(prints)
        return chosen

    def _free(self, instance: _Instance) -> int:
        return self._policy.max_size - len(instance.running)

    def _open(self) -> list[_Instance]:
        return [instance for instance in self._instances.values() if instance.open]
