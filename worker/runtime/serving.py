"""An instance's main loop: claim batches, step them, and send the reports, until told to end."""

import time
from collections import deque
from concurrent.futures import Future
from typing import Protocol

from ...base.engine import Engine, Report
from ..messages import Abort, Add
from .batches.batch_engine import BatchEngine


class Source(Protocol):
    """Where batches come from and reports go: a worker, or the caller of `testing.run`."""

    def claim(self, wait: bool = True) -> Add | None:
        """The next batch, which cannot be revoked from then on. After waiting, None means stop."""

    def aborted(self) -> list[Abort]:
        """Those that have arrived since the last call."""

    def report(self, report: Report) -> None:
        """Any thread may call it."""

    def give_up(self, error: BaseException) -> None:
        """A hook's thread has met an error after which nothing can be trusted to run."""


class Reporter:
    """Sends the reports of one batch, with its number and times."""

    def __init__(self, source: Source, number: int) -> None:
        self._source = source
        self._number = number
        self._began_at = self._stepped_at = time.monotonic()
        self._paused_s = 0.0

    def resume(self) -> None:
        """The time since its last step has gone to other batches."""
        self._paused_s += time.monotonic() - self._stepped_at

    def send(self, report: Report, released: bool = False) -> None:
        report.batch, report.released = self._number, released
        self._stepped_at = time.monotonic()
        report.began_at, report.ended_at = self._began_at, self._stepped_at
        report.paused_s = self._paused_s
        self._source.report(report)

    def send_later(self, postprocessed: Future[Report]) -> None:
        if error := postprocessed.exception():
            self._source.give_up(error)
        else:
            self.send(postprocessed.result())


def serve(engine: Engine, source: Source) -> None:
    if isinstance(engine, BatchEngine):
        _serve_batches(engine, source)
    else:
        _serve_sequences(engine, source)


def _serve_batches(idle: BatchEngine, source: Source) -> None:
    """A new batch and a step of one that has paused take turns."""
    paused: deque[tuple[BatchEngine, Reporter]] = deque()

    def run(engine: BatchEngine, reporter: Reporter) -> None:
        """Until the batch ends or pauses."""
        while engine.busy:
            for key in _aborted(source):
                for one in (engine, *(other for other, _ in paused)):
                    one.abort(key)
            report = engine.step()
            report.paused = engine.may_pause
            reporter.send(report, released=not engine.busy)
            engine.postprocess(reporter.send_later)
            if report.paused:
                paused.append((engine, reporter))
                return

    while (batch := source.claim(wait=not paused)) or paused:
        has_paused = bool(paused)
        if batch:
            idle.add(batch.tasks)
            run(idle, Reporter(source, batch.number))
            idle = idle.another() if idle.busy else idle
        if has_paused:
            engine, reporter = paused.popleft()
            reporter.resume()
            run(engine, reporter)


def _serve_sequences(engine: Engine, source: Source) -> None:
    while (batch := source.claim()) is not None:
        reporter = Reporter(source, 0)
        engine.add(batch.tasks)
        while engine.busy:
            aborted = _aborted(source)  # First: an abort may arrive before its task is claimed.
            while joining := source.claim(wait=False):
                engine.add(joining.tasks)
            for key in aborted:
                engine.abort(key)
            reporter.send(engine.step(), released=not engine.busy)


def _aborted(source: Source) -> list[int]:
    return [key for abort in source.aborted() for key in abort.keys]
