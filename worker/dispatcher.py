"""Moves one queue's tasks within a worker: from a pull to an instance, and on to the outbox."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter

from msgspec.structs import replace

from ..base import codec
from ..base.engine import Report
from ..base.records import (
    EXPIRED,
    Demand,
    Ending,
    Failure,
    HeldTask,
    InstanceCount,
    Run,
    WorkerCounts,
)
from ..base.version import VERSION
from ..broker.holder import Holder, Pulled, TenantSizes
from ..config import QueueSettings, WorkerConfig
from ..scheduler import (
    Batch,
    BatchPolicy,
    BatchScheduler,
    ResourcePool,
    Scheduler,
    SequenceScheduler,
)
from ..scheduler.crash_policy import Trials, blame
from ..scheduler.remote import RequestScheduler, Throttle
from ..scheduler.sync_plan import Offer, WorkerState
from .failure_log import FailureLog
from .holds import HoldReport
from .instances.backpressure import Backpressure
from .instances.supervisor import Instance
from .messages import Abort
from .observer import Observer
from .outbox import Outbox
from .placement.placements import Placements
from .placement.reloader import Reloader
from .placement.scaler import Scaler
from .placement.swapper import Swapper

_NO_DEMAND = Demand(0, 0, {}, idle=False, batch_size=1)
_BRIEF_BATCH_S = 0.1
"""A younger batch's start is left out of the counts, since each change in them costs a trip."""


@dataclass
class Shared:
    """What the queues of one worker have in common."""

    config: WorkerConfig
    observers: Sequence[Observer]
    background: asyncio.TaskGroup
    resources: ResourcePool
    swapper: Swapper
    trials: Trials = field(default_factory=Trials)
    taking_turns: list["Dispatcher"] = field(default_factory=list)


