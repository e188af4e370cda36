"""One queue in one worker: where Redis, the scheduler and the instances meet.

Every event is recorded with the scheduler and followed by `advance`, which carries out its plan.
All of it runs on one event loop, and none of it waits.
"""

import asyncio
import math
import time
from collections.abc import Iterable, Sequence

import structlog
from msgspec.structs import replace

from ..base.engine import Report
from ..base.errors import StartError
from ..base.records import EXPIRED, Demand, Failure, HeldTask
from ..broker.holder import Beat, Ending, Holder, Published, Pulled
from ..broker.roster import InstanceState, Order, Roster
from ..config import WorkerConfig
from ..scheduler import Batch, Policy, Scheduler, SequenceScheduler
from .companion import Companion
from .courier import Courier, Offer
from .ledger import Ledger
from .messages import Abort
from .outbox import Outbox
from .sharing import Sharing
from .supervisor import Instance, Supervisor

# Recording a start costs a tenth of Redis's work for a task. So while batches are over in an
# instant, it is put off a little, and a batch that has ended by then needs no such record.
_BRIEF_S, _START_LAG_S = 0.002, 0.02
_NOTHING = Demand(0, 0, {}, idle=False, suspect_size=1)


class Dispatcher:
    def __init__(
        self,
        queue: str,
        config: WorkerConfig,
        sharing: Sharing,
        companions: Sequence[Companion],
        tasks: asyncio.TaskGroup,
    ) -> None:
        settings, queue_settings = config.settings, config.queues[queue]
        self._companions = companions
        self._queue = queue
        self._name = settings.name
        self._max_size = queue_settings.max_batch_size
        self._sharing = sharing
        self._tasks = tasks
        self._log = structlog.get_logger().bind(queue=queue)
        self._loop = asyncio.get_running_loop()

        holder = Holder(queue, settings, queue_settings)
        self._outbox = Outbox(holder, queue_settings.retry_backoff_s)
        self._ledger = Ledger(queue, self._outbox, companions)
        self.courier = Courier(holder, settings, self._outbox, self)
        self.supervisor = Supervisor(queue, settings, queue_settings, self, tasks)
        self._instances = self.supervisor.instances
        wait_s = queue_settings.batch_wait_timeout_ms / 1000
        self._takes_turns = bool(queue_settings.resources)
        policy = Policy(self._max_size, wait_s, queue_settings.preferred_batch_sizes)
        self._scheduler: Scheduler | SequenceScheduler
        if queue_settings.generates:
            aware = queue_settings.enable_prefix_aware_scheduling
            self._scheduler = SequenceScheduler(policy, aware and queue_settings.enable_block_reuse)
        else:
            acquire = self._acquire if self._takes_turns else None
            self._scheduler = Scheduler(policy, self._revoke, acquire)
        if self._takes_turns:
            sharing.on_release(self.advance)

        self._timer: asyncio.TimerHandle | None = None
        self._trial_is_next = self._capped = self.paused = False
        self.runs_briefly = False
        self._order_taken = self._order_done = self._order_error = ""

    def advance(self) -> None:
        if self._capped and self.courier.in_touch and self._scheduler.demand().idle_room:
            self.courier.nudge()
            return  # The rest of an idle instance's batch comes with the next trip.
        now = time.monotonic()
        self._release_devices()
        plan = self._scheduler.plan(now)
        for batch in plan.send:
            self._instances[batch.instance].process.offer(batch)
        for batch in plan.started:
            self._instances[batch.instance].process.keep_timing()
            self._outbox.start(batch.tasks, now + self.runs_briefly * _START_LAG_S)
            for companion in self._companions:
                companion.started(self._queue, batch)
        self._outbox.end(Ending(task, EXPIRED) for task in plan.expired)
        self._release_devices()

        if self._timer:
            self._timer.cancel()
        wake = plan.wake_at < math.inf
        self._timer = self._loop.call_at(plan.wake_at, self.advance) if wake else None
        self.courier.nudge()

    def pause(self, paused: bool) -> None:
        """Stop pulling and hand back what has not started, or go on again."""
        self.paused = paused
        if paused:
            self._hand_back_unstarted()
        self.advance()

    def tasks(self) -> tuple[list[HeldTask], list[HeldTask]]:
        """Those that are running, and those that are held and have not started."""
        started = (batch for batch in self._scheduler.batches() if batch.started_at is not None)
        running = {key: task for batch in started for key, task in batch.tasks.items()}
        return [*running.values()], [t for t in self._scheduler.held() if t.key not in running]

    # What Redis says

    def received(self, pulled: Pulled) -> None:
        self._trial_is_next = pulled.stopped == "trial"
        was_capped, self._capped = self._capped, pulled.stopped == "capped"
        if self.paused:
            self._outbox.hand_back(pulled.tasks)
            return
        if not (pulled.tasks or pulled.idle_elsewhere or was_capped):
            return
        # A streaming task that we pull while we still run it was taken from us in between.
        self._let_go({task.ticket for task in pulled.tasks if task.progress})
        self._scheduler.add([task for task in pulled.tasks if task.size <= self._max_size])
        self._outbox.end(self._too_big(t) for t in pulled.tasks if t.size > self._max_size)
        self.advance()
        if pulled.idle_elsewhere or not self._serving():
            self._outbox.hand_back(self._scheduler.surplus(time.monotonic()))
            self.advance()

    def published(self, published: Published) -> None:
        for companion in self._companions:
            companion.published(self._queue, published.endings)

    def reclaimed(self, count: int) -> None:
        for companion in self._companions:
            companion.reclaimed(self._queue, count)

    def heard(self, beat: Beat) -> None:
        for companion in self._companions if beat.tally else ():
            companion.ended_in_redis(self._queue, beat.tally)
        if self._let_go(beat.lost):
            self.advance()
            self.courier.nudge(heartbeat=True)  # A canceller waits to see that we have let go.
        if beat.order and beat.order.id != self._order_taken:
            self._order_taken = beat.order.id
            self._tasks.create_task(self._obey(beat.order))

    # What Redis is told

    def offer(self) -> Offer:
        demand = _NOTHING if self.paused else self._scheduler.demand()
        if self._takes_turns and not any(map(self._could_start, self.roster().instances)):
            # Or we would take back, again and again, what we hand to an idle worker.
            demand = replace(demand, idle=False, idle_room=0)
        return Offer(demand, self.roster(), self._may_try())

    def standing_demand(self) -> Demand | None:
        """The demand, if it will not change before a task comes."""
        if self.paused or self._takes_turns or any(self._scheduler.held()):
            return None
        demand = self._scheduler.demand()
        return demand if demand.idle else None

    def roster(self) -> Roster:
        ready = [
            InstanceState(instance.id, instance.device, self._scheduler.consumers(instance.id))
            for instance in self._instances.values()
            if instance.ready
        ]
        loading = len(self._instances) - len(ready)
        return Roster(self._name, ready, loading, self._order_done, self._order_error)

    def holdings(self) -> tuple[Iterable[int], dict[str, bool]]:
        tickets = [
            task.ticket for task in self._scheduler.held() if task.key not in self._ledger.void
        ]
        return tickets, {
            instance.id: instance.ready or not instance.first_load.done()
            for instance in self._instances.values()
            if not instance.closing.is_set()
        }

    # What instances do

    def instance_ready(self, instance: Instance) -> None:
        self._scheduler.open(instance.id)
        self.roster_changed()

    def instance_reported(self, instance: Instance, report: Report) -> None:
        now = time.monotonic()
        if report.chunks or report.restarts:
            self._ledger.streamed(report, self._scheduler.batches())
        tasks = self._scheduler.finish(instance.id, report.outputs | report.failures, now)
        self._ledger.ended(instance.id, report, tasks, now)
        self.runs_briefly = report.run_s < _BRIEF_S and bool(report.outputs)
        instance.process.time_step(running=self._scheduler.is_busy(instance.id))
        self.advance()
        self._stop_if_done(instance)
        for companion in self._companions:
            companion.stepped(self._queue, instance.id, report)

    def instance_closing(self, instance: Instance) -> None:
        self._scheduler.close(instance.id, time.monotonic())
        if not self._serving():
            self._hand_back_unstarted()
        self._stop_if_done(instance)

    def instance_exited(self, instance: Instance, cause: Failure) -> None:
        batches = self._scheduler.remove(instance.id)
        process = instance.process
        ran = [b for b in batches if b.number not in process.unclaimed and not process.dismissed]
        self._ledger.crashed(ran, cause)
        for batch in batches:
            if batch not in ran:
                self._ledger.spared(batch)
            batch.tasks.clear()
        if batches or not self._serving():
            self._hand_back_unstarted()  # They are newer, so they must not start first.
        for companion in () if instance.closing.is_set() else self._companions:
            companion.instance_lost(self._queue, instance.id)
        self.roster_changed()

    def roster_changed(self) -> None:
        self.advance()
        self.courier.nudge(heartbeat=True)

    async def _obey(self, order: Order) -> None:
        self._log.info("scaling", instances=",".join(order.devices))
        error = ""
        try:
            await self.supervisor.scale(order.devices)
        except StartError as failure:
            error = str(failure)
            self._log.error("scaling_failed", reason=error)
        self._order_done, self._order_error = order.id, error
        self.courier.nudge()

    def _let_go(self, tickets: set[int]) -> bool:
        """Drop or abort the tasks that are no longer ours. Returns whether there were any."""
        held = self._scheduler.held() if tickets else ()
        lost = {task.key for task in held if task.ticket in tickets} - self._ledger.void
        if lost:
            self._scheduler.withdraw(lambda task: task.key in lost, time.monotonic())
            for batch in self._scheduler.batches():
                if running := lost & batch.tasks.keys():
                    self._ledger.void |= running
                    self._instances[batch.instance].process.send(Abort(list(running)))
        return bool(lost)

    def _serving(self) -> bool:
        return any(i.ready and not i.closing.is_set() for i in self._instances.values())

    def _stop_if_done(self, instance: Instance) -> None:
        if instance.closing.is_set() and not self._scheduler.is_busy(instance.id):
            instance.process.stop()

    def _hand_back_unstarted(self) -> None:
        self._outbox.hand_back(self._scheduler.withdraw(lambda _: True, time.monotonic()))

    def _may_try(self) -> bool:
        if not self._trial_is_next and self._sharing.trial != self._queue:
            return False
        trying = any(task.on_trial for task in self._scheduler.held())
        wanted = self._trial_is_next and self._scheduler.could_start_alone() and not trying
        return self._sharing.hold_trial(self._queue, wanted or trying) and wanted

    def _revoke(self, batch: Batch) -> bool:
        return self._instances[batch.instance].process.revoke(batch)

    def _could_start(self, instance: InstanceState) -> bool:
        return instance.consumers > 0 and self._sharing.fits(self._queue, instance.device)

    def _acquire(self, instance: str) -> bool:
        return self._sharing.acquire(self._queue, instance, self._instances[instance].device)

    def _release_devices(self) -> None:
        if self._takes_turns:
            running = [batch.instance for batch in self._scheduler.batches()]
            self._sharing.keep(self._queue, running, self._scheduler.blocked())

    def _too_big(self, task: HeldTask) -> Ending:
        message = f"size {task.size} is over max_batch_size {self._max_size}"
        return Ending(task, Failure("rejected", "invalid_task", message))
