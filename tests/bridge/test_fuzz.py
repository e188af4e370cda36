"""Arbitrary Celery messages and commands, through the bridge's reader and through a real worker."""

import base64
import itertools
import json
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitney.bridge.messages import Rules, read_message, read_request
from jitney.broker.celery import tasks as celery_tasks
from jitney.broker.celery.lists import Taken
from jitney.broker.keys import Keys
from jitney.broker.redis.round_trip import encode_commands
from support.celery_rig import await_listening, message, send
from support.waiting import until

SECRET = "hunter2"
VALUES = [None, True, 0, -1, 1.5, 2**70, float("nan"), "", "x", "\ud800", "\0", "x" * 20_000]
VALUES += [[], {}, ["x"], [{}], {"x": 1}, "DEEP300", "DEEP900", "DEEP975", "DEEP5000"]
VALUES += ["9999-12-31T23:59:59-23:59", "0001-01-01T00:00+23:59"]
VALUES += [{"__type__": "bytes", "__value__": "x"}, {"__type__": "decimal", "__value__": "sNaN"}]
ODD = st.sampled_from(VALUES)
MARKS = st.sampled_from(["datetime", "date", "uuid", "decimal", "base64", "unknown", []])
INPUTS = ODD | st.just(SECRET) | MARKS.map(lambda mark: {"__type__": mark, "__value__": SECRET})


def spoiled(good, names):
    """The good table, with up to two of those names set to odd values."""
    changes = st.dictionaries(st.sampled_from(names.split()), ODD, max_size=2)
    return st.builds(dict.__or__, good, changes)


OPTIONS = spoiled(
    st.just({"queue": "links"}), "queue task_id priority countdown expires link chord group_id"
)
SIGNATURES = spoiled(
    st.fixed_dictionaries({"task": st.just("t"), "options": OPTIONS}),
    "task args kwargs options subtask_type immutable chord_size",
) | st.sampled_from(["chain", "group", "chord"]).map(lambda kind: {"subtask_type": kind})
LINKS = dict.fromkeys(("callbacks", "errbacks", "chain"), st.lists(SIGNATURES, max_size=2))
CANVASES = st.fixed_dictionaries({}, optional=LINKS | {"chord": SIGNATURES})
BODIES = st.one_of(
    st.tuples(st.just(["x"]), st.just({}), CANVASES),
    st.tuples(st.lists(INPUTS, max_size=2), st.just({}), spoiled(CANVASES, "chain chord group")),
    spoiled(st.just({"args": ["x"]}), "id args kwargs taskset callbacks chord eta task"),
    ODD,
)
HEADERS = spoiled(
    st.sampled_from([{}, {"group": "g", "group_index": 0}]),
    "id task shadow argsrepr group group_index root_id parent_id ignore_result eta expires "
    "stamps stamped_headers timelimit call address "
    "compression jitney_size jitney_tenant jitney_codec jitney_reply_to jitney_stream jitney_x",
)
ENVELOPES = st.sampled_from([0, 0, 0, 1]).flatmap(
    lambda odd: spoiled(st.just({}), "body content-type headers properties") if odd else st.just({})
)
_ids = itertools.count()


def dumps(value):
    text = json.dumps(value)
    for depth in (300, 900, 975, 5000):
        text = text.replace(f'"DEEP{depth}"', "[" * depth + "]" * depth)
    return text.encode()


@st.composite
def messages(draw):
    body, headers = dumps(draw(BODIES)), {"id": f"id-{next(_ids)}"}
    if draw(st.booleans()):
        body, headers["compression"] = zlib.compress(body), "application/x-gzip"
    whole = dumps(json.loads(message(body, **headers | draw(HEADERS))) | draw(ENVELOPES))
    return whole[: draw(st.sampled_from([None] * 9 + [30]))]


