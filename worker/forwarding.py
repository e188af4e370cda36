"""Delivers results to other queues, as chains and notices need. It works in threads."""

import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import structlog

from ..base.errors import JitneyError
from ..broker.outboxes.forwarder import Forwarder
from ..broker.redis.connection import Connections
from ..config import Settings
from .migrator import Migrator


class Forwarders:
    """Makes each queue's forwarder, and has the threads and connections that they share.

    A thread is started only if all others are busy, and each queue can have one. So a long
    delivery, or one to a server that is down, holds up no other queue.
    """

    def __init__(self, settings: Settings, queues: int) -> None:
        self.threads = ThreadPoolExecutor(queues, "jitney-forwarder")
        self._settings = settings
        self._migrator = Migrator(settings)
        self._connections = Connections(settings.redis_url)
        self._made: list[Forwarder] = []

    def make(self) -> Forwarder:
        """It connects only when it is first used."""
        # On a Cluster, a Connections serves a limited number of queues, so it is not shared.
        shared = None if self._connections.is_cluster else self._connections
        settings = self._settings
        self._made.append(Forwarder(settings, settings.lease_s, self._migrator.request, shared))
        return self._made[-1]

    def close(self) -> None:
        self.threads.shutdown(wait=False)
        for forwarder in self._made:
            forwarder.close()


class Forwarding:
    """Runs one queue's Forwarder in a thread, whenever there are results to deliver.

    A *survey* also delivers for the queue's neighbours, which are the queues that have lately
    exchanged results with it and may have no worker. While results may be waiting, each heartbeat
    starts a survey. So a delivery that has failed is tried again then.
    """

    def __init__(self, queue: str, forwarders: Forwarders) -> None:
        self._queue = queue
        self._forwarder, self._threads = forwarders.make(), forwarders.threads
        self._woken = asyncio.Event()
        self._due_at: dict[str, float] = {}
        """When to deliver next, for this queue and for each of its neighbours."""
        self._survey_due = self._stopping = False
        self._log = structlog.get_logger().bind(queue=queue)
        self._trouble = ""

    def wake(self, survey: bool = False) -> None:
        """Deliver now. With `survey`, deliver for the neighbouring queues too."""
        self._survey_due |= survey
        self._woken.set()

    def stop(self, deliver_rest: bool) -> None:
        """End `run`. With `deliver_rest`, deliver once more, as this may be the last worker."""
        self._stopping, self._survey_due = True, deliver_rest
        self._woken.set()

    async def run(self) -> None:
        loop, is_last = asyncio.get_running_loop(), False
        while not is_last:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(min(self._due_at.values(), default=None)):
                    await self._woken.wait()
                self._due_at[self._queue] = 0.0
            self._woken.clear()
            is_last, survey, self._survey_due = self._stopping, self._survey_due, False
            if survey or not is_last:
                await loop.run_in_executor(self._threads, self._deliver, survey)

    def _deliver(self, survey: bool) -> None:
        forwarder = self._forwarder
        if survey:
            with suppress(JitneyError):  # The queue's own loop meets it too, and reports it.
                self._due_at = dict.fromkeys(forwarder.survey(self._queue), 0.0)
        for queue in [queue for queue, at in self._due_at.items() if at <= time.monotonic()]:
            del self._due_at[queue]
            with suppress(JitneyError):
                if (due_in_s := forwarder.deliver(queue)) < math.inf:
                    self._due_at[queue] = time.monotonic() + due_in_s
        trouble, forwarder.trouble = forwarder.trouble, ""
        if trouble and trouble != self._trouble:
            self._log.warning("delivery_put_off", reason=trouble)
        self._trouble = trouble or (self._trouble if self._due_at else "")
