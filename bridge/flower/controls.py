"""What Celery's control commands do to a worker. It belongs to the worker's event loop."""

import asyncio
from collections import Counter

import structlog

from ...base.errors import JitneyError
from ...worker.observer import RunningWorker, ServedQueue

log = structlog.get_logger()

_MAX_CHANGE, _MAX_RESIZES = 64, 64


class WorkerControls:
    """Shuts a worker down, pauses its queues, and resizes them one command at a time."""

    def __init__(self, worker: RunningWorker) -> None:
        self._worker = worker
        self._in_turn = {queue: asyncio.Lock() for queue in worker.queues}
        self._resizing: set[asyncio.Task[None]] = set()

    def shutdown(self) -> dict[str, str]:
        self._worker.draining.set()
        return {"ok": "draining"}

    def pause(self, queue: str, paused: bool) -> dict[str, str]:
        queues = self._worker.queues
        if queue not in queues:
            raise JitneyError(
                f"this worker has no handler for the queue {queue!r}; it serves {', '.join(queues)}"
            )
        queues[queue].pause(paused)
        log.info("paused" if paused else "resumed", queue=queue)
        return {"ok": f"{'no longer consuming' if paused else 'consuming'} from {queue}"}

    def resize(self, count: object, direction: int) -> dict[str, str]:
        """Give each queue more instances, or fewer. The answer does not wait for a model."""
        if type(count) is not int or not 1 <= count <= _MAX_CHANGE:
            raise JitneyError(f"n must be a whole number from 1 to {_MAX_CHANGE}, not {count!r}")
        if len(self._resizing) >= _MAX_RESIZES:
            raise JitneyError(f"{_MAX_RESIZES} resizes are waiting; try again when they are done")
        able = {
            queue: served
            for queue, served in self._worker.queues.items()
            if (devices := [*served.devices().values()]) and len(devices) + direction * count >= 1
        }
        if not able:
            raise JitneyError("each queue must keep an instance; to pause one, cancel its consumer")
        for queue, served in able.items():
            task = asyncio.create_task(self._resize(queue, served, direction * count))
            self._resizing.add(task)
            task.add_done_callback(self._resizing.discard)
        return {"ok": f"{', '.join(able)} will {'grow' if direction > 0 else 'shrink'} by {count}"}

    async def _resize(self, queue: str, served: ServedQueue, change: int) -> None:
        async with self._in_turn[queue]:
            if not (devices := [*served.devices().values()]):
                return
            for _ in range(change):
                devices.append(Counter(devices).most_common()[-1][0])
            if change < 0:
                devices = devices[: max(1, len(devices) + change)]
            await served.scale(devices)
