"""A Redis that evicts keys loses tasks. The queue must go on without them."""

import math

from support.hand import Hand


def test_tasks_whose_inputs_are_lost_fail_and_later_ones_are_served(rig, inside, producer):
    hand = Hand(rig.url)
    ids = producer.send(range(100))
    hand.hand_back(hand.pull(10))
    inside.lose_inputs()
    ids += producer.send(["later"])
    assert hand.serve() == ["later"]
    assert producer.outcomes(ids) == ["error"] * 100 + ["later"]
    rig.assert_drained()


def test_a_worker_that_redis_has_forgotten_keeps_its_tasks(rig, inside, producer):
    hand = Hand(rig.url)
    producer.send(range(100))
    hand.start(held := hand.pull(10))
    inside.lose_workers()
    assert (hand.lost_among(held), hand.finish(held)) == ([], 0)
    assert hand.serve(100) == [*range(10, 100)]
    rig.assert_drained()


def test_pinned_tasks_whose_records_are_lost_do_not_keep_upkeep_busy(rig, inside, producer):
    hand = Hand(rig.url, instances=["w/0"])
    producer.send(range(3), instance="w/0")
    inside.lose_records()
    hand.instances = {}
    hand.beat()
    assert 0 < max(hand.upkeep_once() for _ in range(3)) < math.inf
