"""A queue's trips to Redis, in order, so that Redis and the worker see one order of events.

A trip carries what is due of the outbox, a heartbeat, chores, the inbox and a pull. The instances
work on meanwhile. After any error the next trip has a heartbeat, which settles what the failed one
may have done.
"""

import asyncio
import math
import time
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import structlog

from ..base.errors import JitneyError, StartError
from ..base.records import Demand
from ..broker import producer
from ..broker.holder import Beat, Chore, Holder, Published, Pulled
from ..broker.link import NewerLayout, RedisRefuses
from ..broker.loop_link import LoopLink
from ..broker.roster import Roster
from ..broker.scripts import Call
from ..config import Settings
from .lookout import RECONNECT_S, Lookout
from .outbox import Outbox

_COUNTS_LAG_S = 0.02
"""A pull that can bring nothing only publishes counts. Amid brief batches or before a backlog they
are about to change again, so it waits this long, unless a signal comes."""


class Offer(NamedTuple):
    demand: Demand
    roster: Roster
    may_try: bool


class Desk(Protocol):
    """The side of the worker that the courier serves."""

    @property
    def runs_briefly(self) -> bool: ...
    def offer(self) -> Offer: ...
    def standing_demand(self) -> Demand | None: ...
    def holdings(self) -> tuple[Iterable[int], dict[str, bool]]: ...
    def heard(self, beat: Beat) -> None: ...
    def received(self, pulled: Pulled) -> None: ...
    def published(self, published: Published) -> None: ...
    def reclaimed(self, count: int) -> None: ...
    def advance(self) -> None: ...


