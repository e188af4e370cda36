import itertools
import json
import threading
import time
from collections import Counter
from contextlib import closing

import pytest

from jitney import TaskCancelled, TaskExpired, TaskRejected
from support.openai_server import OpenAIServer
from support.rig import SCRIPTED, Counts
from support.waiting import until


def submit_with_short_ttl(queue, text, arrived):
    """Submit a task that gets where `arrived()` says before its ttl ends. Returns it and the ttl.

    A worker keeps deadlines in its own memory, where no test can move them. So a task that
    expires too soon is followed by one with twice the ttl.
    """
    for ttl in (0.5, 1, 2, 4, 8, 16):
        task = queue.submit(text, ttl=ttl)
        until(lambda task=task: arrived() or task.status() == "expired")
        if arrived():
            return task, ttl
    pytest.fail(f"{text!r} always expired on its way")


def redis_ms(rig):
    seconds, microseconds = rig.redis.time()
    return seconds * 1000 + microseconds // 1000


def test_behind_100000_tasks_another_tenant_and_a_high_priority_start_within_3_batches(rig):
    rig.worker()
    queue = rig.queue()
    rig.block(queue, tenant="flood")
    queue.submit_many(itertools.repeat("f", 100_000), tenant="flood")
    until(lambda: rig.consumers() == {"w0/0": -1})
    rig.xadd(input='"plain"', tenant="c")
    tasks = [
        *queue.submit_many(list("bbbbb"), tenant="b"),
        queue.submit("urgent", tenant="flood", priority="high"),
    ]
    until(lambda: not rig.redis.xlen("jitney:{q}:tasks"), what="a busy worker to admit")
    rig.open()
    assert [task.result(30) for task in tasks] == [*"BBBBB", "URGENT"]
    rig.results(1)
    after_the_running_one = Counter(text for batch in rig.journal()[1:4] for text in batch)
    assert [after_the_running_one[text] for text in ("b", "plain", "urgent")] == [5, 1, 1]


def device_ms(tasks, size=1):
    """The time of their batches, as far as it falls to them."""
    ran = [task.details for task in tasks if task.result(60)]
    return sum(size * one["run_ms"] / one["batch_size"] for one in ran)


def test_low_priority_keeps_its_5_percent_of_the_time_though_its_inputs_cost_more(rig):
    queue = rig.queue()
    low = queue.submit_many(["sleep:0.02"] * 100, priority="low")
    high = queue.submit_many(["sleep:0.01"] * 400, priority="high")
    rig.worker(max_batch_size=1)
    high_ms = device_ms(high)
    before_the_last = "".join(text[-1] for text in rig.seen()).rstrip("2").count("2")
    low_ms = device_ms(low[:before_the_last])
    # A share is kept to within one batch, so what the machine has added to the longest is allowed.
    stall_ms = max(task.details["run_ms"] for task in low[:before_the_last]) - 20
    assert 0.05 * (low_ms + high_ms) - stall_ms <= low_ms <= 0.08 * (low_ms + high_ms) + stall_ms


def test_low_priority_runs_though_batches_take_next_to_no_time(rig):
    queue = rig.queue()
    queue.submit_many(["low"] * 1000, priority="low")
    last = queue.submit_many(["high"] * 4000, priority="high")[-1]
    rig.worker()
    last.result(60)
    assert 0 < rig.seen()[:4000].count("low") < 1000


def test_three_backlogged_tenants_get_equal_time_across_two_workers(rig):
    queue = rig.queue()
    kinds = {"a": ("sleep:0.002", 1), "b": ("sleep:0.01", 1), "c": ("sleep:0.02", 4)}
    for name in ("one", "two"):
        rig.worker(name=name, max_batch_size=4)
        rig.block(queue, name, instance=f"{name}/0", tenant="gates")
    sent = {
        tenant: queue.submit_many([text] * 2000, tenant=tenant, size=size)
        for tenant, (text, size) in kinds.items()
    }
    for name in ("one", "two"):
        rig.open(name)
    sent["b"][300].result(60)
    seen = Counter(rig.seen())
    ms = [device_ms(sent[tenant][: seen[text]], size) for tenant, (text, size) in kinds.items()]
    assert ms == pytest.approx([sum(ms) / 3] * 3, rel=0.1)
    assert {task.details["instance"] for task in sent["b"][:200]} == {"one/0", "two/0"}


