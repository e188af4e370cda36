"""The loop that makes a worker's round trips to Redis for one queue.

Each pass asks `scheduler/sync_plan.py` what is due, such as results to report, a heartbeat or a
pull. It sends all of that in one round trip, and passes the answers to the `QueueWorker`. Only one
round trip is under way at a time, so Redis and the worker see events in the same order.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import structlog

from ..base.errors import JitneyError, StartError
from ..base.records import Ending, ModelState, Reload, Rival
from ..base.timeouts import ReusedTimeout
from ..broker import inbox
from ..broker.consumer import Heartbeat, Pulled, Upkeep
from ..broker.consumer.signals import Signals
from ..broker.redis.async_connection import AsyncConnections
from ..broker.redis.calls import Call
from ..broker.redis.errors import NewerLayout, OlderLayout, RedisRefuses, ScriptFailed
from ..broker.redis.round_trip import RetryBudget
from ..config import Settings
from ..scheduler.sync_plan import RoundTripPlan, SyncState, WorkerState, plan_round_trip
from .forwarding import Forwarders, Forwarding
from .migrator import Migrator
from .observer import Observer
from .queue_worker import QueueWorker
from .resting import RestingQueues, Sleeper

Part = tuple[Call[Any], Callable[[Any], None]]
"""One call of a round trip, and what to do with its answer."""


class RedisAccess:
    """The connections and background tasks that all queues of a worker share.

    Because they are shared, an idle queue needs no connection or timer of its own.
    """

    def __init__(self, settings: Settings, queues: int) -> None:
        self.connections = AsyncConnections(settings.redis_url)
        self.signals = Signals(settings.redis_url, self.connections)
        self.resting = RestingQueues(self.connections, settings.lease_s)
        self.forwarders = Forwarders(settings, queues)

    async def run(self) -> None:
        """Start this once every loop has been made, and cancel it when all have ended."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.signals.run())
                tasks.create_task(self.resting.run())
        finally:
            self.forwarders.close()
            await self.connections.close()