class Courier:
    def __init__(self, holder: Holder, settings: Settings, outbox: Outbox, desk: Desk) -> None:
        self._holder = holder
        self._outbox = outbox
        self._desk = desk
        self._link = LoopLink(settings.redis_url, holder.keys.queue)
        self._log = structlog.get_logger().bind(queue=holder.keys.queue)
        self._loop = asyncio.get_running_loop()
        self._beat_every_s = min(1.0, settings.lease_s / 4)
        self._wake = asyncio.Event()
        self._alarm: asyncio.TimerHandle | None = None
        self._lookout = Lookout(holder, settings.redis_url, self)
        self._offered: Offer | None = None
        self._beat_at = self._chores_at = 0.0
        self._counts_at = math.inf
        """When counts that have been put off must be published. Infinite if none have."""
        self._pull_due = self._inbox_due = False
        self._introduced = self._backlog = self._drained = False
        self._trouble: str | None = None
        self._leaving_since: float | None = None
        self._patience_s = settings.redis_outage_s

    @property
    def in_touch(self) -> bool:
        """Whether the last trip to Redis succeeded."""
        return self._introduced and self._trouble is None

    def nudge(self, heartbeat: bool = False) -> None:
        """Something may have changed: make a trip if it has."""
        if heartbeat:
            self._beat_at = 0.0
        self._wake.set()

    def leave(self) -> None:
        """Have `run` deliver the outbox, hand back the rest, and return."""
        self._leaving_since = time.monotonic()
        self._wake.set()

    def lose_patience(self) -> None:
        """When leaving, do not wait for a Redis that is away."""
        self._patience_s = 0

    async def run(self) -> None:
        watcher = asyncio.create_task(self._lookout.run())
        # Nobody awaits it, so a bug in it must be raised where the loop's handler will see it.
        watcher.add_done_callback(lambda task: task.cancelled() or task.result())
        try:
            while True:
                try:
                    if self._leaving_since is not None:
                        return await self._say_goodbye()
                    pulling = await self._until_due()
                    if pulling and self._lookout.standing:
                        await self._lookout.stand_down(self._link, self._beat_every_s)
                    await self._trip(self._desk.offer() if pulling else None)
                except JitneyError as error:
                    if self._leaving_since is not None and not self._outbox:
                        return None  # We hold nothing, and the lease ends by itself.
                    await self._endure(error)
        finally:
            watcher.cancel()
            self._link.close()

    # What the lookout asks and tells

    @property
    def may_stand(self) -> bool:
        return self._drained and self._desk.runs_briefly

    def noticed(self, inbox: bool, kinds: set[str], pulled: Pulled | None) -> bool:
        if pulled:
            self._offered = None if pulled.tasks else self._offered
            self._drained = pulled.stopped == "drained"
            self._desk.received(pulled)
        due = inbox or bool(kinds - {"work"} if pulled and self._drained else kinds)
        self._pull_due |= due
        self._inbox_due |= inbox
        if "chores" in kinds:
            self._chores_at = 0.0
        self.nudge(heartbeat="heartbeat" in kinds)
        return due

    def lost_sight(self) -> None:
        self.nudge(heartbeat=True)

    # The trips

    async def _until_due(self) -> bool:
        """Wait for a reason to make a trip. Returns whether the trip must pull."""
        while True:
            self._wake.clear()
            now, upkeep_at = time.monotonic(), min(self._beat_at, self._chores_at)
            if self._pull_due or self._inbox_due or self._leaving_since or upkeep_at <= now:
                return True
            must_tell = self._outbox or self._outbox.starts_due_at <= now
            if self._counts_at > now and (self.may_stand or self._is_full()):
                self._counts_at = min(self._counts_at, now + _COUNTS_LAG_S)
            elif must_tell or self._desk.offer() != self._offered:
                return True
            else:
                self._counts_at = math.inf
            if must_tell or self._demand_to_leave():
                return False
            self._set_alarm(min(upkeep_at, self._outbox.starts_due_at, self._counts_at))
            await self._wake.wait()

    def _is_full(self) -> bool:
        return self._backlog and not self._desk.offer().demand.room

    def _demand_to_leave(self) -> Demand | None:
        # A hand-back may be sent twice, so its task must not have returned to us in between.
        wanted = self.may_stand and self._lookout.can_stand and self._outbox.has_only_results
        return self._desk.standing_demand() if wanted else None

    def _set_alarm(self, due_at: float) -> None:
        """One that is set for sooner stays, since waking early costs less than moving it."""
        if self._alarm and self._alarm.when() <= due_at:
            return
        if self._alarm:
            self._alarm.cancel()
        self._alarm = self._loop.call_at(due_at, self._ring)

    def _ring(self) -> None:
        self._alarm = None
        self._wake.set()

    async def _trip(self, offer: Offer | None) -> None:
        sent = None
        if offer is None:
            demand = self._demand_to_leave()
            # It goes first, since what follows a script is sent again if that must be loaded.
            calls = [*([self._lookout.stand(demand)] if demand else ()), *self._outbox.seal()[0]]
        elif self._may_rush(offer):
            pull = [self._pull(offer)]
            pull_sent = self._link.send(pull)
            calls = self._outbox.seal()[0]
            # Any sooner, and Redis might read both at once, and hold back the pull's reply.
            if pull_sent and isinstance(await pull_sent, list):
                sent = self._link.send(calls)
            (pulled,) = await self._link.trip(pull, pull_sent)
            self._pulled(pulled, offer)
        else:
            calls = self._gather(offer)
        answers = await self._link.trip(calls, sent)

        self._outbox.delivered()
        self._introduced = True
        if self._trouble:
            self._trouble = None
            self._log.info("redis_back")
        for answer in answers:
            match answer:
                case Published():
                    self._desk.published(answer)
                case Pulled() if offer:
                    self._pulled(answer, offer)
                case Beat():
                    self._desk.heard(answer)
                case Chore():
                    self._note(answer)
                case int(left_in_inbox):
                    self._inbox_due |= left_in_inbox > 0
        self._lookout.caught_up()

    def _may_rush(self, offer: Offer) -> bool:
        """Before a backlog the pull goes ahead, and is staged while Redis takes the results."""
        upkeep = self._inbox_due or min(self._beat_at, self._chores_at) <= time.monotonic()
        can_follow = bool(self._outbox) and self._outbox.has_only_results
        return self._backlog and offer.demand.room > 0 and can_follow and not upkeep

    def _gather(self, offer: Offer) -> list[Call[Any]]:
        holder, now = self._holder, time.monotonic()
        beating = self._beat_at <= now
        calls, releasing = self._outbox.seal()
        if beating:
            self._beat_at = now + self._beat_every_s
            tickets, instances = self._desk.holdings()
            # Tickets that this trip releases count as known, in case only that part of it fails.
            calls.append(holder.heartbeat([*tickets, *releasing], instances, not self._introduced))
        if beating or self._chores_at <= now:
            self._chores_at = now + self._beat_every_s
            calls += holder.chores()
        if self._inbox_due:
            calls.append(producer.admit_inbox(holder.keys))
            self._inbox_due = False
        return [*calls, self._pull(offer)]

    def _pull(self, offer: Offer) -> Call[Pulled]:
        self._pull_due, self._counts_at = False, math.inf
        return self._holder.pull(*offer)

    def _pulled(self, pulled: Pulled, offer: Offer) -> None:
        demand = offer.demand
        # A pull that brings tasks has told Redis that we are idle no longer.
        self._offered = None if pulled.tasks and demand.idle else offer
        self._pull_due |= pulled.stopped == "capped"
        self._drained = pulled.stopped == "drained"
        if demand.room:
            self._backlog = len(pulled.tasks) >= demand.room > 1
        self._desk.received(pulled)

    def _note(self, chore: Chore) -> None:
        self._chores_at = min(self._chores_at, time.monotonic() + chore.due_in_s)
        if chore.dead_worker:
            self._log.warning("worker_dead", worker=chore.dead_worker, reclaimed=chore.reclaimed)
            self._desk.reclaimed(chore.reclaimed)

    async def _say_goodbye(self) -> None:
        if self._lookout.standing:
            await self._lookout.stand_down(self._link, self._beat_every_s)
        while True:
            calls, releasing = self._outbox.seal()
            # The heartbeat makes the consumer group again, if Redis has lost its data.
            calls += self._holder.heartbeat(releasing, {}, False), self._holder.leave()
            *answers, gone = await self._link.trip(calls)
            self._outbox.delivered()
            for answer in answers:
                if isinstance(answer, Published):
                    self._desk.published(answer)
            if gone:
                return

    async def _endure(self, error: JitneyError) -> None:
        if isinstance(error, RedisRefuses if not self._introduced else NewerLayout):
            raise StartError(str(error))
        if self._leaving_since and time.monotonic() > self._leaving_since + self._patience_s:
            raise StartError(f"{error}; what this worker held returns when its lease ends")
        if self._trouble != str(error):
            self._trouble = str(error)
            self._log.error("redis_trouble", reason=self._trouble)
        self._beat_at = 0.0
        self._inbox_due = True
        self._desk.advance()  # Run what we hold, without the pull that it may have waited for.
        await asyncio.sleep(RECONNECT_S)
