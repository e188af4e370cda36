"""What the bridge holds, and what each of its scripts moves, is bounded."""

import json
import weakref
import zlib
from functools import partial
from types import SimpleNamespace

from jitney.base.values import codec
from jitney.bridge import delivery
from jitney.bridge.app_profile import AppProfile
from jitney.bridge.flower.events import Events
from jitney.bridge.messages import Rules, read_message
from jitney.bridge.servers import Servers
from jitney.bridge.watch import Watch
from jitney.broker.celery.lists import Taken
from jitney.config import QueueSettings, Settings
from support.celery_hand import CeleryHand
from support.celery_rig import message, own_rig
from support.layout import PAGE_BYTES
from support.waiting import until

THIRD = PAGE_BYTES // 3 + 1000
rig = own_rig


def admit(hand, count, **headers):
    return hand.admit(*(message([[1], {}, {}], id=str(n), **headers) for n in range(count)))


def test_a_page_of_results_ends_at_large_outputs(rig):
    hand = CeleryHand(rig.url)
    admit(hand, 12)
    for number, task in enumerate(hand.pull()):
        hand.finish([task], b"1" * (THIRD if number >= 3 else 1))
    assert [len(hand.claim().replies) for _ in range(3)] == [6, 3, 3]


def test_a_page_of_results_ends_at_large_envelopes(rig):
    hand = CeleryHand(rig.url)
    admit(hand, 5, root_id="x" * THIRD)
    while hand.serve():
        pass
    assert [len(hand.claim().replies) for _ in range(2)] == [3, 2]


def test_small_messages_that_unpack_to_much_are_admitted_and_delivered_in_pages(rig):
    link = {"task": "next", "args": ["x" * THIRD], "options": {"queue": "links"}}
    body = zlib.compress(json.dumps([[1], {}, {"callbacks": [link]}]).encode())
    packed = {"compression": "application/x-gzip"}
    rig.redis.lpush("q", *(message(body, id=f"t{n}", **packed) for n in range(7)))
    with rig.inside().measure_admissions() as sizes:
        rig.bridged("q=support.handlers:echo")
        until(lambda: rig.redis.llen("links") == 7)
        rig.assert_delivered()
    assert max(sizes) == 3


def test_a_stopping_worker_delivers_results_that_each_fill_a_page(rig, monkeypatch):
    monkeypatch.setattr(delivery, "_LAST_PAGES", 1)
    monkeypatch.setattr(delivery, "_LAST_S", 60)
    hand = CeleryHand(rig.url)
    admit(hand, 4)
    for task in hand.pull():
        hand.finish([task], codec.encode("x" * PAGE_BYTES))
    settings, delivered = Settings(redis_url=rig.url), []
    config = SimpleNamespace(settings=settings, queues={"q": QueueSettings()})
    servers = Servers(settings, AppProfile())
    watch = Watch("delivery", servers.own["q"], 1)
    delivery.Delivery("q", config, servers, watch, "w", delivered.extend).finish()
    assert len(delivered) == len(rig.redis.keys("celery-task-meta-*")) == 4


def test_large_inputs_and_outputs_pass_through_a_chain(rig):
    rig.bridged("q=support.handlers:echo")
    app, texts = rig.producer(), [letter * 3 * PAGE_BYTES for letter in "abc"]
    step = partial(app.signature, "echo", queue="q")
    results = [(step((text,)) | step() | step()).delay() for text in texts]
    assert [result.get(60) == text for result, text in zip(results, texts, strict=True)] == [
        True
    ] * 3
    rig.assert_delivered()


def test_a_body_that_is_far_too_large_is_refused_undecoded():
    raw = message(b"[" * (2**24 + 2000), id="big").encode()
    assert "max_input_bytes is 1000" in read_message(Taken(0, raw), Rules(1000)).task.fault


def test_events_that_cannot_be_sent_keep_few_payloads_alive():
    events, alive = Events(Servers(Settings(), AppProfile()).app, "unstarted"), weakref.WeakSet()
    for _ in range(100):
        alive.add(note := lambda: [])
        events.later(note, 2**24)
    assert len(alive) == 4