class Dispatcher:
    """Joins one queue's scheduler to its instances. It never waits, and never talks to Redis.

    Each event is recorded with the scheduler, and followed by `advance`.
    """

    def __init__(self, queue: str, shared: Shared) -> None:
        settings, own = shared.config.settings, shared.config.queues[queue]
        self.queue = queue
        self.outbox = Outbox(Holder(queue, settings, own), own)
        self.placements = Placements(
            queue, shared.config, shared.swapper, self, shared.observers, shared.background
        )
        self.reloader = Reloader(self.placements, shared.background)
        self.changed = asyncio.Event()
        """Set whenever `state` may have changed."""
        self.scaler = Scaler(self.placements, shared.background, self.changed.set)
        self.connected = self.paused = self._has_backlog = False
        self._shared = shared
        self._observers = shared.observers
        self._instances = self.placements.supervisor.instances
        self._max_size = own.max_batch_size
        self._generates = own.generates
        self._takes_turns = bool(own.resources)
        self._preprocesses = bool(own.preprocess)
        self._is_rated = False
        self._started_sizes = Counter[bytes]()
        self._failure_log = FailureLog(queue)
        self._backpressure = Backpressure(self._instances.values(), settings.redis_outage_s)
        self._timer: asyncio.TimerHandle | None = None
        self._pull_stopped = ""
        """Why the last pull left tasks in Redis, as `Pulled.stopped` gives it."""

        acquire = self._acquire if self._takes_turns else None
        self._throttle = Throttle() if own.is_remote else None
        self._holds = self._throttle and HoldReport(queue, self._throttle, self._instances.values())
        self._scheduler = _scheduler_for(own, self._revoke, acquire, self._throttle)
        if self._takes_turns:
            shared.taking_turns.append(self)

    def advance(self) -> None:
        """Start what can start."""
        self.changed.set()
        if self._backpressure.size:
            self._backpressure.apply(not self.outbox, self.connected)
        if self._pull_stopped == "capped" and self.connected and self._scheduler.demand().idle_room:
            return  # The rest of an idle instance's batch comes with the next trip.
        self._release_devices()
        plan = self._scheduler.plan(time.monotonic())
        for batch in plan.send:
            self._instances[batch.instance].process.send_batch(batch)
        for batch in plan.started:
            if batch.tasks:
                self._instances[batch.instance].process.keep_timing(self._scheduler.step_of(batch))
            self.outbox.start(batch)
            if self._is_rated:
                self._started_sizes.update(_sizes_by_tenant(batch.tasks.values()))
            for observer in self._observers:
                observer.started(self.queue, batch)
        self.outbox.end(Ending(task, EXPIRED) for task in plan.expired)
        if self._holds:
            self.outbox.hand_back(plan.returned)
            self._holds.update()
        self._release_devices()
        if self._timer:
            self._timer.cancel()
        if plan.wake_at < math.inf:
            self._timer = asyncio.get_running_loop().call_at(plan.wake_at, self.advance)

    # For the queue's loop

    def state(self) -> WorkerState:
        demand, counts = self._scheduler.demand() if self._may_pull() else _NO_DEMAND, self.counts()
        if self._takes_turns and not any(map(self._could_start, counts.instances)):
            # Or we would take back, again and again, what we hand to an idle worker.
            demand = replace(demand, idle=False, idle_room=0)
        trial_is_next = self._pull_stopped == "trial"
        may_try = self._shared.trials.may_pull(self.queue, self._scheduler, trial_is_next)
        offer, instances = Offer(demand, counts, may_try), self.placements.up_by_id()
        return WorkerState(offer, instances, bool(self.outbox), self.reloader.state)

    def entries(self) -> set[int]:
        """The stream entries that this worker thinks it holds, for a heartbeat to check."""
        return {task.entry for task in self._held() if not task.lost}

    def take_sizes(self) -> list[TenantSizes]:
        """What the next pull reports for the rate limits."""
        if not self._is_rated:
            return []
        held, started = _sizes_by_tenant(self.unstarted()), self._started_sizes
        self._started_sizes = Counter()
        return [TenantSizes(one, held.get(one, 0), started[one]) for one in held.keys() | started]

    def record_trip(self, seconds: float) -> None:
        """A trip has taken so long, which tells how far to pull ahead."""
        self.outbox.hand_back(self._scheduler.record_trip(seconds, time.monotonic()))

    def note_backlog(self, has_backlog: bool) -> None:
        self._has_backlog = has_backlog and not self.paused

    def receive(self, pulled: Pulled) -> None:
        """Give a pull's tasks to the scheduler, or hand them back if none may start here."""
        self._pull_stopped, self._is_rated = pulled.stopped, pulled.is_rated
        if self._may_pull() and pulled.stopped != "paused":
            self._take(pulled)
        else:
            self._hand_back_unstarted()
            self.outbox.hand_back(pulled.tasks)
        if self.placements.on_demand:  # Only now: with no task in hand, the next may be on its way.
            self.placements.note_work(any(self._scheduler.held()), self._has_backlog)

    def _take(self, pulled: Pulled) -> None:
        # What we pull while we still hold it was taken from us in between.
        self.drop_lost(set(pulled.resumed))
        self._scheduler.add([task for task in pulled.tasks if task.size <= self._max_size])
        self.outbox.end(self._too_big(t) for t in pulled.tasks if t.size > self._max_size)
        if pulled.idle_elsewhere or not self._is_serving():
            self.advance()  # Only what cannot start here goes back.
            self.outbox.hand_back(self._scheduler.surplus(time.monotonic()))

    def drop_lost(self, entries: Set[int], rows: Set[int] = frozenset()) -> bool:
        """Drop or abort the tasks that are no longer ours. Returns whether there were any."""
        held = self._held() if entries or rows else ()
        gone = (t for t in held if t.entry in entries or (t.packed and t.ticket in rows))
        lost = {task.key: task for task in gone if not task.lost}
        for task in lost.values():
            task.lost = True
        if lost:
            self._scheduler.withdraw(lambda task: task.lost, time.monotonic())
            for batch in self._scheduler.batches():
                if running := lost.keys() & batch.tasks.keys():
                    self._instances[batch.instance].process.send(Abort(batch.number, list(running)))
        return bool(lost)

    # For adapters, which see these as a ServedQueue

    def counts(self) -> WorkerCounts:
        placements = self.placements
        counts = WorkerCounts(
            self._shared.config.settings.name,
            [self._count(one) for one in self._instances.values() if one.serves],
            placements.loading(),
            self.scaler.done,
            self.scaler.error,
            VERSION,
            self.paused,
            placements.on_demand and placements.has_started,
            placements.unloaded(),
            placements.error(),
        )
        return (
            self._holds.add_to(counts, self.outbox.holder.clock_offset) if self._holds else counts
        )

    def devices(self) -> dict[str, str]:
        return {one.id: one.device for one in self.placements.current()}

    def running(self) -> list[HeldTask]:
        started = (batch for batch in self._scheduler.batches() if batch.started_at is not None)
        return [task for batch in started for task in batch.tasks.values()]

    def unstarted(self) -> list[HeldTask]:
        running = set(self.running())
        return [task for task in self._scheduler.held() if task not in running]

    def pause(self, paused: bool) -> None:
        self.paused = paused
        if paused:
            self._hand_back_unstarted()
        self.advance()

    async def scale(self, devices: Sequence[str]) -> str:
        return await self.scaler.scale(devices)

    # For the supervisor

    def instance_ready(self, instance: Instance) -> None:
        """It has loaded, or has become available or unavailable since."""
        self._scheduler.open(instance.id)
        if instance.unavailable:
            self.instance_closing(instance)
        for task in instance.leaks.take_probe():
            task.instance, task.alone = instance.id, True
            self._scheduler.add([task])
        self.advance()

    def instance_reported(self, instance: Instance, report: Report) -> None:
        """Put a step's chunks and results in the outbox, and start the instance's next batch."""
        now, size = time.monotonic(), report.batch_size
        if report.chunks or report.restarts:
            self._stream(report)
        instance.leaks.review(report, self._scheduler.batches())
        if instance.leaks.leaked:
            instance.process.interrupt()
            return
        outcomes: dict[int, bytes | Failure] = report.outputs | report.failures
        whole = _run(instance, report.began_at, report.ended_at, size)
        endings = []
        for task in self._scheduler.finish(instance.id, outcomes, now):
            began = task.started_at
            run = whole if began is None else _run(instance, began, now, size)
            ending = Ending(task, outcomes[task.key], run, report.usage.get(task.key))
            if task.keeps_times and isinstance(ending.outcome, bytes):
                ending.outcome, ending.exact_output = codec.split(ending.outcome)
            endings.append(ending)
        if self._throttle:
            charged, excused = self._throttle.judge(endings, now)
            self.outbox.end(charged)
            self.outbox.hand_back(excused)
        else:
            self.outbox.end(endings)
        if report.released:
            self._scheduler.release(instance.id, report.batch, now)
        running = self._scheduler.is_stepping(instance.id, report.batch)
        instance.process.time_step(report.batch, running)
        self.advance()
        self._stop_if_done(instance)
        if report.failures:
            self._failure_log.add(report.failures.values())
        for observer in self._observers:
            observer.stepped(self.queue, instance.id, report)
            observer.ran(self.queue, endings)

    def instance_closing(self, instance: Instance) -> None:
        self._scheduler.close(instance.id, time.monotonic())
        if not self._is_serving():
            self._hand_back_unstarted()
        self._stop_if_done(instance)

    def instance_exited(self, instance: Instance, cause: Failure) -> None:
        """Return its unfinished tasks to Redis. Only one that ran alone spends an attempt."""
        batches, now = self._scheduler.remove(instance.id), time.monotonic()
        process, every = instance.process, [batch.number for batch in batches]
        untouched = [] if self._preprocesses else process.unclaimed
        not_running = every if process.interrupted else untouched
        self._failure_log.flush()
        guilty, suspects, innocent = blame(batches, not_running)
        for task in guilty:
            began = batches[0].started_at or now
            run = _run(instance, began, now, task.size)
            self.outbox.end([Ending(task, cause, run)], crashed=True)
        self.outbox.hand_back(suspects, suspect=True)
        if instance.closing:
            instance.leaks.probe = None
        self.outbox.hand_back([task for task in innocent if task is not instance.leaks.probe])
        for batch in batches:
            batch.tasks.clear()
        if batches or not self._is_serving():
            self._hand_back_unstarted()  # They are newer, so they must not start first.
        if not instance.closing:
            for observer in self._observers:
                observer.instance_lost(self.queue, instance.id)
        self.advance()

    def instance_not_loaded(self, instance: Instance) -> None:
        self.outbox.hand_back(instance.leaks.take_probe())
        self.advance()

    def _may_pull(self) -> bool:
        return not (self.paused or self.placements.gate.is_refused)

    def _count(self, instance: Instance) -> InstanceCount:
        consumers, since = self._scheduler.consumers(instance.id), self._since(instance)
        return InstanceCount(instance.id, instance.device, consumers, since, instance.version)

    def _since(self, instance: Instance) -> float:
        """When its batch began, on Redis's clock. Sequences come and go, so theirs is the step."""
        if self._generates:
            began = instance.process.step_began
        else:
            own = (one for one in self._scheduler.batches() if one.instance == instance.id)
            began = next((batch.started_at for batch in own), None)
        if began is None or time.monotonic() - began < _BRIEF_BATCH_S:
            return 0.0
        return began - self.outbox.holder.clock_offset

    def _held(self) -> list[HeldTask]:
        probes = (instance.leaks.probe for instance in self._instances.values())
        return [*self._scheduler.held(), *filter(None, probes)]

    def _stream(self, report: Report) -> None:
        tasks = {key: t for batch in self._scheduler.batches() for key, t in batch.tasks.items()}
        self._backpressure.add(report.chunks)
        for key in report.restarts:
            self.outbox.restart(tasks[key])
        for chunk in report.chunks:
            task = tasks[chunk.key]
            if task.progress and not (task.progress.seq or task.lost):
                for observer in self._observers:
                    observer.began_streaming(self.queue, task)
            self.outbox.chunk(task, chunk)
            if task.progress and chunk.state:  # A leak's probe resumes here, without a pull.
                task.progress.resume.append(chunk.state)

    def _is_serving(self) -> bool:
        return any(one.serves and not one.closing for one in self._instances.values())

    def _stop_if_done(self, instance: Instance) -> None:
        if instance.closing and not self._scheduler.is_busy(instance.id):
            instance.process.stop()

    def _hand_back_unstarted(self) -> None:
        self.outbox.hand_back(self._scheduler.withdraw(lambda _: True, time.monotonic()))

    def _too_big(self, task: HeldTask) -> Ending:
        message = f"size {task.size} is over max_batch_size {self._max_size}"
        return Ending(task, Failure("rejected", "invalid_task", message))

    def _revoke(self, batch: Batch) -> bool:
        return self._instances[batch.instance].process.revoke(batch)

    def _could_start(self, instance: InstanceCount) -> bool:
        return instance.consumers > 0 and self._shared.resources.fits(self.queue, instance.device)

    def _acquire(self, instance: str) -> bool:
        device = self._instances[instance].device
        return self._shared.resources.acquire(self.queue, instance, device)

    def _release_devices(self) -> None:
        if not self._takes_turns:
            return
        running = [batch.instance for batch in self._scheduler.batches() if not batch.released]
        if self._shared.resources.keep(self.queue, running, self._scheduler.blocked()):
            for dispatcher in self._shared.taking_turns:
                # Later, so that this queue has asked for its next turn by then.
                asyncio.get_running_loop().call_soon(dispatcher.advance)


