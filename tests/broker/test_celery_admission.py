"""The calls with which the bridge admits Celery's tasks, and collects their results."""

from jitney.broker.celery import tasks as celery_tasks
from jitney.broker.delivery.collector import Collector
from support.hand import Hand


def test_a_refused_celery_id_that_is_sent_again_keeps_its_new_request(rig, inside, producer):
    hand = Hand(rig.url)
    collector = Collector(hand.connection, producer.keys, "bridge", 1000, celery_tasks.REPLY)

    def send(request, options):
        task = celery_tasks.CeleryTask(request, "id", b"1", request.encode(), options)
        return producer.call(celery_tasks.admit(producer.keys, [task])).verdicts

    assert send("first", {"priority": "urgent"}) == ["refused"]
    refusal = producer.call(collector.collect())
    assert send("second", {}) == ["taken"]
    collector.acknowledge(refusal.stream, refusal.entry_ids, [b"id"])
    hand.serve()
    result = producer.call(collector.collect())
    assert [reply.request for reply in result.replies] == [b"second"]
    collector.acknowledge(result.stream, result.entry_ids, [b"id"])
    assert not inside.stored_for_celery_requests()
