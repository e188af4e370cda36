"""Tells the operator, and callers who wait, why a queue's server gets few requests or none."""

import math
import time
from collections.abc import Collection

import structlog
from msgspec.structs import replace

from ...base.records import Hold, WorkerCounts
from ...scheduler.remote import Throttle
from ..instances.supervisor import Instance

_PACE_EVERY_S = 1.0
"""The pace changes with every request, and each change in the counts costs a round trip."""


class HoldReport:
    """Puts what a queue's throttle knows into the worker's counts, and logs each change."""

    def __init__(self, queue: str, throttle: Throttle, instances: Collection[Instance]) -> None:
        self._throttle = throttle
        self._instances = instances
        self._log = structlog.get_logger().bind(queue=queue)
        self._logged = ""
        self._outage: Hold | None = None
        self._pace, self._pace_at = 0.0, -math.inf

    def update(self) -> None:
        now = time.monotonic()
        if not (self._instances and all(one.unavailable for one in self._instances)):
            self._outage = None
        elif not self._outage:
            reason = next(one.unavailable for one in self._instances)
            self._outage = Hold("unavailable", reason, since=now, refused_at=now, next_try_at=None)

        hold = self._throttle.hold(now)
        if hold and hold.reason != self._logged:
            self._log.warning("queue_held", reason=hold.reason)
        elif self._logged and not hold:
            self._log.info("queue_resumed")
        self._logged = hold.reason if hold else ""

        if now >= self._pace_at + _PACE_EVERY_S:
            rate = self._throttle.rate
            pace = float(f"{rate:.3g}") if rate < math.inf else 0.0
            if bool(pace) != bool(self._pace):
                self._log.info("queue_paced" if pace else "queue_unpaced")
            self._pace, self._pace_at = pace, now

    def add_to(self, counts: WorkerCounts, clock_offset: float) -> WorkerCounts:
        """`clock_offset` is the monotonic clock less Redis's."""
        now = time.monotonic()
        hold, tasks = self._outage or self._throttle.hold(now), self._throttle.task_holds(now)
        return replace(
            counts,
            hold=hold and hold.shifted(-clock_offset),
            task_holds={id_: one.shifted(-clock_offset) for id_, one in tasks.items()},
            pace=self._pace,
        )
