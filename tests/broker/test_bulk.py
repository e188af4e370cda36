"""Tasks that are sent together. Each of them gets all that is promised to a lone task."""

import math
from collections import Counter

import pytest

from jitney.base.records import Failure
from support.hand import Hand, inputs
from support.hand_clients import in_both_ways
from support.rig import Counts
from support.waiting import until


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"max_batch_size": 1024}, {}),
        ({"max_batch_size": 100}, {}),
        ({"preferred_batch_sizes": [4, 8]}, {}),
        ({}, {"size": 8}),
        ({}, {"size": 17}),
        ({}, {"ttl": 100}),
        ({}, {"reply_to": "other"}),
        ({}, {"stream": True}),
        ({}, {"instance": "w/0"}),
    ],
    ids=str,
)
@in_both_ways
def test_each_is_served_in_order_whatever_the_options(rig, producer, settings, options):
    hand = Hand(rig.url, instances=["w/0"], **settings)
    ids = producer.send(range(128), **options)
    assert rig.counts() == Counts(waiting=128)
    tasks = hand.pull(10_000, pinned={"w/0": 10_000})
    assert (inputs(tasks), [task.id for task in tasks]) == ([*range(128)], ids)
    assert {task.size for task in tasks} == {options.get("size", 1)}
    hand.finish(tasks)
    assert (producer.outcomes(ids), producer.answered()) == ([*range(128)], sorted(ids))
    rig.assert_drained()