def test_an_urgent_task_passes_a_staged_batch_and_runs_by_itself(rig):
    rig.worker(max_batch_size=4)
    queue = rig.queue()
    rig.block(queue, priority="low")
    bulk = queue.submit_many(["bulk"] * 12, priority="low")
    until(lambda: rig.consumers() == {"w0/0": -1})
    queue.submit("urgent", priority="high")
    until(lambda: rig.consumers() == {"w0/0": 0})
    rig.open()
    bulk[-1].result(30)
    assert rig.journal()[1:] == [["urgent"], *[["bulk"] * 4] * 3]


def test_a_worker_that_joins_late_takes_over_what_a_busy_one_held(rig):
    rig.worker(name="busy", max_batch_size=2)
    queue = rig.queue()
    rig.block(queue)
    tasks = queue.submit_many(list("abc"))
    until(lambda: rig.consumers() == {"busy/0": -1})
    rig.worker(name="late", max_batch_size=2)
    assert [task.result(30) for task in tasks] == list("ABC")
    assert {task.details["instance"] for task in tasks} == {"late/0"}
    assert queue.submit("new").result(30) == "NEW"
    until(lambda: rig.consumers() == {"busy/0": 0, "late/0": 1})


def test_expired_and_cancelled_tasks_end_while_every_instance_is_busy_and_never_run(rig):
    rig.worker(max_batch_size=4)
    queue = rig.queue()
    rig.block(queue)
    unwanted = queue.submit("unwanted")
    until(lambda: rig.figures().deferred == 1)
    brief, _ = submit_with_short_ttl(queue, "brief", lambda: rig.figures().deferred == 2)
    places = {"staged": (unwanted, brief)}
    mates = queue.submit_many(["mate"] * 8)
    until(lambda: rig.consumers() == {"w0/0": -1})
    # Behind the mates or a long delay, these stay in Redis whenever their ttl ends.
    for place, delay in (("in Redis", None), ("delayed", 1000)):
        places[place] = (
            queue.submit("unwanted", delay=delay),
            queue.submit("brief", ttl=0.5, delay=delay),
        )
    for unwanted, brief in places.values():
        assert unwanted.cancel()
        with pytest.raises(TaskCancelled):
            unwanted.result(30)
        with pytest.raises(TaskExpired):
            brief.result(30)
        assert (unwanted.status(), brief.status(), brief.cancel()) == (
            "cancelled",
            "expired",
            False,
        )
    rig.await_recalls()
    rig.open()
    assert [task.result(30) for task in mates] == ["MATE"] * 8
    assert rig.seen() == ["gate:a", *["mate"] * 8]
    rig.assert_drained()


def test_cancelling_a_running_task_discards_its_output_and_leaves_its_mates(rig):
    queue = rig.queue()
    blocker, victim, mate = queue.submit_many(["gate:a", "victim", "mate"], reply_to="me")
    rig.worker()
    until(lambda: victim.status() == "running")
    assert victim.cancel()
    with pytest.raises(TaskCancelled):
        victim.result(30)
    rig.open()
    assert (blocker.result(30), mate.result(30), mate.cancel()) == ("GATE:A", "MATE", False)
    assert [result["status"] for result in rig.results(3, "me")] == ["cancelled", "ok", "ok"]
    rig.assert_drained()


def test_a_ttl_does_not_end_a_task_that_has_started(rig):
    rig.worker()
    queue = rig.queue()
    task, ttl = submit_with_short_ttl(queue, "gate:a", rig.seen)
    with pytest.raises(TaskExpired):
        queue.submit("witness", ttl=ttl).result(60)
    until(lambda: not rig.inside().has_deadlines(), what="Redis to pass both deadlines")
    assert task.status() == "running"
    rig.open()
    assert task.result(30) == "GATE:A"


def test_1000_tasks_that_fall_due_together_keep_to_the_batch_limit(rig):
    queue, texts = rig.queue(), [str(number) for number in range(1000)]
    tasks = queue.submit_many(texts, delay=0.1)
    due = rig.inside().due_times_ms()
    assert len(due) == 1000
    until(lambda: redis_ms(rig) > max(due))
    rig.worker()
    assert [task.result(30) for task in tasks] == texts == rig.seen()
    assert max(map(len, rig.journal())) == 32


