"""What a worker has yet to tell Redis. Nothing leaves it until a trip has succeeded."""

import math
import random
import time
from collections.abc import Iterable
from typing import Any

from ..base.records import Failure, HeldTask, Progress
from ..broker.holder import Ending, Holder, Piece
from ..broker.scripts import Call

_MOST_BACKOFF_S = 300.0


class Outbox:
    def __init__(self, holder: Holder, retry_backoff_s: float) -> None:
        self._holder = holder
        self._retry_backoff_s = retry_backoff_s
        self._started: list[tuple[float, dict[int, HeldTask]]] = []
        self._endings: list[Ending] = []
        self._pieces: list[Piece] = []
        self._calls: list[Call[Any]] = []
        self._sealed: list[Call[Any]] = []
        self._tickets: list[int] = []
        self._sealed_tickets: list[int] = []

    def __bool__(self) -> bool:
        return bool(self._endings or self._pieces or self._calls or self._sealed)

    @property
    def has_only_results(self) -> bool:
        """Whether nothing here can return a task to the queue, so that a pull may go ahead."""
        return not (self._pieces or self._calls or self._sealed)

    @property
    def starts_due_at(self) -> float:
        return min((due_at for due_at, tasks in self._started if tasks), default=math.inf)

    def start(self, unfinished: dict[int, HeldTask], due_at: float) -> None:
        """Tell Redis at `due_at` that the tasks still in `unfinished` are running."""
        self._started.append((due_at, unfinished))

    def chunk(self, task: HeldTask, data: bytes, state: bytes) -> None:
        if progress := task.progress:
            self._pieces.append(Piece(task, progress.epoch, progress.seq, data, state))
            progress.seq += 1

    def restart(self, task: HeldTask) -> None:
        if (progress := task.progress) and progress.seq:
            task.progress = Progress(progress.epoch + 1, 0, [])
            self._pieces.append(Piece(task, progress.epoch + 1, -1))

    def end(self, endings: Iterable[Ending]) -> None:
        for ending in endings:
            self._tickets.append(ending.task.ticket)
            outcome = ending.outcome
            if isinstance(outcome, Failure) and outcome.retry:
                delay_s = self._backoff(ending.task) if outcome.delay_s is None else outcome.delay_s
                self._calls.append(self._holder.retry(ending, delay_s))
            else:
                self._endings.append(ending)

    def crash(self, ending: Ending) -> None:
        self._tickets.append(ending.task.ticket)
        self._calls.append(self._holder.retry(ending, None))

    def hand_back(self, tasks: list[HeldTask], suspect: bool = False) -> None:
        if tasks:
            self._tickets += [task.ticket for task in tasks]
            self._calls += self._holder.hand_back(tasks, suspect)

    def seal(self) -> tuple[list[Call[Any]], list[int]]:
        """The next trip's calls, those of failed trips first, and the tickets they release."""
        if self._pieces:
            self._sealed += self._holder.publish(self._pieces)
        if self._endings:
            self._sealed += self._holder.finish(self._endings)
        self._sealed += self._calls
        # A task whose chunks can be read must not be seen as waiting.
        now = math.inf if self._pieces else time.monotonic()
        running = [task for at, tasks in self._started if at <= now for task in tasks.values()]
        if running:
            self._sealed += self._holder.start(running)
        self._started = [(at, tasks) for at, tasks in self._started if at > now and tasks]
        self._sealed_tickets += self._tickets
        self._pieces, self._endings, self._calls, self._tickets = [], [], [], []
        return list(self._sealed), self._sealed_tickets

    def delivered(self) -> None:
        self._sealed, self._sealed_tickets = [], []

    def _backoff(self, task: HeldTask) -> float:
        """Doubling, with jitter so that tasks which failed together do not return together."""
        longest = min(self._retry_backoff_s * 2.0 ** min(task.attempts, 30), _MOST_BACKOFF_S)
        return random.uniform(longest / 2, longest)
