"""What a worker may ask of either scheduler, and what it gets back."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from ..base.records import Demand, HeldTask
from .batching import BatchPolicy, Reason
from .local_queue import LocalQueue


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
    """The handler is done with it, and its tasks are in `postprocess`."""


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

    def release(self, instance: str, number: int, now: float) -> None:
        """The handler is done with this batch, so the next may start before its tasks end."""
        return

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
