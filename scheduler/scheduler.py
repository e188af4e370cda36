"""Which tasks of one queue go to which instance, and how much more the worker may pull.

A task is in exactly one place: the line, a staged batch or a started batch. An instance has
at most two batches, and only the second is staged. Its consumer count is 1 less its batches.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from ..base.records import Demand, HeldTask
from .batching import Policy, Run, runs
from .line import SHARED, Line
from .plan import Batch, Plan

OVERRUN_S = 0.05
"""A batch has overrun once it has taken twice as long as the one before it, plus this."""
_DEADLINE = attrgetter("deadline")


@dataclass(slots=True, eq=False)
class _Instance:
    id: str
    batches: list[Batch] = field(default_factory=list)
    open: bool = True
    blocked: bool = False
    """It has a batch to start, and waits for its device."""
    began_at: float = 0.0
    last_run_s: float = 0.0

    @property
    def staged(self) -> Batch | None:
        return self.batches[-1] if self.batches and self.batches[-1].started_at is None else None

    @property
    def overruns_at(self) -> float:
        return self.began_at + 2 * self.last_run_s + OVERRUN_S


class Scheduler:
    """`revoke(batch)` is the atomic race with the instance: True if the batch will never start.

    `acquire(instance)`, if given, asks for the device's resources before each batch. Such
    batches are never staged, since other queues must get a turn between them.
    """

    def __init__(
        self,
        policy: Policy,
        revoke: Callable[[Batch], bool],
        acquire: Callable[[str], bool] | None = None,
    ) -> None:
        self._policy = policy
        self._revoke = revoke
        self._acquire = acquire
        self._line = Line(policy.usual_size)
        self._instances: dict[str, _Instance] = {}
        self._numbers = itertools.count(1)
        self._started: list[Batch] = []

    # Instances

    def open(self, instance: str) -> None:
        self._instances[instance] = _Instance(instance)

    def close(self, instance: str, now: float) -> None:
        """Give the instance nothing more. What it has started, it may finish."""
        closing = self._instances[instance]
        closing.open = closing.blocked = False
        self._unstage(closing, now)
        self._line.share(instance)

    def remove(self, instance: str) -> list[Batch]:
        """Forget an instance that is gone. Returns the batches that it had not finished."""
        self._line.share(instance)
        batches = self._instances.pop(instance).batches
        self._started = [batch for batch in self._started if batch not in batches]
        return batches

    def consumers(self, instance: str) -> int:
        known = self._instances[instance]
        return known.open - len(known.batches)

    def shared_consumers(self) -> int:
        return sum(not instance.batches for instance in self._open())

    def is_busy(self, instance: str) -> bool:
        return instance in self._instances and bool(self._instances[instance].batches)

    def could_start_alone(self) -> bool:
        return not self._line and bool(self._idle())

    def blocked(self) -> list[str]:
        return [instance.id for instance in self._instances.values() if instance.blocked]

    # Tasks

    def add(self, tasks: list[HeldTask]) -> None:
        """Take in tasks whose sizes are at most the policy's."""
        self._line.add(tasks, [instance.id for instance in self._open()])

    def finish(self, instance: str, keys: Collection[int], now: float) -> list[HeldTask]:
        """Record that tasks of the instance's running batch have ended."""
        known = self._instances[instance]
        batch = known.batches[0]
        tasks = [batch.tasks.pop(key) for key in keys]
        if not batch.tasks:
            del known.batches[0]
            known.last_run_s, known.began_at = now - known.began_at, now
            if known.staged:
                self._start(known.staged, now)
        return tasks

    def withdraw(self, unwanted: Callable[[HeldTask], bool], now: float) -> list[HeldTask]:
        """Take out the unwanted tasks that have not started. Their mates keep their places."""
        for instance in self._newest_staged_first():
            if any(map(unwanted, instance.batches[-1].tasks.values())):
                self._unstage(instance, now)
        return self._line.remove(unwanted)

    def surplus(self, now: float) -> list[HeldTask]:
        """Take out what an idle instance of another worker could start sooner than ours."""
        if self._idle():
            return []
        return self.withdraw(lambda task: task.instance == SHARED, now)

    def batches(self) -> Iterator[Batch]:
        return (batch for instance in self._instances.values() for batch in instance.batches)

    def held(self) -> Iterator[HeldTask]:
        return itertools.chain(self._line, *(batch.tasks.values() for batch in self.batches()))

    @property
    def waiting(self) -> int:
        return len(self._line)

    @property
    def waiting_size(self) -> int:
        return self._line.total() + sum(map(self._line.total, self._instances))

    def demand(self) -> Demand:
        size, line = self._policy.usual_size, self._line
        aimed = {
            instance.id: max(0, (2 - len(instance.batches)) * size - line.total(instance.id))
            for instance in self._open()
        }
        idle = self._idle()
        return Demand(
            room=max(0, sum(aimed.values()) - line.total()),
            idle_room=max(0, len(idle) * size - line.total()),
            aimed_room=aimed,
            idle=bool(idle),
            suspect_size=size,
        )

    # Decisions

    def plan(self, now: float) -> Plan:
        plan = Plan()
        if self._line or any(instance.staged for instance in self._instances.values()):
            self._place(plan, now)
        else:
            for instance in self._instances.values():
                instance.blocked = False
        plan.started, self._started = self._started, []
        return plan

    def _place(self, plan: Plan, now: float) -> None:
        if self._next_deadline() <= now:
            plan.expired = self.withdraw(lambda task: task.deadline <= now, now)
        for instance in self._newest_staged_first():
            if self._must_unstage_at(instance) <= now:
                self._unstage(instance, now)

        # Instances with tasks of their own choose last, so that they stay free for those.
        free = [instance for instance in self._open() if not instance.batches]
        for instance in sorted(free, key=lambda instance: self._line.total(instance.id) > 0):
            self._serve(instance, plan, now)
        if self._line and not self._acquire:
            running = [instance for instance in self._open() if len(instance.batches) == 1]
            for instance in sorted(running, key=lambda busy: busy.began_at + busy.last_run_s):
                self._stage(instance, plan, now)

        plan.wake_at = min(
            plan.wake_at, self._next_deadline(), *map(self._must_unstage_at, self._open())
        )

    def _serve(self, instance: _Instance, plan: Plan, now: float) -> None:
        """Give an idle instance the first batch that is due."""
        # Staged tasks are older than those in the line, so they go first.
        for other in reversed(self._newest_staged_first()):
            if self._has_shared(other.batches[-1]) and self._unstage(other, now):
                break
        instance.blocked = False
        pending = []
        for run in runs(self._line.usable_by(SHARED, instance.id), self._policy, now):
            if run.due:
                break
            pending.append(run)
        else:
            if not pending:
                return
            run = pending[0]
            if self.demand().room and self.demand().aimed_room[instance.id]:
                plan.wake_at = min(plan.wake_at, *(run.due_at for run in pending))
                return
            # Many batch keys have filled the worker, so no run can grow by waiting.
            run.due, run.reason = run.tasks, "full"
        if self._acquire and not self._acquire(instance.id):
            instance.blocked = True
            return
        instance.began_at = now
        self._start(self._promise(instance, run, plan), now)

    def _stage(self, instance: _Instance, plan: Plan, now: float) -> None:
        """Put a full batch behind a running one, unless it would pass a task that is due."""
        usable = self._line.usable_by(SHARED, instance.id)
        for run in runs(usable, self._policy, now):
            if run.full:
                shared = any(task.instance == SHARED for task in run.due)
                if not (shared and (self._idle() or self._overruns_at(instance) <= now)):
                    self._promise(instance, run, plan)
            if run.due:
                return

    def _promise(self, instance: _Instance, run: Run, plan: Plan) -> Batch:
        self._line.take(run.due)
        tasks = {task.key: task for task in run.due}
        batch = Batch(next(self._numbers), instance.id, tasks, run.reason)
        instance.batches.append(batch)
        plan.send.append(batch)
        return batch

    def _start(self, batch: Batch, now: float) -> None:
        batch.started_at = now
        self._started.append(batch)

    def _unstage(self, instance: _Instance, now: float) -> bool:
        batch = instance.staged
        if batch is None:
            return False
        if not self._revoke(batch):
            self._start(batch, now)
            return False
        instance.batches.pop()
        self._line.defer(list(batch.tasks.values()))
        return True

    def _overruns_at(self, instance: _Instance) -> float:
        """When shared tasks should stop waiting behind this instance. A lone one has no rival."""
        return instance.overruns_at if len(self._instances) > 1 else math.inf

    def _must_unstage_at(self, instance: _Instance) -> float:
        staged = instance.staged
        return self._overruns_at(instance) if staged and self._has_shared(staged) else math.inf

    def _next_deadline(self) -> float:
        deadline = self._line.next_deadline()
        for instance in self._instances.values():
            if staged := instance.staged:
                deadline = min(deadline, *map(_DEADLINE, staged.tasks.values()))
        return deadline

    def _newest_staged_first(self) -> list[_Instance]:
        """Deferring batches to the front in this order leaves the oldest first."""
        staged = [instance for instance in self._instances.values() if instance.staged]
        return sorted(staged, key=lambda instance: -instance.batches[-1].number)

    def _open(self) -> list[_Instance]:
        return [instance for instance in self._instances.values() if instance.open]

    def _idle(self) -> list[_Instance]:
        return [
            instance for instance in self._open() if not instance.batches and not instance.blocked
        ]

    @staticmethod
    def _has_shared(batch: Batch) -> bool:
        return any(task.instance == SHARED for task in batch.tasks.values())
