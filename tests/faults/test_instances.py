import json
import os
import signal

import pytest

from jitney import TaskFailed
from support.rig import is_gone
from support.waiting import until


def outcomes(tasks):
    def outcome(task):
        try:
            return task.result(200)
        except TaskFailed as error:
            return error

    return list(map(outcome, tasks))


@pytest.mark.parametrize(
    ("poison", "timeout_s", "cause"),
    [("exit", 600, "exited with status 3"), ("hang", 1, "batch_timeout_s")],
)
def test_an_input_that_ends_its_instance_becomes_a_dead_letter_and_its_mates_succeed(
    rig, poison, timeout_s, cause
):
    texts = [f"t{number}" for number in range(63)]
    tasks = rig.queue().submit_many([*texts[:20], poison, *texts[20:]])
    rig.worker(batch_timeout_s=timeout_s, max_attempts=2)
    results = outcomes(tasks)
    error, guilty = results.pop(20), tasks.pop(20)
    assert (error.code, guilty.details["attempts"]) == ("crashed", 2)
    assert cause in error.message
    assert results == [text.upper() for text in texts]
    assert {task.details["attempts"] for task in tasks} == {1}
    assert list(dict.fromkeys(rig.seen())) == [*texts[:20], poison, *texts[20:]]
    assert len(rig.journal("loads")) == 4
    assert [letter.id for letter in rig.admin().dead_letters()] == [guilty.id]
    rig.assert_drained()


def test_a_killed_instances_tasks_finish_ahead_of_newer_ones_and_its_children_go_too(rig):
    queue = rig.queue()
    tasks = queue.submit_many(["child:a", "mate", "staged", "staged", "newer"])
    rig.worker(max_batch_size=2)
    (child,) = until(lambda: rig.journal("children"))
    os.kill(rig.journal("loads")[0], signal.SIGKILL)
    until(lambda: is_gone(child))
    rig.open()
    assert outcomes(tasks) == ["CHILD:A", "MATE", "STAGED", "STAGED", "NEWER"]
    assert rig.journal()[1:] == [["child:a"], ["mate"], ["staged", "staged"], ["newer"]]
    assert {task.details["attempts"] for task in tasks} == {1}
    assert rig.workers[0].stop() == 0
    until(lambda: all(map(is_gone, rig.journal("children"))))


def test_only_failed_loads_back_off(rig):
    worker = rig.worker()
    (rig.folder / "break-loads").touch()
    os.kill(rig.journal("loads")[0], signal.SIGKILL)
    until(lambda: len(worker.events("reload_failed")) >= 2)
    task = rig.queue().submit("waits", instance="w0/0")
    assert [event["next_try_in_s"] for event in worker.events("reload_failed")[:2]] == [0.5, 1]
    assert (rig.consumers(), task.status()) == ({}, "waiting")
    (rig.folder / "break-loads").unlink()
    assert (task.result(60), task.details["attempts"]) == ("WAITS", 1)


def on_any_machine_and_on_a_gpu(name):
    return pytest.mark.parametrize(
        ("handler", "device"),
        [(name, "cpu"), pytest.param(f"Real{name}", "cuda:0", marks=pytest.mark.gpu)],
    )


@on_any_machine_and_on_a_gpu("Sticky")
def test_a_device_side_assert_costs_one_task_in_200(rig, handler, device):
    tasks = rig.queue().submit_many([*range(77), 5000, *range(78, 200)])
    worker = rig.worker(f"q=support.cuda:{handler}", instances=device, max_attempts=1, wait=False)
    until(lambda: worker.events("instance_lost"), 200)
    until(lambda: rig.consumers() == {}, what="the instance to be unready")
    results = outcomes(tasks)
    error = results.pop(77)
    assert (error.code, error.error_type) == ("crashed", "AcceleratorError")
    assert "__call__" in error.traceback
    assert results == [*range(77), *range(78, 200)]
    assert (len(rig.journal("loads")), rig.figures().dead) == (3, 1)


@on_any_machine_and_on_a_gpu("Hungry")
def test_out_of_memory_splits_the_batch_and_one_too_big_fails_alone(rig, handler, device):
    tasks = rig.queue().submit_many([*range(200), -1])
    worker = rig.worker(f"q=support.cuda:{handler}", instances=device)
    *results, error = outcomes(tasks)
    assert (results, error.code) == (list(range(200)), "out_of_memory")
    assert max(task.details["batch_size"] for task in tasks) == 8
    assert not worker.events("instance_lost")
    assert len(worker.events("instance_replaced")) == 1, "a fresh instance has tried it too"


@pytest.mark.gpu
def test_a_module_that_touches_the_device_at_import_serves_on_every_instance(rig):
    (rig.folder / "eager.py").write_text(
        "import torch\nONE = torch.ones(1, device='cuda')\n"
        "def add(xs): return [x + ONE.item() for x in xs]"
    )
    rig.worker("q=eager:add", instances="cuda:0,cuda:0")
    assert [rig.queue().submit(1, instance=f"w0/{n}").result(60) for n in (0, 1)] == [2, 2]


def test_retry_backs_off_until_the_attempts_are_used_and_dead_letters_can_be_handled(rig):
    queue = rig.queue()
    texts = ["flaky:2", "retry:mind", "mate", "retry:again", "retry-in:0.3"]
    flaky, doomed, mate, other, patient = tasks = queue.submit_many(texts, tenant="t")
    rig.worker(retry_backoff_s=0.05, max_batch_size=1)
    results = outcomes(tasks)
    assert (results[0], results[2], results[4]) == ("FLAKY:2", "MATE", "RETRY-IN:0.3")
    assert (results[1].code, results[1].error_type) == ("retries_exhausted", "Retry")
    assert [task.details["attempts"] for task in (flaky, doomed, mate, patient)] == [3, 3, 1, 2]

    def dead(*args):
        return rig.cli("dead", args[0], "q", *args[1:])

    (letter,) = map(json.loads, dead("list", doomed.id).stdout.splitlines())
    assert (letter["input"], letter["error"], letter["attempts"]) == ("retry:mind", "never mind", 3)
    assert "in obey" in letter["traceback"]
    assert "no dead letter 'typo'" in dead("purge", other.id, "typo").stderr
    assert dead("purge", other.id).stdout == "Purged 1.\n"
    (revived,) = map(json.loads, dead("retry").stdout.splitlines())
    assert revived["id"] == doomed.id != revived["new_id"]
    assert outcomes([queue.task(revived["new_id"])])[0].code == "retries_exhausted"
    assert rig.seen().count("retry:mind") == 6
    assert [letter.id for letter in rig.admin().dead_letters()] == [revived["new_id"]]
    rig.assert_drained()


def test_a_raised_retry_costs_its_mates_nothing_and_dead_letters_go_after_their_time(rig):
    mate, doomed = rig.queue().submit_many(["mate", "retry:x"])
    rig.worker(max_attempts=1, dead_ttl_s=0.5)
    assert outcomes([mate, doomed])[0] == "MATE"
    assert (mate.details["attempts"], doomed.status()) == (1, "error")
    until(lambda: not rig.inside().stored_for_dead_letters())
