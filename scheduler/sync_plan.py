"""When a worker goes to Redis for one queue, and what that trip carries.

Every trip carries the outbox and a pull, which also publishes the worker's counts. A heartbeat,
upkeep, the inbox and jobs go along when they are due. The last trips leave and do not pull.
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
_INBOX_CALL = 100
"""The entries that one call admits."""
JOBS_EVERY_S = 0.01
"""Trips that follow each other faster than this share one call for the jobs."""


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
    has_outbox: bool
    model: ModelState = ModelState()

    @property
    def ready(self) -> bool:
        return self.offer.counts.is_ready


class TripPlan(NamedTuple):
    """The parts of the next trip, in the order in which they run. With none, wait for `wake_at`."""

    outbox: bool = False
    heartbeat: bool = False
    upkeep: bool = False
    inbox: int = 0
    """So many calls, since a backlog there must yield all that the pull has room for."""
    pull: int = 0
    """So many calls, since one brings only a part of a large batch."""
    leave: bool = False
    wake_at: float = _AT_ONCE
    jobs: bool = False
    """Store the jobs' results and feed their rows, just before the pull."""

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
    inbox_due: bool = False
    left_in_inbox: int = 0
    has_jobs: bool = False
    jobs_at: float = _AT_ONCE
    jobs_are_behind: bool = False
    """The last trip left them out, so they are due at `jobs_at` even if nothing else is."""
    pulled_since_jobs: int = 0
    redis_is_full: bool = False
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
        self.inbox_due |= "inbox" in kinds
        if "chores" in kinds:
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
        if plan.jobs:
            self.jobs_at, self.pulled_since_jobs = began_at + JOBS_EVERY_S, 0
        self.jobs_are_behind = self.has_jobs and not plan.jobs
        self.pull_due = self.inbox_due = False
        self.offered, self.left_in_inbox = worker.offer, 0

    def failed(self, now: float) -> None:
        """The trip may have run in part, and a heartbeat settles what the worker holds."""
        self.retry_at, self.heartbeat_at, self.inbox_due = now + RETRY_S, _AT_ONCE, True

    def pulled(self, sizes: Sequence[int], capped: bool) -> None:
        """Record what each call brought. All but the last were capped, and perhaps that too."""
        self.pulled_since_jobs += sum(sizes) * self.has_jobs
        if capped or len(sizes) > 1:
            self.call_size = max(1, sizes[0])
        elif sizes[0]:
            self.call_size = max(self.call_size, _USUAL_CALL, sizes[0])
        # Redis takes a worker that has got tasks for busy, even if it has another idle instance.
        self.pull_due |= capped or bool(any(sizes) and self.offered and self.offered.demand.idle)

    def admitted(self, left_in_inbox: int) -> None:
        self.left_in_inbox = left_in_inbox

    def advanced_jobs(self, has_jobs: bool, has_more: bool) -> None:
        self.has_jobs = has_jobs or has_more
        self.redis_is_full &= self.has_jobs
        if has_more:
            self.jobs_at, self.jobs_are_behind = _AT_ONCE, True

    def job_portion(self, room: int) -> int:
        """The size that each job should have in line, to last until the next call for the jobs."""
        return max(room, 2 * self.pulled_since_jobs)

    def schedule_upkeep(self, due_at: float) -> None:
        self.upkeep_at = min(self.upkeep_at, due_at)


def plan_trip(sync: SyncState, worker: WorkerState, now: float) -> TripPlan:
    if now < sync.retry_at:
        return TripPlan(wake_at=sync.retry_at)
    if sync.leaving:
        # The heartbeat makes the consumer group again, if Redis has lost its data.
        return TripPlan(worker.has_outbox, heartbeat=True, leave=True, jobs=sync.has_jobs)
    is_news = (worker.instances, worker.ready) != (sync.instances, sync.ready)
    is_news |= sync.model not in (None, worker.model)
    heartbeat = sync.heartbeat_at <= now or is_news
    upkeep = heartbeat or sync.upkeep_at <= now
    changed = worker.has_outbox or worker.offer != sync.offered
    room, left = worker.offer.demand.room, sync.left_in_inbox
    inbox = _calls(min(room, left), _INBOX_CALL) if sync.inbox_due or left else 0
    jobs_at = sync.jobs_at if sync.jobs_are_behind else math.inf
    if upkeep or changed or inbox or sync.pull_due or jobs_at <= now:
        pull = _calls(room, sync.call_size)
        jobs = upkeep or (sync.has_jobs and sync.jobs_at <= now)
        return TripPlan(worker.has_outbox, heartbeat, upkeep, inbox, pull, jobs=jobs)
    return TripPlan(wake_at=min(sync.heartbeat_at, sync.upkeep_at, jobs_at))


def _calls(size: int, call_size: int) -> int:
    return max(1, min(math.ceil(size / call_size), _MAX_CALLS))
