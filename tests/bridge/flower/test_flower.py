"""A real Flower in Tokyo's time zone, and workers in that of Los Angeles."""

import base64
import json
import os
import time
import urllib.error
from datetime import UTC, datetime
from pathlib import Path

import pytest
from celery.exceptions import TaskRevokedError

from jitney import TaskFailed
from jitney.base.version import VERSION
from support.celery_rig import await_listening
from support.waiting import until

NODE = "jitney@w0"


@pytest.fixture(scope="module")
def flower(shared_rig):
    shared_rig.main = shared_rig.server("requirepass hunter2", password="hunter2")
    shared_rig.url = shared_rig.url.replace("//", "//:hunter2@")
    flower = shared_rig.flower()
    shared_rig.bridged(option="batch_s=0.001")
    flower.await_online("w0")
    return flower


@pytest.fixture(scope="module")
def app(shared_rig, flower):
    app = shared_rig.producer()
    await_listening(app, "w0")
    return app


def ask(app, command, node=NODE, **arguments):
    replies = app.control.broadcast(command, arguments, [node], reply=True, timeout=60)
    return replies[0][node]


def test_flower_lists_97_succeeded_and_3_failed(rig, flower, app):
    def counts():
        row = flower.worker("w0")
        return [row.get(f"task-{kind}", 0) for kind in ("received", "succeeded", "failed")]

    before = counts()
    texts = [f"raise:{n}" if n in (7, 50, 93) else f"text {n}" for n in range(100)]
    tasks = flower.ended([app.send_task("app.shout", [text], queue="q").id for text in texts])
    assert [task["state"] for task in tasks] == [
        "FAILURE" if text.startswith("raise") else "SUCCESS" for text in texts
    ]
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [100, 97, 3]
    assert (tasks[0]["name"], tasks[0]["args"]) == ("app.shout", "['text 0']")
    assert (tasks[0]["result"], tasks[0]["worker"]) == ("'TEXT 0'", NODE)
    assert tasks[0]["runtime"] >= 0.001
    assert tasks[7]["exception"] == "ValueError('cannot serve raise:7')"
    assert "in obey" in flower.page(f"/task/{tasks[7]['uuid']}")


def test_a_task_that_the_cache_answers_succeeds_for_its_caller_and_in_flower(rig, flower, app):
    worker = rig.bridged("once=support.handlers:Scripted", cache_ttl_s=600)
    sent = [app.send_task("app.shout", ["said once"], queue="once") for _ in range(3)]
    assert [one.get(60) for one in sent] == ["SAID ONCE"] * 3
    assert [task["state"] for task in flower.ended([one.id for one in sent])] == ["SUCCESS"] * 3
    assert rig.seen().count("said once") == 1
    worker.stop()


def test_tasks_of_every_door_show_with_a_short_result(rig, flower):
    rig.xadd(input='"plain"', id="plain")
    queue = rig.queue()
    ids = [queue.submit(text).id for text in ("huge:5000", "huge:100000", "refuse:x")]
    plain, long, huge, refused = flower.ended(["plain", *ids])
    assert (plain["name"], plain["args"], plain["result"]) == ("q", '("plain",)', '"PLAIN"')
    assert (long["result"][:4], len(long["result"])) == ("'xxx", 200)
    assert (huge["result"], refused["state"]) == ("<100,005 bytes>", "FAILURE")


def test_what_a_tenant_sends_through_another_door_is_not_shown(rig, flower):
    ids = [rig.queue().submit(text, tenant="acme").id for text in ("private", "raise:private")]
    done, failed = flower.ended(ids)
    assert (done["state"], failed["exception"]) == ("SUCCESS", "ValueError('...')")
    assert "private" not in json.dumps([done, failed]).lower()


def test_a_safe_inspection_shows_no_input(rig, app):
    running = rig.block(rig.queue(), "private")
    (shown,) = ask(app, "active", safe=True)
    rig.open("private")
    running.result(60)
    assert "private" not in json.dumps(shown)


