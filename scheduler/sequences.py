"""The scheduler for handlers that generate text, where tasks join at every step."""

import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from ..base.records import Demand, HeldTask
from .batching import BatchPolicy, candidates
from .crash_policy import resumes_alone
from .interface import Batch, BatchPlan, Scheduler
from .local_queue import SHARED
from .priorities import LEVELS, Shares

_MAX_JOINS = 64
"""Batches that may pile up before an instance within one step; its socket holds only so many."""
_SLOTS_PER_SHARE = 4
"""Where higher priorities have every slot, a lower one may have one sequence for so many slots."""
_PIECE = re.compile(rb"[ \x80\x90\xa0\xb0](?=(.{48}))", re.DOTALL)
_BYTES_READ = 4096
_ONE_IN = 4
_REMEMBERED = 2**15


def _fingerprints(task: HeldTask) -> set[int]:
    """Hashes from the start of a prompt, to guess which instance has that start in its cache.

    The worker never decodes an input, so it hashes short pieces of the encoded bytes. Pieces begin
    at bytes that text often has, so a header of another length does not shift them. A wrong guess
    costs only speed, since the instance's own cache decides what is reused.
    """
    seed = zlib.crc32(task.tenant)
    hashes = {zlib.crc32(piece, seed) for piece in _PIECE.findall(task.input, 0, _BYTES_READ)}
    return {value for value in hashes if value % _ONE_IN == 0}


class SeenPrompts:
    """The fingerprints of what one instance was given lately."""

    def __init__(self) -> None:
        self._recent: set[int] = set()
        self._older: set[int] = set()

    def overlap(self, prints: set[int]) -> int:
        return len((prints & self._recent) | (prints & self._older))

    def add(self, prints: set[int]) -> None:
        if len(self._recent) > _REMEMBERED // 2:
            self._recent, self._older = set(), self._recent
        self._recent |= prints


