"""The scheduler for handlers that take a whole batch at a time."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from operator import attrgetter

from ...base.records import Demand, HeldTask, LatencyReport
from ..batching import BatchPolicy, Candidate
from ..crash_policy import needs_whole_instance
from ..interface import Batch, BatchPlan, Scheduler
from ..local_queue import SHARED
from ..priorities import LEVELS
from .choosing import BatchChooser
from .instance_batches import InstanceBatches
from .pull_ahead import PullAhead

_MAX_SIZE_AHEAD, MAX_BYTES_AHEAD = 4096, 2**26
"""A worker that holds so much pulls no further, so that its memory and heartbeats stay small."""
_DEADLINE = attrgetter("deadline")


class BatchScheduler(Scheduler):
    """Gives each instance a running batch in each slot and, so that it never waits, a staged one.

    An instance's consumer count is `concurrency` less its running and staged batches.
    `revoke(batch)` is the atomic race with the instance: True if the batch will never start.

    `acquire(instance)`, if given, asks for the device's resources before each batch. Such
    batches are never staged, since other queues must get a turn between them.
    """

    def __init__(
        self,
        policy: BatchPolicy,
        revoke: Callable[[Batch], bool],
        acquire: Callable[[str], bool] | None = None,
    ) -> None:
        super().__init__(policy, policy.usual_size)
        self._revoke = revoke
        self._acquire = acquire
        self._instances: dict[str, InstanceBatches] = {}
        self._started: list[Batch] = []
        self._chooser = BatchChooser(policy)
        self._pull_ahead = PullAhead()
        self._ahead = self._peak_ahead = 0
        """The size to hold beyond the staged batches: now, and at most since any went back."""

    def open(self, instance: str) -> None:
        new = InstanceBatches(instance, self._policy.concurrency)
        self._instances.setdefault(instance, new).open = True

    def close(self, instance: str, now: float) -> None:
        closing = self._instances[instance]
        closing.open = closing.blocked = False
        self._unstage(closing, now)
        self._waiting.share(instance)

    def remove(self, instance: str) -> list[Batch]:
        self._waiting.share(instance)
        batches = list(self._instances.pop(instance).batches.values())
        self._started = [batch for batch in self._started if batch not in batches]
        return batches

    def consumers(self, instance: str) -> int:
        return self._instances[instance].consumers

    def is_busy(self, instance: str) -> bool:
        return instance in self._instances and bool(self._instances[instance].batches)

    def could_start_alone(self) -> bool:
        return not self._waiting and any(not instance.batches for instance in self._idle())

    def step_of(self, batch: Batch) -> int:
        return batch.number

    def is_stepping(self, instance: str, step: int) -> bool:
        return step in self._instances[instance].batches

    def blocked(self) -> list[str]:
        return [instance.id for instance in self._instances.values() if instance.blocked]

    def add(self, tasks: list[HeldTask]) -> None:
        self._waiting.add(tasks, [instance.id for instance in self._open()])

    def batch(self, instance: str, step: int) -> Batch | None:
        return self._instances[instance].batches.get(step)

    def record_run(self, batch: Batch, seconds: float, now: float) -> None:
        passed = self._waiting.below(batch.priority)
        for instance in self._instances.values():
            if instance.staged and instance.staged.priority > batch.priority:
                passed += instance.staged.tasks.values()
        # The most that a batch of each priority can take, since its savings must reach that.
        size, waiting = self._policy.usual_size, dict[int, float]()
        for task in passed:
            batch_s = max(size, task.size) * task.standing.cost_s
            waiting[task.priority] = max(batch_s, waiting.get(task.priority, 0))
        self._chooser.record(batch, seconds, now, waiting)

    def note_left(self, priority: int | None) -> None:
        self._chooser.first_left = priority

    def note_priorities(self, pulled_at: Iterable[float]) -> None:
        for priority, at in enumerate(pulled_at):
            if self._chooser.latency:
                self._chooser.latency.note_task(priority, at)

    def latency(self, now: float) -> LatencyReport | None:
        target = self._chooser.latency
        return target.report(self._policy.max_size, now) if target else None

    def finish(self, instance: str, keys: Collection[int], now: float) -> list[HeldTask]:
        known = self._instances[instance]
        tasks, emptied = known.take(keys)
        for batch in emptied:
            self.release(instance, batch.number, now)
            del known.batches[batch.number]
            known.released -= 1
        return tasks

    def release(self, instance: str, number: int, now: float, paused: bool = False) -> None:
        known = self._instances[instance]
        if (batch := known.batches.get(number)) is None:
            return
        batch.paused = paused
        if batch.released:
            return
        assert batch.started_at is not None
        batch.released = True
        known.released += 1
        known.last_run_s, known.began_at = (now - batch.started_at) / known.concurrency, now
        self._pull_ahead.record_batch(known.last_run_s)
        if known.staged:
            self._start(known, known.staged, now)

    def paused(self, instance: str) -> list[int]:
        return [one.number for one in self._instances[instance].batches.values() if one.paused]

    def withdraw(self, unwanted: Callable[[HeldTask], bool], now: float) -> list[HeldTask]:
        for instance in self._newest_staged_first():
            if instance.staged and any(map(unwanted, instance.staged.tasks.values())):
                self._unstage(instance, now)
        return self._waiting.remove(unwanted)

    def surplus(self, now: float) -> list[HeldTask]:
        if self._idle():
            return []
        return self.withdraw(lambda task: task.instance == SHARED, now)

    def record_round_trip(self, seconds: float, now: float) -> list[HeldTask]:
        self._pull_ahead.record_round_trip(seconds)
        if self._chooser.latency:
            self._chooser.latency.round_trips.add(seconds, now)
        began_at = max((one.began_at for one in self._open() if one.batches), default=now)
        batch_each = self._policy.usual_size * len(self._open())
        needed = self._pull_ahead.batches(now - began_at) * batch_each
        needed = min(needed, max(_MAX_SIZE_AHEAD, batch_each))
        is_heavy = needed and sum(len(task.input) for task in self._waiting) > MAX_BYTES_AHEAD
        self._ahead, self._peak_ahead = 0 if is_heavy else needed, max(self._peak_ahead, needed)
        if 2 * needed >= self._peak_ahead:
            return []
        self._peak_ahead = needed
        return self._waiting.trim(needed + batch_each)

    def batches(self) -> Iterator[Batch]:
        return (batch for one in self._instances.values() for batch in one.batches.values())

    def demand(self) -> Demand:
        size, waiting = self._policy.usual_size, self._waiting
        pinned_room = {
            instance.id: max(0, (instance.consumers + 1) * size - waiting.total(instance.id))
            for instance in self._open()
        }
        idle = self._idle()
        capacity = sum(pinned_room.values()) + self._ahead * bool(pinned_room)
        return Demand(
            room=max(0, capacity - waiting.total()),
            idle_room=max(0, sum(one.consumers for one in idle) * size - waiting.total()),
            pinned_room=pinned_room,
            idle=bool(idle),
            batch_size=size,
            spare=self._spare(capacity - waiting.total()) if pinned_room else (),
        )

    def _spare(self, room: int) -> tuple[int, ...]:
        """A priority may use the room of the lower ones.

        In any case it has room for one batch, and for those that it is owed.
        """
        size, held = self._policy.usual_size, self._waiting.by_priority[:]
        for instance in self._instances.values():
            if instance.staged:
                held[instance.staged.priority] += size
        spare = []
        for level in LEVELS:
            owed = min(size * self._chooser.shares.batches_owed(level), _MAX_SIZE_AHEAD)
            passable = sum(held[level + 1 :])
            spare.append(max(0, size + owed - held[level], room + passable if passable else 0))
        return tuple(spare)

    def plan(self, now: float) -> BatchPlan:
        plan = BatchPlan()
        if self._chooser.latency:
            self.note_priorities(now if room else -math.inf for room in self._waiting.by_priority)
        if self._waiting or any(instance.staged for instance in self._instances.values()):
            self._place(plan, now)
        else:
            for instance in self._instances.values():
                instance.blocked = False
        plan.started, self._started = self._started, []
        return plan

    def _place(self, plan: BatchPlan, now: float) -> None:
        if self._next_deadline() <= now:
            plan.expired = self.withdraw(lambda task: task.deadline <= now, now)
        for instance in self._newest_staged_first():
            if self._must_unstage_at(instance) <= now or self._is_passed(instance):
                self._unstage(instance, now)

        # Instances with tasks of their own choose last, so that they stay free for those.
        free = self._free()
        free.sort(key=lambda one: (self._waiting.total(one.id) > 0, -one.consumers, one.released))
        while free:
            free = [one for one in free if self._serve(one, plan, now) and one.consumers > 0]
        for instance in self._open():
            if instance.only_above is not None:
                self._serve(instance, plan, now)
        if self._waiting and not self._acquire:
            running = [instance for instance in self._open() if instance.can_stage]
            for instance in sorted(running, key=lambda busy: busy.began_at + busy.last_run_s):
                self._stage(instance, plan, now)

        plan.wake_at = min(
            plan.wake_at, self._next_deadline(), *map(self._must_unstage_at, self._open())
        )

    def _serve(self, instance: InstanceBatches, plan: BatchPlan, now: float) -> bool:
        """Give a free slot the first batch that is due. Returns whether there was one."""
        # Staged tasks are older than those in the local queue, so they go first.
        for other in reversed(self._newest_staged_first()) if instance.consumers > 0 else ():
            if self._has_shared(other.staged) and self._unstage(other, now):
                break
        instance.blocked = False
        pending = []
        usable = self._waiting.usable_by(SHARED, instance.id)
        if (level := instance.only_above) is not None:
            usable = [task for task in usable if task.priority < level]
        for candidate in self._chooser.candidates(usable, now):
            if candidate.due:
                break
            pending.append(candidate)
        else:
            if not pending:
                return False
            candidate = pending[0]
            if self.demand().room and self.demand().pinned_room[instance.id]:
                plan.wake_at = min(plan.wake_at, *(candidate.due_at for candidate in pending))
                return False
            # Many batch keys have filled the worker, so no batch can grow by waiting.
            candidate.due, candidate.reason = candidate.tasks, "full"
        if instance.batches and self._is_exclusive(candidate):
            return False  # Nothing passes it, so the instance drains.
        if self._acquire and not self._acquire(instance.id):
            instance.blocked = True
            return False
        instance.began_at = now
        self._start(instance, self._assign(instance, candidate, plan), now)
        return True

    def _stage(self, instance: InstanceBatches, plan: BatchPlan, now: float) -> None:
        """Put a full batch behind a running one, unless it would pass a task that is due."""
        usable = self._waiting.usable_by(SHARED, instance.id)
        for candidate in self._chooser.candidates(usable, now):
            if candidate.full and not self._is_exclusive(candidate):
                shared = any(task.instance == SHARED for task in candidate.due)
                if not (shared and (self._idle() or self._overruns_at(instance) <= now)):
                    instance.staged = self._assign(instance, candidate, plan)
            if candidate.due:
                return

    def _assign(self, instance: InstanceBatches, candidate: Candidate, plan: BatchPlan) -> Batch:
        self._waiting.take(candidate.due)
        batch = Batch.of(next(self._numbers), instance.id, candidate)
        self._chooser.assigned(batch)
        instance.batches[batch.number], instance.exclusive = batch, self._is_exclusive(candidate)
        plan.send.append(batch)
        return batch

    def _is_exclusive(self, candidate: Candidate) -> bool:
        return needs_whole_instance(candidate.tasks[0], self._policy)

    def _start(self, instance: InstanceBatches, batch: Batch, now: float) -> None:
        batch.started_at, instance.staged = now, None
        self._started.append(batch)

    def _unstage(self, instance: InstanceBatches, now: float) -> bool:
        batch = instance.staged
        if batch is None:
            return False
        if not self._revoke(batch):
            self._start(instance, batch, now)
            return False
        del instance.batches[batch.number]
        instance.staged = None
        self._chooser.revoked(batch)
        self._waiting.defer(list(batch.tasks.values()))
        return True

    def _is_passed(self, instance: InstanceBatches) -> bool:
        """Whether a higher priority must go before the instance's staged batch."""
        batch, left = instance.staged, self._chooser.first_left
        if not batch or batch.is_owed:
            return False
        held = self._waiting.top_priority(SHARED, instance.id)
        return batch.priority > (held if left is None else min(held, left))

    def _overruns_at(self, instance: InstanceBatches) -> float:
        """When shared tasks should stop waiting behind this instance. A lone one has no rival."""
        return instance.overruns_at if len(self._instances) > 1 else math.inf

    def _must_unstage_at(self, instance: InstanceBatches) -> float:
        return self._overruns_at(instance) if self._has_shared(instance.staged) else math.inf

    def _next_deadline(self) -> float:
        deadline = self._waiting.next_deadline()
        for instance in self._instances.values():
            if staged := instance.staged:
                deadline = min(deadline, *map(_DEADLINE, staged.tasks.values()))
        return deadline

    def _newest_staged_first(self) -> list[InstanceBatches]:
        """Deferring batches to the front in this order leaves the oldest first."""
        staged = {one.staged.number: one for one in self._instances.values() if one.staged}
        return [staged[number] for number in sorted(staged, reverse=True)]

    def _open(self) -> list[InstanceBatches]:
        return [instance for instance in self._instances.values() if instance.open]

    def _free(self) -> list[InstanceBatches]:
        return [instance for instance in self._instances.values() if instance.consumers > 0]

    def _idle(self) -> list[InstanceBatches]:
        return [instance for instance in self._free() if not instance.blocked]

    @staticmethod
    def _has_shared(batch: Batch | None) -> bool:
        return bool(batch and any(task.instance == SHARED for task in batch.tasks.values()))
