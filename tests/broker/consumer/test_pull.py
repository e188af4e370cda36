from collections import Counter

import pytest

from support.hand import Hand, inputs
from support.hand_clients import HandProducer
from support.layout import MAX_ENTRIES_PER_PULL, PAGE_BYTES
from support.rig import Counts
from support.waiting import until


def served_by(hand, pulls, room=32, field="tenant"):
    shares = Counter()
    for _ in range(pulls):
        tasks = hand.pull(room)
        hand.finish(tasks)
        for task in tasks:
            shares[getattr(task, field)] += task.size
    return shares


def test_handed_back_tasks_come_first_oldest_first(rig):
    hand, other = Hand(rig.url), Hand(rig.url, "other")
    rig.queue().submit_many(range(10))
    held = hand.pull(6)
    hand.hand_back([held[4], held[1], held[2]])
    assert rig.counts() == Counts(waiting=10, deferred=6)
    assert other.serve() == [1, 2, 4, 6, 7, 8, 9]


def test_a_pull_stops_at_its_room_and_never_skips_a_large_task(rig):
    hand, queue = Hand(rig.url), rig.queue()
    for size in (3, 30, 1, 1):
        queue.submit(size, size=size)
    assert [hand.serve(8), hand.serve(1), hand.serve(8)] == [[3, 30], [1], [1]]


