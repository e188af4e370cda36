"""What waits in outboxes and at later stages is bounded in bytes, and holds up no one else."""

import pytest

from jitney import QueueFull
from jitney.base.values import codec
from support.hand import Hand, inputs

MAXMEMORY = 32 * 2**20
BOUND = MAXMEMORY // 4
OUTPUT = codec.encode("x" * (BOUND // 16 - 200))
"""Sixteen of these take a tenant past its bound."""


@pytest.fixture
def small_redis(rig):
    rig.redis.config_set("maxmemory", MAXMEMORY)


def serve_all(hand, output=OUTPUT):
    """Run four tasks at a time until none is given, and return how many those were."""
    count = 0
    while tasks := hand.pull(4):
        hand.finish(tasks, output)
        count += len(tasks)
    return count


def look_again(rig, hand):
    """Let the time pass after which a lane that was held back is looked at again."""
    rig.inside(hand.queue).pass_time_for_rate_limits(1)
    hand.upkeep()
    free_garbage(rig)


def free_garbage(rig):
    """Expired results and Lua's garbage count against `maxmemory` until Redis gets to them."""
    list(rig.redis.scan_iter(count=10_000))
    rig.redis.eval("#!lua flags=allow-oom\ncollectgarbage()", 0)


def full_queue(rig, name):
    hand = Hand(rig.url, queue=name, max_queue_size=1)
    rig.queue(name).submit("filler")
    return hand


def test_notices_for_a_full_queue_are_bounded_counted_and_listed(
    rig, small_redis, producer, forward, operator
):
    q, _ = Hand(rig.url, max_queue_size=100), full_queue(rig, "n")
    ids = producer.send(range(100), rows=True, notify="n", result_ttl=0)
    assert serve_all(q) == 16
    forward("q")
    look_again(rig, q)
    assert (q.pull(), rig.figures().held, rig.figures().waiting) == ([], 16, 84)
    listed = [(one.id, one.held_for) for one in operator.oldest_first(status="held")]
    assert listed == [(task_id, "n") for task_id in ids[:16]]
    with pytest.raises(QueueFull):
        rig.queue().submit_many(range(17), notify="n")


def test_tasks_that_were_held_back_go_on_in_order_once_there_is_room(rig, small_redis, forward):
    q, n = Hand(rig.url), full_queue(rig, "n")
    tasks = rig.queue().submit_many(range(20), notify="n", result_ttl=0)
    serve_all(q)
    assert n.serve() == ["filler"]
    heard = []
    for _ in tasks:
        look_again(rig, q)
        serve_all(q, b"\x00")
        free_garbage(rig)
        forward("q")
        n.finish(notices := n.pull(), b"\x00")
        heard += (notice["id"] for notice in inputs(notices))
    assert heard == [task.id for task in tasks]
    rig.assert_drained()


@pytest.mark.parametrize(
    "others",
    [{"tenant": "other", "then": ["b"]}, {"priority": "low", "then": ["b"]}, {}],
    ids=["another tenant", "another priority", "its own tasks that send nothing on"],
)
def test_held_bytes_stop_only_their_own_tenant_and_priority(rig, small_redis, producer, others):
    q = Hand(rig.url)
    producer.send(range(40), tenant="flood", then=["b"])
    assert serve_all(q) == 16
    producer.send("abc", **{"tenant": "flood"} | others)
    look_again(rig, q)
    assert q.serve() == ["a", "b", "c"]


@pytest.mark.parametrize(
    "route",
    [{"then": ["q", "q"]}, {"then": ["b", "q", "b"]}, {"notify": "q"}],
    ids=["through their own queue", "in a circle", "with notices to their own queue"],
)
def test_tasks_that_are_held_back_in_a_full_queue_block_none_that_they_wait_for(
    rig, small_redis, producer, forward, route
):
    hands = {name: Hand(rig.url, queue=name, max_queue_size=40) for name in "qb"}
    producer.send(range(40), result_ttl=0, **route)
    assert serve_all(hands["q"]) == 16
    refused = producer.refusals(producer.prepare(range(16), notify="q"))
    assert (refused, rig.figures().waiting, hands["q"].pull()) == ({}, 40, [])
    for _ in range(8):
        for hand in hands.values():
            free_garbage(rig)
            forward(hand.queue)
            look_again(rig, hand)
            serve_all(hand, b"\x00")
    assert len(producer.answered()) == 56
    for name in hands:
        rig.assert_drained(name)


def test_1000_tenants_with_held_notices_cost_nothing_until_there_is_room(
    rig, inside, producer, forward
):
    q, b, n = Hand(rig.url), Hand(rig.url, queue="b"), full_queue(rig, "n")
    producer.send_apart(range(1000), lambda tenant: {"tenant": tenant, "notify": "n"})
    while q.serve(1000):
        pass
    producer.send(["chain"], then=["b"])
    q.serve()
    with inside.measure_work() as work:
        forward("q")
    assert (b.serve(), rig.figures().held) == (["chain"], 1000)
    assert work.commands < 1000

    n.leave()
    Hand(rig.url, queue="n")
    forward("q")
    assert (rig.figures("n").waiting, rig.figures().held) == (1001, 0)
