"""The released commit beside this one. A clone that lacks the commit skips these tests."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from jitney import TaskFailed
from jitney.base import codec
from jitney.bridge.messages import Rules, read_message
from jitney.broker import jobs, producer
from jitney.broker.celery import tasks as celery_tasks
from jitney.broker.celery.lists import Taken
from jitney.broker.discovery import QueueFinder
from jitney.broker.redis.calls import command
from jitney.broker.wire import encode_limits
from jitney.config import QueueSettings
from support.celery_rig import message
from support.collector import PARENT, TRACEPARENT, own_collector
from support.hand import Hand
from support.rig import ROOT
from support.waiting import until

collector = own_collector

RELEASE = "ceb219f414f6064cb04785d3d8cbb4d96f14621c"

CLIENT = """
import asyncio, sys, jitney
assert jitney.__file__.startswith(sys.argv[1]), jitney.__file__

def error_of(task):
    try:
        task.result(60)
    except jitney.JitneyError as error:
        return type(error).__name__

queue, spell = jitney.Queue("q"), jitney.Queue("spell")
task = queue.submit("a", id="mine", tenant="t", priority="high", size=2)
assert (task.result(60), task.details["attempts"]) == ("A", 1)
assert queue.submit("a", id="mine").result(60) == queue.task("mine").result(0) == "A"
texts = [f"t{number}" for number in range(2000)]
assert list(queue.map(texts)) == [text.upper() for text in texts]
assert queue.submit("late", delay=0.05).result(60) == "LATE"
assert queue.submit("flaky:1").result(60) == "FLAKY:1"
assert list(spell.submit("a b", stream=True).stream()) == ["A", "B"]
assert error_of(queue.submit("raise")) == error_of(queue.submit("exit")) == "TaskFailed"
assert error_of(queue.submit("x", delay=1000, ttl=0.01)) == "TaskExpired"
unwanted = queue.submit("x", delay=1000)
assert unwanted.cancel() and error_of(unwanted) == "TaskCancelled"

