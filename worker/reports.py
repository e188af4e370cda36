"""What a worker has yet to tell Redis about its tasks."""

import random
from collections.abc import Iterable
from itertools import chain

from ..base.backoff import backoff
from ..base.engine import Chunk
from ..base.records import Ending, Failure, HeldTask, Progress
from ..broker.consumer import Consumer, PlacedChunk, steps
from ..broker.consumer.steps import Step
from ..broker.redis.calls import Call
from ..config import QueueSettings
from ..config.built_ins import traits_of
from ..scheduler import Batch
from ..scheduler.charges import Ledger


class Reports:
    """Buffers starts, chunks, results and returned tasks until a round trip to Redis has succeeded.

    A task is *lost* once Redis no longer counts it as this worker's, as after a cancel. Its chunks
    and its result are dropped here, and only the tokens that it has used are reported.
    """

    def __init__(self, consumer: Consumer, settings: QueueSettings) -> None:
        self.consumer = consumer
        self._max_attempts = settings.max_attempts
        self._backoff_range_s = settings.retry_backoff_s, traits_of(settings.handler).max_backoff_s
        self.ledger = Ledger()
        self._just_started: list[Batch] = []
        self._started: list[Batch] = []
        self._chunks: list[Step] = []
        self._endings: list[Ending] = []
        self._returns: list[Step] = []
        self._returned: list[HeldTask] = []
        self._sealed: list[Call[list[Ending]]] = []
        self.sealed_tasks: list[HeldTask] = []
        """The tasks that this worker will no longer hold once the sealed calls have run."""
        self.connected = False
        """Whether the last round trip has succeeded."""
        self.round_trip = 1
        """The number of the round trip that is under way or next. A repeated one keeps it."""

    def __bool__(self) -> bool:
        has_starts = any(batch.tasks for batch in self._started + self._just_started)
        return self.are_urgent or has_starts or bool(self.ledger)

    @property
    def are_urgent(self) -> bool:
        """Whether anything should be sent at once. Starts and charges can wait."""
        return bool(self._endings or self._returns or self._chunks or self._sealed)

    def start(self, batch: Batch) -> None:
        """Note that a batch has started. Redis is told two round trips from now.

        A short batch has ended by then, so Redis never has to record its start.
        """
        self._just_started.append(batch)

    def chunk(self, task: HeldTask, chunk: Chunk) -> None:
        if (progress := task.progress) and not task.lost:
            placed = PlacedChunk(task, progress.epoch, progress.seq, chunk.data, chunk.state)
            self._chunks.append(steps.chunk(placed))
            progress.seq += 1

    def restart(self, task: HeldTask) -> None:
        """Tell readers to discard the task's chunks so far, if it has any."""
        if (progress := task.progress) and progress.seq and not task.lost:
            task.progress = Progress(progress.epoch + 1, 0, [])
            self._chunks.append(steps.chunk(PlacedChunk(task, progress.epoch + 1, -1)))

    def end(self, endings: Iterable[Ending], crashed: bool = False) -> None:
        """Report how tasks ended. After a crash or a Retry, a task spends an attempt."""
        for ending in endings:
            outcome, task = ending.outcome, ending.task
            if task.lost:
                self._returns += [steps.spent(ending)] if ending.usage else []
            elif isinstance(outcome, Failure) and (crashed or outcome.retry):
                self._retry(ending, None if crashed else self._delay_s(task, outcome), spends=True)
            else:
                self._endings.append(ending)

    def postpone(self, ending: Ending, delay_s: float) -> None:
        """Have the task tried again after a delay, without spending an attempt."""
        if not ending.task.lost:
            self._retry(ending, delay_s, spends=False)

    def hand_back(self, tasks: list[HeldTask]) -> None:
        """Return tasks that have not run, and refund their tenants' place in the fair order."""
        self.ledger.refund(tasks)
        self.return_after_run(tasks)

    def return_after_run(self, tasks: list[HeldTask], suspect: bool = False) -> None:
        """Return tasks that have run at least in part, without spending an attempt."""
        if ours := [task for task in tasks if not task.lost]:
            self._returned += ours
            self._returns += steps.hand_back(ours, suspect)

    def seal(self) -> list[Call[list[Ending]]]:
        """Turn all that is buffered into the calls of the next round trip.

        The calls are kept until `delivered`. So those of a failed round trip are sent again, ahead
        of the new ones.
        """
        if self._chunks:  # A task whose chunks can be read must not be seen as waiting.
            self._started, self._just_started = self._started + self._just_started, []
        running = [t for batch in self._started for t in batch.tasks.values() if not t.lost]
        charges, results = map(steps.charge, self.ledger.take()), steps.finish(self._endings)
        every = chain(charges, self._chunks, results, self._returns, steps.start(running))
        self._sealed += self.consumer.report(every, self.round_trip)
        self.sealed_tasks += self._returned + [ending.task for ending in self._endings]
        self._started, self._just_started = self._just_started, []
        self._chunks, self._endings, self._returns, self._returned = [], [], [], []
        return self._sealed

    def delivered(self) -> None:
        self._sealed, self.sealed_tasks = [], []
        self.round_trip += 1
        self.connected = True

    def undelivered(self) -> None:
        """The round trip has failed. Its calls go again with the next."""
        self.connected = False

    def _retry(self, ending: Ending, delay_s: float | None, spends: bool) -> None:
        attempts = ending.task.attempts + spends
        self._returned.append(ending.task)
        is_last = spends and attempts >= self._max_attempts
        self._returns.append(steps.retry(ending, delay_s, attempts, is_last))

    def _delay_s(self, task: HeldTask, failure: Failure) -> float:
        """How long a task waits before its next attempt.

        A delay that the handler has asked for is used as it is. Otherwise the delay is the backoff,
        or a server's Retry-After if that is longer. The backoff has jitter, so that tasks which
        failed together do not return together.
        """
        if failure.delay_s is not None and not failure.refusal:
            return failure.delay_s
        longest = backoff(task.attempts, *self._backoff_range_s)
        return max(random.uniform(longest / 2, longest), failure.delay_s or 0)
