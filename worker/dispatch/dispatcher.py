"""Sends the batches that one queue's scheduler forms to its instances, and takes their reports."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence, Set

from ...base.engine import Report
from ...base.records import EXPIRED, Demand, Ending, Failure, HeldTask, InstanceCount, LatencyReport
from ...broker.consumer import Pulled
from ...config import QueueSettings, WorkerConfig
from ...config.built_ins import traits_of
from ...scheduler import Batch, BatchPolicy, BatchScheduler, Scheduler, SequenceScheduler
from ...scheduler.crash_policy import Trials
from ...scheduler.remote import RequestScheduler, Throttle
from ..instances.backpressure import Backpressure
from ..instances.supervisor import Instance
from ..messages import Abort
from ..observer import Observer
from ..reports import Reports
from .outcomes import Outcomes
from .rate_usage import RateUsage
from .turns import DeviceTurns

_BRIEF_BATCH_S = 0.1
"""A younger batch's start is left out of the counts, since each change costs a round trip."""


class Dispatcher:
    """Owns the tasks that a worker holds for one queue. It never waits, and never talks to Redis.

    Its methods are events, such as a pull's answer or an instance's report. Each tells the
    scheduler what has happened. Then `advance` starts the batches that can start, and calls
    `on_change` to wake the queue's loop.

    `turns` is given if the queue shares `resources` with other queues. `throttle` is given if a
    remote server does its work.
    """

    def __init__(
        self,
        queue: str,
        config: WorkerConfig,
        reports: Reports,
        observers: Sequence[Observer],
        on_change: Callable[[], None],
        turns: DeviceTurns | None,
        throttle: Throttle | None,
    ) -> None:
        self._queue = queue
        self._settings = config.queues[queue]
        self._reports = reports
        self._observers = observers
        self._on_change = on_change
        self._turns = turns
        self._instances: dict[str, Instance] = {}
        """The instances that have been ready at least once, and have not been removed."""
        self._scheduler = _scheduler_for(
            self._settings, self._revoke, self._acquire if turns else None, throttle
        )
        self._outcomes = Outcomes(queue, reports, observers, throttle)
        self._backpressure = Backpressure(self._instances.values(), config.settings.redis_outage_s)
        self._timer: asyncio.TimerHandle | None = None
        self._pull_stopped = ""
        """Why the last pull left tasks in Redis, as `Pulled.stopped` gives it."""
        self.latency: LatencyReport | None = None
        self.rate_usage = RateUsage(self._about_to_start)
        if turns:
            turns.join(self.advance)

    def advance(self) -> None:
        """Start every batch that can start now, and wake the queue's loop."""
        if self._backpressure.size:
            self._backpressure.apply(not self._reports, self._reports.connected)
        # After a capped pull, the next round trip brings the rest of an idle instance's batch.
        is_filling = self._pull_stopped == "capped" and self._reports.connected
        if not (is_filling and self._scheduler.demand().idle_room):
            self._carry_out_plan()
        self._on_change()

    # What it holds

    def demand(self) -> Demand:
        return self._scheduler.demand()

    def may_pull_trial(self, trials: Trials) -> bool:
        return trials.may_pull(self._queue, self._scheduler, self._pull_stopped == "trial")

    def has_tasks(self) -> bool:
        return any(self._scheduler.held())

    def holdings(self) -> list[HeldTask]:
        """The tasks that this worker thinks it holds, for a heartbeat to check."""
        return [task for task in self._held() if not task.lost]

    def running(self) -> list[HeldTask]:
        started = (batch for batch in self._scheduler.batches() if batch.started_at is not None)
        return [task for batch in started for task in batch.tasks.values()]

    def unstarted(self) -> list[HeldTask]:
        running = set(self.running())
        return [task for task in self._scheduler.held() if task not in running]

    def instance_counts(self) -> list[InstanceCount]:
        """The counts of the serving instances, sorted by their numbers."""
        consumers = self._scheduler.consumers
        return [
            InstanceCount(one.id, one.device, consumers(one.id), self._since(one), one.version)
            for one in sorted(self._instances.values(), key=lambda one: (len(one.id), one.id))
            if one.serves
        ]

    # What Redis has said

    def note_priorities(self, pulled_s_ago: Sequence[float]) -> None:
        """Note when each priority was last pulled, and update this worker's latency report."""
        now = time.monotonic()
        self._scheduler.note_priorities(now - seconds for seconds in pulled_s_ago)
        self.latency = self._scheduler.latency(now)

    def record_round_trip(self, seconds: float) -> None:
        """Note how long a round trip to Redis took, which decides how far ahead to pull."""
        self._reports.hand_back(self._scheduler.record_round_trip(seconds, time.monotonic()))

    def receive(self, pulled: Pulled, may_start: bool) -> None:
        """Give a pull's tasks to the scheduler, or hand them back if none may start here."""
        self._pull_stopped = pulled.stopped
        self._scheduler.note_left(pulled.first_left)
        self.rate_usage.note_limit(pulled.is_rated)
        if not may_start:
            self.hand_back_unstarted()
            self._reports.hand_back(pulled.tasks)
            return
        # If we pull a stream that we already hold, Redis had taken it from us. Drop the old run.
        if streams := pulled.streams():
            self.drop_lost({t for t in self._held() if (t.entry, t.offset) in streams})
        max_size = self._settings.max_batch_size
        self._scheduler.add([task for task in pulled.tasks if task.size <= max_size])
        self._reports.end(_too_big(task, max_size) for task in pulled.tasks if task.size > max_size)
        if pulled.idle_elsewhere or not self._is_serving():
            self.advance()  # First, so that only tasks which cannot start here go back.
            self._reports.hand_back(self._scheduler.surplus(time.monotonic()))

    def drop_lost(self, tasks: Set[HeldTask]) -> bool:
        """Drop or abort the tasks that are no longer ours. Returns whether there were any."""
        lost = {task.key: task for task in (self.holdings() if tasks else ()) if task in tasks}
        for task in lost.values():
            task.lost = True
        if lost:
            unstarted = self._scheduler.withdraw(lambda task: task.lost, time.monotonic())
            self._reports.ledger.refund(unstarted)
            for batch in self._scheduler.batches():
                if running := lost.keys() & batch.tasks.keys():
                    self._instances[batch.instance].process.send(Abort(batch.number, list(running)))
        return bool(lost)

    def hand_back_purged(self, tasks: Set[HeldTask]) -> None:
        """Hand back the purged tasks that have not started. The others run to their end."""
        if tasks:
            self._reports.hand_back(self._scheduler.withdraw(tasks.__contains__, time.monotonic()))

    def hand_back_unstarted(self) -> None:
        self._reports.hand_back(self._scheduler.withdraw(lambda _: True, time.monotonic()))

    # What the supervisor has seen

    def instance_ready(self, instance: Instance) -> None:
        """An instance has loaded, or its remote server has become available or unavailable."""
        self._instances[instance.id] = instance
        self._reports.ledger.reloaded(instance.id, time.monotonic())
        self._scheduler.open(instance.id)
        if instance.unavailable:
            self.instance_closing(instance)
        for task in instance.leaks.take_probe():
            task.instance, task.alone = instance.id, True
            self._scheduler.add([task])
        self.advance()

    def instance_reported(self, instance: Instance, report: Report) -> None:
        """Keep a step's chunks and results for Redis, and start the instance's next batch.

        `report` comes from the instance, while `self._reports` goes to Redis. A batch's last call
        has ended if `report.released` is set. For `generate`, `batch` is None.
        """
        scheduler, now = self._scheduler, time.monotonic()
        if report.chunks or report.restarts:
            self._backpressure.add(report.chunks)
            self._outcomes.stream(report, scheduler.batches())
        instance.leaks.review(report, scheduler.batches())
        if instance.leaks.leaked:
            instance.process.interrupt()
            return
        batch = scheduler.batch(instance.id, report.batch)
        if batch and report.released:
            scheduler.record_run(batch, report.device_s, now)
        scheduler.record_costs(instance.id, report.costs)
        tasks = scheduler.finish(instance.id, report.outputs | report.failures, now)
        endings = self._outcomes.end(instance, report, tasks, now)
        if report.released or report.paused:
            scheduler.release(instance.id, report.batch, now, report.paused)
        for paused in scheduler.paused(instance.id):  # Restart their timeouts.
            instance.process.time_step(paused, running=True)
        instance.process.time_step(report.batch, scheduler.is_stepping(instance.id, report.batch))
        self.advance()
        self._stop_if_done(instance)
        self._outcomes.charge(report, batch, endings, now)
        self._outcomes.announce(instance, report, endings)

    def instance_closing(self, instance: Instance) -> None:
        self._scheduler.close(instance.id, time.monotonic())
        if not self._is_serving():
            self.hand_back_unstarted()
        self._stop_if_done(instance)

    def instance_exited(self, instance: Instance, cause: Failure) -> None:
        batches = self._scheduler.remove(instance.id)
        self._outcomes.crash(instance, batches, cause, time.monotonic())
        if batches or not self._is_serving():
            self.hand_back_unstarted()  # They are newer, so they must not start first.
        if instance.closing:
            del self._instances[instance.id]
            # Nothing replaces it, and one that gets its id later is no reload.
            self._reports.ledger.reloaded(instance.id, time.monotonic())
        else:
            for observer in self._observers:
                observer.instance_lost(self._queue, instance.id)
        self.advance()

    def instance_not_loaded(self, instance: Instance) -> None:
        self._instances.pop(instance.id, None)
        self._reports.ledger.reloaded(instance.id, time.monotonic())
        self._reports.hand_back(instance.leaks.take_probe())
        self.advance()

    def _carry_out_plan(self) -> None:
        if self._turns:
            self._turns.release_unused(self._scheduler)
        plan = self._scheduler.plan(time.monotonic())
        for batch in plan.send:
            self._instances[batch.instance].process.send_batch(batch)
        for batch in plan.started:
            if batch.tasks:
                self._instances[batch.instance].process.keep_timing(self._scheduler.step_of(batch))
            self._reports.start(batch)
            self.rate_usage.started(batch.tasks.values())
            for observer in self._observers:
                observer.started(self._queue, batch)
        if plan.expired:
            self._reports.ledger.refund(plan.expired)
            self._reports.end(Ending(task, EXPIRED) for task in plan.expired)
        if plan.returned:
            self._reports.hand_back(plan.returned)
        if self._turns:
            self._turns.release_unused(self._scheduler)
        if self._timer:
            self._timer.cancel()
        if plan.wake_at < math.inf:
            self._timer = asyncio.get_running_loop().call_at(plan.wake_at, self.advance)

    def _since(self, instance: Instance) -> float:
        """When the instance's batch began, on Redis's clock. It is 0 for none, or a young one.

        In generation, sequences join and leave at every step, so this is when the current step
        began.
        """
        if isinstance(self._scheduler, SequenceScheduler):
            began = instance.process.step_began
        else:
            own = (one for one in self._scheduler.batches() if one.instance == instance.id)
            began = next((batch.started_at for batch in own), None)
        if began is None or time.monotonic() - began < _BRIEF_BATCH_S:
            return 0.0
        return began - self._reports.consumer.clock_offset

    def _held(self) -> list[HeldTask]:
        probes = (instance.leaks.probe for instance in self._instances.values())
        return [*self._scheduler.held(), *filter(None, probes)]

    def _about_to_start(self) -> list[HeldTask]:
        if not isinstance(self._scheduler, RequestScheduler):
            return self.unstarted()
        resting = self._scheduler.resting()
        return [task for task in self.unstarted() if task not in resting]

    def _is_serving(self) -> bool:
        return any(one.serves and not one.closing for one in self._instances.values())

    def _stop_if_done(self, instance: Instance) -> None:
        if instance.closing and not self._scheduler.is_busy(instance.id):
            instance.process.stop()

    def _revoke(self, batch: Batch) -> bool:
        return self._instances[batch.instance].process.revoke(batch)

    def _acquire(self, instance: str) -> bool:
        assert self._turns
        return self._turns.acquire(instance, self._instances[instance].device)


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
        overlaps=queue.has_hooks or traits_of(queue.handler).pauses,
        unbatched=queue.unbatched,
        latency_target_s=queue.latency_target_ms and queue.latency_target_ms / 1000,
    )
    if queue.generates:
        prefix_aware = queue.enable_prefix_aware_scheduling and queue.enable_block_reuse
        return SequenceScheduler(policy, prefix_aware)
    if throttle:
        return RequestScheduler(policy, revoke, acquire, throttle)
    return BatchScheduler(policy, revoke, acquire)


def _too_big(task: HeldTask, max_size: int) -> Ending:
    message = f"size {task.size} is over max_batch_size {max_size}"
    return Ending(task, Failure("rejected", "invalid_task", message))
