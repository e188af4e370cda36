"""Takes results to other queues, beside the loops that serve the queues."""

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
        # On a Cluster they are kept for only so many queues, which all together might exceed.
        shared = None if self._connections.is_cluster else self._connections
        settings = self._settings
        self._made.append(Forwarder(settings, settings.lease_s, self._migrator.request, shared))
        return self._made[-1]

    def close(self) -> None:
        self.threads.shutdown(wait=False)
        for forwarder in self._made:
            forwarder.close()


class Forwarding:
    """Runs a Forwarder in a thread whenever it has work. A queue without routes never gives it any.

    After an error it does not try again by itself, since each heartbeat brings a survey.
    """

    def __init__(self, queue: str, forwarders: Forwarders) -> None:
        self._queue = queue
        self._forwarder, self._threads = forwarders.make(), forwarders.threads
        self._woken = asyncio.Event()
        self._due_at: dict[str, float] = {}
        """For this queue and its neighbours."""
        self._survey_due = self._stopping = False
        self._log = structlog.get_logger().bind(queue=queue)
        self._trouble = ""

    def wake(self, survey: bool = False) -> None:
        """After a survey it also delivers for the queue's neighbours."""
        self._survey_due |= survey
        self._woken.set()

    def stop(self, deliver_rest: bool) -> None:
        """This may be the last worker, so the results that it has just made should not wait."""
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
