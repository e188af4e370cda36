"""A bridge with many idle queues: what they cost, and that each is still served."""

import psutil
import pytest

from jitney.bridge.watch import MAX_WAITING
from jitney.broker.celery.lists import Lists
from support.celery_rig import CeleryRig, message, send
from support.waiting import until

QUEUES = [f"q{number}" for number in range(100)]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    rig = CeleryRig(tmp_path_factory.mktemp("rig"))
    handlers = [f"{queue}=support.handlers:echo" for queue in QUEUES]
    worker = rig.bridged(*handlers, max_loaded=1, wait=False)
    worker.await_serving(len(QUEUES))
    until(lambda: worker.events("celery_ready"))
    yield rig
    assert worker.stop() == 0
    rig.close()


def blocked_clients(rig):
    return rig.redis.info("clients")["blocked_clients"]


@pytest.mark.parametrize(("queue", "priority"), [("q7", 0), ("q70", 9)])
def test_a_queue_that_sleeps_takes_a_message_and_delivers_its_result(rig, queue, priority):
    app = rig.producer()
    for text in "ab":
        assert send(app, text, queue, priority=priority).get(60) == text


def test_a_queue_that_sleeps_is_served_after_all_connections_were_cut(rig):
    rig.redis.client_kill_filter(_type="normal")
    assert send(rig.producer(), "x", "q8").get(60) == "x"


def test_a_queue_that_sleeps_takes_over_the_messages_of_a_dead_bridge(rig):
    *_, moving = Lists("q9").keys
    rig.redis.rpush(moving, "0" + message([["x"], {}, {}], id="left"))
    assert rig.producer().AsyncResult("left").get(60) == "x"


def test_connections_do_not_grow_with_queues_though_all_have_messages(rig):
    app = rig.producer()
    for queue in QUEUES[10:]:
        rig.admin(queue).pause(True)
        send(app, "x", queue, ignore_result=True)
    until(lambda: all(rig.inside(queue).undelivered() for queue in QUEUES[10:]))
    assert app.control.revoke("any", reply=True, limit=1, timeout=60)
    assert blocked_clients(rig) <= 2 * MAX_WAITING + 3
    # Four pools, two reads of signals, and a few for commands and events.
    assert len(psutil.Process(rig.workers[0].process.pid).net_connections()) <= 4 * 16 + 2 + 12
