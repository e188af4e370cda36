"""Turns an instance's `Report`, or its death, into chunks and results in `Reports`, for Redis."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence

import structlog

from ...base.engine import SAMPLED, Report
from ...base.records import Ending, Failure, HeldTask, Run
from ...scheduler import Batch
from ...scheduler.crash_policy import blame
from ...scheduler.remote import Throttle
from ..instances.supervisor import Instance
from ..observer import Observer
from ..reports import Reports

_LOG_EVERY_S = 1.0


class FailureLog:
    """Logs a queue's first failure at once, and then one line a second for each kind of failure."""

    def __init__(self, queue: str) -> None:
        self._log = structlog.get_logger().bind(queue=queue)
        self._counts: Counter[tuple[str, str]] = Counter()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, failures: Iterable[Failure]) -> None:
        final = (one for one in failures if one.status == "error" and not one.retry)
        self._counts.update((failure.code, failure.error_type) for failure in final)
        if not self._timer:
            self.flush()

    def flush(self) -> None:
        for (code, error_type), count in self._counts.items():
            self._log.warning("task_failed", code=code, error_type=error_type, count=count)
        if self._timer:
            self._timer.cancel()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_LOG_EVERY_S, self.flush) if self._counts else None
        self._counts.clear()


class Outcomes:
    """Decides what each attempt at a task has come to. It starts nothing.

    `throttle` is there if another server does the queue's work, and says who is at fault for that.
    """

    def __init__(
        self, queue: str, reports: Reports, observers: Sequence[Observer], throttle: Throttle | None
    ) -> None:
        self._queue = queue
        self._reports = reports
        self._observers = observers
        self._throttle = throttle
        self._failure_log = FailureLog(queue)

    def stream(self, report: Report, batches: Iterable[Batch]) -> None:
        """Pass on the chunks of a report. `batches` has their tasks."""
        tasks = {key: task for batch in batches for key, task in batch.tasks.items()}
        for key in report.restarts:
            self._reports.restart(tasks[key])
        for chunk in report.chunks:
            task = tasks[chunk.key]
            if task.progress and not (task.progress.seq or task.lost):
                for observer in self._observers:
                    observer.began_streaming(self._queue, task)
            self._reports.chunk(task, chunk)
            if task.progress and chunk.state:  # A leak's probe resumes here, without a pull.
                task.progress.resume.append(chunk.state)

    def end(
        self, instance: Instance, report: Report, tasks: list[HeldTask], now: float
    ) -> list[Ending]:
        """End the attempts at the tasks that the report has an output or a failure for."""
        outcomes: dict[int, bytes | Failure] = report.outputs | report.failures
        size = report.batch_size
        whole = _run(instance, report.began_at, report.ended_at, size)
        endings = []
        for task in tasks:
            began = task.started_at
            run = whole if began is None else _run(instance, began, now, size)
            usage = report.usage.get(task.key)
            is_sampled = bool(usage and usage.pop(SAMPLED, 0))
            endings.append(Ending(task, outcomes[task.key], run, usage, is_sampled))
        if self._throttle:
            verdicts = self._throttle.judge(endings, now)
            self._reports.end(verdicts.standing)
            self._reports.return_after_run(verdicts.returned)
            for ending, delay_s in verdicts.postponed:
                self._reports.postpone(ending, delay_s)
        else:
            self._reports.end(endings)
        return endings

    def charge(
        self, report: Report, batch: Batch | None, endings: list[Ending], now: float
    ) -> None:
        """Have the tenants pay for what a report tells of. Sequences have no `batch`."""
        ledger = self._reports.ledger
        for ending in endings if report.failures else ():
            failure = ending.outcome
            if isinstance(failure, Failure) and failure.status == "error" and not failure.refusal:
                ledger.failed(ending.task, batch)
        if batch is None:
            for ending in endings:
                ledger.ran(ending.task, ending.task.device_s)
        elif report.released:
            ledger.batch_ran(batch, report.device_s, now)

    def announce(self, instance: Instance, report: Report, endings: list[Ending]) -> None:
        """Tell the log and the observers. This can wait until the next batch has been sent."""
        if report.failures:
            self._failure_log.add(report.failures.values())
        for observer in self._observers:
            observer.stepped(self._queue, instance.id, report)
            observer.ran(self._queue, endings)

    def crash(self, instance: Instance, batches: list[Batch], cause: Failure, now: float) -> None:
        """Return a dead instance's tasks to Redis. Only one that ran alone spends an attempt."""
        process, every = instance.process, [batch.number for batch in batches]
        # With `preprocess`, the user's code has run even on a batch that was never claimed.
        untouched = [] if instance.settings.preprocess else process.unclaimed
        guilty, suspects, innocent = blame(batches, every if process.interrupted else untouched)
        self._failure_log.flush()
        for task in guilty:
            run = _run(instance, batches[0].started_at or now, now, task.size)
            self._reports.end([Ending(task, cause, run)], crashed=True)
        self._reports.return_after_run(suspects, suspect=True)
        self._charge_crash(instance, batches, innocent, now)
        if instance.closing:
            instance.leaks.probe = None
        self._reports.hand_back([task for task in innocent if task is not instance.leaks.probe])
        for batch in batches:
            batch.tasks.clear()

    def _charge_crash(
        self, instance: Instance, batches: list[Batch], innocent: list[HeldTask], now: float
    ) -> None:
        spared = set(innocent)
        blamed = [batch for batch in batches if spared.isdisjoint(batch.tasks.values())]
        ledger = self._reports.ledger
        if instance.settings.generates:
            ledger.cut_short(task for batch in batches for task in batch.tasks.values())
            tasks = [task for batch in blamed for task in batch.tasks.values()]
            ledger.sequences_crashed(instance.id, tasks, instance.process.last_step_began or now)
        else:
            ledger.crashed(instance.id, blamed, now)


def _run(instance: Instance, began: float, ended: float, size: int) -> Run:
    model = instance.version, instance.settings.refuses_mixed_versions, instance.model_identity
    return Run(instance.id, began, ended - began, size, *model)
