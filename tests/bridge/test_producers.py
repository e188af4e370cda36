"""Stock Celery producers, served by one jitney worker."""

import json
import math
import pickle
import time
import uuid
import zlib
from contextlib import closing
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import msgspec
import pytest
from celery import chain
from celery.exceptions import TaskRevokedError

from jitney import TaskFailed, TaskRejected
from jitney.base.values import codec
from jitney.broker import producer
from jitney.broker.keys import Keys
from jitney.broker.redis.connection import Connection
from support.celery_rig import await_listening, message, reserved, send
from support.celery_tasks import TOKYO
from support.rig import SCRIPTED
from support.waiting import until

HANDLERS = SCRIPTED, "echo=support.handlers:echo", "odd=support.celery_tasks:odd"


@pytest.fixture(scope="module")
def app(shared_rig):
    shared_rig.bridged(*HANDLERS, max_input_bytes=100_000, max_attempts=1)
    app = shared_rig.producer()
    await_listening(app, "w0")
    return app


def test_celery_tasks_share_a_batch_with_those_of_other_doors(rig, app):
    queue = rig.queue()
    rig.block(queue, "share")
    native, results = queue.submit("native"), [send(app, f"mate {n}") for n in range(5)]
    until(lambda: len(reserved(app)) == 6)
    assert (rig.admitted(), rig.figures().deferred) == (5, 6)
    rig.open("share")
    assert [result.get(60) for result in results] == [f"MATE {n}" for n in range(5)]
    assert native.result(60) == "NATIVE"
    assert rig.journal()[-1] == ["native", *(f"mate {n}" for n in range(5))]


def test_a_result_lasts_celerys_day(rig, app):
    (result := send(app, "kept")).get(60)
    assert 86_000 < rig.redis.ttl(f"celery-task-meta-{result.id}") <= 86_400


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ({"args": [[1]]}, [1]),
        ({"args": [1, "two"]}, [1, "two"]),
        ({"kwargs": {"a": 1}}, {"a": 1}),
        ({"args": [1], "kwargs": {"a": 1}}, {"args": [1], "kwargs": {"a": 1}}),
        ({"args": [uuid.UUID(int=1), Decimal("1.10")]}, [str(uuid.UUID(int=1)), "1.10"]),
        ({}, None),
        ({"args": [b"\x00\xff", math.inf]}, [b"\x00\xff", math.inf]),
        ({"args": [datetime(2020, 1, 2, tzinfo=UTC)]}, datetime(2020, 1, 2, tzinfo=UTC)),
        ({"args": ["é" * 999], "compression": "gzip"}, "é" * 999),
        ({"args": ["x"], "compression": "bzip2"}, "x"),
        ({"args": ["x"], "compression": "lzma"}, "x"),
        ({"args": ["x"], "headers": {"jitney_stream": True, "jitney_codec": "json"}}, "x"),
    ],
    ids=range(12),
)
def test_arguments_become_the_input(rig, app, call, expected):
    assert app.send_task("t", queue="echo", **call).get(60) == expected


def test_headers_send_a_task_through_a_chain_and_tell_of_its_end(rig, app):
    headers = {"jitney_then": ["echo", "q"], "jitney_notify": "echo"}
    assert app.send_task("t", ["stage:x"], queue="q", headers=headers).get(60) == "stage:x++"
    until(lambda: rig.inside("echo").notices_from("q"))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ([["x"], None, None], "x"),
        ([["x"], [], []], "x"),
        ([None, {"a": 1}, {}], {"a": 1}),
        ({"args": ["x"], "kwargs": None}, "x"),
    ],
    ids=range(4),
)
def test_other_languages_send_an_empty_part_in_their_own_ways(rig, app, body, expected):
    task_id = str(uuid.uuid4())
    rig.redis.lpush("echo", message(body, id=task_id))
    assert app.AsyncResult(task_id).get(60) == expected


def test_a_chain_step_with_a_keyword(rig, app):
    steps = app.signature("t", ["a"], queue="q"), app.signature("t", (), {"b": 1}, queue="echo")
    assert chain(*steps).delay().get(60) == {"args": ["A"], "kwargs": {"b": 1}}


