"""Listing, purging and deleting, with tasks in every place where one can wait."""

import contextlib
from collections import Counter

import pytest

from jitney import JitneyError, TaskCancelled
from support.hand import Hand, inputs
from support.hand_clients import HandOperator, HandProducer
from support.layout import PAGE_BYTES, RATE_LIMIT_KEYS


def send_rows(rig, values, tenant):
    return HandProducer(rig.url, rows=True).send(values, tenant=tenant)


def statuses(rig, ids):
    return set(HandProducer(rig.url).outcomes(ids))


def fill(rig, hand, tenant):
    """Returns the ids of the tenant's tasks by status, and the tasks that the hand holds."""
    queue, room = rig.queue(), {"room": 1000, "pinned": {"w/0": 0}}
    rows = send_rows(rig, range(6), tenant)
    singles = [task.id.encode() for task in queue.submit_many(range(6, 10), tenant=tenant)]
    held = [task for task in hand.pull(**room) if task.tenant == tenant.encode()]
    hand.start([*held[:2], held[6]])
    hand.hand_back(held[9:])
    return {"running": [*rows[:2], singles[0]], "waiting": rows[2:] + singles[1:]}, held[:9]


def everywhere(rig, hand, tenants):
    queue, ids, held = rig.queue(), {}, {}
    for tenant in tenants:
        ids[tenant], held[tenant] = fill(rig, hand, tenant)
        hand.beat([task for tasks in held.values() for task in tasks])
    for tenant in tenants:
        sent = [
            *queue.submit_many(range(300), tenant=tenant, batch_key="k", ttl=1000),
            queue.submit(0, tenant=tenant, priority="low", instance="w/0", stream=True),
        ]
        ids[tenant]["waiting"] += [task.id.encode() for task in sent]
        ids[tenant]["waiting"] += send_rows(rig, range(100, 170), tenant)
        ids[tenant]["delayed"] = [queue.submit(0, tenant=tenant, delay=1000).id.encode()]
    for tenant in tenants:
        ids[tenant]["waiting"].append(rig.xadd(input=1, tenant=tenant, reply_to=tenant).encode())
        ids[tenant]["delayed"].append(
            rig.xadd(input=2, tenant=tenant, reply_to=tenant, delay=1000).encode()
        )
    return ids, held


def test_each_task_is_listed_once_oldest_first_and_with_no_input_unless_asked(rig, operator):
    ids, _ = everywhere(rig, Hand(rig.url, instances=["w/0"]), "ab")
    listed = list(operator.oldest_first())
    assert Counter((task.tenant.decode(), task.status, task.id) for task in listed) == Counter(
        (tenant, status, one)
        for tenant in ids
        for status in ids[tenant]
        for one in ids[tenant][status]
    )
    assert [task.since_ms for task in listed] == sorted(task.since_ms for task in listed)
    assert {task.input for task in listed} == {None}
    for status, expected in ids["b"].items():
        assert [task.id for task in operator.oldest_first(b"b", status)] == expected
    running = operator.oldest_first(b"a", "running", with_inputs=True)
    assert inputs(running) == [0, 1, 6]
    assert inputs(operator.oldest_first(b"a", "delayed", with_inputs=True)) == [0, 2]
    assert list(operator.oldest_first(b"")) == []


def test_a_purge_cancels_a_tenants_unstarted_tasks_wherever_they_are(rig, operator):
    hand = Hand(rig.url, instances=["w/0"])
    ids, held = everywhere(rig, hand, "ab")
    doomed = ids["a"]["waiting"] + ids["a"]["delayed"]
    assert (operator.purge(b"a"), operator.purge(b"a")) == (len(doomed), 0)
    asked_for = hand.beat(held["a"] + held["b"])
    assert asked_for.purged == {*held["a"][2:6], *held["a"][7:]}
    hand.hand_back(asked_for.purged)
    assert statuses(rig, doomed) == {"cancelled"}
    assert [result["status"] for result in rig.results(2, "a")] == ["cancelled"] * 2
    assert statuses(rig, ids["a"]["running"]) == {"running"}
    assert len(list(operator.oldest_first(b"b"))) == len(doomed) + 3

    tallies = asked_for.tally, hand.beat(held["a"] + held["b"]).tally
    assert sum(map(Counter, tallies), Counter()) == {"cancelled": len(doomed)}
    assert hand.lost_among(held["a"] + held["b"]) == held["a"][2:6] + held["a"][7:]
    assert operator.purge() == len(doomed)
    assert hand.finish([task for tasks in held.values() for task in (*tasks[:2], tasks[6])]) == 0
    hand.beat()
    rig.assert_drained()


