"""What a worker with --celery keeps between a stock producer's message and its result."""

import os
from contextlib import contextmanager, suppress
from datetime import UTC, date, datetime, timedelta, timezone

from celery import Celery, chain, chord

from jitney import Queue, TaskNotFound

from ..waiting import until
from .processes import (
    ECHO,
    RETRY_AT_THE_STOP,
    SCRIPTED,
    allow,
    await_seen,
    killed_worker,
    stopped_worker,
)

APP = "support.celery_tasks:app"


def times(version):
    """The kinds of time that a release gave back to Celery's callers as they were sent."""
    in_utc = datetime(2024, 5, 1, 9, 30, tzinfo=UTC)
    if version == "0.1.0":
        return [in_utc]
    in_tokyo = in_utc.astimezone(timezone(timedelta(hours=9)))
    return [in_utc, in_tokyo, in_utc.replace(tzinfo=None), date(2024, 5, 1)]


@contextmanager
def _producer():
    url = os.environ["JITNEY_REDIS_URL"]
    with Celery(broker=url, backend=url, set_as_current=False) as app:
        yield app


def _await_admission(queue, *ids):
    def is_admitted(task_id):
        with suppress(TaskNotFound):
            return client.task(task_id).status()

    with Queue(queue) as client:
        until(lambda: all(map(is_admitted, ids)), what="Celery's messages to be admitted")


def admitted(version):
    with _producer() as app:

        def send(task_id, value, **options):
            app.send_task("any.name", [value], queue="admitted", task_id=task_id, **options)

        with killed_worker(f"admitted={RETRY_AT_THE_STOP}", "--celery"):
            send("running", "running")
            await_seen("running")
            send("waiting", times(version))
            send("countdown", "countdown", countdown=1)
            _await_admission("admitted", "waiting", "countdown")
        send("in-the-list", "in-the-list")


def canvases(version):
    """A chord has one of its three tasks done. A chain and a task with a link wait behind it."""
    flags = "--celery", "--max-batch-size", "1"
    with _producer() as app, killed_worker(f"canvases={SCRIPTED}", *flags):

        def step(*args, queue="canvases", **options):
            return app.signature("any.name", args, queue=queue, **options)

        header = [step("a", task_id="a"), step("gate:a"), step("c", task_id="c")]
        joined = chord(header, step(queue="bodies"), app=app).delay()
        app.AsyncResult("a").get(60)
        await_seen("gate:a")
        chained = chain(step("stage:x", task_id="head"), step(), step()).delay()
        step("stage:y", task_id="linked").apply_async(link=step(task_id="link"))
        _await_admission("canvases", "c", "head", "linked")
    return {"chord": joined.id, "chain": chained.id}


def undelivered(version):
    """A worker with --celery admits the message, and one without it makes the result."""
    with _producer() as app, stopped_worker(f"undelivered={RETRY_AT_THE_STOP}", "--celery"):
        sent = app.send_task("any.name", [times(version)], queue="undelivered", task_id="dated")
        _await_admission("undelivered", "dated")
    with stopped_worker(f"undelivered={ECHO}"), Queue("undelivered") as queue:
        queue.task("dated").result(60)
    assert sent.state == "PENDING"


def revoked(version):
    with _producer() as app, stopped_worker(f"revoked={SCRIPTED}", "--celery"):
        once = {"destination": ["jitney@old"], "reply": True, "timeout": 1}
        until(lambda: app.control.revoke("unwanted", **once), what="the worker to revoke")


def in_mid_move(version):
    """The worker admits a message, but may not remove it from Celery's broker."""
    login = allow("mover", "~*", "&*", "+@all")
    with _producer() as app, killed_worker(f"moving={RETRY_AT_THE_STOP}", "--celery", *login):
        allow("mover", "-unlink")
        app.send_task("any.name", ["once"], queue="moving", task_id="moved")
        _await_admission("moving", "moved")


def error_callback(version):
    flags = "--celery", "--celery-app", APP
    with _producer() as app, killed_worker(f"errback={RETRY_AT_THE_STOP}", *flags):
        options = {"queue": "errback", "task_id": "failing", "link_error": app.signature("report")}
        app.send_task("any.name", ["own"], **options)
        await_seen("own")