def test_times_inside_an_object_are_kept_but_not_for_a_public_reply_stream(rig, app):
    booking = send(app, "booking", "odd").get(60)
    assert repr(booking) == repr({"at": TOKYO, "on": TOKYO.date()})
    send(app, "booking", "odd", headers={"jitney_reply_to": "audit"}).get(60)
    output = rig.results(1, "audit", "odd")[0]["output"].encode(errors="surrogateescape")
    assert msgspec.msgpack.decode(output) == {"at": TOKYO, "on": "2024-05-01"}


def test_each_task_of_a_batch_gets_its_own_times(rig, app):
    days = [{"on": TOKYO.date() + timedelta(number)} for number in range(8)]
    values = [*days, "no time at all"]
    # With no worker yet, the messages wait in Celery's list, and are then admitted in one step.
    results = [send(app, value, "dates") for value in values]
    with closing(rig.bridged("dates=support.handlers:echo", name="dates")):
        assert [result.get(60) for result in results] == values
        rig.assert_delivered("dates")


def test_an_exception_that_celery_could_not_rebuild_still_reaches_the_caller(rig, app):
    def error_of(kind):
        return send(app, kind, "odd").get(60, propagate=False)

    assert repr(error_of("json")) == "ValueError('bad: line 1 column 1 (char 0)')"
    assert type(error_of("lookalike")).__name__ == "SoldOut"
    assert [len(arg) for arg in error_of("long").args] == [16_000, 16_000]
    assert isinstance(error_of("quit"), Exception)


def test_protocol_1(rig):
    old = rig.producer(task_protocol=1)
    steps = old.signature("t", ["a"], queue="q"), old.signature("t", queue="echo")
    assert chain(*steps).delay().get(60) == "A"


def test_outputs_that_json_lacks(rig, app):
    assert send(app, "array", "odd").get(60) == {"vector": [0, 0.5, 1]}
    assert send(app, "bytes", "odd").get(60) == b"\x00\xff"
    with pytest.raises(TaskFailed, match="cannot be sent as Celery's JSON"):
        send(app, "key", "odd").get(60)


def test_an_output_that_looks_like_one_of_celerys_types_fails_alone(rig, app):
    with pytest.raises(TaskFailed, match="__type__ and __value__"):
        send(app, "marked", "odd").get(60)


def test_failures_raise_in_the_caller(rig, app):
    failed = send(app, "raise:secret")
    with pytest.raises(ValueError, match="cannot serve raise:secret"):
        failed.get(60)
    assert "in obey" in failed.traceback
    assert "secret" not in rig.workers[0].output
    for kind, name in (("custom", "Unheard"), ("exit", "SystemExit")):
        error = send(app, kind, "odd").get(60, propagate=False)
        assert isinstance(error, Exception)
        assert type(error).__name__ == name


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ({"args": ["x" * 100_001]}, "max_input_bytes is 100000"),
        ({"args": [2**70]}, "the input cannot be sent"),
        ({"headers": {"jitney_priority": "urgent"}}, "priority must be high, normal or low"),
        ({"headers": {"jitney_colour": "red"}}, "unknown field 'colour'"),
        ({"headers": {"jitney_id": "mine"}}, "pass task_id="),
    ],
    ids=range(5),
)
def test_a_refusal_names_its_cause_and_leaves_the_id_free(rig, app, call, complaint):
    refused = app.send_task("t", queue="echo", **call)
    with pytest.raises(TaskRejected, match=complaint):
        refused.get(60)
    send(app, "mended", "echo", task_id=refused.id)
    until(lambda: app.AsyncResult(refused.id).result == "mended")


@pytest.mark.parametrize(
    "call", [{"serializer": "pickle"}, {"headers": {"jitney_priority": "urgent"}}], ids=range(2)
)
def test_a_refusal_that_no_caller_waits_for_becomes_a_dead_letter(rig, app, call):
    ignored = send(app, "bytes", "odd", ignore_result=True, **call)
    until(lambda: ignored.id in [letter.id for letter in rig.admin("odd").dead_letters()])