def with_one_odd_part(value):
    """Each way to put one odd value in the place of the value, or of any part of it."""
    yield from VALUES
    if isinstance(value, dict):
        for name, part in value.items():
            yield from (value | {name: odd} for odd in with_one_odd_part(part))
    elif isinstance(value, list):
        for at, part in enumerate(value):
            yield from ([*value[:at], odd, *value[at + 1 :]] for odd in with_one_odd_part(part))


def nearly_good_canvases():
    options = {"queue": "links", "task_id": "next"}
    link = {"task": "t", "args": [], "kwargs": {}, "options": options, "chord_size": 1}
    lineage = {"group": "g", "group_index": 0, "root_id": "r", "parent_id": "p"}
    for canvas in ({"chord": link} | lineage, {"callbacks": [link]}, {"errbacks": [link]}):
        for odd in with_one_odd_part(canvas):
            fails = {"jitney_size": "x"} if "errbacks" in canvas else {}
            yield message(dumps([["x"], {}, odd]), id=f"id-{next(_ids)}", **fails)


@pytest.fixture(scope="module")
def app(shared_rig):
    shared_rig.bridged("q=support.handlers:echo", max_input_bytes=100_000)
    app = shared_rig.producer()
    await_listening(app, "w0")
    return app


@settings(max_examples=200)
@given(messages() | st.binary(max_size=20))
def test_any_message_gives_a_task_or_a_brief_fault_that_quotes_no_input(raw):
    task = read_message(Taken(0, raw), Rules(100_000)).task
    assert len(task.fault) <= 500
    assert SECRET not in task.fault

    def call(admit):
        assert list(encode_commands([admit.command]))
        return 0, [b"taken"]

    celery_tasks.admit(Keys("q"), [task], call)
    read_request(task.envelope)


def test_no_message_stops_a_worker_or_holds_up_its_queue(shared_rig, app):
    rig, worker = shared_rig, shared_rig.workers[0]

    @settings(max_examples=60)
    @given(messages())
    def push(raw):
        rig.redis.lpush("q", raw)

    def is_through():
        assert worker.process.poll() is None, worker.events("internal_error")
        return rig.is_idle() and not rig.figures().held

    push()
    rig.redis.lpush("q", *nearly_good_canvases())
    until(is_through)
    assert send(app, "after").get(60) == "after"
    assert SECRET not in worker.output
    assert max(map(len, worker.output.splitlines())) < 1000
    for key in rig.redis.keys("celery-task-meta-*"):
        meta = (
            json.loads(rig.redis.get(key)) if b"FAILURE" in rig.redis.getrange(key, 0, 30) else {}
        )
        assert len(str(meta.get("result"))) < 2500


def test_no_command_stops_a_worker(shared_rig, app):
    methods = st.sampled_from(
        ["ping", "revoke", "revoke_by_stamped_headers", "active", "cancel_consumer", "pool_shrink"]
    )
    arguments = spoiled(st.just({}), "task_id headers terminate safe queue n")
    good = st.fixed_dictionaries({"method": methods, "arguments": arguments})
    bodies = spoiled(good, "method arguments destination pattern matcher reply_to ticket") | ODD

    @settings(max_examples=120)
    @given(bodies, spoiled(st.just({}), "clock compression"), ENVELOPES)
    def publish(body, headers, changes):
        properties = {"body_encoding": "base64", "delivery_tag": "1", "delivery_info": {}}
        envelope = {"body": base64.b64encode(dumps(body)).decode(), "headers": headers}
        envelope |= {"content-type": "application/json", "properties": properties}
        shared_rig.redis.publish("/0.celery.pidbox", dumps(envelope | changes))

    assert shared_rig.redis.pubsub_numpat()
    publish()
    until(lambda: shared_rig.workers[0].process.poll() or app.control.ping(limit=1))
    assert shared_rig.workers[0].process.poll() is None, shared_rig.workers[0].output[-3000:]
    (answer,) = app.control.pool_grow(65, reply=True, limit=1, timeout=60)
    assert "from 1 to 64" in answer["jitney@w0"]["error"]
