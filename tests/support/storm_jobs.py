"""The jobs in a storm's load. Nobody waits for them; they are read when it has ended."""

import contextlib

import pytest

from jitney import TaskNotFound
from jitney.client.jobs.reading import JobResults

from .storm_maps import RAISES, RETRIES, comparable, expected


class Jobs:
    def __init__(self, queue):
        self.texts = {}
        """Each job's inputs, since Redis last lost its data."""
        self.faults_met = self.rows_checked = 0
        self._queue = queue

    def submit(self, texts, rng, **options):
        for poison, place in zip((RAISES, RETRIES), rng.sample(range(len(texts)), 2), strict=True):
            texts[place] = poison + texts[place]
        self.texts[self._queue.submit_job(texts, **options)] = texts

    def note_fault(self, inside):
        """One quick call, since the batch that the fault is meant for must still be running."""
        self.faults_met += inside.has_fed_jobs()

    @contextlib.contextmanager
    def losing_data(self):
        """Redis is emptied inside this block. What had ended must be right, and no caller hangs."""
        assert self._wrong_rows(wait=False) == []
        yield
        for job in self.texts:
            with pytest.raises(TaskNotFound):
                job.wait()
        self.texts = {}

    def faults(self):
        """What is wrong, once the queue has drained, as a kind and an input and what was seen."""
        faults = []
        for job, texts in self.texts.items():
            status = job.wait(60)
            counts = [status[name] for name in ("state", "total", "ok", "failed")]
            if counts != ["done", len(texts), len(texts) - 1, 1]:
                faults.append(("status", job.id, status))
        return faults + self._wrong_rows(wait=True)

    def _wrong_rows(self, wait):
        wrong = []
        for job, texts in self.texts.items():
            rows = [row for page in JobResults(self._queue.session, job.id, wait) for row in page]
            assert not wait or [row.row for row in rows] == [*range(len(texts))]
            self.rows_checked += len(rows)
            outcomes = ((texts[row.row], comparable(row.outcome())) for row in rows)
            wrong += [("wrong", text, seen) for text, seen in outcomes if seen != expected(text)]
        return wrong
