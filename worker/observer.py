"""All that an adapter, such as the metrics or the Celery bridge, sees of a worker.

An adapter subclasses `Observer` to be told of events, and asks questions through a `RunningWorker`.
Both are used on the worker's event loop, which an adapter must never block.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from ..base.engine import Report
from ..base.records import Ending, HeldTask, WorkerCounts
from ..config import WorkerConfig
from ..scheduler import Batch

T = TypeVar("T")


class ServedQueue(Protocol):
    """One queue of a running worker. Any thread may read its two flags."""

    paused: bool

    @property
    def connected(self) -> bool:
        """Whether its last round trip to Redis succeeded."""

    def counts(self) -> WorkerCounts: ...
    def running(self) -> list[HeldTask]: ...
    def unstarted(self) -> list[HeldTask]: ...

    def devices(self) -> dict[str, str]:
        """The device of each instance, loaded or not, by its id."""

    def pause(self, paused: bool) -> None:
        """Stop pulling and hand back what has not started, or go on again."""

    async def scale(self, devices: Sequence[str]) -> str:
        """Have instances on just these devices. Returns why that failed, or ""."""


@dataclass
class RunningWorker:
    """A worker's settings, its queues, and how far it has got with stopping."""

    config: WorkerConfig
    queues: Mapping[str, ServedQueue]
    draining: asyncio.Event = field(default_factory=asyncio.Event)
    """Setting it shuts the worker down, as SIGTERM does."""
    drained: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once every queue has published its last result."""
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    def ask(self, work: Callable[[], T], patience_s: float) -> T:
        """From another thread: do the work on the worker's loop, and wait for its answer."""

        async def call() -> T:
            return work()

        return asyncio.run_coroutine_threadsafe(call(), self.loop).result(patience_s)


class Observer:
    """Receives a worker's events. Each method does nothing until it is overridden."""

    async def run(self, worker: RunningWorker) -> None:
        """Return soon after `worker.drained` is set. A StartError stops the worker."""

    def started(self, queue: str, batch: Batch) -> None:
        """The batch's tasks have started. Its dict of tasks shrinks as they end."""

    def stepped(self, queue: str, instance: str, report: Report) -> None:
        """An instance has finished a step. A batch may take several, as `Report` explains."""

    def ran(self, queue: str, endings: Sequence[Ending]) -> None:
        """A step has ended these attempts. For a very quick one, this may precede `started`."""

    def began_streaming(self, queue: str, task: HeldTask) -> None:
        """The task has made its first chunk."""

    def published(self, queue: str, endings: Sequence[Ending]) -> None:
        """Redis has taken these final results from this worker."""

    def ended_in_redis(self, queue: str, statuses: Mapping[str, int]) -> None:
        """Redis has ended tasks by itself, counted by status. Only one worker is told of each."""

    def reclaimed(self, queue: str, count: int) -> None:
        """This worker has put `count` tasks of a dead worker back in the queue."""

    def instance_lost(self, queue: str, instance: str) -> None:
        """An instance has died, and is being replaced."""

    def loaded(self, queue: str, seconds: float) -> None:
        """An instance has loaded its handler."""

    def load_failed(self, queue: str) -> None:
        """An instance could not load its handler."""

    def swapped_out(self, queue: str) -> None:
        """An instance is being unloaded, to make room for another."""
