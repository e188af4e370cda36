import json
import os
import signal
import statistics
import threading
import time
from datetime import UTC, datetime

import numpy as np
import pytest

from jitney import TaskFailed, TaskRejected
from support.rig import Counts, is_gone
from support.scraping import metric
from support.servers import free_port
from support.waiting import until


def test_a_plain_xadd_sent_before_any_worker_is_served(rig):
    rig.xadd(input='"hello"', id="doc-1", reply_to="me")
    entry_id = rig.xadd(input=b"\xa2hi", codec="msgpack")
    rig.worker()
    (result,) = rig.results(1, "me")
    assert int(result.pop("queued_ms")) > 0 <= int(result.pop("run_ms"))
    assert result == {
        "id": "doc-1",
        "status": "ok",
        "output": '"HELLO"',
        "codec": "json",
        "attempts": "1",
        "batch_size": "2",
        "instance": "w0/0",
    }
    (default,) = rig.results(1)
    assert (default["id"], default["output"][1:], default["codec"]) == (entry_id, "HI", "msgpack")
    rig.assert_drained()


def test_a_failing_input_fails_alone_wherever_it_fails(rig):
    bad = {
        '"raise"': ("error", "handler_error", "cannot serve raise"),
        '"refuse"': ("error", "handler_error", "refuse"),
        '"unsendable"': ("error", "invalid_output", "type object cannot be sent"),
        '"huge:2000"': ("error", "invalid_output", "max_output_bytes is 1000"),
        '{"broken': ("rejected", "invalid_task", "cannot be read as json"),
        "": ("rejected", "invalid_task", "cannot be read as json"),
        "[" * 101 + "]" * 101: ("rejected", "invalid_task", "deeper than 100"),
    }
    for number, text in enumerate(bad):
        rig.xadd(input=text, id=f"bad{number}")
        rig.xadd(input=f'"fine{number}"', id=f"fine{number}")
    rig.xadd(input=b"\xc1", codec="msgpack", id="msgpack")
    rig.xadd(input='"x"', size=33, id="big")
    worker = rig.worker(max_output_bytes=1000)
    results = {result["id"]: result for result in rig.results(16)}
    for number, (status, code, cause) in enumerate(bad.values()):
        assert results[f"fine{number}"]["output"] == f'"FINE{number}"'
        assert (results[f"bad{number}"]["status"], results[f"bad{number}"]["code"]) == (
            status,
            code,
        )
        assert cause in results[f"bad{number}"]["error"]
    assert (results["bad0"]["error_type"], results["bad0"]["attempts"]) == ("ValueError", "1")
    assert "in obey" in results["bad0"]["traceback"]
    assert "cannot be read as msgpack" in results["msgpack"]["error"]
    assert "max_batch_size 32" in results["big"]["error"]
    assert len(rig.journal("loads")) == 1
    rig.assert_drained()
    assert worker.stop() == 0
    assert "cannot serve" not in worker.output


def test_a_size_admitted_before_any_worker_is_judged_when_pulled(rig):
    big, small = rig.queue().submit("big", size=9), rig.queue().submit("small")
    rig.worker(max_batch_size=8)
    with pytest.raises(TaskRejected, match="size 9 is over max_batch_size 8"):
        big.result(30)
    assert small.result(30) == "SMALL"


def test_a_partial_batch_waits_for_company_and_a_full_one_does_not(rig):
    rig.worker(max_batch_size=4, batch_wait_timeout_ms=600_000, preferred_batch_sizes="3")
    queue = rig.queue()
    tasks = [queue.submit("a"), queue.submit("b")]
    until(lambda: rig.figures().deferred == 2)
    assert [task.status() for task in tasks] == ["waiting"] * 2
    assert queue.submit("c").result(30) == "C"
    assert queue.submit("d", size=4).result(30) == "D"
    assert rig.journal() == [["a", "b", "c"], ["d"]]


def test_a_lone_task_leaves_when_its_wait_runs_out(rig):
    rig.worker(batch_wait_timeout_ms=150)
    task = rig.queue().submit("alone")
    assert task.result(30) == "ALONE"
    assert task.details["queued_ms"] >= 150


