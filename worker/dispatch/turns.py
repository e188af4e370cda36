"""One queue's turns at the devices that it shares with other queues, under `resources`."""

import asyncio
from collections.abc import Callable, Iterable

from ...base.records import InstanceCount
from ...scheduler import ResourcePool, Scheduler


class DeviceTurns:
    """Takes a device's resources for each batch, and wakes the other queues when it frees them.

    `wakers` is one list for all the queues of a worker. Each adds what makes it try again.
    """

    def __init__(self, queue: str, pool: ResourcePool, wakers: list[Callable[[], None]]) -> None:
        self._queue = queue
        self._pool = pool
        self._wakers = wakers

    def join(self, wake: Callable[[], None]) -> None:
        self._wakers.append(wake)

    def acquire(self, instance: str, device: str) -> bool:
        return self._pool.acquire(self._queue, instance, device)

    def could_start(self, instances: Iterable[InstanceCount]) -> bool:
        """Whether any of them has both room for a batch and a device that is free for it."""
        return any(
            one.consumers > 0 and self._pool.fits(self._queue, one.device) for one in instances
        )

    def release_unused(self, scheduler: Scheduler) -> None:
        running = [batch.instance for batch in scheduler.batches() if not batch.released]
        if self._pool.keep(self._queue, running, scheduler.blocked()):
            for wake in self._wakers:
                # Later, so that this queue has asked for its next turn by then.
                asyncio.get_running_loop().call_soon(wake)
