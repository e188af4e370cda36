"""A real worker, with a handler that notes what it prepares, runs and lets go of."""

import pytest

from jitney import TaskCancelled, TaskExpired, TaskFailed
from support.waiting import until

HANDLER = """
import weakref
from jitney.base.engine import Preparing
from support.handlers import note, wait_for_gate

class Work(list):
    pass

class Shout(Preparing):
    def prepare(self, texts):
        if "panic" in texts:
            note("prepared", "panic")
            raise BaseException
        work = Work(texts)
        weakref.finalize(work, note, "freed", texts[0][:9])
        note("prepared", texts[0][:9])
        return work

    def __call__(self, texts: list[str]):
        ready, self.prepared = self.prepared == texts, None
        note("calls", texts[0][:9])
        if texts == ["gate-a"]:
            wait_for_gate("a")
        return [[text[:9].upper(), ready] for text in texts]
"""


def test_a_staged_batch_is_prepared_yet_has_not_started(rig):
    (rig.folder / "shout.py").write_text(HANDLER)
    worker = rig.worker("q=shout:Shout", max_batch_size=1)
    queue = rig.queue()

    def stage(text, **options):
        task = queue.submit(text, **options)
        until(lambda: text in rig.journal("prepared"))
        return task

    running = queue.submit("gate-a")
    until(lambda: rig.journal() == ["gate-a"])
    cancelled = stage("cancelled")
    assert cancelled.status() == "waiting"
    assert "cancelled" not in rig.journal("freed")
    cancelled.cancel()
    with pytest.raises(TaskCancelled):
        cancelled.result(30)
    with pytest.raises(TaskExpired):
        stage("expired", ttl=3).result(30)
    panic = stage("panic")
    until(lambda: {"cancelled", "expired"} <= set(rig.journal("freed")))
    assert running.status() == "running"

    bad, huge, good = queue.submit_many([5, "x" * 2**21, "good"])
    rig.open("a")
    assert [task.result(30) for task in (running, panic, huge, good)] == [
        ["GATE-A", True],
        ["PANIC", False],
        ["XXXXXXXXX", False],
        ["GOOD", True],
    ]
    with pytest.raises(TaskFailed, match="valid string"):
        bad.result(30)
    assert rig.journal() == ["gate-a", "panic", "xxxxxxxxx", "good"]
    assert rig.journal("prepared") == ["gate-a", "cancelled", "expired", "panic", "good"]
    assert [task.details["attempts"] for task in (running, panic, good)] == [1, 1, 1]
    until(lambda: "gate-a" in rig.journal("freed"))
    assert len(worker.events("serving")) == 1