def _scheduler_for(
    queue: QueueSettings,
    revoke: Callable[[Batch], bool],
    acquire: Callable[[str], bool] | None,
    throttle: Throttle | None,
) -> Scheduler:
    policy = BatchPolicy(
        max_size=queue.max_batch_size,
        wait_s=queue.batch_wait_timeout_ms / 1000,
        preferred=queue.preferred_batch_sizes,
        concurrency=queue.batches_at_once,
        has_hooks=queue.has_hooks,
        unbatched=queue.unbatched,
    )
    if queue.generates:
        prefix_aware = queue.enable_prefix_aware_scheduling and queue.enable_block_reuse
        return SequenceScheduler(policy, prefix_aware)
    if throttle:
        return RequestScheduler(policy, revoke, acquire, throttle)
    return BatchScheduler(policy, revoke, acquire)


def _run(instance: Instance, began: float, ended: float, size: int) -> Run:
    return Run(instance.id, began, ended - began, size, instance.version)


def _sizes_by_tenant(tasks: Iterable[HeldTask]) -> dict[bytes, int]:
    sizes: dict[bytes, int] = {}
    for tenant, neighbours in groupby(tasks, attrgetter("tenant")):
        sizes[tenant] = sizes.get(tenant, 0) + sum(map(attrgetter("size"), neighbours))
    return sizes