def test_an_idle_worker_starts_delayed_tasks_in_order_and_none_early(rig):
    rig.worker()
    queue, texts = rig.queue(), [str(number) for number in range(1000)]
    sent_ms = redis_ms(rig)
    tasks = queue.submit_many(texts, delay=1, reply_to="me")
    assert [task.result(30) for task in tasks] == texts == rig.seen()
    assert max(map(len, rig.journal())) <= 32
    ((first_result, _),) = rig.redis.xrange("jitney:{q}:results:me", count=1)
    assert int(first_result.split(b"-")[0]) >= sent_ms + 1000


def test_pinned_work_waits_for_its_instance_and_does_not_hide_an_idle_one(rig):
    rig.worker(instances="cpu,cpu", max_batch_size=1)
    queue = rig.queue()
    rig.block(queue, instance="w0/0")
    pinned = queue.submit_many(list("abcde"), instance="w0/0")
    until(lambda: rig.consumers() == {"w0/0": -1, "w0/1": 1})
    assert queue.submit("shared").result(30) == "SHARED"
    with pytest.raises(TaskRejected, match="'w0/2' does not serve"):
        queue.submit("lost", instance="w0/2")
    rig.open()
    assert [(task.result(30), task.details["instance"]) for task in pinned] == [
        (t, "w0/0") for t in "ABCDE"
    ]


@pytest.mark.parametrize("how", ["scaled away", "killed"])
def test_a_gone_instances_tasks_return_to_the_shared_line_in_order(rig, how):
    gone = rig.worker(name="gone", instances="cpu,cpu", max_batch_size=1)
    queue = rig.queue()
    rig.block(queue, instance="gone/1")
    tasks = queue.submit_many(list("abcde"), instance="gone/1")
    until(lambda: rig.consumers().get("gone/1") == -1)
    if how == "killed":
        gone.kill()
        rig.inside().end_only_lease_now()
        rig.open()
        rig.worker(max_batch_size=1)
    else:
        assert not rig.cli(
            "scale", "q", "--worker", "gone", "--instances", "cpu", "--no-wait"
        ).returncode
    assert [task.result(30) for task in tasks] == list("ABCDE")
    assert [text for text in rig.seen() if text != "gate:a"] == list("abcde")


def test_scaling_while_tasks_flow_loses_and_reorders_nothing(rig):
    rig.worker(max_batch_size=4, option="batch_s=0.003")
    queue, done, outputs = rig.queue(), threading.Event(), []
    texts = itertools.takewhile(lambda _: not done.is_set(), map(str, itertools.count()))
    flow = threading.Thread(target=lambda: outputs.extend(queue.map(texts, window=64)))
    flow.start()
    try:
        for devices in ("cpu,cpu,cpu", "cpu", "cpu,cpu"):
            scaled = rig.cli("scale", "q", "--worker", "w0", "--instances", devices)
            assert scaled.stdout == "".join(f"w0/{n} cpu\n" for n in range(devices.count("cpu")))
    finally:
        done.set()
        flow.join()
    assert outputs == sorted(rig.seen(), key=int) == [str(n) for n in range(len(outputs))]
    assert all(batch == sorted(batch, key=int) for batch in rig.journal())
    # Instances run side by side, so a task can pass only what the others hold.
    assert max(int(text) - place for place, text in enumerate(rig.seen())) <= 2 * 2 * 4
    until(lambda: rig.consumers() == {"w0/0": 1, "w0/1": 1})


def test_a_failed_scale_changes_nothing(rig):
    rig.worker()
    for worker, devices, cause in (
        ("w0", "cuda:99", "the device cuda:99 is missing"),
        ("nobody", "cpu", "no worker named 'nobody'"),
        ("w0", "gpu", "'gpu' is not a device"),
    ):
        done = rig.cli("scale", "q", "--worker", worker, "--instances", devices)
        assert done.returncode
        assert cause in done.stderr
    assert rig.queue().submit("still").result(30) == "STILL"
    assert rig.consumers().keys() == {"w0/0"}


