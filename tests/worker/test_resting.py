"""A worker with many idle queues: what they cost, and that each is still served."""

import pytest

from jitney.broker.redis.async_connection import MAX_CONNECTIONS
from support.hand import Hand
from support.waiting import until

QUEUES = [f"q{number}" for number in range(200)]
LEASE_S = 4


def calls(rig, name):
    return rig.redis.info("commandstats").get(f"cmdstat_{name}", {"calls": 0})["calls"]


def scripts_for_each_renewal(rig):
    """Over the time in which one queue's lease is renewed three times, for each queue."""

    def await_renewal():
        before = rig.inside(QUEUES[-1]).lease_ends()
        until(lambda: rig.inside(QUEUES[-1]).lease_ends() != before)

    await_renewal()
    before = calls(rig, "evalsha")
    for _ in range(3):
        await_renewal()
    return (calls(rig, "evalsha") - before) / 3 / len(QUEUES)


@pytest.fixture
def worker(rig):
    handlers = [f"{queue}=support.handlers:Scripted" for queue in QUEUES]
    worker = rig.worker(*handlers, max_loaded=1, lease_s=LEASE_S, wait=False)
    worker.await_serving(len(QUEUES))
    # A heartbeat's round trip has five scripts, and a renewal is one.
    until(lambda: scripts_for_each_renewal(rig) < 2, what="the queues to rest")
    return worker


def live_workers(rig, queue):
    return [one.name for one in rig.figures(queue).workers.values()]


def test_idle_queues_share_connections_and_keep_their_leases(rig, worker):
    assert rig.redis.info("clients")["blocked_clients"] <= 2
    assert len(rig.redis.client_list()) <= MAX_CONNECTIONS + 3
    for queue in QUEUES[::40]:
        assert live_workers(rig, queue) == ["w0"]
    assert worker.stop() == 0
    assert not live_workers(rig, QUEUES[-1])


def test_a_queue_that_rests_loads_for_any_kind_of_task(rig, worker):
    delayed = rig.queue("q150").submit("delayed", delay=LEASE_S + 1)
    assert rig.queue("q151").submit("now").result(60) == "NOW"
    rig.xadd("q152", input='"plain"')
    assert rig.results(1, queue="q152")[0]["output"] == '"PLAIN"'
    assert delayed.result(60) == "DELAYED"


def test_queues_that_rest_return_to_a_redis_that_has_lost_its_data(rig, worker):
    rig.redis.flushall()
    until(lambda: all(live_workers(rig, queue) for queue in QUEUES[::40]))


def may_rest(hand):
    return hand.connection.call(hand.consumer.rest())


def test_a_renewal_lengthens_the_lease(rig):
    hand = Hand(rig.url)
    before = rig.inside().lease_ends()
    until(lambda: may_rest(hand))
    assert rig.inside().lease_ends()[0][1] > before[0][1]


def test_a_renewal_does_not_bring_back_a_worker_that_has_left(rig):
    hand = Hand(rig.url)
    hand.leave()
    assert (may_rest(hand), rig.inside().lease_ends()) == (False, [])


@pytest.mark.parametrize(
    "cause",
    [
        lambda rig: rig.queue().submit("x"),
        lambda rig: rig.queue().submit("x", delay=100),
        lambda rig: Hand(rig.url, "dying", lease_s=1),
    ],
    ids=["a task waits", "a delay ends soon", "another lease ends soon"],
)
def test_a_renewal_asks_for_a_heartbeat_if_there_is_work(rig, cause):
    hand = Hand(rig.url)
    cause(rig)
    assert not may_rest(hand)


def test_a_task_for_tomorrow_does_not_keep_a_queue_from_resting(rig):
    hand = Hand(rig.url)
    rig.queue().submit("x", delay=86_400)
    until(lambda: may_rest(hand))
