"""What a worker has yet to tell Redis about its tasks."""

import random
from collections.abc import Iterable
from typing import Any

from ..base.backoff import backoff
from ..base.engine import Chunk
from ..base.records import Ending, Failure, HeldTask, Progress
from ..broker.consumer import Consumer, PlacedChunk
from ..broker.redis.calls import Call
from ..config import QueueSettings
from ..config.built_ins import traits_of
from ..scheduler import Batch


class Outbox:
    """Buffers starts, chunks, results and returned tasks until a trip to Redis has succeeded.

    It ignores the tasks that are lost, which this worker may no longer publish.
    """

    def __init__(self, holder: Consumer, settings: QueueSettings) -> None:
        self.consumer = holder
        self._backoff_range_s = settings.retry_backoff_s, traits_of(settings.handler).max_backoff_s
        self._just_started: list[Batch] = []
        self._started: list[Batch] = []
        self._chunks: list[PlacedChunk] = []
        self._endings: list[Ending] = []
        self._retries: list[tuple[Ending, float | None]] = []
        self._handed_back: list[Call[Any]] = []
        self._entries: set[int] = set()
        self._sealed: list[Call[Any]] = []
        self.sealed_entries: set[int] = set()
        """The entries of the tasks that the sealed calls release."""
        self.connected = False
        """Whether the last trip has succeeded."""
        self.trip = 1
        """The number of the trip that is under way or next. A repeated trip keeps its number."""

    def __bool__(self) -> bool:
        has_starts = any(batch.tasks for batch in self._started + self._just_started)
        return bool(self._entries or self._chunks or self._sealed or has_starts)

    def start(self, batch: Batch) -> None:
        """Redis is told of it with the trip after the next, of the tasks that still run by then.

        A batch that has ended by then needs no such record, which saves Redis a tenth of its work.
        """
        self._just_started.append(batch)

    def chunk(self, task: HeldTask, chunk: Chunk) -> None:
        if (progress := task.progress) and not task.lost:
            place = progress.epoch, progress.seq
            self._chunks.append(PlacedChunk(task, *place, chunk.data, chunk.state))
            progress.seq += 1

    def restart(self, task: HeldTask) -> None:
        """Make the task's chunks so far void, if it has any."""
        if (progress := task.progress) and progress.seq and not task.lost:
            task.progress = Progress(progress.epoch + 1, 0, [])
            self._chunks.append(PlacedChunk(task, progress.epoch + 1, -1))

    def end(self, endings: Iterable[Ending], crashed: bool = False) -> None:
        """A crash or a Retry spends an attempt. All other endings are results."""
        for ending in endings:
            if ending.task.lost:
                continue
            self._entries.add(ending.task.entry)
            outcome = ending.outcome
            if crashed:
                self._retries.append((ending, None))
            elif isinstance(outcome, Failure) and outcome.retry:
                self._retries.append((ending, self._delay_s(ending.task, outcome)))
            else:
                self._endings.append(ending)

    def postpone(self, ending: Ending, delay_s: float) -> None:
        """Have the task tried again after a delay, without spending an attempt."""
        if not ending.task.lost:
            self._entries.add(ending.task.entry)
            self._handed_back.append(self.consumer.retry(ending, delay_s, self.trip, spends=False))

    def hand_back(self, tasks: list[HeldTask], suspect: bool = False) -> None:
        ours = [task for task in tasks if not task.lost]
        self._entries.update(task.entry for task in ours)
        self._handed_back += self.consumer.hand_back(ours, suspect)

    def seal(self) -> list[Call[Any]]:
        """The calls for the next trip, with those of failed trips first."""
        if self._chunks:  # A task whose chunks can be read must not be seen as waiting.
            self._started, self._just_started = self._started + self._just_started, []
        running = [t for batch in self._started for t in batch.tasks.values() if not t.lost]
        self._sealed += self.consumer.publish_chunks(self._chunks)
        self._sealed += self.consumer.finish(self._endings, self.trip)
        self._sealed += [self.consumer.retry(*retry, self.trip) for retry in self._retries]
        self._sealed += self._handed_back
        self._sealed += self.consumer.start(running)
        self.sealed_entries |= self._entries
        self._started, self._just_started = self._just_started, []
        self._chunks, self._endings, self._retries, self._handed_back = [], [], [], []
        self._entries = set()
        return self._sealed

    def delivered(self) -> None:
        self._sealed, self.sealed_entries = [], set()
        self.trip += 1
        self.connected = True

    def undelivered(self) -> None:
        """The trip has failed. Its calls go again with the next."""
        self.connected = False

    def _delay_s(self, task: HeldTask, failure: Failure) -> float:
        """A handler's own delay holds as it is, but a server's Retry-After only lengthens ours.

        That has jitter, so that tasks which failed together do not return together.
        """
        if failure.delay_s is not None and not failure.refusal:
            return failure.delay_s
        longest = backoff(task.attempts, *self._backoff_range_s)
        return max(random.uniform(longest / 2, longest), failure.delay_s or 0)