def test_a_purge_takes_throttled_tasks_and_what_a_dead_worker_had_started(rig, inside, operator):
    hand = Hand(rig.url, tenant_rate_limits={"slow": 1})
    send_rows(rig, range(4), "fast")
    rig.queue().submit_many(range(50), tenant="slow")
    hand.start(hand.pull())
    assert (inside.throttled_tenants(), rig.figures().running) == (1, 5)
    inside.expire_leases(hand)
    assert operator.purge() == 54
    rig.assert_drained(but_for=RATE_LIMIT_KEYS)


def test_an_inbox_entry_that_repeats_a_running_task_is_a_resend(rig, operator):
    hand = Hand(rig.url)
    rig.xadd(input=1, id="same")
    hand.admit_inbox()
    hand.start(held := hand.pull())
    for fields in ({"input": 1, "id": "same"}, {"input": 2, "id": "same"}, {"colour": "red"}):
        rig.xadd(reply_to="me", **fields)
    assert operator.purge() == 1
    hand.finish(held)
    assert [one.get("code") for one in rig.results(3, "me")] == ["id_conflict", "cancelled", None]


def test_a_purge_ends_though_more_come_than_a_page_cancels(rig, operator):
    queue = rig.queue()
    tasks = queue.submit_many(range(300))

    def flood():
        queue.submit_many(range(150))
        queue.submit(0, delay=1000)
        rig.xadd(input=0)

    operator.before_each_call = flood
    assert operator.purge() > 300
    assert {task.status() for task in tasks} == {"cancelled"}
    with pytest.raises(TaskCancelled):
        tasks[-1].result(60)


def test_tasks_that_move_during_a_purge_do_not_escape_it(rig, operator):
    hand, queue = Hand(rig.url), rig.queue()
    queue.submit_many(range(300), priority="low")
    ids = send_rows(rig, range(8), "t")
    held = hand.pull(8)
    ids += [task.id.encode() for task in queue.submit_many(range(250), delay=0.001)]
    ids += [rig.xadd(input=number).encode() for number in range(250)]

    def move():
        hand.admit_inbox_once()
        hand.upkeep_once()
        if held and rig.figures().waiting < 500:
            hand.hand_back([held.pop()])

    operator.before_each_call = move
    assert operator.purge() == 808
    assert hand.purged_among(held) == held
    hand.hand_back(held)
    assert (len(held) < 8, statuses(rig, ids)) == (True, {"cancelled"})


def test_a_purge_reads_one_large_entry_of_the_inbox_at_a_time(rig, operator):
    Hand(rig.url)
    for _ in range(3):
        rig.xadd(input=bytes(PAGE_BYTES))
    waiting = set()
    operator.before_each_call = lambda: waiting.add(rig.figures().waiting)
    assert (operator.purge(), waiting) == (3, {3, 2, 1, 0})


def test_a_purge_takes_all_large_tasks(rig, operator):
    Hand(rig.url)
    tasks = rig.queue().submit_many([bytes(PAGE_BYTES)] * 3)
    assert (operator.purge(), {task.status() for task in tasks}) == (3, {"cancelled"})


def test_a_queue_is_deleted_only_with_no_worker_and_no_task_and_alone(rig):
    hand, neighbour = Hand(rig.url, queue="[q]*"), rig.queue("q1").submit(0)
    task = rig.queue("[q]*").submit(0)
    with contextlib.closing(HandOperator(rig.url, "[q]*")) as operator:
        with pytest.raises(JitneyError, match="a worker serves it"):
            operator.delete_queue()
        hand.leave()
        with pytest.raises(JitneyError, match="tasks keep coming"):
            operator.delete_queue()
        task.cancel()
        operator.delete_queue()
    assert {key.split(b":")[1] for key in rig.redis.scan_iter()} == {b"{q1}"}
    assert neighbour.status() == "waiting"
