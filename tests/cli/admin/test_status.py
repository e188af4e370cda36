"""jitney status, and the metrics that tell the same."""

import json
import re
import time

import pytest

from jitney.base.version import VERSION
from support.hand import Hand
from support.hand_clients import HandProducer
from support.scraping import get, metric
from support.servers import free_port
from support.waiting import until


def state_of(rig):
    done = rig.cli("status", "q", "--json")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["queues"]["q"]


def test_it_tells_who_waits_and_why(rig):
    port, queue = free_port(), rig.queue()
    limits = {"max_queue_size": 10**12, "rate_limit": 500, "tenant_rate_limits": '{"*": 400.5}'}
    rig.worker(metrics_port=port, **limits)
    idle = state_of(rig)
    assert (idle["paused"], idle["drain_s"], idle["instances"][0]["running_for_s"]) == (False, 0, 0)

    submitted_at = time.monotonic()
    blocker = rig.block(queue)
    started_by = time.monotonic()
    rig.admin().pause(True)
    queue.submit_many(list("x" * 1200), tenant="flood")
    queue.submit("x")
    until(lambda: metric(port, "queue_longest_batch_seconds") > 1)
    at_least, state = time.monotonic() - started_by, state_of(rig)
    running_for_s = state["instances"][0]["running_for_s"]
    assert at_least - 0.5 < running_for_s < time.monotonic() - submitted_at + 0.5
    assert {name: one["waiting"] for name, one in state["tenants"].items()} == {
        "flood": 1200,
        "": 1,
    }
    assert (state["paused"], state["done_per_s"], state["drain_s"]) == (True, 0, None)
    assert state["workers"] == [
        {"name": "w0", "version": VERSION, "paused": False, "unloaded": 0, "error": None}
        | {"hold": None, "requests_per_s": None}
    ]
    assert [state["limits"][name] for name in limits] == [10**12, 500, {"*": 400.5}]

    table = rig.cli("status", COLUMNS="200").stdout
    assert re.search(r"^q +1,201 +1 .* paused", table, re.MULTILINE)
    for part in ("1,200 flood", "1 (no tenant)", "not draining", "in its batch for", "*=400.5"):
        assert part in table
    assert ("rate_limit=500" in table, f"w0 {VERSION}" in table) == (True, True)
    names = ("paused", "paused_workers", "rate_limit", "drain_seconds")
    assert [metric(port, f"queue_{name}") for name in names] == [1, 0, 500, float("inf")]
    assert metric(port, "queue_workers", version=VERSION) == 1
    assert "flood" not in get(port, "/metrics")[1]

    rig.open()
    blocker.result(60)
    until(lambda: metric(port, "queue_longest_batch_seconds") == 0)


def test_a_batch_that_streams_is_timed_from_its_start(rig):
    rig.worker("q=support.handlers:spell")
    rig.queue().submit(" ".join(["sleep:0.01"] * 10_000), stream=True)

    def running_for_s():
        figures = rig.figures()
        (worker,) = figures.workers.values()
        return figures.running_for_s(worker.instances[0])

    assert until(lambda: running_for_s() > 0.5)


def test_it_finds_the_twenty_largest_of_ten_thousand_tenants_in_pages(rig):
    Hand(rig.url)
    producer = HandProducer(rig.url, rows=True)
    sizes = {f"t{number}": 1 for number in range(10_000)}
    largest = {f"big{size}": size for size in range(60, 40, -1)}
    producer.admit(
        [producer.prepare([0] * size, tenant=name) for name, size in (sizes | largest).items()]
    )
    with rig.inside().measure_work() as work:
        tenants = state_of(rig)["tenants"]
    assert [(name, one["waiting"]) for name, one in tenants.items()] == list(largest.items())
    assert work.whole_tables_read == 0
    assert work.tenant_pages_read >= 5


@pytest.mark.parametrize("terminal", [{}, {"FORCE_COLOR": "1", "TERM": "xterm"}])
def test_names_are_printed_as_text(rig, terminal):
    names = ["[red]x[/]", "[/nothing]", ":smile:", "a\x1b[2Jb", "a\nb", "a\x9b2Jb", "a\u202eb"]
    hand = Hand(rig.url, "[blink]w", tenant_weights={"[/w]\x1b[2J": 2})
    hand.pull()
    for name in names:
        rig.xadd(input="1", tenant=name)
    hand.admit_inbox()
    assert sorted(state_of(rig)["tenants"]) == sorted(names)
    table = rig.cli("status", COLUMNS="200", **terminal).stdout
    for name in (*names, "[blink]w", "[/w]\x1b[2J"):
        assert ascii(name)[1:-1] in table
    assert re.sub(r"\x1b\[[01]m|\n", "", table).isprintable()


def test_a_queue_that_does_not_exist_gets_one_line(rig):
    done = rig.cli("status", "typo")
    assert done.stdout.strip() == ""
    assert done.stderr == "warning: no queue named 'typo' exists; `jitney status` lists them\n"


def test_it_tells_each_tenants_share_of_the_device_and_of_the_failures(rig):
    rig.worker()
    queue = rig.queue()
    for task in queue.submit_many(["raise"] * 3, tenant="bad"):
        until(lambda task=task: task.status() == "error")
    queue.submit("sleep:0.5", tenant="slow").result(30)
    bad, slow = map(state_of(rig)["tenants"].get, ("bad", "slow"))
    assert (bad["failure_share"], bad["batched_apart"], bad["waiting"]) == (1, True, 0)
    assert (slow["failure_share"], slow["batched_apart"]) == (0, False)
    assert 0.5 < slow["device_share"] == pytest.approx(1 - bad["device_share"], abs=0.002)
    table = rig.cli("status", COLUMNS="200").stdout
    assert re.search(r"0 slow, \d+% of the device *\n", table)
    assert re.search(r"0 bad, .*100% of the failures, batched apart", table)


def test_it_tells_the_size_for_a_latency_target_and_why_that_cannot_be_met(rig):
    rig.worker(latency_target_ms=50)
    queue = rig.queue()
    queue.submit("first", priority="high").result(30)
    queue.submit_many(["sleep:0.2"] * 300, priority="low")

    def obstructed():
        queue.submit("urgent", priority="high").result(30)
        (worker,) = rig.figures().workers.values()
        return "lower priority" in worker.latency.obstacle

    until(obstructed)
    report = state_of(rig)["latency"]["w0"]
    assert (report["target_ms"], report["priority"], report["batch_size"]) == (50, "high", 2)
    assert report["p95_ms"] > 50
    table = rig.cli("status", COLUMNS="250").stdout
    assert "batches of 2; it cannot be met, since a single task of a lower priority takes" in table
