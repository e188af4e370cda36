"""What lives beside a worker's queues, watching or steering them: metrics, the Celery bridge.

All of it runs on the worker's event loop, and must never block it.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from ..base.engine import Report
from ..base.records import HeldTask
from ..broker.holder import Ending
from ..config import WorkerConfig
from ..scheduler import Batch

if TYPE_CHECKING:
    from .dispatcher import Dispatcher

T = TypeVar("T")


@dataclass
class RunningWorker:
    config: WorkerConfig
    dispatchers: dict[str, "Dispatcher"] = field(default_factory=dict)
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


class Companion:
    """Each method does nothing until it is overridden."""

    async def run(self, worker: RunningWorker) -> None:
        """Return soon after `worker.drained` is set. A StartError stops the worker."""

    def started(self, queue: str, batch: Batch) -> None:
        """The batch's tasks have started. Its dict of tasks shrinks as they end."""

    def stepped(self, queue: str, instance: str, report: Report) -> None:
        """An instance has finished a step."""

    def began_streaming(self, queue: str, task: HeldTask) -> None:
        """The task has made its first chunk."""

    def published(self, queue: str, endings: Sequence[Ending]) -> None:
        """Redis has taken these final results from this worker."""

    def ended_in_redis(self, queue: str, statuses: Mapping[str, int]) -> None:
        """So many tasks have ended in no worker's hands. One worker hears of each."""

    def reclaimed(self, queue: str, count: int) -> None:
        """This worker has returned so many tasks of a dead one."""

    def instance_lost(self, queue: str, instance: str) -> None:
        """An instance has died, and is being replaced."""
