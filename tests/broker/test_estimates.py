"""Estimates against the order in which pulls really take tasks, and waits from given rates."""

import asyncio

import pytest

from jitney import AsyncQueue, TaskNotFound
from jitney.broker.estimates import Backlog, Outlook, Place, Tokens, Work, estimate
from support.hand import Hand

ROWS = {"rows": True}


def really_ahead(hand, task_id):
    pulled = []
    while task_id not in (ids := [task.id for task in hand.pull(32)]):
        assert ids
        pulled += ids
    return len(pulled) + ids.index(task_id)


CASES = {
    "alone": ({}, [], (300, {})),
    "behind a flood": ({}, [(5000, {"tenant": "flood"})], (10, {})),
    "behind short and long": ({}, [(20, {"tenant": "a"}), (900, {"tenant": "b"})], (200, {})),
    "heavier": ({"tenant_weights": {"own": 4}}, [(900, {"tenant": "a"})], (200, {})),
    "lighter": ({"tenant_weights": {"a": 3}}, [(900, {"tenant": "a"})], (200, {})),
    "behind larger tasks": ({}, [(900, {"tenant": "a", "size": 4})], (200, {})),
    "high": ({}, [(900, {"tenant": "a"})], (200, {"priority": "high"})),
    "low": ({}, [(2000, {"tenant": "a"})], (50, {"priority": "low"})),
    "low behind little": ({}, [(100, {"tenant": "own"})], (50, {"priority": "low"})),
    "in the middle": ({}, [(300, {"priority": "high"}), (300, {"priority": "low"})], (300, {})),
    "behind rows": ({}, [(2000, {"tenant": "a"} | ROWS)], (500, {})),
    "a row": ({}, [(2000, {"tenant": "a"})], (500, ROWS)),
    "behind its own rows": ({}, [(300, {"tenant": "own"} | ROWS)], (10, {})),
    "behind rows and tasks": (
        {},
        [(900, {"tenant": "a"} | ROWS), (900, {"tenant": "a"})],
        (500, {}),
    ),
}


@pytest.mark.parametrize(("settings", "others", "own"), CASES.values(), ids=CASES)
def test_ahead_follows_the_fair_order(rig, producer, settings, others, own):
    hand = Hand(rig.url, max_batch_size=16, **settings)
    for count, options in others:
        producer.send([0] * count, **options)
    count, options = own
    last = producer.send([0] * count, tenant="own", **options)[-1]
    estimated = producer.ahead_of(last)
    assert estimated == pytest.approx(really_ahead(hand, last), rel=0.05, abs=3)


@pytest.mark.parametrize("cost_s", [0.0001, 0.1])
def test_ahead_follows_what_the_tenants_tasks_cost(rig, producer, cost_s):
    hand = Hand(rig.url, max_batch_size=16)
    for tenant, seconds in (("other", cost_s), ("own", 0.001)):
        producer.send([0], tenant=tenant)
        hand.charge(tasks := hand.pull(), seconds)
        hand.finish(tasks)
    producer.send([0] * 9000, tenant="other")
    last = producer.send([0] * 500, tenant="own")[-1]
    assert producer.ahead_of(last) == pytest.approx(really_ahead(hand, last), rel=0.05)


def test_held_tasks_of_a_lower_priority_are_not_ahead(rig, producer):
    hand = Hand(rig.url)
    producer.send([0] * 100, priority="low")
    hand.pull(64)
    first, _, third = producer.send([0] * 3, priority="high")
    assert (producer.ahead_of(first), producer.ahead_of(third)) == (0, 2)


def test_a_held_task_is_behind_the_higher_priorities_that_wait_in_redis(rig, producer):
    hand = Hand(rig.url)
    (low,) = producer.send([0], priority="low")
    hand.pull()
    producer.send([0] * 10, priority="high")
    assert producer.ahead_of(low) == 10


def test_a_pinned_task_is_behind_its_tenants_shared_ones(rig, producer):
    Hand(rig.url, max_batch_size=16, instances=["w/0"])
    producer.send([0] * 100, tenant="own")
    (pinned,) = producer.send([0], tenant="own", instance="w/0")
    assert producer.ahead_of(pinned) == pytest.approx(100, rel=0.05)