def test_a_time_limit_is_warned_of(rig, app):
    send(app, "x", "echo", time_limit=5).get(60)
    (warning,) = until(lambda: rig.workers[0].events("celery_option_ignored"))
    assert warning["option"] == "time_limit"


def test_an_unknown_command_is_logged_since_its_sender_may_ask_for_no_answer(rig, app):
    app.control.rate_limit("any.name", "1/m")
    (warning,) = until(lambda: rig.workers[0].events("celery_command_ignored"))
    assert warning["command"] == "rate_limit"


def test_pickle_is_refused_unread(rig, app):
    class Opens:
        def __reduce__(self):
            return open, (str(rig.folder / "unpickled"), "w")

    with pytest.raises(TaskRejected, match="does not read pickle"):
        send(app, Opens(), serializer="pickle").get(60)
    rig.redis.lpush("odd", message(pickle.dumps(Opens()), id="mislabelled"))
    with pytest.raises(TaskRejected, match="malformed"):
        app.AsyncResult("mislabelled").get(60)
    assert not (rig.folder / "unpickled").exists()


def test_a_body_is_unpacked_only_so_far(rig, app):
    packed = zlib.compress(b" " * 40_000_000)
    rig.redis.lpush("q", message(packed, id="packed", compression="application/x-gzip"))
    with pytest.raises(TaskRejected, match="unpacks to over"):
        app.AsyncResult("packed").get(60)


def test_malformed_messages_become_dead_letters(rig, app):
    good = [["x"], {}, {}]
    nameless = [b"\xff\x00", b"", b"[]", b"[" * 100_000, message(good), message(good, id="\ud800")]
    named = {
        "not-json": message(b"{", id="not-json"),
        "no-list": message(["x", {}, {}], id="no-list"),
        "bad-eta": message(good, id="bad-eta", eta="soon"),
        "bad-chain": message([["x"], {}, {"chain": 3}], id="bad-chain"),
        "bad-text": message(good, id="bad-text", task="\ud800", jitney_tenant="\ud800"),
    }
    rig.redis.lpush("echo", *nameless, *named.values())
    assert send(app, "after", "echo").get(60) == "after"
    for task_id in named:
        with pytest.raises(TaskRejected, match="malformed"):
            app.AsyncResult(task_id).get(60)
    listed = {letter["id"]: letter for letter in rig.dead_letters("echo")}
    assert len(listed) == len(nameless) + len(named)
    assert listed["bad-eta"]["input"] == json.loads(named["bad-eta"])
    assert "eta must be an ISO 8601 time" in listed["bad-eta"]["error"]
    retried = rig.cli("dead", "retry", "echo")
    assert (retried.returncode, retried.stderr.count("malformed message")) == (1, len(listed))
    assert rig.figures("echo").dead == len(listed)


def letters_by_id(rig):
    return {letter.id: letter for letter in rig.admin().dead_letters()}


def test_an_id_that_is_used_again_runs_again_as_in_celery(rig, app):
    first = send(app, "again")
    assert first.get(60) == "AGAIN"
    send(app, "unheard", task_id=first.id)
    until(lambda: "unheard" in rig.seen())
    rig.assert_delivered()
    assert app.AsyncResult(first.id).get(60) == "AGAIN"  # Celery never overwrites a success.
    for text in ("again", "other"):
        app.AsyncResult(first.id).forget()
        send(app, text, task_id=first.id)
        assert until(lambda: app.AsyncResult(first.id).result) == text.upper()
    assert rig.seen().count("again") == 2
    assert first.id not in letters_by_id(rig)


def test_a_retried_dead_letter_is_answered_under_its_new_id_and_keeps_its_times(rig, app):
    (result := send(app, "retry:x")).get(60, propagate=False)
    assert rig.dead_letters()[-1]["input"] == "retry:x"
    new_id = rig.admin().dead.revive(letters_by_id(rig)[result.id])
    with pytest.raises(Exception, match="never x"):
        app.AsyncResult(new_id).get(60)
    assert letters_by_id(rig)[new_id].codec == codec.WITH_TIMES


