import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest

from support.modelled import MODELLED, status, swapping_worker
from support.rig import JITNEY
from support.waiting import until

TO_V2 = ("reload", "q", "--model", "v2", "--model-version", "v2")


def serve(rig, **settings):
    own = {"model": "v1", "model_version": "v1", "mixed_versions": "refuse"}
    return rig.worker(f"q={MODELLED}", **own | settings)


def begin(rig, *arguments):
    command = [*JITNEY, *arguments]
    return subprocess.Popen(command, env=rig.environment, stderr=subprocess.PIPE, text=True)


def steps(rig):
    progress = rig.admin().reload_progress()
    return progress and [step.step for _, step in progress.workers]


def turns(models):
    return [model for model, _ in groupby(models)]


def test_under_load_no_task_fails_and_no_old_batch_starts_after_the_first_new_one(rig):
    for _ in range(2):
        serve(rig, instances="cpu,cpu", max_batch_size=2)
    is_over, queue = threading.Event(), rig.queue()

    def keep_busy():
        tasks = queue.submit_many(["sleep:0.002"] * 32)
        for task in tasks:
            yield task.result(60)
            if not is_over.is_set():
                tasks.append(queue.submit("sleep:0.002"))

    with ThreadPoolExecutor(1) as pool:
        outputs = pool.submit(list, keep_busy())
        until(lambda: rig.journal("served"))
        done = rig.cli(*TO_V2)
        until(lambda: "v2" in rig.journal("served"))
        is_over.set()
    assert done.returncode == 0, done.stderr
    assert set(outputs.result()) == {"v1", "v2"}
    assert turns(rig.journal("served")) == ["v1", "v2"]
    assert len(rig.seen()) == len(outputs.result()), "none has run twice"
    assert "w0 serves the new model" in done.stderr
    assert "Reloaded 2 workers; model version v2" in done.stdout
    assert "reads its own settings" in done.stdout
    assert status(rig)["model_versions"] == {"v2": 4}
    assert serve(rig, wait=False).process.wait(60) == 1
    rig.assert_drained()


@pytest.mark.parametrize("mixed_versions", ["allow", "refuse"])
def test_a_stream_in_flight_finishes_on_the_model_that_began_it(rig, mixed_versions):
    serve(rig, mixed_versions=mixed_versions)
    queue = rig.queue()
    stream = rig.block(queue, stream=True)
    with begin(rig, *TO_V2) as command:
        until(lambda: (progress := rig.admin().reload_progress()) and progress.state == "switching")
        rig.await_heartbeat()
        later = queue.submit("x")
        if mixed_versions == "allow":
            assert later.result(60) == "v2"
        else:
            rig.await_heartbeat()
            assert later.status() == "waiting"
        rig.open()
        assert command.wait(60) == 0
    assert (list(stream.stream()), stream.details["model_version"]) == (["v1", "v1"], "v1")
    assert (later.result(60), stream.details["attempts"]) == ("v2", 1)


def test_a_model_that_cannot_load_leaves_the_old_one_serving_and_new_code_is_picked_up(rig):
    source = rig.folder / "mine.py"
    source.write_text("def say(xs): return ['old'] * len(xs)")
    workers, queue = [rig.worker("q=mine:say") for _ in range(2)], rig.queue()
    source.write_text("raise OSError('no \\x1b[2Jweights')")
    failed = rig.cli("reload", "q")
    assert (failed.returncode, "\x1b" in failed.stderr) == (1, False)
    assert "weights; the old model goes on serving" in failed.stderr.splitlines()[-1]
    assert status(rig)["reload"]["state"] == "failed"
    assert "cannot load the new model" in " ".join(rig.cli("status").stdout.split())
    until(lambda: status(rig)["loading"] == 0)
    assert (queue.submit(0).result(60), set(rig.consumers())) == ("old", {"w0/0", "w1/0"})

    source.write_text("def say(xs): return ['the new'] * len(xs)")
    assert rig.cli("reload", "q").returncode == 0
    assert set(queue.map(range(100))) == {"the new"}
    assert [worker.stop() for worker in workers] == [0, 0]


@pytest.mark.parametrize("settings", [{}, {"max_loaded": 1}], ids=["out of memory", "max_loaded"])
def test_with_no_room_for_both_the_old_makes_way_and_returns_if_the_new_fails(rig, settings):
    serve(rig, option="alone=true", **settings)
    queue = rig.queue()
    assert queue.submit("x").result(60) == "v1"
    assert rig.cli(*TO_V2).returncode == 0
    assert queue.submit("x").result(60) == "v2"
    assert rig.journal("clashes") == ([] if settings else ["v2"])

    (rig.folder / "hold-v3").touch()
    with begin(rig, "reload", "q", "--model", "v3") as command:
        until(lambda: rig.journal("models").count("v3") == (1 if settings else 2))
        waiting = queue.submit("x")
        for child in rig.workers[0].children():
            if "runtime" in " ".join(child.cmdline()):
                child.send_signal(signal.SIGABRT)
        assert command.wait(60) == 1
    assert (waiting.result(60), waiting.details["attempts"]) == ("v2", 1)