@dataclass(slots=True, eq=False)
class _Instance:
    """What the scheduler has given to one instance."""

    id: str
    open: bool = True
    running: dict[int, Batch] = field(default_factory=dict)
    """Each running task's key, and the batch that it joined with."""
    by_priority: list[int] = field(default_factory=lambda: [0 for _ in LEVELS])
    """How many of those each priority has."""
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

    Nothing is staged, and the wait timeout holds only an instance that runs nothing. A priority
    may also have the slots of lower ones, and a few sequences for its share where higher ones have
    every slot. The instance then has more sequences than slots, and decides which of them step.
    """

    def __init__(self, policy: BatchPolicy, prefix_aware: bool) -> None:
        super().__init__(policy, policy.max_size)
        self._prefix_aware = prefix_aware
        self._instances: dict[str, _Instance] = {}
        self._declined = False
        """What was next could not join our sequences, so our free slots do not make us idle."""
        self._shares = Shares()
        """For lower priorities that cannot join what runs, as with another batch key."""
        self._owed: set[HeldTask] = set()
        """The running tasks that have passed a higher priority by those shares."""

    def open(self, instance: str) -> None:
        self._instances[instance] = _Instance(instance)

    def close(self, instance: str, now: float) -> None:
        self._instances[instance].open = False
        self._waiting.share(instance)

    def remove(self, instance: str) -> list[Batch]:
        self._waiting.share(instance)
        batches = list(dict.fromkeys(self._instances.pop(instance).running.values()))
        self._owed.difference_update(*(batch.tasks.values() for batch in batches))
        return batches

    def consumers(self, instance: str) -> int:
        known = self._instances[instance]
        return self._free(known) - (not known.open) * self._policy.max_size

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
        known = self._instances[instance]
        tasks = [known.running.pop(key).tasks.pop(key) for key in keys]
        for task in tasks:
            known.by_priority[task.priority] -= 1
        self._owed.difference_update(tasks)
        return tasks

    def record_costs(self, instance: str, costs: Mapping[int, float]) -> None:
        running = self._instances[instance].running
        for key, seconds in costs.items():
            task = running[key].tasks[key]
            task.device_s += seconds
            if task in self._owed:
                self._shares.spend(task.priority, seconds)
        shut_out = filter(self._is_shut_out, self._waiting)
        needs_s = {task.priority: task.standing.cost_s for task in shut_out}
        self._shares.earn(LEVELS[0], sum(costs.values()), needs_s)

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
        held = self._waiting.total
        room = max(0, sum(max(0, self._free(one) - held(one.id)) for one in self._open()) - held())
        pinned_room = {one.id: max(0, self._room(one, 0) - held(one.id)) for one in self._open()}
        empty = any(not instance.running for instance in self._open())
        idle = empty or (room > 0 and not self._waiting and not self._declined)
        return Demand(room, room * idle, pinned_room, idle, 1, tuple(map(self._spare, LEVELS)))

    def plan(self, now: float) -> BatchPlan:
        plan = BatchPlan()
        if not self._waiting:
            return plan
        plan.expired = self._waiting.remove(lambda task: task.deadline <= now)
        takers = [instance for instance in self._open() if self._may_take(instance, plan, now)]
        joining: dict[str, Batch] = {}
        owed = self._first_owed()
        for task in [*owed, *(task for task in self._waiting if task not in owed)]:
            usable = [instance for instance in takers if task.instance in (SHARED, instance.id)]
            able = [one for one in usable if self._room(one, task.priority) and one.accepts(task)]
            if not able:
                # Nothing passes it, so these instances drain until one can take it.
                takers = [one for one in takers if one not in usable or one.accepts(task)]
                continue
            chosen = self._choose(able, task)
            if chosen.id not in joining:
                joining[chosen.id] = Batch(next(self._numbers), chosen.id, {}, "timeout", now)
            task.started_at = now
            joining[chosen.id].tasks[task.key] = task
            chosen.running[task.key] = joining[chosen.id]
            chosen.by_priority[task.priority] += 1
            if task in owed:
                self._owed.add(task)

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

    def _first_owed(self) -> list[HeldTask]:
        """The task, if any, that instances must drain for though higher priorities wait."""
        for task in self._waiting:
            is_lower = task.priority > LEVELS[0]
            if is_lower and self._shares.is_owed(task.priority, task.standing.cost_s):
                return [task]
        return []

    def _is_shut_out(self, task: HeldTask) -> bool:
        """Whether higher priorities keep it from every instance, even for its share."""
        usable = (one for one in self._open() if task.instance in (SHARED, one.id))
        return all(
            any(one.by_priority[: task.priority]) and not one.accepts(task) for one in usable
        )

    def _choose(self, able: list[_Instance], task: HeldTask) -> _Instance:
        """One with a free slot if there is any: one that has the prefix, or else the least busy."""

        def rooms(instance: _Instance) -> tuple[int, int]:
            return self._free(instance), self._room(instance, task.priority)

        able = list(filter(self._free, able)) or able
        if not self._prefix_aware or len(self._instances) == 1:
            return max(able, key=rooms)
        prints = _fingerprints(task)
        chosen = max(able, key=lambda one: (one.seen.overlap(prints), rooms(one)))
        chosen.seen.add(prints)
        return chosen

    def _free(self, instance: _Instance) -> int:
        return max(0, self._policy.max_size - len(instance.running))

    def _room(self, instance: _Instance, priority: int) -> int:
        """How many more sequences of a priority the instance may be given."""
        slots, own = self._policy.max_size, instance.by_priority[priority]
        left = slots - sum(instance.by_priority[:priority])
        return max(0, (left if left > 0 else -(-slots // _SLOTS_PER_SHARE)) - own)

    def _spare(self, priority: int) -> int:
        """A priority's room. It is 0 if that is only the free slots, which all priorities share."""
        room = sum(self._room(instance, priority) for instance in self._open())
        is_more = room > sum(map(self._free, self._open()))
        return max(0, room - self._waiting.by_priority[priority]) * is_more

    def _open(self) -> list[_Instance]:
        return [instance for instance in self._instances.values() if instance.open]
