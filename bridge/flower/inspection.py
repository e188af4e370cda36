"""What `celery inspect` and Flower's worker page are told. It holds no secret.

It belongs to the worker's event loop, whose state it reads.
"""

import os
import time
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from ...base.records import HeldTask
from ...worker.observer import RunningWorker, ServedQueue
from ..previews import preview, size_of
from ..servers import Servers


@dataclass
class Tally:
    """One queue's work in this worker so far."""

    results: int = 0
    batches: int = 0
    sizes: int = 0
    run_s: float = 0.0


class Inspection:
    """Describes a running worker in the shapes that Celery's own would."""

    def __init__(
        self, worker: RunningWorker, hostname: str, servers: Servers, tallies: dict[str, Tally]
    ) -> None:
        self._worker = worker
        self._hostname = hostname
        self._servers = servers
        self._tallies = tallies
        self._began = time.monotonic()

    def stats(self) -> dict[str, Any]:
        queues = self._worker.config.queues
        instances = {queue: _instances(served) for queue, served in self._worker.queues.items()}
        return {
            "pid": os.getpid(),
            "uptime": round(time.monotonic() - self._began),
            "total": {queue: tally.results for queue, tally in self._tallies.items()},
            "broker": {"transport": "redis", "url": self._servers.broker.shown},
            "prefetch_count": sum(2 * len(instances[q]) * queues[q].max_batch_size for q in queues),
            "pool": {
                "implementation": "jitney",
                "max-concurrency": sum(map(len, instances.values())),
                **{f"instances of {queue}": described for queue, described in instances.items()},
            },
            **{f"batches of {queue}": self._batches(queue) for queue in queues},
        }

    def active_queues(self) -> list[dict[str, Any]]:
        flags = {"durable": True, "exclusive": False, "auto_delete": False, "no_ack": False}
        unused = dict.fromkeys(("alias", "queue_arguments", "binding_arguments"))
        return [
            {"name": queue, "exchange": {"name": queue, "type": "direct"}, "routing_key": queue}
            | flags
            | unused
            for queue, served in self._worker.queues.items()
            if not served.paused
        ]

    def registered(self) -> list[str]:
        return sorted(self._worker.queues)

    def tasks(self, running: bool, safe: bool = False) -> list[dict[str, Any]]:
        return [
            self._described(queue, task, running, safe)
            for queue, served in self._worker.queues.items()
            for task in (served.running() if running else served.unstarted())
        ]

    def conf(self) -> dict[str, Any]:
        config = self._worker.config
        shown = _public(config.settings) | {
            "broker_url": self._servers.broker.shown,
            "result_backend": self._servers.backend.shown,
        }
        for queue, settings in config.queues.items():
            shown |= {f"{queue}.{name}": value for name, value in _public(settings).items()}
        return shown

    def _batches(self, queue: str) -> dict[str, float]:
        tally = self._tallies[queue]
        return {
            "count": tally.batches,
            "mean_size": round(tally.sizes / (tally.batches or 1), 1),
            "max_batch_size": self._worker.config.queues[queue].max_batch_size,
            "mean_run_ms": round(1000 * tally.run_s / (tally.batches or 1), 1),
        }

    def _described(self, queue: str, task: HeldTask, running: bool, safe: bool) -> dict[str, Any]:
        shown = size_of(task.input) if safe or task.tenant else preview(task.input, task.codec)
        return {
            "id": task.id.decode(errors="replace"),
            "name": queue,
            "type": queue,
            "args": f"({shown},)" if safe else [shown],
            "kwargs": "{}" if safe else {},
            "hostname": self._hostname,
            "acknowledged": False,
            "delivery_info": {"exchange": "", "routing_key": queue},
            "worker_pid": os.getpid() if running else None,
        }


def _instances(served: ServedQueue) -> list[str]:
    states = {one.id: f"consumer count {one.consumers}" for one in served.counts().instances}
    return [
        f"{id_} on {device} ({states.get(id_, 'loading')})"
        for id_, device in served.devices().items()
    ]


def _public(settings: BaseModel) -> dict[str, Any]:
    """A setting that may hold a secret is kept out of its repr, and so out of this."""
    hidden = {name for name, field in type(settings).model_fields.items() if not field.repr}
    return settings.model_dump(mode="json", exclude=hidden)
