"""A queue's rates. The samples are moved back in time, so no test waits for a second to pass."""

import math

import pytest

from support.hand import Hand
from support.hand_clients import in_both_ways


def pass_a_second(inside, hand):
    inside.pass_a_second_for_figures()
    hand.beat()


def about(rate):
    return pytest.approx(rate, rel=0.2)


@pytest.fixture
def draining(rig, inside, producer):
    """The worker of a queue that has a backlog, and has served twice what arrived each second."""
    hand = Hand(rig.url)
    producer.send([0] * 1000)
    for _ in range(8):
        producer.send([0] * 32)
        assert len(hand.serve(32) + hand.serve(32)) == 64
        pass_a_second(inside, hand)
    return hand


@in_both_ways
def test_the_rates_and_the_time_to_drain_follow_the_load(rig, draining):
    figures = rig.figures()
    assert (figures.arrivals_per_s, figures.done_per_s) == (about(32), about(64))
    assert figures.drain_s == pytest.approx(figures.waiting / 32, rel=0.5)


@in_both_ways
def test_a_queue_never_drains_if_it_is_paused_or_as_much_arrives_as_is_done(rig, draining):
    figures = rig.figures()
    assert figures._replace(arrivals_per_s=figures.done_per_s).drain_s == math.inf
    assert figures._replace(paused=True).drain_s == math.inf


@in_both_ways
def test_the_rates_fall_to_zero_once_nothing_moves(rig, inside, draining):
    for _ in range(12):
        pass_a_second(inside, draining)
    figures = rig.figures()
    assert (figures.arrivals_per_s, figures.done_per_s, figures.drain_s) == (0, 0, math.inf)


def test_a_batch_that_takes_seconds_gives_a_steady_rate(rig, inside):
    hand, rates = Hand(rig.url), []
    rig.queue().submit_many(range(300))
    for second in range(20):
        if second % 3 == 0:
            hand.serve(30)
        pass_a_second(inside, hand)
        rates.append(rig.figures().done_per_s)
    assert rates[8:] == [about(10)] * 12


def test_cancelled_tasks_are_neither_completions_nor_arrivals(rig, inside):
    hand, tasks = Hand(rig.url), rig.queue().submit_many(range(40))
    for _ in range(7):
        pass_a_second(inside, hand)
    for task in tasks:
        task.cancel()
        pass_a_second(inside, hand)
        assert (rig.figures().arrivals_per_s, rig.figures().done_per_s) == (0, 0)


def test_with_no_worker_nothing_is_done_and_arrivals_are_unknown(rig):
    rig.queue().submit(1)
    figures = rig.figures()
    assert (figures.arrivals_per_s, figures.done_per_s, figures.drain_s) == (None, 0, math.inf)