async def main():
    async with jitney.AsyncQueue("q") as twin:
        assert await (await twin.submit("b")).result(60) == "B"

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The folder from which the released commit is imported."""
    command = ["git", "archive", "--prefix=jitney/", RELEASE]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks commit {RELEASE[:7]}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture
def released(rig, release):
    """The environment of a process that runs the released commit."""
    return rig.environment | {"PYTHONPATH": f"{release}{os.pathsep}{rig.environment['PYTHONPATH']}"}


def run(environment, *args):
    command = [sys.executable, "-P", *args]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_released_client_and_commands_work_against_this_worker(rig, release, released):
    handlers = ("q=support.handlers:Scripted", "spell=support.handlers:spell")
    rig.worker(*handlers, retry_backoff_s=0.01, max_attempts=2)
    run(released, "-c", CLIENT, release)
    status = json.loads(run(released, "-m", "jitney.cli", "status", "--json"))["queues"]["q"]
    assert (status["dead"], status["instances"][0]["id"]) == (1, "w0/0")
    assert json.loads(run(released, "-m", "jitney.cli", "dead", "list", "q"))["input"] == "exit"
    scale = ("scale", "q", "--worker", "w0", "--instances", "cpu,cpu")
    assert run(released, "-m", "jitney.cli", *scale) == "w0/0 cpu\nw0/1 cpu\n"
    rig.assert_drained()


def test_a_released_worker_is_no_version_conflict_and_stops_a_reload(rig, released):
    old = rig.worker(name="old", environment=released)
    rig.worker(name="new", model_version="v1", mixed_versions="refuse", idle_unload_s=0.01)
    refused = rig.cli("reload", "q")
    assert (refused.returncode, "0.1.0" in refused.stderr) == (1, True)
    assert old.stop() == 0
    assert rig.cli("reload", "q").returncode == 0
    assert run(released, "-m", "jitney.cli", "submit", "q", '"a"') == '"A"\n'
    run(released, "-m", "jitney.cli", "status")


@pytest.mark.parametrize("killed", ["old", "new"])
def test_a_released_worker_shares_a_queue_and_either_outlives_the_other(rig, released, killed):
    workers = {
        name: rig.worker(name=name, environment=environment, lease_s=2)
        for name, environment in (("old", released), ("new", None))
    }
    assert "jitney.worker.instance" in workers["old"].children()[0].cmdline()
    queue, texts = rig.queue(), [f"t{number}" for number in range(3000)]
    blockers = [rig.block(queue, name, instance=f"{name}/0", reply_to="me") for name in workers]
    tasks = [queue.submit(text, tenant=text[-1], reply_to="me") for text in texts]
    until(lambda: set(rig.consumers().values()) == {-1})
    for name in workers:
        rig.open(name)
    assert [task.result(60) for task in tasks] == [text.upper() for text in texts]
    assert {task.details["instance"] for task in tasks} == {"old/0", "new/0"}

    orphan = rig.block(queue, "orphan", instance=f"{killed}/0", reply_to="me")
    workers.pop(killed).kill()
    rig.open("orphan")
    assert (orphan.result(60), orphan.details["instance"]) == ("GATE:ORPHAN", f"{min(workers)}/0")
    answered = [result["id"] for result in rig.results(3003, "me")]
    assert sorted(answered) == sorted(task.id for task in (*blockers, *tasks, orphan))


def test_a_released_worker_serves_a_task_with_a_trace_context_and_keeps_it(
    rig, released, collector
):
    old, queue = rig.worker(environment=released, retry_backoff_s=0.01), rig.queue()
    assert queue.submit("flaky:1", traceparent=TRACEPARENT).result(60) == "FLAKY:1"
    with pytest.raises(TaskFailed, match="never x"):
        queue.submit("retry:x", traceparent=TRACEPARENT).result(60)
    assert old.stop() == 0

    rig.worker()
    (letter,) = rig.admin().dead_letters()
    rig.admin().revive(letter)
    assert collector.named("task q")[0].parent == PARENT


def test_the_released_client_reads_the_times_in_a_celery_tasks_output(rig, released):
    rig.worker("q=support.handlers:echo")
    hand = Hand(rig.url)
    raw = message([[{"__type__": "date", "__value__": "2024-05-01"}], {}, {}], id="dated")
    task = read_message(Taken(0, raw.encode()), Rules(1000)).task
    hand.link.call(celery_tasks.admit(hand.holder.keys, [task]))
    read = "import jitney; print(jitney.Queue('q').task('dated').result(60))"
    assert run(released, "-c", read) == "2024-05-01\n"


def test_embed_is_not_sent_objects_while_a_released_worker_is_live(rig, released):
    old = rig.worker(name="old", environment=released)
    hand = Hand(rig.url)
    limits = encode_limits(QueueSettings(handler="embed"))
    as_a_newer_worker = command("HSET", hand.holder.keys.state, "limits", limits)
    hand.link.call(as_a_newer_worker)
    with closing(QueueFinder(rig.url, 1)) as finder:
        assert finder.built_in("q") == ""
        assert old.stop() == 0
        hand.link.call(as_a_newer_worker)
        assert finder.built_in("q") == "embed"


def test_what_the_release_stored_is_read_and_finished(rig, released):
    old = rig.worker(environment=released, max_attempts=1)
    submit = "import jitney, sys\nqueue = jitney.Queue('q')\n"
    run(released, "-c", submit + "queue.submit('ended', id='ended').result(60)")
    run(released, "-c", submit + "queue.submit('retry:x', id='dead')")
    until(lambda: rig.figures().dead)
    assert old.stop() == 0
    waiting = "queue.submit('w', id='waiting'); queue.submit('d', id='delayed', delay=0.2)"
    run(released, "-c", submit + waiting)

    rig.worker()
    queue = rig.queue()
    outputs = [queue.task(name).result(60) for name in ("ended", "waiting", "delayed")]
    assert outputs == ["ENDED", "W", "D"]
    with pytest.raises(TaskFailed, match="never x"):
        queue.task("dead").result(60)
    (letter,) = rig.admin().dead_letters()
    revived = queue.task(rig.admin().revive(letter))
    assert letter.id == "dead" != revived.id
    until(lambda: rig.seen().count("retry:x") > 1)


def test_status_reads_what_a_released_worker_stores_and_warns_of_it(rig, released):
    rig.worker(name="old", environment=released, max_queue_size=77, tenant_weights='{"t": 2}')
    rig.queue().submit("x", tenant="t", delay=1000)
    done = rig.cli("status", "--json")
    state = json.loads(done.stdout)["queues"]["q"]
    old = {"name": "old", "version": "0.1.0", "paused": False, "unloaded": 0, "error": None}
    assert state["workers"] == [old]
    assert (state["instances"][0]["running_for_s"], state["done_per_s"]) == (None, None)
    limits = [state["limits"][name] for name in ("max_queue_size", "tenant_weights", "rate_limit")]
    assert limits == [77, {"t": 2}, None]
    assert done.stderr.endswith("which ignore a pause and rate limits: old\n")


def test_a_pause_warns_of_a_released_worker_and_a_purge_reaches_what_it_holds(rig, released):
    rig.worker(name="old", environment=released)
    queue = rig.queue()
    running, tasks = rig.block(queue), queue.submit_many(list("abc"))
    until(lambda: rig.figures().deferred == 3)
    done = rig.cli("queue", "pause", "q")
    assert done.stderr == "warning: workers of version 0.1.0 ignore a pause; upgrade 'old'\n"
    assert rig.cli("queue", "purge", "q", "--yes").stdout == "Cancelled 3 tasks.\n"
    rig.await_recalls()
    rig.open()
    assert (running.result(60), queue.submit("d").result(60)) == ("GATE:A", "D")
    assert ({task.status() for task in tasks}, rig.seen()) == ({"cancelled"}, ["gate:a", "d"])


def test_a_pack_that_a_released_worker_has_reclaimed_counts_as_waiting(rig, released):
    dead = Hand(rig.url, "dead")
    rows = [codec.encode(number) for number in range(64)]
    dead.run([producer.admit_rows(dead.holder.keys, "{open}me", (), b"stem", rows)])
    dead.run(dead.holder.start(dead.pull(32)))
    assert rig.figures()[:2] == (32, 32)
    rig.redis.zadd("jitney:{q}:leases", {dead.holder.name: 1})
    rig.redis.hdel("jitney:{q}:state", "calm_at")
    old = rig.worker(environment=released, lease_s=1)
    until(lambda: old.events("worker_dead"))
    assert rig.figures()[:3] == (64, 0, 32)


def mapping(queue, texts):
    return ThreadPoolExecutor(1).submit(lambda: list(queue.map(texts)))


def test_while_a_released_worker_is_live_rows_go_one_to_an_entry(rig, released):
    rig.worker(name="old", environment=released)
    rig.worker(name="new")
    queue, texts = rig.queue(), [f"t{number}" for number in range(200)]
    for name in ("old", "new"):
        rig.block(queue, instance=f"{name}/0")
    outputs = mapping(queue, texts)
    until(lambda: rig.figures().waiting == 200)
    assert rig.redis.xlen("jitney:{q}:line") == 202
    rig.open()
    assert outputs.result(60) == [text.upper() for text in texts]
    rig.assert_drained(but_for=["standing"])  # The released worker's own key.


def test_packed_rows_wait_for_a_new_worker_though_a_released_one_has_reclaimed_them(rig, released):
    new, queue = rig.worker(lease_s=1, retry_backoff_s=0), rig.queue()
    texts = ["flaky:1", *(f"t{number}" for number in range(40)), "gate:a", *"xyz" * 50]
    outputs = mapping(queue, texts)
    until(lambda: "gate:a" in rig.seen())
    old = rig.worker(environment=released, lease_s=1)
    new.kill()
    rig.open()
    until(lambda: old.events("worker_dead"))
    rig.await_delivery()
    seen = len(rig.seen())
    assert queue.submit("single").result(60) == "SINGLE"
    assert (rig.seen()[seen:], outputs.done()) == (["single"], False)
    rig.worker()
    assert outputs.result(60) == [text.upper() for text in texts]
    rig.assert_drained(but_for=["standing"])  # The released worker's own key.


def test_a_job_waits_for_a_new_worker_and_keeps_a_row_that_a_released_one_ends(rig, released):
    dead = Hand(rig.url, "dead", max_batch_size=1)
    job = rig.queue().submit_job(["fatal", "a", "b"])
    (fatal,) = dead.pull(1)
    dead.run([jobs.advance(dead.holder.keys, 2)])
    rig.redis.hset("jitney:{q}:marks", fatal.entry, "2 2")  # On trial, at its last attempt.
    rig.redis.zadd("jitney:{q}:leases", {dead.holder.name: 1})
    rig.redis.hdel("jitney:{q}:state", "calm_at")
    old = rig.worker(environment=released, lease_s=1)
    until(lambda: old.events("worker_dead"))
    assert rig.queue().submit("single", priority="low").result(60) == "SINGLE"
    assert rig.seen() == ["single"]
    rig.worker()
    outcomes = job.results(return_exceptions=True)
    assert [getattr(one, "code", one) for one in outcomes] == ["crashed", "A", "B"]
    rig.assert_drained(but_for=["standing"])  # The released worker's own key.


def test_a_released_worker_leaves_chains_alone_and_a_released_cancel_reaches_them(rig, released):
    rig.worker(name="old", environment=released)
    queue = rig.queue()
    chain = queue.submit("stage:x", then=["q"])
    queue.submit("unwanted", id="away", then=["unserved"], notify="told")
    assert (queue.submit("plain").result(60), rig.seen()) == ("PLAIN", ["plain"])
    rig.worker(name="new")
    assert chain.result(60) == "stage:x++"
    until(lambda: rig.figures("unserved").waiting)
    run(released, "-c", "import jitney; assert jitney.Queue('q').task('away').cancel()")
    until(lambda: (rig.figures("unserved").waiting, rig.figures("told").waiting) == (0, 1))