def test_with_10000_tenants_an_estimate_is_close_and_takes_few_commands(rig, inside, producer):
    Hand(rig.url)
    (early,) = producer.send([0], tenant="early")
    producer.send([0] * 5000, tenant="flood")
    producer.admit([producer.prepare([0], rows=True, tenant=number) for number in range(10_000)])
    own = producer.send([0] * 1000, tenant="own")
    with inside.measure_work() as work:
        assert producer.ahead_of(own[-1]) == pytest.approx(12_000, rel=0.1)
    assert work.commands < 500
    assert producer.ahead_of(own[0]) == pytest.approx(10_002, rel=0.05)
    assert producer.ahead_of(early) == 0


def test_held_tasks_are_ahead_until_they_start_and_a_started_one_has_no_estimate(rig, producer):
    hand, queue = Hand(rig.url), rig.queue()
    tasks = queue.submit_many(range(8))
    rows = [queue.task(name.decode()) for name in producer.send([0] * 4, rows=True)]
    hand.start(hand.pull(5)[:2])
    places = [None, None, *({"ahead": ahead, "wait_s": None} for ahead in range(10))]
    assert [task.estimate() for task in tasks + rows] == places
    held = hand.pull()
    assert [task.estimate() for task in tasks + rows] == places
    hand.start(held[:4])
    hand.finish(held[:1])
    assert (tasks[5].estimate(), rows[0].estimate(), rows[2].estimate()["ahead"]) == (None, None, 4)


def test_an_unknown_task_has_no_estimate(rig):
    Hand(rig.url)
    with pytest.raises(TaskNotFound):
        rig.queue().task("nobody's").estimate()


def test_a_delay_and_a_rate_give_a_wait_before_anything_has_run_but_not_in_a_pause(rig, inside):
    hand, queue = Hand(rig.url, tenant_rate_limits={"slow": 2}), rig.queue()
    delayed = queue.submit(0, delay=1000)
    assert delayed.estimate() == {"ahead": 0, "wait_s": pytest.approx(1000, abs=60)}
    limited = queue.submit_many(range(100), tenant="slow")[-1]
    assert limited.estimate() == {"ahead": 99, "wait_s": 49}
    hand.pull()
    assert inside.throttled_tenants() == 1
    assert limited.estimate()["ahead"] == 99
    assert queue.submit_many(range(5))[-1].estimate()["ahead"] == 2 + 4
    rig.admin().pause(True)

    async def ask():
        async with AsyncQueue("q", rig.url) as twin:
            return await twin.task(limited.id).estimate()

    assert asyncio.run(ask()) == {"ahead": 104, "wait_s": None}


def outlook(rivals=(), own_rate=None, done_per_s=100, advance=0, done=0, level=1, **fields):
    """Of a tenant's 1,000th task. Each takes the device 10 ms, and is a turn of its own."""
    own = Backlog(level, 999, 999, 1, 0.01, tokens=own_rate and Tokens(own_rate, 0))
    others = sum(int(rival.tasks) for rival in rivals)
    place = Place(own, 1, 1, others, 9.99, list(rivals), advance / 100, done / 100)
    rates = {"done_per_s": done_per_s, "device_per_s": done_per_s and done_per_s / 100}
    return Outlook(True, 0, [Work()] * 3, place, **rates, **fields)


def flood(rate=None, cost=0.01):
    return [Backlog(1, 50_000, 50_000, 1, cost, tokens=rate and Tokens(rate, 0))]


@pytest.mark.parametrize(
    ("seen", "ahead", "wait_s"),
    [
        (outlook(), 1000, 10),
        (outlook(flood()), 2000, 20),
        (outlook(flood(cost=0.1)), 1100, 20),
        (outlook(flood(cost=0.001)), 11_000, 20),
        (outlook(flood(cost=0.1), level=2), 2567, 167),
        (outlook(flood(cost=0.1), level=0), 1005, 10.6),
        (outlook(flood(rate=20)), 1250, 12.5),
        (outlook(flood(), own_rate=10), 10_000, 100),
        (outlook(own_rate=10, done_per_s=10), 1000, 100),
        (outlook(flood(), tokens=Tokens(50, 0)), 2000, 40),
        # Half of what was completed came from tenants that have no backlog, and they go on.
        (outlook(advance=250, done=500, arrivals_per_s=50), 1000, 20),
        (outlook(advance=250, done=500, arrivals_per_s=0), 1000, 10),
        (outlook(flood(), advance=250, done=500, arrivals_per_s=50), 2000, 20),
        (outlook(done_per_s=0), 1000, None),
        (outlook(done_per_s=None), 1000, None),
    ],
)
def test_the_wait_follows_from_the_rates(seen, ahead, wait_s):
    close = pytest.approx(ahead, rel=0.01), wait_s and pytest.approx(wait_s, rel=0.01)
    assert tuple(estimate(seen).values()) == close
