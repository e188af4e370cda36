"""Decides when a worker makes a round trip to Redis for one queue, and what that carries.

Every round trip carries the worker's reports and a pull. The pull also publishes the worker's
counts. A heartbeat, upkeep and a page of the inbox go along when they are due. When the worker
stops, its last round trips hand its tasks back and do not pull.

A queue that has been idle for a while *rests*, which means that its loop sleeps until something
happens.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..base.records import Demand, ModelState, WorkerCounts

RETRY_S = 0.2
_AT_ONCE = -math.inf
_USUAL_CALL, _MAX_CALLS = 256, 16
"""The size that one call of a pull is first expected to bring, and the most calls of a pull."""
_INBOX_TURN_S = 0.01
"""How soon a worker reads the inbox again, after finding that another worker is admitting it."""
BRIEF_S = 0.01
"""For this long after a pull, no round trip is made only to report that its tasks have started.
A brief batch has ended by then, so that its results are all that Redis needs to hear."""
QUIET_S = 3.0
"""A queue rests once it has had no task and no signal for this long."""


class Offer(NamedTuple):
    """What a pull tells Redis: how much room the worker has, and its counts."""

    demand: Demand
    counts: WorkerCounts
    may_try: bool
    """Whether the worker can take a task that is on trial."""


class WorkerState(NamedTuple):
    """What a worker has to tell Redis at one moment."""

    offer: Offer
    instances: dict[str, bool]
    """For each instance, whether the tasks pinned to it should wait for it."""
    has_reports: bool
    model: ModelState = ModelState()
    has_urgent_reports: bool = False
    """Whether the reports have more than starts."""
    is_idle: bool = False
    """Whether it holds no task, and its counts will not change unless something happens."""

    @property
    def ready(self) -> bool:
        return self.offer.counts.is_ready


class RoundTripPlan(NamedTuple):
    """The parts of the next round trip, in order. If it has none, wait until `wake_at`."""

    reports: bool = False
    heartbeat: bool = False
    upkeep: bool = False
    inbox: bool = False
    """Admit the page of the inbox that was read last, and read the next."""
    pull: int = 0
    """The number of calls to the pull script. One call brings only a part of a large batch."""
    leave: bool = False
    wake_at: float = _AT_ONCE
    rest: bool = False
    """Sleep until woken. Meanwhile, worker/resting.py renews the lease."""

    @property
    def is_due(self) -> bool:
        return bool(self.pull) or self.leave


@dataclass
class SyncState:
    """What Redis has been told so far, and what has become due since."""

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
    room_left: int = 0
    """What the last pull asked for, and did not get."""
    brief_until: float = _AT_ONCE
    rest_at: float = _AT_ONCE
    """The earliest time at which the queue may rest."""
    scheduled_at: float = _AT_ONCE
    """When upkeep will next have work, as Redis last said. Any lease's end counts, even ours."""

    def signalled(self, kinds: Collection[str]) -> None:
        self.pull_due |= bool(kinds)
        if "inbox" in kinds:
            self.inbox_at = _AT_ONCE
        if "upkeep" in kinds:
            self.upkeep_at = _AT_ONCE
        if "heartbeat" in kinds:
            self.heartbeat_at = _AT_ONCE

    def succeeded(self, plan: RoundTripPlan, worker: WorkerState, began_at: float) -> None:
        """Record a round trip. Its replies are recorded after this, and may make more due."""
        next_at = began_at + min(1.0, self.lease_s / 4)
        if plan.heartbeat:
            self.heartbeat_at, self.instances, self.ready = next_at, worker.instances, worker.ready
            self.model = worker.model
        if plan.upkeep:
            self.upkeep_at = next_at
        if self.pull_due or not worker.is_idle:
            self.rest_at = began_at + QUIET_S
        self.pull_due, self.offered = False, worker.offer

    def woken(self) -> None:
        """Make a resting queue send one heartbeat. After that it may rest again."""
        self.heartbeat_at = _AT_ONCE

    def failed(self, now: float) -> None:
        """Record a failed round trip.

        It may have run in part, so the next one has a heartbeat, which finds out what the worker
        holds.
        """
        self.retry_at, self.heartbeat_at, self.inbox_at = now + RETRY_S, _AT_ONCE, _AT_ONCE

    def pulled(self, sizes: Sequence[int], capped: bool, now: float) -> None:
        """Record the size that each call of a pull has brought.

        `capped` says whether the last call stopped at the cap on one call. All earlier calls did.
        """
        if capped or len(sizes) > 1:
            self.call_size = max(1, sizes[0])
        elif sizes[0]:
            self.call_size = max(self.call_size, _USUAL_CALL, sizes[0])
        self.pull_due |= capped
        self.brief_until = now + BRIEF_S if any(sizes) else _AT_ONCE
        if self.offered and any(sizes):
            self.room_left = max(0, self.offered.demand.room - sum(sizes))
            # Redis counts a worker as busy once it gets tasks. If it is still idle, say so again.
            self.offered = None if self.offered.demand.idle else self.offered

    def read_inbox(self, has_entries: bool | None, now: float) -> None:
        """Record what the inbox had. That is None if it was another worker's turn."""
        if has_entries is None:
            self.inbox_at = now + _INBOX_TURN_S
        else:
            self.inbox_at = _AT_ONCE if has_entries else None

    def schedule_upkeep(self, due_at: float) -> None:
        self.upkeep_at, self.scheduled_at = min(self.upkeep_at, due_at), due_at

    def may_rest(self, now: float) -> bool:
        """Whether the queue may rest. A routine heartbeat that is due does not prevent that."""
        is_asked = self.pull_due or self.inbox_at is not None or self.heartbeat_at == _AT_ONCE
        return not is_asked and self.rest_at <= now < self.scheduled_at - self.lease_s / 2


def plan_round_trip(sync: SyncState, worker: WorkerState, now: float) -> RoundTripPlan:
    """What the next round trip carries, or when to ask again if none is due."""
    if now < sync.retry_at:
        return RoundTripPlan(wake_at=sync.retry_at)
    if sync.leaving:
        return RoundTripPlan(worker.has_reports, heartbeat=True, leave=True)
    is_news = (worker.instances, worker.ready) != (sync.instances, sync.ready)
    is_news |= sync.model not in (None, worker.model)
    changed = worker.has_reports or worker.offer != sync.offered
    if worker.is_idle and not (is_news or changed) and sync.may_rest(now):
        return RoundTripPlan(wake_at=math.inf, rest=True)

    heartbeat = sync.heartbeat_at <= now or is_news
    upkeep = heartbeat or sync.upkeep_at <= now
    can_wait = not worker.has_urgent_reports and worker.offer.demand.room <= sync.room_left
    tell_at = (sync.brief_until if can_wait else _AT_ONCE) if changed else math.inf
    inbox_at = math.inf if sync.inbox_at is None else sync.inbox_at
    if upkeep or min(tell_at, inbox_at) <= now or sync.pull_due:
        room = worker.offer.demand.largest_room
        calls = max(1, min(math.ceil(room / sync.call_size), _MAX_CALLS))
        return RoundTripPlan(worker.has_reports, heartbeat, upkeep, inbox_at <= now, calls)
    return RoundTripPlan(wake_at=min(sync.heartbeat_at, sync.upkeep_at, tell_at, inbox_at))
