"""What the queues of one worker share: the devices' resources, and the one place for a trial."""

import asyncio
from collections.abc import Callable, Collection

from ..base.errors import StartError
from ..config import WorkerConfig
from ..scheduler import ResourcePool


class Sharing:
    def __init__(self, config: WorkerConfig) -> None:
        try:
            self._pool = ResourcePool(
                {name: queue.resources for name, queue in config.queues.items()},
                {name: queue.weight for name, queue in config.queues.items()},
                config.settings.device_resources,
            )
        except ValueError as error:
            raise StartError(str(error)) from None
        self._listeners: list[Callable[[], None]] = []
        self.trial: str | None = None
        """The queue that runs or fetches a task on trial. Two at once would share the blame."""

    def on_release(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    def acquire(self, queue: str, instance: str, device: str) -> bool:
        return self._pool.acquire(queue, instance, device)

    def fits(self, queue: str, device: str) -> bool:
        return self._pool.fits(queue, device)

    def keep(self, queue: str, running: Collection[str], waiting: Collection[str]) -> None:
        # Listeners run later, so the queue that released has asked for its next turn by then.
        if self._pool.keep(queue, running, waiting):
            for listener in self._listeners:
                asyncio.get_running_loop().call_soon(listener)

    def hold_trial(self, queue: str, wanted: bool) -> bool:
        if self.trial in (None, queue):
            self.trial = queue if wanted else None
        return self.trial == queue