def test_an_unloaded_queue_tries_the_new_model_beside_other_queues(rig):
    swapping_worker(rig, "ab")
    assert rig.queue("b").submit("x").result(60) == "b"
    assert rig.cli("reload", "a", "--model", "broken").returncode == 1
    assert rig.cli("reload", "a", "--model", "new").returncode == 0
    assert [rig.queue(name).submit("x").result(60) for name in "aba"] == ["new", "b", "new"]
    assert rig.journal("clashes") == []


def test_the_workers_go_on_when_the_command_is_killed_and_a_second_reload_replaces_the_first(rig):
    serve(rig)
    for model in ("v2", "stuck"):
        (rig.folder / f"hold-{model}").touch()
    with begin(rig, "reload", "q", "--model", "stuck") as first:
        until(lambda: "stuck" in rig.journal("models"))
        with begin(rig, *TO_V2) as second:
            assert first.wait(60) == 1
            assert "a newer reload has replaced this one" in first.stderr.read()
            until(lambda: steps(rig) == ["loading"])
            second.kill()
    assert status(rig)["reload"]["workers"] == {"w0": "loading"}
    assert "loading, to v2 v2" in rig.cli("status").stdout
    assert rig.queue().submit("x").result(60) == "v1"
    (rig.folder / "hold-v2").unlink()
    until(lambda: steps(rig) == ["done"])
    assert (rig.queue().submit("x").result(60), len(rig.consumers())) == ("v2", 1)
    until(lambda: status(rig)["loading"] == 0)


def test_a_worker_that_is_killed_midway_is_not_waited_for_and_a_second_reload_mends(rig):
    workers = [serve(rig, lease_s=2, mixed_versions="allow") for _ in range(2)]
    (rig.folder / f"hold-{workers[1].process.pid}").touch()
    with begin(rig, *TO_V2) as command:
        until(lambda: steps(rig) == ["loaded", "loading"])
        workers[1].kill()
        assert command.wait(60) == 0
        assert "w1 has stopped" in command.stderr.read()
    serve(rig, mixed_versions="allow")
    state = status(rig)
    assert state["model_versions"] == {"v1": 1, "v2": 1}
    assert state["reload"]["workers"] == {"w0": "done", "w1": "gone"}
    assert "reads its own settings" in " ".join(rig.cli("status").stdout.split())
    assert rig.cli(*TO_V2).returncode == 0
    assert status(rig)["model_versions"] == {"v2": 2}


def test_a_worker_of_the_old_version_that_joins_midway_fails_the_reload(rig):
    serve(rig)
    (rig.folder / "hold-v2").touch()
    with begin(rig, *TO_V2) as command:
        until(lambda: steps(rig) == ["loading"])
        serve(rig)
        (rig.folder / "hold-v2").unlink()
        assert command.wait(60) == 1
        assert "v2 beside w1 with v1" in command.stderr.read()
    assert steps(rig) == ["dropped"]
    assert set(rig.queue().map(list("x" * 100))) == {"v1"}


def test_a_reload_ends_when_its_last_worker_stops_or_redis_loses_it(rig):
    worker = serve(rig)
    (rig.folder / "hold-v2").touch()
    for fault, words in ((rig.redis.flushall, "lost the reload"), (worker.stop, "every worker")):
        until(lambda: rig.consumers() and not status(rig)["loading"])
        with begin(rig, *TO_V2) as command:
            until(lambda: steps(rig) == ["loading"])
            fault()
            assert command.wait(60) == 1
            assert words in command.stderr.read()
    assert (worker.process.poll(), status(rig)["reload"]["state"]) == (0, "abandoned")


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ((), 1, "no live worker serves the queue 'q'"),
        (("--model", " "), 2, "--model must be"),
        (("--model-version", "a b"), 2, "--model-version must be"),
    ],
)
def test_a_wrong_order_gets_one_line_and_leaves_nothing(rig, arguments, code, words):
    refused = rig.cli("reload", "q", *arguments)
    assert (refused.returncode, len(refused.stderr.splitlines())) == (code, 1)
    assert words in refused.stderr
    assert rig.key_names() == set()
