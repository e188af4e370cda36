"""Takes results to other queues, beside the loops that serve the queues."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import structlog

from ..base.errors import JitneyError
from ..broker.outboxes.forwarder import Forwarder
from ..config import Settings
from .migrator import Migrator

MAX_FORWARDERS = 8


class Forwarders:
    """The forwarders that a worker's queues share. Each connects only when it is first used.

    There are several, so that a long delivery, or one to a server that is away, holds up no other.
    """

    def __init__(self, settings: Settings) -> None:
        self._unused: asyncio.LifoQueue[Forwarder] = asyncio.LifoQueue()
        migrator = Migrator(settings)
        for _ in range(MAX_FORWARDERS):
            self._unused.put_nowait(Forwarder(settings, settings.lease_s, migrator.request))

    async def run_in_thread(self, work: Callable[[Forwarder], None]) -> None:
        forwarder = await self._unused.get()
        try:
            await asyncio.to_thread(work, forwarder)
        finally:
            self._unused.put_nowait(forwarder)

    def close(self) -> None:
        while not self._unused.empty():
            self._unused.get_nowait().close()


class Forwarding:
    """Borrows a Forwarder whenever its queue has work for one. A queue without routes never has.

    After an error it does not try again by itself, since each heartbeat brings a survey.
    """

    def __init__(self, queue: str, forwarders: Forwarders) -> None:
        self._queue = queue
        self._forwarders = forwarders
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
        is_last = False
        while not is_last:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(min(self._due_at.values(), default=None)):
                    await self._woken.wait()
                self._due_at[self._queue] = 0.0
            self._woken.clear()
            is_last, survey, self._survey_due = self._stopping, self._survey_due, False
            if survey or not is_last:
                await self._forwarders.run_in_thread(partial(self._deliver, survey))

    def _deliver(self, survey: bool, forwarder: Forwarder) -> None:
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
