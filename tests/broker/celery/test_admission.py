"""The calls with which the bridge admits Celery's messages, and takes their results out."""

import json

import pytest

from jitney.base.records import Ending
from jitney.base.values import codec
from jitney.broker.celery import results
from jitney.broker.celery import tasks as celery_tasks
from jitney.broker.consumer import steps
from support.celery_hand import CeleryHand
from support.celery_layout import CeleryInside
from support.celery_rig import message
from support.hand import inputs


@pytest.fixture
def hand(rig):
    return CeleryHand(rig.url)


@pytest.fixture
def inside(rig):
    return CeleryInside(rig.redis)


def sent(value, task_id=None, **headers):
    return message([[value], {}, {}], id=task_id or value, **headers)


def ids(claim):
    return [reply.id.decode() for reply in claim.replies]


def test_a_refused_celery_id_that_is_sent_again_keeps_its_new_envelope(hand, inside):
    assert hand.admit(sent("id", root_id="first", jitney_priority="urgent")) == ["refused"]
    refusal = hand.claim()
    assert hand.admit(sent("id", root_id="second")) == ["taken"]
    hand.acknowledge(refusal)
    hand.serve()
    assert [json.loads(reply.envelope)["root_id"] for reply in hand.deliver()] == ["second"]
    inside.assert_at_rest()


def test_each_sending_under_one_id_runs_and_is_answered(hand):
    assert hand.admit(*(sent("same", root_id=root) for root in "ab")) == ["taken"] * 2
    assert hand.serve() == ["same"] * 2
    assert [json.loads(reply.envelope)["root_id"] for reply in hand.deliver()] == ["a", "b"]


def test_a_page_that_comes_again_is_known_whatever_has_become_of_it(hand):
    hand.connection.call(celery_tasks.remember_revoked(hand.consumer.keys, [b"revoked"]))
    page = [sent("taken over", "id"), sent("takes over", "id"), sent("brief", jitney_result_ttl=0)]
    page += [sent("refused", jitney_size="x"), sent("revoked"), "not a message"]
    assert hand.admit(*page) == ["taken"] * 3 + ["refused", "taken", "refused"]
    assert hand.admit(*page) == ["known"] * 6
    assert hand.serve() == ["taken over", "takes over", "brief"]
    assert len(hand.deliver()) == 5
    assert hand.admit(*page) == ["known"] * 6
    assert not hand.pull()
    assert not hand.deliver()


def test_a_message_that_is_twice_in_one_page_is_one_task(hand):
    assert hand.admit(sent("a"), sent("b"), sent("a")) == ["taken", "taken", "known"]
    assert hand.serve() == ["a", "b"]


def test_a_message_is_known_for_as_long_as_its_task_is(hand, inside):
    hand.admit(sent("a"))
    inside.forget_last_messages()
    assert hand.admit(sent("a"), sent("b")) == ["known", "taken"]
    assert hand.serve() == ["a", "b"]


def test_a_message_that_found_no_room_is_admitted_when_it_comes_again(rig):
    hand = CeleryHand(rig.url, max_queue_size=1, max_tenant_share=1)
    assert hand.admit(sent("a"), sent("b")) == ["taken", "full"]
    assert hand.serve() == ["a"]
    assert hand.admit(sent("a"), sent("b")) == ["known", "taken"]
    assert hand.serve() == ["b"]


def test_a_message_cannot_take_the_id_of_a_task_from_another_door(rig, hand):
    native = rig.queue().submit("native", id="mine")
    assert hand.admit(sent("other", "mine")) == ["refused"]
    assert [reply.fields["code"] for reply in hand.deliver()] == ["id_conflict"]
    assert hand.serve() == ["native"]
    assert native.result(60) == "native"


def test_verdicts_are_in_the_order_of_the_messages(hand):
    page = [
        sent("a", jitney_tenant="a"),
        sent("b", jitney_size=10**6),
        sent("c", jitney_tenant="a"),
    ]
    page += [sent(str(n), jitney_batch_key=n + 1) for n in range(70)]
    assert hand.admit(*page) == ["taken", "refused", "taken"] + ["taken"] * 70


def test_a_sweep_cancels_every_unstarted_task_of_an_id(hand):
    hand.admit(sent("running", "id"))
    hand.start(running := hand.pull())
    hand.admit(sent("waiting", "id"), sent("spared"), sent("delayed", "id", jitney_delay=1000))
    keys, call = hand.consumer.keys, hand.connection.call
    assert not call(celery_tasks.remember_revoked(keys, [b"unknown"]))
    assert call(celery_tasks.remember_revoked(keys, [b"id"]))
    celery_tasks.sweep(keys, call, False, [b"id"])
    assert [reply.fields["status"] for reply in hand.deliver()] == ["cancelled"] * 2
    assert inputs(hand.pull()) == ["spared"]
    assert hand.finish(running) == 0


def test_bridges_claim_pages_side_by_side(hand):
    hand.admit(*(sent(str(n)) for n in range(200)))
    hand.serve(200)
    first, second = hand.claim(), hand.claim()
    assert ids(first) + ids(second) == [str(n) for n in range(200)]
    assert not hand.claim()


def test_what_a_dead_bridge_has_not_acknowledged_goes_to_another(hand, inside):
    hand.admit(*map(sent, "abc"))
    hand.serve()
    assert hand.acknowledge(lost := hand.claim(), 0)
    inside.abandon_claims()
    assert ids(taken_over := hand.claim()) == ["b", "c"]
    assert not hand.acknowledge(lost, 1)  # So its first worker stops, if that was only slow.
    assert hand.acknowledge(taken_over, 0)


def test_a_result_that_is_put_off_comes_again_alone_and_whole(rig, hand, inside):
    hand.admit(*(sent(name, root_id=name) for name in "abc"))
    hand.serve()
    claim = hand.claim()
    for _ in range(2):  # The call is safe to repeat.
        hand.acknowledge(claim, 1, puts_off=True)
    hand.acknowledge(claim)
    assert (hand.claim(), rig.figures().held) == (None, 1)
    inside.abandon_claims()
    (again,) = hand.deliver()
    assert again._replace(serial=0) == claim.replies[1]._replace(serial=0)
    assert codec.decode(again.output) == "b"
    inside.assert_at_rest()


def test_a_result_ends_the_wait_of_a_bridge(hand):
    wait = results.wait(hand.consumer.keys)
    hand.admit(sent("a"))
    tasks = hand.pull()
    assert not hand.connection.call(wait)
    report = hand.consumer.report(steps.finish([Ending(task, task.input) for task in tasks]))
    assert hand.run([*report, wait])[-1]


def test_a_claim_that_is_repeated_after_a_lost_reply_loses_no_result(hand, inside):
    hand.admit(*(sent(str(n)) for n in range(200)))
    hand.serve(200)
    _, repeated = hand.run([results.claim(hand.consumer.keys, 1000)] * 2)
    delivered = ids(repeated) if repeated else []
    if repeated:
        hand.acknowledge(repeated)
    inside.abandon_claims()
    delivered += [reply.id.decode() for reply in hand.deliver()]
    assert sorted(map(int, delivered)) == list(range(200))
