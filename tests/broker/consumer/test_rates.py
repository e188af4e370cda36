"""Rate limits and the pause, one pull at a time.

The rates are so low that the time which a test takes earns no token. `pass_time` does that.
"""

from collections import Counter

import pytest

from support.hand import Hand, inputs
from support.hand_clients import in_both_ways

SLOW_S = 1000
pull = Hand.pull_under_rate_limits


def pass_time(inside, hand, seconds):
    inside.pass_time_for_rate_limits(seconds)
    hand.upkeep()


def test_a_burst_is_one_seconds_worth_for_all_workers_however_long_they_hold_it(rig, inside):
    hand, other = Hand(rig.url, rate_limit=10), Hand(rig.url, "other", rate_limit=10)
    rig.queue().submit_many(range(100), size=2)
    first = pull(hand, room=6)
    second = pull(other)
    assert (inputs(first.tasks), inputs(second.tasks)) == ([0, 1, 2], [3, 4])
    assert second.stopped == "throttled"
    pass_time(inside, hand, SLOW_S)
    assert pull(hand, held=first.tasks).tasks == pull(other, held=second.tasks).tasks == []


def test_what_is_handed_back_or_dies_with_its_worker_has_cost_nothing(rig, inside):
    hand, other = Hand(rig.url, rate_limit=3), Hand(rig.url, "other", rate_limit=3)
    rig.queue().submit_many(range(100))
    hand.hand_back(pull(hand).tasks)
    pull(hand, room=0)
    assert inputs(pull(other).tasks) == [0, 1, 2]
    inside.expire_leases(other)
    assert inputs(pull(hand).tasks) == [3, 4, 5]


def test_a_task_above_a_seconds_worth_starts_alone_and_is_paid_off(rig, inside):
    hand = Hand(rig.url, rate_limit=0.1)
    rig.queue().submit_many(range(3), size=10)
    first = pull(hand).tasks
    assert (inputs(first), pull(hand, started=first).tasks) == ([0], [])
    assert 70 < hand.upkeep_once() <= 100
    pass_time(inside, hand, 70)
    assert pull(hand).tasks == []
    pass_time(inside, hand, 30)
    assert inputs(pull(hand).tasks) == [1]


def test_others_pass_a_tenant_that_is_over_its_rate_and_it_keeps_its_order(rig, inside):
    hand, queue = Hand(rig.url, tenant_rate_limits={"slow": 0.001}), rig.queue()
    for tenant in ("slow", "free"):
        queue.submit_many([f"{tenant}{number}" for number in range(3)], tenant=tenant)
    queue.submit("urgent", tenant="slow", priority="high")
    served = []
    for _ in range(4):
        tasks = pull(hand).tasks
        hand.finish(tasks)
        assert pull(hand, started=tasks).tasks == []
        served.append(inputs(tasks))
        pass_time(inside, hand, SLOW_S)
    assert served == [["urgent", "free0", "free1", "free2"], ["slow0"], ["slow1"], ["slow2"]]
    rig.assert_drained()


def test_the_star_gives_each_other_tenant_a_rate_of_its_own(rig):
    hand, queue = Hand(rig.url, tenant_rate_limits={"gold": 5, "*": 2}), rig.queue()
    for tenant in ("gold", "a", "b c", None):
        queue.submit_many(range(10), tenant=tenant)
    shares = Counter(task.tenant for task in pull(hand).tasks)
    assert shares == {b"gold": 5, b"a": 2, b"b c": 2, b"": 2}


def test_tenants_that_wait_for_their_rates_cost_a_pull_nothing(rig, inside):
    hand, queue = Hand(rig.url, tenant_rate_limits={"*": 0.001, "free": 1e6}), rig.queue()

    def commands_of_a_pull():
        queue.submit_many(range(32), tenant="free")
        with inside.measure_work() as work:
            assert len(pull(hand).tasks) == 32
        return work.commands

    alone = commands_of_a_pull()
    for tenant in range(300):
        queue.submit_many(range(2), tenant=str(tenant))
    tasks = ()
    while (pulled := pull(hand, started=tasks)).tasks or pulled.stopped:
        tasks = pulled.tasks
    assert inside.throttled_tenants() == 300
    assert commands_of_a_pull() <= alone


@pytest.mark.parametrize("keys", ["k", "xy"])
@in_both_ways
def test_neither_bulk_submits_nor_filled_batches_make_a_larger_burst(rig, producer, keys):
    hand, held = Hand(rig.url, tenant_rate_limits={"*": 5}), []
    first, *_ = [producer.send(range(16), batch_key=key) for key in keys * 4]
    for _ in range(20):
        held += pull(hand, held=held).tasks
    assert [task.id for task in held] == first[:5]


def test_throttled_tenants_come_back_when_the_limits_go(rig, inside):
    hand = Hand(rig.url, tenant_rate_limits={"*": 1})
    rig.queue().submit_many(range(5))
    hand.finish(pull(hand).tasks)
    hand.leave()
    unlimited = Hand(rig.url, "new")
    pass_time(inside, unlimited, 1)
    assert unlimited.serve() == [1, 2, 3, 4]
    rig.assert_drained()


@pytest.mark.parametrize(
    ("before", "after", "served"),
    [
        ({"tenant_rate_limits": {"*": 0.001}}, {}, [1, 2, 3, 4]),
        ({"tenant_rate_limits": {"*": 0.001}}, {"tenant_rate_limits": {"*": 2}}, [1, 2]),
        ({"rate_limit": 0.001}, {"rate_limit": 2}, [1, 2]),
        ({"rate_limit": 0.001}, {"rate_limit": 0.001, "max_attempts": 9}, []),
    ],
)
def test_a_rate_that_is_raised_or_lifted_holds_at_once(rig, before, after, served):
    hand = Hand(rig.url, **before)
    rig.queue().submit_many(range(5))
    first = pull(hand).tasks
    hand.finish(first)
    assert pull(hand, started=first).tasks == []
    hand.leave()
    successor = Hand(rig.url, "new", **after)
    successor.upkeep()
    assert successor.serve() == served


def test_a_paused_queue_takes_tasks_and_gives_none(rig):
    hand, queue = Hand(rig.url), rig.queue()
    rig.admin().pause(True)
    task = queue.submit(1)
    assert (pull(hand).tasks, pull(hand).stopped) == ([], "paused")
    with pytest.raises(TimeoutError, match="the queue 'q' is paused"):
        task.result(0)
    rig.admin().pause(False)
    assert hand.serve() == [1]
