"""Handlers that run out of memory on every call, and tasks that no instance has memory for."""

import pytest

from jitney import TaskFailed
from support.waiting import until


def leak(rig):
    for pid in rig.journal("loads"):
        (rig.folder / f"leak-{pid}").touch()


def code_of(task):
    with pytest.raises(TaskFailed) as failed:
        task.result(60)
    return failed.value.code


def test_instances_that_have_leaked_are_replaced_and_no_task_pays(rig):
    worker, queue = rig.worker(instances="cpu,cpu", max_attempts=1), rig.queue()
    for instance in ("w0/0", "w0/1"):
        queue.submit("first", instance=instance).result(30)
    leak(rig)
    texts = [f"t{number}" for number in range(2000)]
    tasks = queue.submit_many(texts)
    assert [task.result(60) for task in tasks] == [text.upper() for text in texts]
    until(lambda: len(worker.events("instance_ready")) == 4)
    leak(rig)
    assert queue.submit("alone").result(30) == "ALONE"
    assert {task.details["attempts"] for task in tasks} == {1}
    assert (len(worker.events("instance_replaced")), rig.figures().dead) == (3, 0)
    rig.assert_drained()


def test_a_flow_of_giants_costs_one_load_and_a_later_leak_is_still_mended(rig):
    rig.worker()
    queue = rig.queue()
    for _ in range(10):
        assert queue.submit("small").result(30) == "SMALL"
        assert code_of(queue.submit("giant")) == "out_of_memory"
    giant, mate = queue.submit_many(["giant", "mate"])
    assert (code_of(giant), mate.result(30)) == ("out_of_memory", "MATE")
    assert len(rig.journal("loads")) == 2
    leak(rig)
    assert [task.result(30) for task in queue.submit_many(["later"] * 8)] == ["LATER"] * 8
    assert (len(rig.journal("loads")), rig.figures().dead) == (3, 11)  # Only the giants.


@pytest.mark.parametrize("end", ["stop", "failed load", "cancel"])
def test_a_task_that_waits_for_the_replacement_is_not_stranded(rig, end):
    worker, queue = rig.worker(lease_s=2), rig.queue()
    assert code_of(queue.submit("raise")) == "handler_error"  # It too makes an instance a used one.
    cue = rig.folder / ("break-loads" if end == "failed load" else "hang-loads")
    cue.touch()
    leak(rig)
    task = queue.submit("witness")
    until(lambda: len(rig.journal("loads")) > 1)
    if end == "cancel":
        assert task.cancel()
        for _ in range(2):  # One heartbeat tells the worker, and the next shows that it knows.
            rig.await_delivery()
        cue.unlink()
        assert queue.submit("next").result(30) == "NEXT"
        assert rig.seen().count("witness") == 1
    else:
        assert end != "stop" or worker.stop() == 0
        rig.worker("q=support.handlers:echo")
        assert task.result(30) == "witness"
    rig.assert_drained()