@pytest.mark.parametrize(
    ("settings", "size", "room"),
    [
        ({}, 1, 32),
        ({"max_batch_size": 100}, 1, 100),
        ({"preferred_batch_sizes": [4, 8]}, 1, 8),
        ({}, 8, 32),
    ],
    ids=str,
)
@in_both_ways
def test_a_pull_for_one_batch_leaves_the_rest_to_other_workers(rig, producer, settings, size, room):
    hand = Hand(rig.url, **settings)
    producer.send(range(128), size=size)
    assert hand.serve(room) == [*range(room // size)]


@in_both_ways
def test_each_has_the_options_that_they_were_sent_with(rig, producer):
    hand = Hand(rig.url, instances=["w/0"])
    ids = producer.send(range(3), ttl=100, instance="w/0", stream=True, reply_to="other")
    tasks = hand.pull(pinned={"w/0": 32})
    for task in tasks:
        assert task.deadline - task.admitted_at == pytest.approx(100)
        assert (task.instance, task.progress is not None) == ("w/0", True)
    hand.finish(tasks)
    assert [result["id"].encode() for result in rig.results(3, "other")] == ids


@in_both_ways
def test_an_input_over_the_limit_is_refused_alone(rig, producer):
    hand = Hand(rig.url, max_input_bytes=300_000)
    values = ["a", "b", "x" * 300_001, "c", "d", "y" * 200_000, "z" * 200_000]
    refused = producer.refusals(producer.prepare(values))
    assert list(refused) == [2]
    assert "max_input_bytes is 300000" in str(refused[2])
    assert hand.serve() == values[:2] + values[3:]


@in_both_ways
def test_each_is_counted_in_each_state(rig, producer):
    hand = Hand(rig.url, max_batch_size=8)
    ids = producer.send(range(20), tenant="t")
    tasks = hand.pull(8)
    assert rig.counts() == Counts(waiting=20, deferred=8)
    hand.start(tasks[:5])
    assert rig.counts() == Counts(waiting=15, running=5, deferred=3)
    hand.finish(tasks[1:3])
    assert rig.counts() == Counts(waiting=15, running=3, deferred=3)
    assert producer.outcomes(ids[:9]) == ["running", 1, 2, "running", "running"] + ["waiting"] * 4
    assert rig.waiting_by_tenant() == {b"t": 15}
    hand.finish([tasks[0], *tasks[3:]])
    assert hand.serve() == [*range(8, 20)]
    rig.assert_drained()


@in_both_ways
def test_each_counts_against_the_queues_size_and_its_tenants_share(rig, producer):
    hand = Hand(rig.url, max_queue_size=30, max_tenant_share=0.7)
    for tenant, room in (("a", 21), ("b", 9), ("c", 0)):
        refused = producer.refusals(producer.prepare(range(40), tenant=tenant))
        assert list(refused) == [*range(room, 40)]
        assert {error.code for error in refused.values()} == {"queue_full"}
    hand.start(hand.pull(4)[:4])
    assert len(producer.refusals(producer.prepare(range(40), tenant="c"))) == 36


@in_both_ways
def test_a_call_that_is_repeated_admits_each_once(rig, producer):
    hand = Hand(rig.url, max_queue_size=40)
    admission = producer.prepare(range(65))
    for _ in range(2):
        assert list(producer.refusals(admission)) == [*range(40, 65)]
    served = hand.serve(100)
    assert not producer.refusals(admission)
    assert served + hand.serve(100) == [*range(65)]
    assert producer.answered() == sorted(admission.ids)


@in_both_ways
def test_only_its_worker_ends_one_and_only_once(rig, producer):
    hand, other = Hand(rig.url), Hand(rig.url, "other")
    ids = producer.send(range(4))
    tasks = hand.pull()
    fenced = [other.finish(tasks), hand.finish(tasks[:2]), hand.finish(tasks[:2])]
    assert (fenced, producer.answered()) == ([4, 0, 2], ids[:2])


@in_both_ways
def test_one_fails_alone(rig, producer):
    hand = Hand(rig.url)
    ids = producer.send(range(4))
    tasks, failure = hand.pull(), Failure("error", "handler_error", "no")
    hand.end([(task, failure if task is tasks[1] else task.input) for task in tasks])
    assert producer.outcomes(ids) == [0, "error", 2, 3]
    rig.assert_drained()


def crash_the_second(hand, producer):
    """Send four tasks and four more, and run the first four. Returns their ids."""
    ids = producer.send(range(4), tenant="t")
    producer.send(range(4, 8), tenant="t")
    first, second, *rest = hand.pull(4)
    hand.crash(second)
    hand.finish([first, *rest])
    return ids


@in_both_ways
def test_one_is_retried_alone_and_before_later_tasks(rig, producer):
    hand = Hand(rig.url, max_attempts=2)
    ids = crash_the_second(hand, producer)
    (again,) = hand.pull(1)
    assert (again.id, again.attempts, again.alone, again.tenant) == (ids[1], 1, True, b"t")


@in_both_ways
def test_one_becomes_a_dead_letter_alone_and_is_revived_at_the_back(rig, producer):
    hand = Hand(rig.url, max_attempts=2)
    ids = crash_the_second(hand, producer)
    hand.crash(*hand.pull(1))
    assert producer.outcomes(ids) == [0, "error", 2, 3]
    (letter,) = rig.admin().dead_letters()
    rig.admin().dead.revive(letter)
    assert hand.serve() == [4, 5, 6, 7, 1]
    rig.assert_drained()


@in_both_ways
def test_those_that_are_handed_back_keep_their_places(rig, producer):
    hand, other = Hand(rig.url, max_batch_size=4), Hand(rig.url, "other", max_batch_size=4)
    producer.send(range(12))
    rig.queue().submit(12)
    held = hand.pull(8)
    hand.hand_back([*held[4:], held[3], held[1]])
    assert other.serve() == [1, 3, *range(4, 13)]
    assert hand.finish([held[0], held[2]]) == 0
    rig.assert_drained()


@in_both_ways
def test_those_that_a_dead_worker_had_not_ended_each_run_alone(rig, inside, producer):
    dead = Hand(rig.url, "dead")
    ids = producer.send(range(5))
    tasks = dead.pull()
    dead.start(tasks)
    dead.finish(tasks[:2])
    inside.expire_leases(dead)
    inside.end_grace_period()
    assert (rig.counts().waiting, rig.counts().running) == (3, 0)
    hand = Hand(rig.url)
    hand.upkeep()
    again = until(lambda: hand.pull(1000))
    assert [(task.id, task.alone) for task in again] == [(id_, True) for id_ in ids[2:]]
    assert (dead.finish(tasks[2:]), hand.finish(again)) == (3, 0)
    assert (producer.outcomes(ids), producer.answered()) == ([*range(5)], ids)
    rig.assert_drained()


@in_both_ways
def test_those_of_a_pull_that_was_lost_return_with_the_heartbeat(rig, producer):
    hand = Hand(rig.url)
    producer.send(range(5))
    hand.pull()
    hand.beat()
    assert hand.serve() == [*range(5)]


@pytest.mark.parametrize("is_held", [False, True])
@in_both_ways
def test_a_cancelled_one_never_reaches_a_worker_again_and_the_others_go_on(rig, producer, is_held):
    hand = Hand(rig.url)
    ids = producer.send(range(5))
    producer.send(range(5, 7))
    held = hand.pull(5) if is_held else []
    answers = producer.cancel_once([ids[1], ids[3], ids[1], ids[4] + b"99"])
    assert answers == ["cancelled"] * 3 + ["missing"]
    assert (hand.lost_among(held), rig.counts().waiting) == (held[1::2], 5)
    assert hand.finish(held[::2]) == 0
    assert inputs(held[::2]) + hand.serve() == [0, 2, 4, 5, 6]
    assert producer.outcomes(ids) == [0, "cancelled", 2, "cancelled", 4]
    assert producer.cancel(ids[:1]) == ["ended"]
    rig.assert_drained()


@in_both_ways
def test_every_heartbeat_tells_of_a_cancelled_one_and_its_neighbours_run_once(rig, producer):
    hand = Hand(rig.url)
    ids = producer.send(["a", "bb", "ccc", "dddd"])
    held = hand.pull()
    producer.cancel(ids[1:2])
    assert hand.pull() == [], "a pull whose reply is lost must not bring the others again"
    assert hand.lost_among(held) == hand.lost_among(held) == [held[1]]
    assert hand.finish(held) == 1
    assert (producer.outcomes(ids), producer.answered()) == (["a", "cancelled", "ccc", "dddd"], ids)
    rig.assert_drained()


@in_both_ways
def test_a_cancel_reaches_all_though_they_fill_several_pages(rig, producer):
    Hand(rig.url)
    ids = [one for _ in range(4) for one in producer.send(["x" * 130_000] * 8)]
    producer.cancel(ids)
    assert producer.outcomes(ids) == ["cancelled"] * 32
    rig.assert_drained()


@in_both_ways
def test_results_expire_by_result_ttl_from_their_end(rig, inside, producer):
    hand = Hand(rig.url)
    first, _ = producer.send(range(2), result_ttl=100)
    assert inside.task_expiry_s(first) == math.inf
    hand.serve()
    assert 0 < inside.task_expiry_s(first) <= 100


def test_freed_results_are_gone_and_cost_a_look_up_few_commands(rig, inside, producer):
    hand = Hand(rig.url)
    ids = producer.send(range(128), rows=True)
    hand.serve(1000)
    producer.free(ids[:32] + ids[64:96])
    with inside.measure_work() as work:
        outcomes = producer.outcomes(ids)
    assert outcomes == [None if number // 32 in (0, 2) else number for number in range(128)]
    assert work.commands < 3 * 128


def test_rows_and_single_tasks_get_equal_shares(rig, producer):
    hand = Hand(rig.url)
    producer.send(range(2048), rows=True, tenant="rows")
    rig.queue().submit_many(range(2000), tenant="tasks")
    shares = Counter()
    while shares.total() < 2000:
        tasks = hand.pull(32)
        hand.finish(tasks)
        shares.update(task.tenant for task in tasks)
        assert abs(shares[b"rows"] - shares[b"tasks"]) <= 32 + 8


def test_a_tenants_rows_and_tasks_leave_in_the_order_in_which_they_came(rig, producer):
    hand, queue = Hand(rig.url), rig.queue()
    for start in range(0, 40, 5):
        producer.send(range(start, start + 3), rows=True)
        queue.submit_many(range(start + 3, start + 5))
    assert hand.serve(100) == [*range(40)]


def test_sending_rows_and_tasks_in_turn_earns_a_tenant_nothing(rig, producer):
    hand, queue = Hand(rig.url), rig.queue()
    queue.submit_many(range(3000), tenant="steady")
    producer.send(["row"] * 32, rows=True, tenant="mixed")
    queue.submit("alone", tenant="mixed")
    shares = Counter()
    while shares.total() < 3000:
        tasks = hand.pull(4)
        hand.finish(tasks)
        shares.update(task.tenant for task in tasks)
        for kind in sorted({*inputs(task for task in tasks if task.tenant == b"mixed")}):
            producer.send([kind] * (32 if kind == "row" else 1), rows=True, tenant="mixed")
    assert abs(shares[b"mixed"] - shares[b"steady"]) <= 2 * 32
