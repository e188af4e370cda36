"""A real worker with preprocess and postprocess. tests/test_testing.py has what they compute."""

import threading
from functools import partial

import pytest

from jitney import TaskCancelled, TaskFailed
from jitney.worker.runtime.batches.hook_pool import HookPool
from support.waiting import until

HOOKS = """
from support.handlers import note, obey

def hook(stage, text):
    note(stage, text[:20])
    if text.lower().startswith(stage + "-"):
        obey(text.lower().removeprefix(stage + "-"))
    return text

def pre(text: str): return hook("pre", text)
def post(text): return hook("post", text)
"""


def start(rig, module="handlers", **settings):
    (rig.folder / "hooks.py").write_text(HOOKS)
    hooks = {"preprocess": "hooks:pre", "postprocess": "hooks:post"}
    return rig.worker(f"q=support.{module}:Scripted", **hooks | settings), rig.queue()


@pytest.mark.parametrize("module", ["handlers", "async_handlers"])
def test_hooks_run_beside_the_handler_and_results_wait_for_no_later_batch(rig, module):
    worker, queue = start(rig, module, max_batch_size=1)
    first = queue.submit("post-gate:p")
    until(lambda: rig.journal("post") and rig.consumers() == {"w0/0": 1})
    running = rig.block(queue)

    cancelled = queue.submit("cancelled")
    until(lambda: "cancelled" in rig.journal("pre"))
    assert cancelled.status() == "waiting"
    cancelled.cancel()
    with pytest.raises(TaskCancelled):
        cancelled.result(30)
    large = queue.submit("x" * 2**21)
    until(lambda: "x" * 20 in rig.journal("pre"))

    rig.open("p")
    assert (first.result(30), running.status()) == ("POST-GATE:P", "running")
    assert first.details["batch_size"] == 1
    rig.open()
    assert large.result(30) == "X" * 2**21
    assert "cancelled" not in rig.seen()

    last = queue.submit("post-gate:last")
    until(lambda: "POST-GATE:LAST" in rig.journal("post"))
    worker.process.terminate()
    until(lambda: worker.events("draining"))
    rig.open("last")
    assert (last.result(30), worker.process.wait(30)) == ("POST-GATE:LAST", 0)


def test_the_pool_bounds_its_calls_takes_urgent_ones_first_and_skips_what_nobody_holds():
    pool, began, gates = HookPool(2, "cpu"), [], [threading.Event(), threading.Event()]
    held = [pool.submit(gate.wait) for gate in gates]
    until(lambda: all(future.running() for future in held))
    pool.submit(partial(began.append, "revoked"))
    held += [pool.submit(partial(began.append, name), name == "post") for name in ("pre", "post")]
    gates[0].set()
    held[2].result(30)
    gates[1].set()
    assert began == ["post", "pre"]


def test_as_many_hooks_as_hook_threads_run_at_once(rig):
    _, queue = start(rig, hook_threads=6)
    tasks = queue.submit_many(["pre-gate:a"] * 7)
    until(lambda: len(rig.journal("pre")) >= 6 and tasks[0].status() == "running")
    assert len(rig.journal("pre")) == 6
    rig.open()
    assert [task.result(30) for task in tasks] == ["PRE-GATE:A"] * 7


@pytest.mark.parametrize("poison", ["pre-exit", "post-exit"])
def test_a_hook_that_kills_the_instance_costs_no_other_task_an_attempt(rig, poison):
    _, queue = start(rig, max_batch_size=1, max_attempts=1)
    texts = ["gate:a", poison] if poison == "pre-exit" else [poison, "gate:a"]
    tasks = dict(zip(texts, queue.submit_many(texts), strict=True))
    until(lambda: len(rig.journal("loads")) >= 2)
    rig.open()
    with pytest.raises(TaskFailed, match="exited with status 3"):
        tasks[poison].result(30)
    assert (tasks["gate:a"].result(30), tasks["gate:a"].details["attempts"]) == ("GATE:A", 1)


def test_a_postprocess_that_hangs_times_out_although_later_batches_end(rig):
    worker, queue = start(rig, batch_timeout_s=1, max_attempts=99)
    hung = queue.submit("post-gate:a")
    until(lambda: rig.journal("post"))
    until(lambda: queue.submit("busy") and worker.events("instance_lost"))
    rig.open()
    assert worker.events("instance_lost")[0]["timed_out"]
    assert hung.result(30) == "POST-GATE:A"
