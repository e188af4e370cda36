import os
import signal

import pytest

from jitney.broker.redis.embedded import free_port
from support.modelled import MODELLED, status, swapping_worker
from support.rig import is_gone
from support.scraping import get, metric
from support.waiting import until


def test_an_idle_queue_unloads_stays_ready_and_returns_with_the_next_task(rig):
    port = free_port()
    worker = rig.worker(idle_unload_s=0.2, metrics_port=port, max_input_bytes=100)
    until(lambda: rig.figures().is_unloaded)
    assert is_gone(rig.journal("loads")[0])
    state = status(rig)
    assert (state["unloaded"], state["instances"], state["loading"]) == (True, [], 0)
    assert state["limits"]["max_input_bytes"] == 100
    assert "1 unloaded" in rig.cli("status").stdout
    assert (get(port, "/readyz")[0], metric(port, "queue_unloaded_instances")) == (200, 1)

    queue = rig.queue()
    for send in (
        lambda: queue.submit("a").result(60),
        lambda: max(queue.map(list("aaa"))),
        lambda: queue.submit("a", delay=0.1, instance="w0/0").result(60),
        lambda: rig.xadd(input='"a"') and rig.results(1)[0]["output"].strip('"'),
    ):
        assert send() == "A"
        until(lambda: rig.figures().is_unloaded)
    assert metric(port, "loads_total", status="ok") == metric(port, "load_seconds_count") >= 5
    assert metric(port, "swaps_total") == 0
    assert worker.stop() == 0
    rig.assert_drained()


def test_an_instance_is_not_idle_in_a_long_batch_and_a_paused_queue_does_not_load(rig):
    rig.worker(idle_unload_s=0.05)
    queue = rig.queue()
    task = rig.block(queue)
    rig.await_heartbeat()
    rig.await_heartbeat()
    assert rig.consumers() == {"w0/0": 0}
    rig.open()
    assert (task.result(60), task.details["attempts"]) == ("GATE:A", 1)

    until(lambda: rig.figures().is_unloaded)
    rig.admin().pause(True)
    loads, task = len(rig.journal("loads")), queue.submit("b")
    rig.await_heartbeat()
    assert (rig.figures().is_unloaded, len(rig.journal("loads"))) == (True, loads)
    rig.admin().pause(False)
    assert task.result(60) == "B"


def test_a_worker_that_has_the_queue_loaded_takes_its_tasks_while_another_would_load(rig):
    rig.worker(name="lazy", max_loaded=1)
    (rig.folder / "hang-loads").touch()
    task = rig.queue().submit("a")
    until(lambda: rig.journal("loads"))
    assert rig.figures().deferred == 0, "it holds nothing while it loads"
    rig.worker("q=support.handlers:echo", name="loaded")
    assert (task.result(60), task.details["instance"]) == ("a", "loaded/0")


def test_queues_take_turns_on_a_device_with_one_load_each(rig):
    port = free_port()
    swapping_worker(rig, "abc", metrics_port=port)
    assert rig.journal("models") == []
    (rig.folder / "hold-a").touch()
    queues = {name: rig.queue(name) for name in "abc"}
    tasks = [(name, queues[name].submit("x")) for _ in range(20) for name in "abc"]
    until(lambda: rig.journal("models"))
    (rig.folder / "hold-a").unlink()
    assert all(task.result(60) == name for name, task in tasks)
    assert {task.details["attempts"] for _, task in tasks} == {1}
    assert (sorted(rig.journal("models")), rig.journal("clashes")) == (["a", "b", "c"], [])
    assert metric(port, "swaps_total") == 2


def test_a_busy_queue_is_swapped_out_once_its_running_batch_has_finished(rig):
    worker = swapping_worker(rig, "ab", max_swap_wait_s=0, max_batch_size=1)
    running = rig.block(rig.queue("a"))
    backlog = rig.queue("a").submit_many(list("xyz"))
    other = rig.queue("b").submit("x")
    until(lambda: worker.events("unloading"))
    rig.await_heartbeat("a")
    assert (rig.journal("models"), running.status()) == (["a"], "running")
    rig.open()
    tasks = [running, other, *backlog]
    assert [task.result(60) for task in tasks] == rig.journal("served") == list("abaaa")
    assert ({task.details["attempts"] for task in tasks}, rig.journal("clashes")) == ({1}, [])


def test_a_model_that_cannot_load_shows_its_error_and_the_others_go_on(rig):
    port = free_port()
    swapping_worker(rig, "ab", metrics_port=port)
    (rig.folder / "break-a").touch()
    waiting = rig.queue("a").submit("x")
    error = until(lambda: status(rig, "a")["workers"][0]["error"])
    assert "there is no model a" in error
    assert "there is no model a" in " ".join(rig.cli("status", "a").stdout.split())
    with pytest.raises(TimeoutError, match="there is no model a"):
        waiting.result(0)
    assert rig.queue("b").submit("x").result(60) == "b"
    assert metric(port, "loads_total", queue="a", status="error") >= 1
    assert get(port, "/readyz")[0] == 200

    (rig.folder / "break-a").unlink()
    assert (waiting.result(60), waiting.details["attempts"]) == ("a", 1)
    until(lambda: not status(rig, "a")["workers"][0]["error"])


def test_an_instance_that_died_and_cannot_load_again_gives_up_its_room(rig):
    worker = swapping_worker(rig, "ab", max_swap_wait_s=1000)
    assert rig.queue("a").submit("x").result(60) == "a"
    (rig.folder / "break-a").touch()
    rig.block(rig.queue("a"))
    for child in worker.children():
        if "runtime" in " ".join(child.cmdline()):
            os.kill(child.pid, signal.SIGKILL)
    assert rig.queue("b").submit("x").result(60) == "b"


def test_scaling_an_unloaded_queue_loads_nothing_until_it_has_work(rig):
    rig.worker(f"q={MODELLED}", max_loaded=2, max_batch_size=1)
    assert rig.cli("scale", "q", "--worker", "w0", "--instances", "cpu,cpu,cpu").returncode == 0
    assert (status(rig)["workers"][0]["unloaded"], rig.journal("models")) == (3, [])
    tasks = rig.queue().submit_many(["gate:a"] * 6)
    until(lambda: rig.figures().running == 2)
    rig.open()
    assert [task.result(60) for task in tasks] == ["m"] * 6
    assert rig.journal("models") == ["m", "m"]