class QueueLoop:
    """Exchanges one queue's results and new tasks with Redis, while its instances keep working."""

    def __init__(
        self,
        worker: QueueWorker,
        access: RedisAccess,
        settings: Settings,
        observers: Sequence[Observer],
    ) -> None:
        self._worker = worker
        self._dispatcher = worker.dispatcher
        self._queue = worker.queue
        self._reports = worker.reports
        self._consumer = worker.reports.consumer
        self._observers = observers
        self._connections = access.connections
        self._signals = access.signals.subscribe(self._consumer.keys, worker.changed.set)
        self._resting, self._sleeper = access.resting, Sleeper(self._consumer.rest(), self._wake)
        self._forwarding = Forwarding(self._queue, access.forwarders)
        self._timeout = ReusedTimeout()
        self._has_routing = False
        self._migrator = Migrator(settings)
        self._inbox_page: inbox.InboxPage | None = None
        """The page of the inbox that the last round trip has read. The next one admits it."""
        self._sync = SyncState(settings.lease_s)
        self._log = structlog.get_logger().bind(queue=self._queue)
        self._outage_s = settings.redis_outage_s
        self._give_up_at = math.inf
        self._trouble: str | None = None
        self._script_budget = RetryBudget(self._outage_s)
        self._has_left = False

    async def run(self) -> None:
        """Serve until `leave` has been carried out. Raises StartError if Redis is of no use."""
        forwarding = asyncio.create_task(self._forwarding.run())
        forwarding.add_done_callback(lambda _: self._worker.changed.set())
        try:
            while not (self._has_left or forwarding.done()):  # It ends early only from a bug.
                self._worker.changed.clear()
                self._signalled(self._signals.take())
                state, now = self._worker.state(), time.monotonic()
                plan = plan_round_trip(self._sync, state, now)
                if plan.is_due:
                    await self._make_round_trip(plan, state, now)
                    self._dispatcher.advance()
                if self._reports.connected and self._sync.inbox_at is None:
                    self._signals.watch_inbox()
                if not plan.is_due:
                    await self._sleep(plan)
        finally:
            self._forwarding.stop(self._has_routing and self._reports.connected)
            await forwarding

    def leave(self) -> None:
        """Have the loop deliver the last results, hand back all other tasks, and end `run`."""
        self._sync.leaving = True
        self._give_up_at = min(self._give_up_at, time.monotonic() + self._outage_s)
        self._worker.changed.set()

    def stop_waiting_for_redis(self) -> None:
        """When leaving, do not wait for a Redis that is down."""
        self._give_up_at = -math.inf

    def _signalled(self, kinds: set[str]) -> None:
        if "outbox" in kinds:
            self._has_routing = True
            self._forwarding.wake()
        self._sync.signalled(kinds - {"outbox"})

    async def _sleep(self, plan: RoundTripPlan) -> None:
        if plan.rest:
            self._resting.add(self._queue, self._sleeper)
        with suppress(TimeoutError), self._timeout.at(plan.wake_at):
            await self._worker.changed.wait()
        self._resting.discard(self._queue)

    def _wake(self) -> None:
        self._sync.woken()
        self._worker.changed.set()

    async def _make_round_trip(self, plan: RoundTripPlan, state: WorkerState, now: float) -> None:
        pulls: list[Pulled | None] = []
        parts = list(self._parts(plan, state, pulls.append))
        try:
            answers = await self._connections.pipeline(self._queue, [call for call, _ in parts])
        except JitneyError as error:
            self._failed(error)
            return
        self._reports.delivered()
        self._sync.succeeded(plan, state, now)
        if self._trouble:
            self._trouble, self._script_budget = None, RetryBudget(self._outage_s)
            self._log.info("redis_back")
        for (_, apply), answer in zip(parts, answers, strict=True):
            apply(answer)
        if plan.pull:
            self._on_pull([pulled for pulled in pulls if pulled])
            self._dispatcher.record_round_trip(time.monotonic() - now)

    def _parts(
        self, plan: RoundTripPlan, state: WorkerState, on_pull: Callable[[Pulled | None], None]
    ) -> Iterator[Part]:
        """The calls of one round trip, in order, each with the function that takes its answer."""
        if plan.reports:
            yield from ((call, self._on_published) for call in self._reports.seal())
        if plan.heartbeat:
            # Tasks that this round trip lets go of count as held, in case only that part fails.
            held = self._dispatcher.holdings() + self._reports.sealed_tasks
            number = self._reports.round_trip
            call = self._consumer.heartbeat(held, state.instances, state.ready, number)
            yield call, self._on_heartbeat
            if not plan.leave:
                yield self._consumer.state_model(state.model), partial(self._on_model, state.model)
        if plan.upkeep:
            yield self._consumer.upkeep(), partial(self._on_upkeep, plan.heartbeat)
        if plan.inbox:
            keys, page = self._consumer.keys, self._inbox_page
            yield from (
                (call, _ignore) for call in (inbox.admit(keys, page, page.sent) if page else ())
            )
            count = max(inbox.USUAL_PAGE, state.offer.demand.room)
            yield inbox.read(keys, count, self._consumer.name), self._on_inbox
        if plan.pull:
            yield self._consumer.pull(*state.offer, self._dispatcher.rate_usage.take()), on_pull
            yield from ((self._consumer.pull_more(), on_pull) for _ in range(plan.pull - 1))
            if self._worker.loads_on_demand:
                yield self._consumer.has_backlog(), self._worker.note_backlog
        if plan.leave:
            yield self._consumer.leave(), self._on_leave

    def _on_published(self, endings: Sequence[Ending]) -> None:
        if endings:
            for observer in self._observers:
                observer.published(self._queue, endings)

    def _on_heartbeat(self, heartbeat: Heartbeat) -> None:
        for observer in self._observers:
            observer.ended_in_redis(self._queue, heartbeat.tally)
        if self._dispatcher.drop_lost(heartbeat.lost):
            self._sync.signalled({"heartbeat"})  # A canceller waits to see that we have let go.
        self._dispatcher.hand_back_purged(heartbeat.purged)
        self._dispatcher.note_priorities(heartbeat.pulled_s_ago)
        if heartbeat.order:
            self._worker.follow_order(heartbeat.order)

    def _on_model(self, stated: ModelState, answer: tuple[Rival | None, Reload | None]) -> None:
        self._worker.follow_model(stated.version, *answer)

    def _on_upkeep(self, with_heartbeat: bool, upkeep: Upkeep) -> None:
        self._has_routing = upkeep.has_routes
        if upkeep.has_routes and with_heartbeat:
            self._forwarding.wake(survey=True)
        self._sync.schedule_upkeep(time.monotonic() + upkeep.due_in_s)
        if upkeep.dead_worker:
            self._log.warning("worker_dead", worker=upkeep.dead_worker, reclaimed=upkeep.reclaimed)
            for observer in self._observers:
                observer.reclaimed(self._queue, upkeep.reclaimed)

    def _on_inbox(self, page: inbox.InboxPage | None) -> None:
        self._inbox_page = page if page and page.sent else None
        self._sync.read_inbox(None if page is None else bool(page.sent), time.monotonic())

    def _on_pull(self, pulls: list[Pulled]) -> None:
        sizes = [sum(task.size for task in pulled.tasks) for pulled in pulls]
        self._sync.pulled(sizes, pulls[-1].stopped == "capped", time.monotonic())
        if pulls[-1].stopped == "limits":
            self._sync.signalled({"heartbeat"})
        tasks = [task for pulled in pulls for task in pulled.tasks]
        self._worker.receive(pulls[-1]._replace(tasks=tasks))

    def _on_leave(self, is_gone: bool) -> None:
        self._has_left = is_gone

    def _failed(self, error: JitneyError) -> None:
        """Decide whether to try a failed round trip again, to migrate the queue, or to stop."""
        self._reports.undelivered()
        self._sync.failed(time.monotonic())
        is_final = isinstance(error, RedisRefuses if self._sync.instances is None else NewerLayout)
        is_final |= isinstance(error, ScriptFailed) and not self._script_budget.lasts()
        if self._sync.leaving and not self._reports:
            self._has_left = True  # We hold nothing, and the lease ends by itself.
        elif isinstance(error, OlderLayout) and not self._sync.leaving:
            self._migrator.request(self._queue)
        elif is_final:
            raise StartError(str(error))
        elif self._sync.leaving and time.monotonic() > self._give_up_at:
            raise StartError(f"{error}; what this worker held returns when its lease ends")
        elif self._trouble != str(error):
            self._trouble = str(error)
            event = "script_failed" if isinstance(error, ScriptFailed) else "redis_trouble"
            self._log.error(event, reason=self._trouble)


def _ignore(_: object) -> None:
    """For a call whose answer changes nothing."""
