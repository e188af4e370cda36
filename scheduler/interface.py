"""What a worker may ask of either scheduler, and what it gets back."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Self

from ..base.records import Demand, HeldTask, LatencyReport
from .batching import BatchPolicy, Candidate, Reason
from .local_queue import LocalQueue

_TENANT_AND_STANDING, _SIZE = attrgetter("tenant", "standing"), attrgetter("size")


@dataclass(slots=True)
class Part:
    """One tenant's tasks in a batch."""

    tasks: int = 0
    size: int = 0
    estimate_s: float = 0.0
    """The device time that their pulls have charged for them."""
    is_failing: bool = False
    """One of them has failed, or the tenant's tasks keep failing."""


def parts_of(tasks: Iterable[HeldTask]) -> dict[bytes, Part]:
    parts: dict[bytes, Part] = {}
    for (tenant, standing), run in itertools.groupby(tasks, _TENANT_AND_STANDING):
        part, sizes = parts.setdefault(tenant, Part()), list(map(_SIZE, run))
        part.tasks += len(sizes)
        part.size += sum(sizes)
        part.estimate_s += sum(sizes) * standing.cost_s
        part.is_failing |= standing.is_failing
    return parts


@dataclass(slots=True, eq=False)
class Batch:
    """Tasks that have been given to one instance together."""

    number: int
    instance: str
    tasks: dict[int, HeldTask]
    """Those not yet finished, by key."""
    reason: Reason
    started_at: float | None = None
    """None while it is staged behind another, and can still be revoked."""
    released: bool = False
    """It has given up its slot: its tasks are in `postprocess`, or it has paused."""
    paused: bool = False
    priority: int = 1
    parts: dict[bytes, Part] = field(default_factory=dict)
    """How many tasks of each tenant it began with, and their size. It is empty for `generate`."""
    admitted_at: float = 0.0
    """That of its first task."""
    has_suspect: bool = False
    """Its task runs alone because it was near a crash."""
    is_shared: bool = False
    filler: bytes | None = None
    is_owed: bool = False
    """`Candidate`, in batching.py, explains `is_shared`, `filler` and `is_owed`."""

    @classmethod
    def of(cls, number: int, instance: str, candidate: Candidate) -> Self:
        first, tasks = candidate.due[0], {task.key: task for task in candidate.due}
        return cls(
            *(number, instance, tasks, candidate.reason),
            priority=first.priority,
            parts=parts_of(candidate.due),
            admitted_at=first.admitted_at,
            has_suspect=first.alone,
            is_shared=candidate.is_shared,
            filler=candidate.filler,
            is_owed=candidate.is_owed,
        )

    @property
    def estimate_s(self) -> float:
        return sum(part.estimate_s for part in self.parts.values())


@dataclass(slots=True)
class BatchPlan:
    """What the worker must do now, and when it must ask again."""

    send: list[Batch] = field(default_factory=list)
    started: list[Batch] = field(default_factory=list)
    expired: list[HeldTask] = field(default_factory=list)
    returned: list[HeldTask] = field(default_factory=list)
    """Tasks to hand back to Redis, since they cannot start here soon."""
    wake_at: float = math.inf


class Scheduler(ABC):
    """Decides which of a queue's held tasks go to which instance, and how many more to pull.

    Each task that is added is in exactly one place: the local queue, or a batch.
    """

    def __init__(self, policy: BatchPolicy, batch_size: int) -> None:
        self._policy = policy
        self._waiting = LocalQueue(batch_size)
        self._numbers = itertools.count(1)

    def held(self) -> Iterator[HeldTask]:
        return itertools.chain(self._waiting, *(batch.tasks.values() for batch in self.batches()))

    @abstractmethod
    def open(self, instance: str) -> None:
        """Begin to give batches to an instance, or begin again after `close`."""

    @abstractmethod
    def close(self, instance: str, now: float) -> None:
        """Give the instance nothing more. What it has started, it may finish."""

    @abstractmethod
    def remove(self, instance: str) -> list[Batch]:
        """Forget an instance that is gone. Returns the batches that it had not finished."""

    @abstractmethod
    def add(self, tasks: list[HeldTask]) -> None:
        """Take in tasks whose sizes are at most the policy's."""

    @abstractmethod
    def plan(self, now: float) -> BatchPlan:
        """Form the batches that can leave now."""

    @abstractmethod
    def finish(self, instance: str, keys: Collection[int], now: float) -> list[HeldTask]:
        """Take out running tasks that have ended."""

    @abstractmethod
    def withdraw(self, unwanted: Callable[[HeldTask], bool], now: float) -> list[HeldTask]:
        """Take out the unwanted tasks that have not started. Their mates keep their places."""

    @abstractmethod
    def surplus(self, now: float) -> list[HeldTask]:
        """Take out what an idle instance of another worker could start sooner than ours."""

    @abstractmethod
    def demand(self) -> Demand:
        """How much more the worker may pull."""

    @abstractmethod
    def batches(self) -> Iterator[Batch]: ...

    @abstractmethod
    def consumers(self, instance: str) -> int:
        """The instance's consumer count: how much more it can start."""

    @abstractmethod
    def is_busy(self, instance: str) -> bool: ...

    @abstractmethod
    def could_start_alone(self) -> bool:
        """Whether one more task would start at once, on an instance that runs nothing else."""

    def release(self, instance: str, number: int, now: float, paused: bool = False) -> None:
        """The handler has finished or paused a batch, so the next may start before it ends."""
        return

    def paused(self, instance: str) -> list[int]:
        """The numbers of the batches that take their steps between the instance's others."""
        return []

    def batch(self, instance: str, step: int) -> Batch | None:
        """The batch that a report with this `batch` is of. Sequences have none."""
        return None

    def record_run(self, batch: Batch, seconds: float, now: float) -> None:
        """The handler has taken so long for a batch."""
        return

    def record_costs(self, instance: str, costs: Mapping[int, float]) -> None:
        """Sequences have had so many seconds of a step, by their keys."""
        return

    def note_left(self, priority: int | None) -> None:
        """A pull has left tasks of this priority in Redis, so lower ones must not start."""
        return

    def note_priorities(self, pulled_at: Iterable[float]) -> None:
        """When any worker last pulled a task of each priority."""
        return

    def latency(self, now: float) -> LatencyReport | None:
        return None

    def step_of(self, batch: Batch) -> int:
        """What the reports of the batch's steps will have as `batch`."""
        return 0

    def is_stepping(self, instance: str, step: int) -> bool:
        """Whether the instance owes another report with this `batch`."""
        return self.is_busy(instance)

    def record_round_trip(self, seconds: float, now: float) -> list[HeldTask]:
        """Record a round trip's time. Takes out what was pulled ahead, and is no longer needed."""
        return []

    def blocked(self) -> list[str]:
        """The instances that have a batch to start, and wait for their device's resources."""
        return []