def test_a_pull_is_capped_in_bytes_and_in_entries(rig, producer):
    hand = Hand(rig.url)
    producer.send([bytes(3 * PAGE_BYTES // 8)] * 4)
    producer.send_apart(range(MAX_ENTRIES_PER_PULL + 144))
    assert [len(hand.pull(5000)) for _ in range(3)] == [3, MAX_ENTRIES_PER_PULL, 145]


def test_higher_priorities_go_first(rig):
    hand, queue = Hand(rig.url), rig.queue()
    for priority in ("low", "normal", "high") * 2:
        queue.submit(priority, priority=priority)
    assert hand.serve() == ["high", "high", "normal", "normal", "low", "low"]


def test_each_lower_priority_keeps_its_share(rig):
    hand, queue = Hand(rig.url), rig.queue()
    for priority, size in (("high", 1), ("normal", 1), ("low", 7)):
        queue.submit_many(range(4000), priority=priority, size=size)
    for room in (1, 32):
        shares = served_by(hand, 1000 // room, room, "priority")
        assert all(0.05 <= shares[level] / shares.total() <= 0.08 for level in (1, 2)), shares


def test_tenants_get_equal_size_or_as_their_weights_say(rig):
    hand, queue = Hand(rig.url, tenant_weights={"gold": 3}), rig.queue()
    for tenant, size in (("small", 1), ("large", 16), ("gold", 2)):
        queue.submit_many(range(2000), tenant=tenant, size=size)
    shares = served_by(hand, 100)
    for tenant, share in ((b"small", 0.2), (b"large", 0.2), (b"gold", 0.6)):
        assert abs(shares[tenant] / shares.total() - share) < 0.01


def test_idle_time_earns_a_tenant_nothing(rig):
    hand, queue = Hand(rig.url), rig.queue()
    queue.submit_many(range(2000), tenant="early")
    served_by(hand, 30)
    queue.submit_many(range(1000), tenant="late")
    assert abs(served_by(hand, 40)[b"late"] - 20 * 32) <= 32  # A turn is a batch.


def test_draining_and_returning_earns_a_tenant_nothing(rig):
    hand, queue, shares = Hand(rig.url), rig.queue(), Counter()
    queue.submit_many(range(3000), tenant="steady")
    for _ in range(60):
        if b"eager" not in rig.waiting_by_tenant():
            queue.submit("big", tenant="eager", size=32)
        shares += served_by(hand, 1)
    assert shares[b"steady"] >= shares[b"eager"] > 0


def test_a_pull_costs_the_same_with_10_tenants_as_with_10000_and_they_leave_no_keys(rig, inside):
    def commands_for_a_pull(name, tenants):
        hand = Hand(rig.url, queue=name, max_batch_size=4)
        HandProducer(rig.url, name).send_apart(range(10_000), lambda n: {"tenant": n % tenants})
        with inside.measure_work() as work:
            tasks = hand.pull(64)
        hand.finish(tasks)
        while hand.serve(1000):
            pass
        rig.assert_drained(name)
        return work.commands

    assert commands_for_a_pull("many", 10_000) <= 2 * commands_for_a_pull("few", 10)


def test_a_pinned_task_goes_only_to_its_instance_and_keeps_its_place(rig):
    a, b = Hand(rig.url, "a", instances=["a/0"]), Hand(rig.url, "b", instances=["b/0"])
    queue = rig.queue()
    for number, instance in enumerate(["a/0", None, "b/0", "a/0", None, "a/0"]):
        queue.submit(number, instance=instance)
    assert inputs(a.pull(32, {"a/0": 2})) == [0, 1, 3, 4]
    assert inputs(b.pull(32, {"b/0": 2})) == [2]


def test_pinning_neither_escapes_fairness_nor_waits_behind_a_flood(rig):
    hand, queue = Hand(rig.url, instances=["w/0"]), rig.queue()
    queue.submit_many(range(500), tenant="shared")
    queue.submit_many(range(500), tenant="pinned", instance="w/0")
    assert abs(Counter(task.tenant for task in hand.pull(200, {"w/0": 200}))[b"pinned"] - 100) <= 5


def test_a_gone_instances_tasks_are_shared_in_the_order_of_their_arrival(rig, inside):
    hand, queue = Hand(rig.url, instances=["w/0"]), rig.queue()
    queue.submit(0)
    pinned = queue.submit_many(range(1, 2500), instance="w/0")
    queue.submit(2500)
    hand.set_instances()
    assert pinned[0].cancel()
    assert [n for _ in range(10) for n in hand.serve(1000)] == [0, *range(2, 2501)]
    rig.assert_drained()
    assert not inside.stored_for_pinned_tasks()


def test_a_task_that_has_been_shared_stays_so_when_its_instance_returns(rig):
    hand, queue = Hand(rig.url, instances=["w/0"]), rig.queue()
    queue.submit("before", instance="w/0")
    hand.set_instances()
    hand.set_instances("w/0")
    queue.submit("after", instance="w/0")
    held = hand.pull(32, {"w/0": 2})
    assert [task.instance for task in held] == ["", "w/0"]
    hand.hand_back(held)
    assert Hand(rig.url, "other").serve() == ["before"]


def test_a_busy_worker_takes_nothing_shared_while_another_is_idle(rig):
    busy, idle = Hand(rig.url, "busy"), Hand(rig.url, "idle")
    assert idle.pull(idle=True) == []
    rig.queue().submit_many(range(4))
    assert busy.pull() == []
    assert inputs(idle.pull(2, idle=True)) == [0, 1]
    assert inputs(busy.pull()) == [2, 3]


def test_a_delayed_task_gets_its_place_when_it_falls_due(rig):
    hand, queue = Hand(rig.url), rig.queue()
    late = queue.submit("late", delay=0.3)
    never = queue.submit("never", delay=1000)
    queue.submit("early")
    until(lambda: late.status() == "waiting")
    assert (never.status(), rig.counts()) == ("delayed", Counts(waiting=2, delayed=1))
    hand.upkeep()
    queue.submit("last")
    assert hand.serve() == ["early", "late", "last"]
    assert late.result(30) == "late"


def test_age_ttl_and_delay_count_from_the_inbox_entry(rig):
    hand, sent_ms = Hand(rig.url), rig.redis.time()[0] * 1000 - 100_000
    rig.redis.xadd("jitney:{q}:tasks", {"input": 1, "id": "old", "ttl": 50}, f"{sent_ms}-0")
    rig.redis.xadd("jitney:{q}:tasks", {"input": 2, "ttl": 900}, f"{sent_ms}-1")
    rig.redis.xadd("jitney:{q}:tasks", {"input": 3, "delay": 50}, f"{sent_ms}-2")
    assert rig.figures().oldest_wait_s >= 100
    hand.admit_inbox()
    hand.upkeep()
    assert [(one["id"], one["status"]) for one in rig.results(1)] == [("old", "expired")]
    assert rig.figures().oldest_wait_s >= 100
    assert hand.serve() == [2, 3]


@pytest.mark.parametrize("room", [1, 7, 64, 256])
def test_many_tenants_take_turns_evenly_however_much_is_pulled(rig, room):
    hand, queue, served = Hand(rig.url, max_batch_size=16), rig.queue(), Counter()
    lengths = {str(tenant).encode(): 1 + 4 * (tenant % 12) for tenant in range(90)}
    for tenant, length in lengths.items():
        queue.submit_many(range(length), tenant=tenant)
    while tasks := hand.pull(room):
        for task, number in zip(tasks, inputs(tasks), strict=True):
            assert number == served[task.tenant]
            served[task.tenant] += 1
            behind = [served[name] for name, length in lengths.items() if served[name] < length]
            # A turn is a batch, and a tenant's first may begin an eighth of one early.
            assert served[task.tenant] - min(behind, default=99) <= 16 + 16 // 8
        hand.finish(tasks)
    assert served == lengths
    rig.assert_drained()


def test_tenants_that_are_otherwise_equal_go_in_the_order_of_their_arrival(rig):
    hand, queue, names = Hand(rig.url), rig.queue(), ["zoe", "abe", "10", "9", "mia"]
    for name in names:
        queue.submit(name, tenant=name)
    assert hand.serve() == names


def test_later_calls_of_a_round_trip_take_the_room_that_the_first_has_left(rig, producer):
    room = 2 * MAX_ENTRIES_PER_PULL + 88
    hand = Hand(rig.url, max_batch_size=room)
    producer.send_apart(range(room + 400))
    *pulls, last = hand.run(hand.pull_calls(room, count=4))
    capped = (MAX_ENTRIES_PER_PULL, "capped")
    assert [(len(one.tasks), one.stopped) for one in pulls] == [capped, capped, (88, "")]
    assert inputs(task for one in pulls for task in one.tasks) == [*range(room)]
    assert last is None