def test_jitneys_own_client_gets_the_times_of_a_celery_task(rig, app):
    (result := send(app, TOKYO.date(), "echo")).get(60)
    assert rig.queue("echo").task(result.id).result(60) == TOKYO.date()


def test_a_celery_task_and_its_chunks_show_as_msgpack(rig, app):
    delayed = send(app, "later", countdown=1000)
    until(rig.admitted)
    assert (
        json.loads(rig.cli("task", "show", "q", delayed.id).stdout)["options"]["codec"] == "msgpack"
    )
    assert rig.queue().task(delayed.id).cancel()
    (streamed := send(app, "x", "echo", headers={"jitney_stream": True})).get(60)
    read = producer.read_chunks(Keys("echo"), streamed.id.encode(), 0, 0)
    with closing(Connection(rig.url)) as connection:
        assert connection.call(read).codec == "msgpack"


def test_headers_are_task_options(rig, app):
    headers = {"jitney_tenant": "acme", "jitney_reply_to": "audit", "jitney_size": 3}
    result = send(app, "retry:x", headers=headers)
    with pytest.raises(Exception, match="never x"):
        result.get(60)
    assert rig.results(1, "audit")[0]["batch_size"] == "3"
    assert letters_by_id(rig)[result.id].tenant == "acme"


def test_countdown_and_eta_delay_a_task(rig, app):
    began = time.time()
    later = datetime.now(UTC) + timedelta(seconds=0.5)
    results = [send(app, "countdown", countdown=0.5), send(app, "eta", eta=later)]
    naive = later.replace(tzinfo=None).isoformat()
    rig.redis.lpush("q", message([["naive"], {}, None], id="naive", eta=naive))
    for result in (*results, app.AsyncResult("naive")):
        result.get(60)
        assert result.date_done.timestamp() >= began + 0.499


def test_an_expired_task_is_revoked_unrun(rig, app):
    past = datetime.now(UTC) - timedelta(seconds=5)
    for options in ({"expires": past}, {"countdown": 1000, "expires": 0.1}):
        with pytest.raises(TaskRevokedError, match="expired"):
            send(app, "stale", **options).get(60)
    assert "stale" not in rig.seen()
    assert send(app, "fresh", expires=1000).get(60) == "FRESH"


def test_revoke_holds_wherever_the_task_is(rig, app):
    def revoke(task_id, **options):
        ours = ["jitney@w0"]
        assert app.control.revoke(task_id, destination=ours, reply=True, timeout=60, **options)

    running = send(app, "gate:revoke")
    until(lambda: rig.figures().running)
    waiting, delayed = send(app, "doomed"), send(app, "doomed", countdown=1000)
    until(lambda: rig.admitted() == 3)
    unsent = str(uuid.uuid4())
    revoke([running.id, waiting.id, delayed.id, unsent])
    for result in (waiting, delayed, send(app, "doomed", task_id=unsent)):
        with pytest.raises(TaskRevokedError):
            result.get(60)
    assert rig.queue().task(running.id).status() == "running"
    revoke(running.id, terminate=True)
    with pytest.raises(TaskRevokedError):
        running.get(60)
    until(lambda: not reserved(app))
    rig.open("revoke")
    assert send(app, "next").get(60) == "NEXT"
    assert "doomed" not in rig.seen()


def test_revoke_holds_for_every_task_of_an_id(rig, app):
    rig.block(rig.queue(), "reused")
    result, _ = (send(app, "doomed", task_id="reused") for _ in range(2))
    until(lambda: rig.admitted() == 2)
    assert app.control.revoke("reused", destination=["jitney@w0"], reply=True, timeout=60)
    with pytest.raises(TaskRevokedError):
        result.get(60)
    until(lambda: not rig.admitted() and not reserved(app))
    rig.open("reused")
    assert send(app, "next").get(60) == "NEXT"
    assert "doomed" not in rig.seen()