def test_a_batch_is_told_of_in_one_message(rig, flower):
    with rig.redis.pubsub() as listener:
        listener.subscribe("/0.celeryev/task.multi")
        assert listener.get_message(timeout=60)["type"] == "subscribe"
        ids = [task.id for task in rig.queue().submit_many(map(str, range(32)))]
        flower.ended(ids)
        listener.ping()
        messages = 0
        while (message := listener.get_message(timeout=60))["type"] == "message":
            events = json.loads(base64.b64decode(json.loads(message["data"])["body"]))
            messages += any(event["uuid"] in ids for event in events)  # Not an earlier test's.
    assert messages in (1, 2)  # Its start and its end, which may travel together.


def test_no_task_is_left_started(rig, flower, app):
    running = rig.block(rig.queue(), "cancel")
    until(lambda: flower.tasks().get(running.id, {}).get("state") == "STARTED")
    assert [task["id"] for task in ask(app, "active")] == [running.id]
    running.cancel()
    rig.open("cancel")
    stale = app.send_task("t", ["x"], queue="q", countdown=1000, expires=0.05)
    pickled = app.send_task("t", ["x"], queue="q", serializer="pickle")
    tasks = flower.ended([running.id, stale.id, pickled.id])
    assert [task["state"] for task in tasks] == ["REVOKED", "REVOKED", "FAILURE"]


def test_the_worker_page_shows_its_figures_and_no_secret(rig, flower, app):
    assert rig.queue().submit("x").result(60) == "X"

    def page():
        flower.page(f"/api/workers?refresh=1&workername={NODE}")
        text = flower.page(f"/worker/{NODE}")
        return (
            all(part in text for part in ("w0/0 on cpu", "mean_size", "q.max_batch_size")) and text
        )

    assert "hunter2" not in until(page) + rig.workers[0].output
    conf = json.dumps(ask(app, "conf"))
    assert "hunter2" not in conf
    assert '"batch_s"' not in conf
    assert [queue["name"] for queue in ask(app, "active_queues")] == ["q"]


def test_celery_status_and_inspect_answer(rig, app):
    status = rig.celery("status", "-d", NODE, "-t", "60")
    assert f"{NODE}: OK" in status.stdout, status.stderr
    stats = json.loads(rig.celery("inspect", "stats", "-d", NODE, "-t", "60", "-j").stdout)[NODE]
    assert stats["pool"]["instances of q"] == ["w0/0 on cpu (consumer count 1)"]
    assert ask(app, "registered") == ["q"]
    assert "no command rate_limit" in ask(app, "rate_limit")["error"]
    assert "error" in ask(app, "revoke")
    assert "whole number" in ask(app, "pool_grow", n="many")["error"]
    assert "it serves q" in ask(app, "add_consumer", queue="other")["error"]


def test_revoke_from_flower(rig, flower, app):
    result = app.send_task("t", ["x"], queue="q", countdown=1000)
    until(lambda: flower.tasks().get(result.id, {}).get("state") == "RECEIVED")
    flower.post(f"task/revoke/{result.id}")
    with pytest.raises(TaskRevokedError):
        result.get(60)
    assert flower.ended([result.id])[0]["state"] == "REVOKED"
    assert result.id in ask(app, "revoked")


def test_pause_and_resume(rig, app):
    assert "ok" in ask(app, "cancel_consumer", queue="q")
    assert ask(app, "active_queues") == []
    native, result = rig.queue().submit("paused"), app.send_task("t", ["paused"], queue="q")
    beat = rig.inside().last_heartbeat()
    until(lambda: rig.inside().last_heartbeat() != beat)
    assert "paused" not in rig.seen()
    until(lambda: [worker.paused for worker in rig.figures().workers.values()] == [True])
    shown = rig.cli("status", "q").stdout
    assert ("workers paused" in shown, f"{VERSION}, paused" in shown) == (True, True), shown
    assert "ok" in ask(app, "add_consumer", queue="q")
    assert (native.result(60), result.get(60)) == ("PAUSED", "PAUSED")


