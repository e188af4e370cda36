"""Tasks that share an entry keep their own times, memory and trace contexts."""

import asyncio

import pytest

from jitney import AsyncQueue
from support.hand import Hand, inputs
from support.waiting import until

LARGE = 10_000


def test_a_result_expires_from_its_own_tasks_end(rig, producer):
    hand = Hand(rig.url)
    early, late = ids = producer.send("ab", result_ttl=0.05)
    first, _ = hand.pull()
    hand.finish([first])
    until(lambda: producer.outcomes([early]) == [None] and not rig.inside().result_bytes())
    assert producer.outcomes(ids) == [None, "waiting"]
    assert producer.cancel([late]) == ["cancelled"]


def test_a_later_result_outlasts_an_earlier_one_of_its_entry(rig, inside, producer):
    hand = Hand(rig.url)
    early, late = producer.send("ab", result_ttl=100)
    first, second = hand.pull()
    hand.finish([first])
    until(lambda: inside.task_expiry_s(early) < 99.9)
    hand.finish([second])
    assert inside.task_expiry_s(late) - inside.task_expiry_s(early) > 0.05
    inside.assert_consistent()


@pytest.mark.parametrize("freed", [0, 1, 2])
def test_a_result_is_freed_alone(rig, inside, producer, freed):
    values = [letter * LARGE for letter in "abc"]
    ids = producer.send(values)
    Hand(rig.url).serve()
    assert rig.queue().task(ids[freed].decode()).forget()
    values[freed] = None
    assert (producer.outcomes(ids), inside.result_bytes() // LARGE) == (values, 2)
    inside.assert_consistent()


def test_a_task_that_is_retried_later_does_not_keep_its_mates_inputs(rig, inside, producer):
    hand, values = Hand(rig.url), [letter * LARGE for letter in "abcd"]
    producer.send(values)
    first, second, *rest = hand.pull()
    hand.retry_later([second], 0.001)
    hand.finish([first, *rest])
    assert inside.input_bytes() // LARGE == 1
    assert until(lambda: hand.upkeep() or hand.serve()) == values[1:2]
    rig.assert_drained()


def submit_at_once(rig, traceparents, **options):
    """Redis answers no submit before all have been made."""

    async def submit():
        async with AsyncQueue("q", rig.url) as queue:
            rig.redis.client_pause(60_000, all=False)
            submits = asyncio.gather(
                *(queue.submit(one, traceparent=one, **options) for one in traceparents)
            )
            await asyncio.sleep(0)
            rig.redis.client_unpause()
            await submits

    asyncio.run(submit())


def test_overlapping_submits_share_an_entry_and_keep_their_trace_contexts(rig, inside, forward):
    q, b, c, n = (Hand(rig.url, queue=name) for name in "qbcn")
    traceparents = [f"00-{number:032x}-{number:016x}-01" for number in range(1, 21)] + [""]
    submit_at_once(rig, traceparents, then=["b", "c"], notify="n")
    assert inside.entries() <= 2
    for hand in (q, b, c):
        held = hand.pull()
        assert [task.traceparent for task in held] == inputs(held)
        for part in (held[7:], held[:7]):
            hand.finish(part)
            forward(hand.queue)
    forward("q")
    notices = n.pull()
    assert [task.traceparent for task in notices] == [one["output"] for one in inputs(notices)]
    assert sorted(task.traceparent for task in notices) == sorted(traceparents)