def test_queues_that_share_a_resource_take_turns_by_weight_and_never_overlap(rig):
    (rig.folder / "exclusive.py").write_text(
        "import os\n"
        "from support.handlers import Scripted\n"
        "class Alone(Scripted):\n"
        "    def __call__(self, texts):\n"
        "        os.mkdir('in-use')\n"
        "        outputs = super().__call__(texts)\n"
        "        os.rmdir('in-use')\n"
        "        return outputs\n"
    )
    (rig.folder / "jitney.toml").write_text(
        "resources = {memory_gb = 12}\n[queues.a]\nweight = 2\n[queues.b]\n"
    )
    rig.worker("a=exclusive:Alone", "b=exclusive:Alone", max_batch_size=1)
    rig.block(rig.queue("a"))
    texts = {name: [f"gate:{name}{number}" for number in range(45)] for name in "ab"}
    tasks = [task for name in "ab" for task in rig.queue(name).submit_many(texts[name])]

    def both_want_the_device(ended):
        """Redis has heard of all so far, and each queue holds all that it may."""
        a, b = map(rig.counts, "ab")
        is_current = (a.waiting + b.waiting, a.running + b.running) == (90 - ended, 1)
        return is_current and a.running + a.deferred == b.running + b.deferred == 2

    for turn in range(31):
        until(lambda turn=turn: len(rig.seen()) > turn and both_want_the_device(turn))
        rig.open(rig.seen()[turn].removeprefix("gate:"))
    for text in texts["a"] + texts["b"]:
        rig.open(text.removeprefix("gate:"))
    assert [task.result(60) for task in tasks] == [t.upper() for t in texts["a"] + texts["b"]]
    assert abs(sum(text in texts["a"] for text in rig.seen()[1:31]) - 20) <= 1


def test_a_backlog_on_one_queue_never_starves_another(rig):
    rig.worker(SCRIPTED, "other=support.handlers:echo")
    rig.block(rig.queue())
    rig.queue().submit_many(list("x" * 1000))
    assert rig.queue("other").submit(1).result(30) == 1
    until(lambda: rig.consumers() == {"w0/0": -1})
    state = json.loads(rig.cli("status", "--json").stdout)["queues"]
    assert state["q"].pop("oldest_wait_s") > 0 == state["other"]["waiting"]
    assert state["q"]["instances"][0].pop("running_for_s") >= 0
    expected = {
        "waiting": 1000,
        "running": 1,
        "deferred": 32,
        "delayed": 0,
        "dead": 0,
        "instances": [{"id": "w0/0", "device": "cpu", "consumers": -1, "model_version": None}],
        "loading": 0,
    }
    assert {name: state["q"][name] for name in expected} == expected


def test_a_task_that_waits_for_a_device_moves_to_an_idle_worker(rig):
    rig.worker(SCRIPTED, "hog=support.handlers:Scripted", name="blocked", resources="gb=1")
    rig.block(rig.queue("hog"))
    task = rig.queue().submit("x")
    until(lambda: rig.figures().deferred == 1)
    rig.worker(name="idle")
    assert (task.result(30), task.details["instance"]) == ("X", "idle/0")


def test_on_proxy_an_urgent_task_takes_the_next_slot_and_a_task_costs_its_time_in_flight(rig):
    with closing(OpenAIServer(rig, "requests")) as server:
        server.start()
        rig.worker("q=proxy", option=f"url={server.url}", max_batch_size=2)
        queue = rig.queue()
        prompts = ["gate a", "gate b", *["gate b"] * 10]
        bulk = queue.submit_many(prompts, priority="low", tenant="bulk")
        until(lambda: len(server.requests()) == 2 and rig.consumers() == {"w0/0": -1})
        until(lambda: rig.counts() == Counts(waiting=10, running=2, deferred=1))
        first_at = time.monotonic()
        urgent = queue.submit("fine", priority="high", tenant="urgent")
        until(lambda: rig.counts().deferred == 2)
        rig.await_delivery()
        until(lambda: time.monotonic() > first_at + 1)
        rig.open("a")
        urgent.result(30)
        assert server.requests()[2]["body"]["prompt"] == "fine"
        rig.open("b")
        bulk_ms, urgent_ms = device_ms(bulk), device_ms([urgent])
    share = rig.tenants()[b"urgent"].device_share
    assert share == pytest.approx(urgent_ms / (urgent_ms + bulk_ms), abs=0.02)
