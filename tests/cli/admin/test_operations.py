"""`jitney task` and `jitney queue`, as an operator runs them."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from jitney import TaskCancelled
from support.hand import Hand
from support.terminal import answering
from support.waiting import until

HOSTILE = "\x1b[2J\x9b[bold]é\u202e\n"


def printed(rig, *args):
    done = rig.cli(*args)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def listed(rig, *args):
    return [json.loads(line) for line in printed(rig, "task", *args).splitlines()]


def refusal(rig, *args):
    done = rig.cli(*args, stdin="")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
    assert done.stderr.rstrip().isprintable()
    return done.stderr


def test_a_flood_is_found_and_purged_in_a_pause_that_outlives_the_fleet(rig):
    fleet, queue = [rig.worker(max_batch_size=4) for _ in range(2)], rig.queue()
    running = [rig.block(queue, name, instance=f"{name}/0", tenant="good") for name in ("w0", "w1")]
    flood = queue.submit_many(["flood"] * 1000, tenant="loud")
    rows = ThreadPoolExecutor(1).submit(
        lambda: list(queue.map(["flood"] * 500, return_exceptions=True, tenant="loud"))
    )
    good = queue.submit_many(list("abcde"), tenant="good")
    until(lambda: rig.figures().waiting == 1505 and rig.figures().deferred)

    assert printed(rig, "queue", "pause", "q") == "Paused the queue 'q'.\n"
    until(lambda: set(rig.consumers().values()) == {0})
    for worker in fleet:  # Together, since the estimate below goes by how long each has taken.
        rig.open(worker.name)
    assert [worker.stop() for worker in fleet] == [0, 0]
    for _ in fleet:
        rig.worker(max_batch_size=4)
    good += queue.submit_many(list("fghij"), tenant="good")
    rig.xadd(input='"flood"', tenant="loud")

    state = json.loads(printed(rig, "status", "--json"))["queues"]["q"]
    assert (state["paused"], state["waiting"], len(state["workers"])) == (True, 1511, 2)
    tenant = max(state["tenants"], key=lambda name: state["tenants"][name]["waiting"])
    (shown,) = listed(rig, "show", "q", good[-1].id)
    assert shown["estimate"] == {"ahead": pytest.approx(20, abs=8), "wait_s": None}
    purged = printed(rig, "queue", "purge", "q", "--tenant", tenant, "--yes")
    assert purged == "Cancelled 1501 tasks of the tenant 'loud'.\n"
    assert [task["id"] for task in listed(rig, "list", "q")] == [task.id for task in good]
    assert printed(rig, "queue", "resume", "q") == "Resumed the queue 'q'.\n"

    assert [task.result(60) for task in running + good] == ["GATE:W0", "GATE:W1", *"ABCDEFGHIJ"]
    with pytest.raises(TaskCancelled):
        flood[-1].result(60)
    assert {task.status() for task in flood} == {rig.results(1)[0]["status"]} == {"cancelled"}
    assert [type(row) for row in rows.result(60)] == [TaskCancelled] * 500
    assert "flood" not in rig.seen()
    rig.assert_drained()


def test_a_purge_lets_the_running_rows_of_an_entry_finish_and_starts_no_other(rig):
    rig.worker(max_batch_size=4)
    queue = rig.queue()
    rig.block(queue)
    first, texts = queue.submit("gate:b"), [f"row{number}" for number in range(12)]
    rows = ThreadPoolExecutor(1).submit(lambda: list(queue.map(texts, return_exceptions=True)))
    until(lambda: rig.figures().waiting == 13 and rig.inside().pulled_and_unstarted() == 4)
    rig.open()
    until(lambda: "gate:b" in rig.seen() and rig.figures().running == 4)
    assert printed(rig, "queue", "purge", "q", "--yes") == "Cancelled 9 tasks.\n"
    rig.await_delivery()
    rig.open("b")
    assert (first.result(60), rows.result(60)[:3]) == ("GATE:B", ["ROW0", "ROW1", "ROW2"])
    assert queue.submit("last").result(60) == "LAST"
    assert rig.seen() == ["gate:a", "gate:b", *texts[:3], "last"]
    rig.assert_drained()


def test_tasks_are_shown_listed_and_cancelled_and_their_names_stay_text(rig):
    hand, queue = Hand(rig.url), rig.queue()
    queue.submit(HOSTILE, id="done")
    hand.serve()
    queue.submit("secret", id=HOSTILE, tenant=HOSTILE, priority="low", size=2, result_ttl=5)
    queue.submit(b"\xff", id="later", delay=1000)

    text = printed(rig, "task", "list", "q")
    assert text.replace("\n", "").isprintable()
    first, second = map(json.loads, text.splitlines())
    assert first.pop("age_s") >= second["age_s"] > 0
    assert first == {"id": HOSTILE, "status": "waiting", "tenant": HOSTILE, "priority": "low"}
    (one,) = listed(rig, "list", "q", "--inputs", "--limit", "1")
    assert one["input"] == "secret"

    (shown,) = listed(rig, "show", "q", HOSTILE)
    options = {"codec": "msgpack", "priority": "low", "result_ttl": 5, "size": 2, "stream": False}
    assert shown["options"] == options | {"tenant": HOSTILE}
    assert shown["estimate"]["ahead"] == 0
    (shown,) = listed(rig, "show", "q", "done")
    assert (shown["status"], shown["estimate"], shown["result"]) == (
        "ok",
        None,
        {"output": HOSTILE},
    )

    done = rig.cli("task", "cancel", "q", "done", "\x1b[2J", HOSTILE)
    assert (done.returncode, json.loads(done.stdout)) == (1, {"id": HOSTILE, "status": "cancelled"})
    ended, missing = done.stderr.splitlines()
    assert ended == "error: the task 'done' had already ended as ok"
    assert missing.startswith("error: the queue 'q' has no task '\\x1b[2J'")
    assert [queue.task(name).status() for name in (HOSTILE, "later")] == ["cancelled", "delayed"]


def test_a_wrong_name_or_a_missing_yes_gets_one_line_and_changes_nothing(rig):
    Hand(rig.url)
    task = rig.queue().submit(0, tenant="t")
    assert "no queue named 'typo'" in refusal(rig, "queue", "pause", "typo")
    assert "has no task 'x'" in refusal(rig, "task", "show", "q", "x")
    assert "add --yes" in refusal(rig, "queue", "purge", "q")
    for tenant in (HOSTILE, ""):
        line = refusal(rig, "queue", "purge", "q", "--tenant", tenant, "--yes")
        assert f"no unstarted task of the tenant {tenant!r}" in line
    assert (task.status(), rig.key_names("typo")) == ("waiting", set())


def test_delete_asks_on_a_terminal_and_is_refused_while_a_worker_serves(rig):
    hand = Hand(rig.url)
    rig.xadd(input=0)
    hand.admit_inbox()
    hand.pull()
    assert "is served by 'w'" in refusal(rig, "queue", "delete", "q", "--yes")
    hand.run([hand.consumer.leave()])
    assert answering(rig, b"\n", "queue", "delete", "q").returncode == 1
    assert rig.figures().waiting == 1
    done = answering(rig, b"y\n", "queue", "delete", "q")
    assert done.stdout.endswith("? [y/N]: Deleted the queue 'q', and cancelled 1 task.\n")
    assert rig.redis.dbsize() == 0
