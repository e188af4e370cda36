"""What Redis tells of a queue at one instant, and what follows from it."""

import math
from collections import Counter
from collections.abc import Collection
from typing import Literal, NamedTuple

from ...base.records import InstanceCount, Reload, ReloadStep, WorkerCounts
from ..limits import Limits


class DeadFigures(NamedTuple):
    """A queue's dead letters in numbers."""

    kept: int
    ordinary: int
    """Those of errors that were final at once, as against crashes and exhausted retries."""
    bytes: int
    dropped: int
    """How many have ever been dropped for lack of room."""
    dropped_at_ms: int


class Figures(NamedTuple):
    """A queue's totals, controls and pace at one instant. `QueueAdmin.figures` reads them."""

    waiting: int
    """All tenants' tasks that could start, with jobs' rows and Celery's messages."""
    running: int
    deferred: int
    """Those of the waiting tasks that a worker holds, or has handed back."""
    delayed: int
    dead_letters: DeadFigures
    oldest_wait_s: float
    workers: dict[bytes, WorkerCounts]
    """The live ones, by the names under which Redis knows them."""
    now: float
    """The instant, on Redis's clock."""
    exists: bool
    """Whether a worker or a task has ever come to the queue."""
    paused: bool
    limits: Limits
    arrivals_per_s: float | None
    done_per_s: float | None
    """Like the arrivals, this is taken over the last 5 to 10 s, and is None where it is unknown."""
    failed_per_s: float | None
    """Those that ended in an error here."""
    held: int = 0
    """The results that wait for another queue, or for Celery's backend."""
    sharing: int = 0
    """Those of the waiting tasks that wait for the result of an equal one."""
    cache_hits: int = 0
    """The tasks that the cache has ever answered."""
    cache_bytes: int = 0

    @property
    def dead(self) -> int:
        return self.dead_letters.kept

    @property
    def drain_s(self) -> float | None:
        """The time until no task waits: infinite if that is never, and None if it is unknown."""
        if not self.waiting:
            return 0.0
        if self.paused or self.done_per_s == 0:
            return math.inf
        if self.done_per_s is None or self.arrivals_per_s is None:
            return None
        gain = self.done_per_s - self.arrivals_per_s
        return (self.waiting - self.sharing) / gain if gain > 0 else math.inf

    @property
    def model_versions(self) -> Counter[str]:
        """How many ready instances have each. Those that state none are left out."""
        instances = (one for worker in self.workers.values() for one in worker.instances)
        return Counter(one.model_version for one in instances if one.model_version)

    @property
    def is_unloaded(self) -> bool:
        """Whether all its instances wait for work, or for room, before they load."""
        workers = self.workers.values()
        is_loaded = any(worker.instances or worker.loading for worker in workers)
        return not is_loaded and any(worker.unloaded for worker in workers)

    def running_for_s(self, instance: InstanceCount) -> float:
        """How long the instance has been in its current batch, or 0 if it reports none."""
        return max(0.0, self.now - instance.running_since) if instance.running_since else 0.0


class ReloadProgress(NamedTuple):
    """A queue's last reload, and which of its workers are live."""

    order: Reload
    live: Collection[bytes]

    @property
    def workers(self) -> list[tuple[str, ReloadStep]]:
        """Each one's name and step."""
        return [
            (consumer.partition(" ")[0], self._step_now(consumer, step))
            for consumer, step in sorted(self.order.workers.items())
        ]

    def _step_now(self, consumer: str, reported: ReloadStep) -> ReloadStep:
        """A worker reports no more once it has stopped, or another has failed the reload."""
        if reported.step in ("done", "failed"):
            return reported
        if self.order.phase == "failed":
            return ReloadStep("dropped")
        return reported if consumer.encode() in self.live else ReloadStep("gone")

    @property
    def error(self) -> str:
        return self.order.error or next((step.error for _, step in self.workers if step.error), "")

    @property
    def state(self) -> Literal["loading", "switching", "done", "failed", "abandoned"]:
        steps = {step.step for _, step in self.workers} - {"gone"}
        if self.error:
            return "failed"
        if steps <= {"done"}:
            return "done" if steps else "abandoned"
        return "loading" if self.order.phase == "loading" else "switching"
