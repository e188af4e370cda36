"""Takes one queue's results to other queues, beside the loop that serves it."""

import asyncio
import math
import time
from contextlib import closing, suppress

import structlog

from ..base.errors import JitneyError
from ..broker.outboxes.forwarder import Forwarder
from ..config import Settings
from .migrator import Migrator


class Forwarding:
    """Runs a Forwarder in a thread whenever it has work. A queue without routes never gives it any.

    After an error it does not try again by itself, since each heartbeat brings a survey.
    """

    def __init__(self, queue: str, settings: Settings) -> None:
        self._queue = queue
        self._forwarder = Forwarder(settings, settings.lease_s, Migrator(settings).request)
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
        with closing(self._forwarder):
            is_last = False
            while not is_last:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(min(self._due_at.values(), default=None)):
                        await self._woken.wait()
                    self._due_at[self._queue] = 0.0
                self._woken.clear()
                is_last, survey, self._survey_due = self._stopping, self._survey_due, False
                if survey or not is_last:
                    await asyncio.to_thread(self._deliver, survey)

    def _deliver(self, survey: bool) -> None:
        if survey:
            with suppress(JitneyError):  # The queue's own loop meets it too, and reports it.
                self._due_at = dict.fromkeys(self._forwarder.survey(self._queue), 0.0)
        for queue in [queue for queue, at in self._due_at.items() if at <= time.monotonic()]:
            del self._due_at[queue]
            with suppress(JitneyError):
                if (due_in_s := self._forwarder.deliver(queue)) < math.inf:
                    self._due_at[queue] = time.monotonic() + due_in_s
        trouble, self._forwarder.trouble = self._forwarder.trouble, ""
        if trouble and trouble != self._trouble:
            self._log.warning("delivery_put_off", reason=trouble)
        self._trouble = trouble or (self._trouble if self._due_at else "")