@pytest.mark.parametrize("split", [False, True], ids=["streamed", "split"])
def test_run_ms_is_the_whole_attempt_and_queued_ms_is_what_came_before(rig, split):
    port = free_port()
    worker = rig.worker("q=support.handlers:spell", metrics_port=port)
    texts = ["gate:a huge:2000000 last", *["last last last raise"] * split]
    task, *_ = rig.queue().submit_many(texts, stream=True)
    until(lambda: task.status() == "running")
    began = time.monotonic()
    # The instance waits, outside the handler, until the worker reads its large chunk.
    worker.signal(signal.SIGSTOP)
    rig.open()
    time.sleep(0.5)
    held_ms = int(1000 * (time.monotonic() - began))
    worker.signal(signal.SIGCONT)
    task.result(30)
    assert task.details["run_ms"] >= held_ms - 100
    waited_ms = 1000 * metric(port, "queue_wait_seconds_sum") / len(texts)
    assert task.details["queued_ms"] == pytest.approx(waited_ms, abs=250)


def test_five_closed_loop_clients_on_one_slot_are_served_in_arrival_order(rig):
    rig.worker(max_batch_size=1, option="batch_s=0.002")
    arrivals, door = [], threading.Lock()

    def client(name, queue):
        for turn in range(40):
            with door:
                arrivals.append(f"{name}{turn}")
                task = queue.submit(arrivals[-1])
            task.result(30)

    threads = [threading.Thread(target=client, args=(name, rig.queue())) for name in "abcde"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(arrivals) == 200
    assert rig.seen() == arrivals


def test_batches_are_full_under_a_backlog_on_two_queues_and_both_doors(rig):
    tasks = rig.queue("a").submit_many(range(5000))
    with rig.redis.pipeline(transaction=False) as pipeline:
        for number in range(5000):
            pipeline.xadd("jitney:{b}:tasks", {"input": number})
        pipeline.execute()
    rig.worker("a=support.handlers:echo", "b=support.handlers:echo", max_batch_size=64)
    assert [task.result(60) for task in tasks] == list(range(5000))
    results = rig.results(5000, queue="b")
    assert [int(result["output"]) for result in results] == list(range(5000))
    assert statistics.harmonic_mean(task.details["batch_size"] for task in tasks) >= 60
    assert statistics.harmonic_mean(int(result["batch_size"]) for result in results) >= 60


def test_large_arrays_fill_a_batch_across_several_round_trips(rig):
    arrays = [np.full((1024, 1024), number, dtype="f4") for number in range(8)]
    tasks = rig.queue().submit_many(arrays)
    rig.worker("q=support.handlers:echo", max_batch_size=4)
    assert all(
        np.array_equal(task.result(60), sent) for task, sent in zip(tasks, arrays, strict=True)
    )
    assert [task.details["batch_size"] for task in tasks] == [4] * 8


def test_a_worker_holds_the_running_batch_and_one_more(rig):
    rig.worker(max_batch_size=4)
    queue = rig.queue()
    rig.block(queue)
    queue.submit_many(map(str, range(100)))
    until(lambda: rig.consumers() == {"w0/0": -1})
    assert rig.counts() == Counts(waiting=100, running=1, deferred=4)


def test_sigterm_finishes_the_running_batch_and_hands_back_the_rest_at_once(rig):
    worker, queue = rig.worker(max_batch_size=2), rig.queue()
    running = rig.block(queue)
    waiting = queue.submit_many(list("abcdef"))
    until(lambda: rig.consumers() == {"w0/0": -1})
    (instance,) = worker.children()
    for process in (worker.process, instance):  # A service manager signals them all.
        process.send_signal(signal.SIGTERM)
    until(lambda: rig.inside().handed_back_tasks() == 2)
    rig.worker(max_batch_size=2)
    assert [task.result(30) for task in waiting] == list("ABCDEF")
    assert {(task.details["instance"], task.details["attempts"]) for task in waiting} == {
        ("w1/0", 1)
    }
    rig.open()
    assert running.result(30) == "GATE:A"
    assert worker.process.wait(30) == 0
    assert is_gone(instance.pid)
    assert rig.seen() == ["gate:a", *"abcdef"]
    assert [one.name for one in rig.figures().workers.values()] == ["w1"]


def test_a_second_signal_hands_back_the_running_batch_too(rig):
    worker, queue = rig.worker(max_attempts=1), rig.queue()
    task = rig.block(queue)
    worker.signal(signal.SIGINT)
    until(lambda: worker.events("draining"))
    assert worker.stop() == 0
    assert task.status() == "waiting"
    rig.open()
    rig.worker()
    assert (task.result(30), task.details["attempts"]) == ("GATE:A", 1)


def test_a_worker_can_be_stopped_while_it_loads(rig):
    worker = rig.worker(option="load_gate=never", wait=False)
    (pid,) = until(lambda: rig.journal("loads"))
    assert worker.stop() == 0
    assert is_gone(pid)


def test_each_instance_is_spawned_and_loads_once_and_the_worker_imports_no_handler(rig):
    (rig.folder / "mine.py").write_text(
        "import os, sys\n"
        "from support.handlers import note\n"
        "note('imports', [os.getpid(), 'redis' in sys.modules])\n"
        "class Where:\n"
        "    def __init__(self, device, model, top_k): self.given = [device, model, top_k]\n"
        "    def __call__(self, inputs): return [self.given] * len(inputs)\n"
    )
    (rig.folder / "socket.py").write_text("raise SystemExit('shadowed')")
    worker = rig.worker("q=mine:Where", instances="cpu,cpu", model="m", option="top_k=3")
    for instance in ("w0/0", "w0/1"):
        task = rig.queue().submit(1, instance=instance)
        assert (task.result(30), task.details["instance"]) == (["cpu", "m", 3], instance)
    # A forked instance would have inherited the worker's import of redis.
    assert sorted(rig.journal("imports")) == sorted([c.pid, False] for c in worker.children())


def test_logs_are_json_in_utc_with_no_payload_or_password(rig, monkeypatch):
    monkeypatch.setenv("TZ", "America/Los_Angeles")
    monkeypatch.setenv("JITNEY_SERVICE_PORT", "80")
    rig.main = rig.server("requirepass hunter2", password="hunter2")
    rig.url = rig.url.replace("//", "//:hunter2@")
    before, worker = datetime.now(UTC), rig.worker(log_level="debug")
    with pytest.raises(TaskFailed, match="private words"):
        rig.queue().submit("raise:private words").result(30)
    rig.await_delivery()
    rig.main.kill()
    until(lambda: worker.events("redis_trouble"))
    assert worker.stop() == 0
    for line in worker.output.splitlines():
        assert before <= datetime.fromisoformat(json.loads(line)["timestamp"]) <= datetime.now(UTC)
    assert worker.events("unknown_variable")[0]["variable"] == "JITNEY_SERVICE_PORT"
    assert "hunter2" not in worker.output
    assert "private words" not in worker.output


def test_a_staged_batch_is_revocable_while_the_handler_holds_the_gil(rig):
    rig.worker(max_batch_size=2)
    queue = rig.queue()
    os.mkfifo(rig.folder / "gate-fifo")
    queue.submit("gil:fifo")
    until(rig.seen)
    staged = queue.submit_many(["unwanted", "mate"])
    until(lambda: rig.consumers() == {"w0/0": -1})
    assert staged[0].cancel()
    rig.await_recalls()
    (rig.folder / "gate-fifo").write_text("")
    assert staged[1].result(30) == "MATE"
    assert rig.seen() == ["gil:fifo", "mate"]


def test_a_handler_can_terminate_the_children_that_it_forks(rig):
    (rig.folder / "forks.py").write_text(
        "import multiprocessing, time\n"
        "def sleep(up): up.set(); time.sleep(300)\n"
        "def run(inputs):\n"
        "    fork = multiprocessing.get_context('fork')\n"
        "    up = fork.Event(); child = fork.Process(target=sleep, args=(up,))\n"
        "    child.start(); up.wait(); child.terminate(); child.join()\n"
        "    return [child.exitcode]\n"
    )
    rig.worker("q=forks:run")
    assert rig.queue().submit(1).result(30) == -signal.SIGTERM
