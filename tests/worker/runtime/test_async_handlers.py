import signal

import pytest

from jitney import TaskCancelled, TaskFailed
from support.waiting import until

SCRIPTED, SPELL = "q=support.async_handlers:Scripted", "spell=support.async_handlers:spell"


def start(rig, queue, *texts):
    """Each in a batch of its own."""
    tasks = []
    for text in texts:
        tasks.append(queue.submit(text))
        until(lambda text=text: text in rig.seen())
    return tasks


def test_batches_run_at_once_end_in_any_order_and_drain(rig):
    worker, queue = rig.worker(SCRIPTED, concurrency=3, max_batch_size=2), rig.queue()
    assert rig.consumers() == {"w0/0": 3}
    a, b, c = start(rig, queue, "wait:a", "wait:b", "wait:c")
    staged = queue.submit_many(["d", "e"])
    until(lambda: rig.consumers() == {"w0/0": -1})
    assert [task.status() for task in staged] == ["waiting"] * 2
    rig.open("b")
    assert [task.result(30) for task in (b, *staged)] == ["WAIT:B", "D", "E"]

    raised, mate, flaky, invalid = queue.submit_many(["raise", "mate", "retry-in:0", 5])
    assert (mate.result(30), flaky.result(30)) == ("MATE", "RETRY-IN:0")
    assert (mate.details["attempts"], flaky.details["attempts"]) == (1, 2)
    for task, cause in ((raised, "cannot serve raise"), (invalid, "valid string")):
        with pytest.raises(TaskFailed, match=cause):
            task.result(30)

    worker.signal(signal.SIGTERM)
    until(lambda: worker.events("draining"))
    for gate in "ca":
        rig.open(gate)
    assert (a.result(30), c.result(30), worker.process.wait(30)) == ("WAIT:A", "WAIT:C", 0)
    assert len(rig.journal("loads")) == len(rig.journal("exits")) == 1


def test_a_coroutine_is_cancelled_with_its_last_task_and_generators_stream(rig):
    rig.worker(SCRIPTED, SPELL, concurrency=2)
    queue, spell = rig.queue(), rig.queue("spell")
    for texts in (["wait:a", "kept"], ["wait:never", "mate"]):
        first, second = queue.submit_many(texts)
        until(lambda texts=texts: texts in rig.journal())
        first.cancel()
        rig.await_recalls()
        rig.open("a")
        if texts[1] == "kept":
            assert second.result(30) == "KEPT"
    assert rig.journal("cancelled") == []
    second.cancel()
    until(lambda: rig.journal("cancelled") == ["wait:never"] and rig.consumers() == {"w0/0": 2})

    # A generator that never waits must not keep the other batch, or its own cancel, from the loop.
    endless = spell.submit("forever", stream=True)
    assert next(iter(endless.stream())) == "FOREVER"
    task = spell.submit("one wait:b", stream=True)
    chunks = iter(task.stream())
    assert next(chunks) == "ONE"
    endless.cancel()
    until(lambda: rig.journal("closed") == [["forever"]])
    rig.open("b")
    assert (list(chunks), task.result(30)) == (["WAIT:B"], "ONE WAIT:B")
    with pytest.raises(TaskCancelled):
        endless.result(30)


def test_only_the_input_that_crashes_spends_attempts(rig):
    rig.worker(SCRIPTED, concurrency=4, max_batch_size=1, max_attempts=1)
    queue = rig.queue()
    mates = start(rig, queue, "wait:a", "wait:b")
    killer = queue.submit("exit")
    until(lambda: len(rig.journal("loads")) >= 3)
    for gate in "ab":
        rig.open(gate)
    with pytest.raises(TaskFailed, match="exited with status 3"):
        killer.result(30)
    assert [task.result(30) for task in mates] == ["WAIT:A", "WAIT:B"]
    assert [task.details["attempts"] for task in mates] == [1, 1]


def test_a_hung_call_times_out_alone_and_its_instance_lives_on(rig):
    worker = rig.worker(SCRIPTED, concurrency=2, batch_timeout_s=0.5, max_attempts=1)
    queue = rig.queue()
    for _ in range(2):
        with pytest.raises(TaskFailed, match=r"did not return within batch_timeout_s = 0\.5"):
            queue.submit("wait:never").result(30)
        assert queue.submit("next").result(30) == "NEXT"
    assert rig.journal("cancelled") == ["wait:never"] * 2
    assert not worker.events("instance_lost")


def test_a_hung_input_that_is_retried_with_others_does_not_cost_the_instance(rig):
    in_pairs = {"max_batch_size": 2, "batch_wait_timeout_ms": 600_000}
    worker, queue = (
        rig.worker(SCRIPTED, batch_timeout_s=0.5, max_attempts=2, **in_pairs),
        rig.queue(),
    )
    _, hung = queue.submit_many(["first", "wait:never"])
    until(lambda: len(rig.journal("cancelled")) == 2 and rig.counts().deferred == 1)
    assert queue.submit("second").result(30) == "SECOND"
    assert (hung.status(), ["wait:never", "second"] in rig.journal()) == ("error", True)
    assert not worker.events("instance_lost")


def test_the_mates_of_a_hung_input_run_again_at_no_cost(rig):
    queue = rig.queue()
    mate, _ = queue.submit_many(["mate", "wait:never"])
    rig.worker(SCRIPTED, batch_timeout_s=1, max_attempts=1)
    assert (mate.result(30), mate.details["attempts"]) == ("MATE", 1)


def test_a_hung_input_at_the_head_of_its_batch_does_not_cost_the_instance(rig):
    queue = rig.queue()
    hung, mate = queue.submit_many(["wait:never", "mate"])
    worker = rig.worker(SCRIPTED, batch_timeout_s=1, max_attempts=1)
    assert (mate.result(30), hung.status()) == ("MATE", "error")
    assert not worker.events("instance_lost")


@pytest.mark.parametrize("batch_size", [1, 2])
def test_an_instance_in_which_every_call_hangs_is_replaced(rig, batch_size):
    worker = rig.worker(SCRIPTED, concurrency=2, batch_timeout_s=0.5, max_attempts=99)
    hung = rig.queue().submit_many(["wait:a"] * batch_size)
    assert until(lambda: worker.events("instance_lost"))[0]["timed_out"]
    rig.open("a")
    assert {task.result(30) for task in hung} == {"WAIT:A"}


def test_an_instance_whose_event_loop_is_blocked_is_replaced(rig):
    worker = rig.worker(SCRIPTED, concurrency=2, batch_timeout_s=0.5, max_attempts=99)
    blocked = rig.block(rig.queue())
    assert until(lambda: worker.events("instance_lost"))[0]["timed_out"]
    rig.open()
    assert blocked.result(30) == "GATE:A"


def test_a_blocked_event_loop_never_blocks_the_worker(rig):
    rig.worker(SCRIPTED, concurrency=1024, max_batch_size=1)
    queue = rig.queue()
    rig.block(queue)
    tasks = queue.submit_many([f"t{number}" for number in range(1100)])
    until(lambda: rig.consumers() == {"w0/0": -1})
    rig.open()
    assert [task.result(60) for task in tasks] == [f"T{number}" for number in range(1100)]
