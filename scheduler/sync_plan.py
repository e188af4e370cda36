"""When a worker goes to Redis for one queue, and what that trip carries.

Every trip carries the reports and a pull, which also publishes the worker's counts. A heartbeat,
upkeep and the inbox go along when they are due. The last trips leave and do not pull.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..base.records import Demand, ModelState, WorkerCounts

RETRY_S = 0.2
_AT_ONCE = -math.inf
_USUAL_CALL, _MAX_CALLS = 256, 16
"""The size that one call of a pull is first expected to bring, and the most calls in a trip."""
_INBOX_TURN_S = 0.01
"""While another worker admits the inbox, this one looks again after so long."""


class Offer(NamedTuple):
    """What a pull tells Redis."""

    demand: Demand
    counts: WorkerCounts
    may_try: bool
    """Whether the worker can take a task that is on trial."""


class WorkerState(NamedTuple):
    """What a worker has to tell Redis at one moment."""

    offer: Offer
    instances: dict[str, bool]
    """For each instance, whether the tasks aimed at it should wait for it."""
    has_reports: bool
    model: ModelState = ModelState()

    @property
    def ready(self) -> bool:
        return self.offer.counts.is_ready


class TripPlan(NamedTuple):
    """The parts of the next trip, in the order in which they run. With none, wait for `wake_at`."""

    reports: bool = False
    heartbeat: bool = False
    upkeep: bool = False
    inbox: bool = False
    """Admit the page of the inbox that was read last, and read the next."""
    pull: int = 0
    """So many calls, since one brings only a part of a large batch."""
    leave: bool = False
    wake_at: float = _AT_ONCE

    @property
    def is_due(self) -> bool:
        return bool(self.pull) or self.leave


@dataclass
class SyncState:
    """What Redis has been told so far, and what it has asked for since."""

    lease_s: float
    heartbeat_at: float = _AT_ONCE
    upkeep_at: float = _AT_ONCE
    retry_at: float = _AT_ONCE
    pull_due: bool = False
    inbox_at: float | None = None
    """When the inbox is next to be read. None while it is empty, and a signal will tell."""
    leaving: bool = False
    offered: Offer | None = None
    instances: dict[str, bool] | None = None
    """As the last heartbeat gave them. None until one has succeeded."""
    ready: bool = False
    model: ModelState | None = None
    call_size: int = _USUAL_CALL
    """What one call of a pull can bring, as far as the last pulls tell."""

    def signalled(self, kinds: Collection[str]) -> None:
        self.pull_due |= bool(kinds)
        if "inbox" in kinds:
            self.inbox_at = _AT_ONCE
        if "upkeep" in kinds:
            self.upkeep_at = _AT_ONCE
        if "heartbeat" in kinds:
            self.heartbeat_at = _AT_ONCE

    def succeeded(self, plan: TripPlan, worker: WorkerState, began_at: float) -> None:
        """Record a trip. Its replies are recorded after this, and may make more due."""
        next_at = began_at + min(1.0, self.lease_s / 4)
        if plan.heartbeat:
            self.heartbeat_at, self.instances, self.ready = next_at, worker.instances, worker.ready
            self.model = worker.model
        if plan.upkeep:
            self.upkeep_at = next_at
        self.pull_due, self.offered = False, worker.offer

    def failed(self, now: float) -> None:
        """The trip may have run in part, and a heartbeat settles what the worker holds."""
        self.retry_at, self.heartbeat_at, self.inbox_at = now + RETRY_S, _AT_ONCE, _AT_ONCE

    def pulled(self, sizes: Sequence[int], capped: bool) -> None:
        """Record what each call brought. All but the last were capped, and perhaps that too."""
        if capped or len(sizes) > 1:
            self.call_size = max(1, sizes[0])
        elif sizes[0]:
            self.call_size = max(self.call_size, _USUAL_CALL, sizes[0])
        # Redis takes a worker that has got tasks for busy, even if it has another idle instance.
        self.pull_due |= capped or bool(any(sizes) and self.offered and self.offered.demand.idle)

    def read_inbox(self, has_entries: bool | None, now: float) -> None:
        """Record what the inbox had. That is None if it was another worker's turn."""
        if has_entries is None:
            self.inbox_at = now + _INBOX_TURN_S
        else:
            self.inbox_at = _AT_ONCE if has_entries else None

    def schedule_upkeep(self, due_at: float) -> None:
        self.upkeep_at = min(self.upkeep_at, due_at)


def plan_trip(sync: SyncState, worker: WorkerState, now: float) -> TripPlan:
    if now < sync.retry_at:
        return TripPlan(wake_at=sync.retry_at)
    if sync.leaving:
        return TripPlan(worker.has_reports, heartbeat=True, leave=True)
    is_news = (worker.instances, worker.ready) != (sync.instances, sync.ready)
    is_news |= sync.model not in (None, worker.model)
    heartbeat = sync.heartbeat_at <= now or is_news
    upkeep = heartbeat or sync.upkeep_at <= now
    changed = worker.has_reports or worker.offer != sync.offered
    inbox_at = math.inf if sync.inbox_at is None else sync.inbox_at
    if upkeep or changed or inbox_at <= now or sync.pull_due:
        calls = max(1, min(math.ceil(worker.offer.demand.room / sync.call_size), _MAX_CALLS))
        return TripPlan(worker.has_reports, heartbeat, upkeep, inbox_at <= now, calls)
    return TripPlan(wake_at=min(sync.heartbeat_at, sync.upkeep_at, inbox_at))
