"""Builds and connects the parts that serve one queue in a worker, except its `QueueLoop`."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from ..base.records import Demand, HeldTask, Reload, Rival, ScaleOrder, WorkerCounts
from ..base.version import VERSION
from ..broker.consumer import Consumer, Pulled
from ..config import WorkerConfig
from ..scheduler import ResourcePool
from ..scheduler.crash_policy import Trials
from ..scheduler.remote import Throttle
from ..scheduler.sync_plan import Offer, WorkerState
from .dispatch.dispatcher import Dispatcher
from .dispatch.holds import HoldReport
from .dispatch.turns import DeviceTurns
from .observer import Observer
from .placement.placements import Placements
from .placement.reloader import Reloader
from .placement.scaler import Scaler
from .placement.swapper import Swapper
from .reports import Reports

_NO_DEMAND = Demand(0, 0, {}, idle=False, batch_size=1)


@dataclass
class Shared:
    """What the queues of one worker have in common."""

    config: WorkerConfig
    observers: Sequence[Observer]
    background: asyncio.TaskGroup
    resources: ResourcePool
    swapper: Swapper
    trials: Trials = field(default_factory=Trials)
    turn_wakers: list[Callable[[], None]] = field(default_factory=list)


class QueueWorker:
    """One queue's tasks and instances in this worker.

    Its dispatcher owns the tasks, and its placements own the instances. The queue's loop calls
    `state` to learn what to tell Redis, and passes Redis's answers back here. Adapters, such as the
    metrics, see this object as a `ServedQueue`.
    """

    def __init__(self, queue: str, shared: Shared) -> None:
        config, own = shared.config, shared.config.queues[queue]
        turns = DeviceTurns(queue, shared.resources, shared.turn_wakers) if own.resources else None
        throttle = Throttle() if own.is_remote else None
        self.queue = queue
        self.paused = False
        self.changed = asyncio.Event()
        """Set whenever `state` may have changed."""
        self.reports = Reports(Consumer(queue, config.settings, own), own)
        self.dispatcher = Dispatcher(
            queue, config, self.reports, shared.observers, self._on_change, turns, throttle
        )
        self._shared = shared
        self._turns = turns
        self._placements = Placements(
            queue, config, shared.swapper, self.dispatcher, shared.observers, shared.background
        )
        self._reloader = Reloader(self._placements, shared.background)
        self._scaler = Scaler(self._placements, shared.background, self.changed.set)
        instances = self._placements.supervisor.instances.values()
        self._holds = HoldReport(queue, throttle, instances) if throttle else None
        self._has_backlog = False

    # For the service

    async def start(self, devices: Sequence[str]) -> None:
        """Load the first instances. Raises StartError if one cannot serve."""
        await self._placements.scale(devices)

    async def watch_source(self) -> None:
        """Load the handler again whenever its source changes."""
        from .placement.source_watch import watch_source  # Only now is watchfiles imported.

        await watch_source(self._placements)

    async def stop(self) -> None:
        """Let running batches finish, and end every instance."""
        self._reloader.give_up()
        await self._placements.stop()

    def interrupt(self) -> None:
        """End the running batches now, while stopping. Their tasks do not spend an attempt."""
        self._placements.supervisor.interrupt()

    # For the queue's loop

    @property
    def loads_on_demand(self) -> bool:
        return self._placements.on_demand

    def state(self) -> WorkerState:
        """What the next round trip is planned from, such as how many tasks there is room for."""
        demand, counts = self.dispatcher.demand() if self._may_pull() else _NO_DEMAND, self.counts()
        if self._turns and not self._turns.could_start(counts.instances):
            # Otherwise this worker would hand tasks to an idle one and pull them again, forever.
            demand = replace(demand, idle=False, idle_room=0)
        offer = Offer(demand, counts, self.dispatcher.may_pull_trial(self._shared.trials))
        instances = self._placements.up_by_id()
        has_work = self.dispatcher.has_tasks() or self._has_backlog
        return WorkerState(
            offer,
            instances,
            bool(self.reports),
            self._reloader.state,
            self.reports.are_urgent,
            is_idle=not (has_work or counts.loading or counts.hold or counts.task_holds),
        )

    def note_backlog(self, has_backlog: bool) -> None:
        self._has_backlog = has_backlog and not self.paused

    def receive(self, pulled: Pulled) -> None:
        self.dispatcher.receive(pulled, may_start=self._may_pull() and pulled.stopped != "paused")
        if self.loads_on_demand:  # Only now: with no task in hand, the next may be on its way.
            self._placements.note_work(self.dispatcher.has_tasks(), self._has_backlog)

    def follow_order(self, order: ScaleOrder) -> None:
        self._scaler.follow(order)

    def follow_model(self, claimed: str, rival: Rival | None, reload: Reload | None) -> None:
        """Act on Redis's answer about the model version that this worker has `claimed`.

        `rival` is there if a worker with another version keeps this one from serving. `reload` is
        there if this worker takes part in a `jitney reload`.
        """
        if self._placements.gate.answered(claimed, rival):
            self._placements.advance()
        self._reloader.follow(reload)

    # For adapters

    @property
    def connected(self) -> bool:
        return self.reports.connected

    def counts(self) -> WorkerCounts:
        placements = self._placements
        counts = WorkerCounts(
            name=self._shared.config.settings.name,
            instances=self.dispatcher.instance_counts(),
            loading=placements.loading(),
            order=self._scaler.done,
            order_error=self._scaler.error,
            version=VERSION,
            paused=self.paused,
            on_demand=placements.on_demand and placements.has_started,
            unloaded=placements.unloaded(),
            error=placements.error(),
            latency=self.dispatcher.latency,
        )
        clock_offset = self.reports.consumer.clock_offset
        return self._holds.add_to(counts, clock_offset) if self._holds else counts

    def devices(self) -> dict[str, str]:
        return {one.id: one.device for one in self._placements.current()}

    def running(self) -> list[HeldTask]:
        return self.dispatcher.running()

    def unstarted(self) -> list[HeldTask]:
        return self.dispatcher.unstarted()

    def pause(self, paused: bool) -> None:
        self.paused = paused
        if paused:
            self.dispatcher.hand_back_unstarted()
        self.dispatcher.advance()

    async def scale(self, devices: Sequence[str]) -> str:
        return await self._scaler.scale(devices)

    def _may_pull(self) -> bool:
        return not (self.paused or self._placements.gate.is_refused)

    def _on_change(self) -> None:
        self.changed.set()
        if self._holds:
            self._holds.update()
