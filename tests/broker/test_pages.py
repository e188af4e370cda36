"""A script does about a page of work, however its entries are split and its tasks end."""

import time

import pytest

from jitney.broker.consumer import steps
from support.hand import Hand, inputs
from support.layout import MAX_TASKS_PER_ENTRY

ENTRIES = 40
COUNT = ENTRIES * MAX_TASKS_PER_ENTRY
MAX_SPLIT_ENTRIES = 16


@pytest.fixture
def hand(rig):
    return Hand(rig.url)


def pull_all(hand):
    return [task for tasks in iter(lambda: hand.pull(COUNT), []) for task in tasks]


@pytest.fixture
def retried(hand, producer):
    """The inputs of one task of each entry, which are due. Their mates are retried much later."""
    producer.send(range(COUNT))
    held = pull_all(hand)
    hand.retry_later([task for task in held if task.offset != 1], 1000)
    due = [task for task in held if task.offset == 1]
    hand.retry_later(due, 0.001)
    time.sleep(0.002)
    return inputs(due)


def test_upkeep_ends_the_delays_of_a_few_split_entries_at_a_time(hand, retried):
    assert hand.upkeep_once() == 0
    assert inputs(pull_all(hand)) == retried[:MAX_SPLIT_ENTRIES]
    hand.upkeep()
    assert inputs(pull_all(hand)) == retried[MAX_SPLIT_ENTRIES:]


def test_a_pull_takes_from_a_few_split_entries_at_a_time(hand, retried):
    hand.upkeep()
    (pulled,) = hand.run(hand.pull_calls(room=COUNT))
    assert (len(pulled.tasks), pulled.stopped) == (MAX_SPLIT_ENTRIES, "capped")


def test_a_report_names_a_few_split_entries_in_each_call(hand, retried):
    hand.upkeep()
    assert len(list(hand.consumer.report(steps.start(pull_all(hand))))) == 3


def test_upkeep_expires_a_page_of_tasks_at_a_time(rig, hand, producer):
    producer.send(range(COUNT), ttl=0, reply_to="me")
    assert hand.upkeep_once() == 0
    assert 0 < COUNT - rig.figures().waiting <= 2048
    hand.upkeep()
    assert len(rig.results(COUNT, "me")) == COUNT
