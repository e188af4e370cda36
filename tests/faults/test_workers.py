import random
import signal
import time

import pytest

from jitney import TaskFailed
from support.rig import is_gone
from support.waiting import until


def test_a_slow_task_runs_once_and_held_tasks_keep_their_lease(rig):
    queue = rig.queue()
    workers = [rig.worker(lease_s=2, max_batch_size=1) for _ in range(2)]
    slow = queue.submit("sleep:10", instance="w0/0")
    held = queue.submit("held", instance="w0/0")
    assert (slow.result(60), held.result(60)) == ("SLEEP:10", "HELD")
    assert rig.seen() == ["sleep:10", "held"]
    assert not [event for worker in workers for event in worker.events("worker_dead")]


def test_a_paused_worker_cannot_finish_late_or_take_the_task_back(rig):
    paused, queue = rig.worker(name="paused", lease_s=1, max_batch_size=1), rig.queue()
    task, staged = rig.block(queue, reply_to="me"), queue.submit("staged", reply_to="me")
    until(lambda: rig.consumers() == {"paused/0": -1})
    paused.signal(signal.SIGSTOP)
    rig.worker(name="heir", max_batch_size=1)
    until(lambda: rig.seen().count("gate:a") == 2)
    paused.signal(signal.SIGCONT)
    until(lambda: "paused/0" in rig.consumers())
    rig.open()
    assert (task.result(30), staged.result(30)) == ("GATE:A", "STAGED")
    assert task.details["instance"] == "heir/0"
    assert queue.submit("again", instance="paused/0").result(30) == "AGAIN"
    assert len(rig.results(2, "me")) == 2
    rig.assert_drained()


def test_a_killed_workers_tasks_finish_elsewhere_ahead_of_newer_ones(rig):
    queue = rig.queue()
    older = queue.submit_many(["gate:a", "b", "c", "d"])
    victim = rig.worker(name="victim", lease_s=1, max_batch_size=2)
    until(lambda: rig.consumers() == {"victim/0": -1} and rig.seen())
    (instance,) = victim.children()
    newer = queue.submit_many(list("xyz"))
    victim.kill()
    until(lambda: is_gone(instance.pid), what="the instance to die with its worker")
    rig.open()
    heir = rig.worker(max_batch_size=2, option="load_gate=load", wait=False)
    assert until(lambda: heir.events("worker_dead"))[0]["reclaimed"] == 4
    rig.open("load")
    assert [task.result(30) for task in older + newer] == ["GATE:A", *"BCDXYZ"]
    assert rig.seen()[2:] == ["gate:a", *"bcdxyz"]
    assert {task.details["attempts"] for task in older} == {1}
    rig.assert_drained()


def test_an_input_that_takes_the_whole_worker_down_is_the_only_dead_letter(rig):
    texts = [f"t{number}" for number in range(31)]
    tasks = rig.queue().submit_many([*texts[:9], "kill-worker", *texts[9:]])
    guilty = tasks.pop(9)

    def restart_until_done():
        if not rig.workers or rig.workers[-1].process.poll() is not None:
            rig.worker(name="same", lease_s=1, max_attempts=2, wait=False)
        return rig.is_idle()

    until(restart_until_done, 120)
    with pytest.raises(TaskFailed, match="whole worker died"):
        guilty.result(30)
    assert [(task.result(30), task.details["attempts"]) for task in tasks] == [
        (t.upper(), 1) for t in texts
    ]
    assert (guilty.details["attempts"], rig.figures().dead) == (2, 1)
    # Every one of those workers is forgotten but the last.
    inside = rig.inside()
    assert inside.remembered_processes() <= 1
    assert (inside.listed_workers(), inside.workers_with_leases()) == (1, ["same"])
    rig.assert_drained()


def test_sigterm_at_random_moments_under_load_costs_nothing(rig):
    rng, texts = random.Random(4), [str(number) for number in range(6000)]
    tasks = rig.queue().submit_many(texts)
    for _ in range(5):
        worker = rig.worker(instances="cpu,cpu", option="batch_s=0.03", max_batch_size=8)
        time.sleep(rng.uniform(0, 0.2))
        assert worker.stop() == 0
        figures = rig.figures()
        assert (figures.running, figures.workers) == (0, {})
        assert figures.waiting == len(texts) - len(rig.seen())
    rig.worker()
    assert [task.result(60) for task in tasks] == texts == sorted(rig.seen(), key=int)
    assert {task.details["attempts"] for task in tasks} == {1}