def test_the_pool_grows_and_shrinks(rig, app):
    assert "ok" in ask(app, "pool_grow", n=1)
    until(lambda: rig.consumers().keys() == {"w0/0", "w0/1"})
    assert "must keep an instance" in ask(app, "pool_shrink", n=2)["error"]
    assert "ok" in ask(app, "pool_shrink", n=1)
    until(lambda: rig.consumers().keys() == {"w0/0"})


def test_task_events_can_be_off_and_shutdown_drains(rig, flower, app):
    flags = "--no-celery-task-events", "--celery", "--name", "quiet"
    worker = rig.worker("quiet=support.handlers:Scripted", *flags, name="quiet", wait=False)
    worker.await_serving()
    flower.await_online("quiet")
    await_listening(app, "quiet")
    assert "stay off" in ask(app, "enable_events", "jitney@quiet")["error"]
    result = app.send_task("t", ["gate:quiet"], queue="quiet")
    until(lambda: flower.worker("quiet")["active"] == 1)

    def shut_down():
        try:
            return flower.post("worker/shutdown/jitney@quiet")
        except urllib.error.HTTPError:  # Flower knows a worker's name once it has inspected it.
            flower.page("/api/workers?refresh=1&workername=jitney@quiet")

    until(shut_down)
    until(lambda: worker.events("draining"))
    rig.open("quiet")
    assert worker.process.wait(60) == 0
    assert result.get(60) == "GATE:QUIET"
    until(lambda: flower.worker("quiet").get("worker-offline"))
    assert not flower.worker("quiet")["status"]
    assert result.id not in flower.tasks()


# Runs at the start of each of a worker's processes, and gives libc the rule in the file tz. As at a
# real change of the clocks, local time jumps, while Python's time.timezone and altzone stay.
FOLLOW_TZ_FILE = """
import ctypes, os, pathlib, threading, time

def follow():
    while True:
        if rule := pathlib.Path("tz").read_text():
            os.putenv("TZ", rule)
            ctypes.CDLL(None).tzset()
            pathlib.Path(f"in-{time.strftime('%Z')}-{os.getpid()}").touch()
        time.sleep(0.02)

threading.Thread(target=follow, daemon=True).start()
"""


def los_angeles(season):
    """Its POSIX rule, with the two changes moved so that today is far inside PST or PDT."""
    today = datetime.now(UTC).timetuple().tm_yday
    before, after = (f"J{(today + days) % 365 + 1}" for days in (-60, 60))
    return f"PST8PDT,{before},{after}" if season == "PDT" else f"PST8PDT,{after},{before}"


def test_logs_and_flower_agree_across_both_daylight_saving_changes(rig, flower, monkeypatch):
    # It fails, so that the worker logs it, with the name of the local time zone.
    (rig.folder / "zone.py").write_text(
        "import time\ndef zone(inputs): return [ValueError(time.strftime('%Z')) for _ in inputs]"
    )
    Path("sitecustomize.py").write_text(FOLLOW_TZ_FILE)
    monkeypatch.setenv("PYTHONPATH", os.getcwd(), prepend=os.pathsep)
    (rig.folder / "tz").touch()
    worker, queue = rig.bridged("zone=zone:zone", zone=los_angeles("PST")), rig.queue("zone")
    pids = [worker.process.pid, *(child.pid for child in worker.children())]
    calls = []
    for season in ("PST", "PDT", "PST"):
        marks = [rig.folder / f"in-{season}-{pid}" for pid in pids]
        for mark in marks:
            mark.unlink(missing_ok=True)
        (rig.folder / "tz").write_text(los_angeles(season))
        until(lambda marks=marks: all(mark.exists() for mark in marks), what=season)
        sent_at, task = time.time(), queue.submit(0)
        with pytest.raises(TaskFailed, match=season):
            task.result(60)
        (shown,) = flower.ended([task.id])
        until(lambda: len(worker.events("task_failed")) > len(calls))
        calls.append((sent_at, shown, time.time()))
    assert worker.stop() == 0

    for (sent_at, task, seen_at), line in zip(calls, worker.events("task_failed"), strict=True):
        logged_at = datetime.fromisoformat(line["timestamp"]).timestamp()
        assert sent_at <= task["started"] <= task["failed"] <= seen_at
        assert sent_at <= logged_at <= seen_at
