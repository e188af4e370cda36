"""Turns what instances did into what Redis must be told: chunks, results, and who is to blame.

Nothing is told of a running task that is no longer ours.
"""

import time
from collections.abc import Iterable, Sequence

import structlog

from ..base.engine import Report
from ..base.records import Failure, HeldTask
from ..broker.holder import Ending, Run
from ..scheduler import Batch
from .companion import Companion
from .outbox import Outbox


class Ledger:
    def __init__(self, queue: str, outbox: Outbox, companions: Sequence[Companion]) -> None:
        self._queue = queue
        self._outbox = outbox
        self._companions = companions
        self._log = structlog.get_logger().bind(queue=queue)
        self.void: set[int] = set()
        """The keys of running tasks that are no longer ours: cancelled, or reclaimed."""

    def streamed(self, report: Report, batches: Iterable[Batch]) -> None:
        running = {key: task for batch in batches for key, task in batch.tasks.items()}
        for key in set(report.restarts) - self.void:
            self._outbox.restart(running[key])
        for chunk in report.chunks:
            task = running[chunk.key]
            if task.progress and chunk.key not in self.void:
                for companion in () if task.progress.seq else self._companions:
                    companion.began_streaming(self._queue, task)
                self._outbox.chunk(task, chunk.data, chunk.state)

    def ended(self, instance: str, report: Report, tasks: list[HeldTask], now: float) -> None:
        outcomes: dict[int, bytes | Failure] = report.outputs | report.failures
        run = Run(instance, now - report.run_s, report.run_s, report.batch_size)
        endings = []
        for task in self._ours(tasks):
            began = task.started_at
            own = run if began is None else Run(instance, began, now - began, report.batch_size)
            endings.append(Ending(task, outcomes[task.key], own, report.usage.get(task.key)))
        self._outbox.end(endings)
        for failure in report.failures.values():
            if failure.status == "error" and not failure.retry:
                self._log.warning("task_failed", code=failure.code, error_type=failure.error_type)

    def crashed(self, batches: list[Batch], cause: Failure) -> None:
        """These were running when their instance died."""
        ran = [task for batch in batches for task in batch.tasks.values()]
        suspects = self._ours(ran)
        if len(ran) == len(suspects) == 1:
            now = time.monotonic()
            began = batches[0].started_at or now
            run = Run(batches[0].instance, began, now - began, ran[0].size)
            self._outbox.crash(Ending(ran[0], cause, run))
        else:
            # Running each alone finds the cause in one more crash; halving would take several.
            self._outbox.hand_back(suspects, suspect=True)

    def spared(self, batch: Batch) -> None:
        """It lost its instance through no fault of its own."""
        self._outbox.hand_back(self._ours(list(batch.tasks.values())))

    def _ours(self, ended: list[HeldTask]) -> list[HeldTask]:
        if not self.void:
            return ended
        ours = [task for task in ended if task.key not in self.void]
        self.void -= {task.key for task in ended}
        return ours
