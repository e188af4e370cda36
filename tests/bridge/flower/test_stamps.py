"""Celery's revoke_by_stamped_headers, wherever the task is."""

import pytest
from celery.exceptions import TaskRevokedError

from support.celery_rig import await_listening
from support.waiting import until

NODE = ["jitney@w0"]


@pytest.fixture(scope="module")
def app(shared_rig):
    shared_rig.bridged()
    app = shared_rig.producer()
    await_listening(app, "w0")
    return app


def stamped(app, text, stamp, **options):
    signature = app.signature("any.name", [text], queue="q", **options)
    signature.stamp(order=stamp)
    return signature.delay()


def revoke(app, stamps, **options):
    asking = {"destination": NODE, "reply": True, "timeout": 60}
    assert app.control.revoke_by_stamped_headers({"order": stamps}, **asking, **options)


def assert_revoked(rig, result):
    with pytest.raises(TaskRevokedError):
        result.get(60)
    assert "doomed" not in rig.seen()


def test_a_waiting_task_is_revoked_and_others_run(rig, app):
    running = stamped(app, "gate:waiting", "w")
    until(lambda: "gate:waiting" in rig.seen() and rig.figures().running)
    doomed, spared = stamped(app, "doomed", "w"), stamped(app, "spared", "another")
    until(lambda: rig.admitted() == 3)
    revoke(app, "w")
    assert_revoked(rig, doomed)
    rig.await_recalls()
    rig.open("waiting")
    assert (running.get(60), spared.get(60)) == ("GATE:WAITING", "SPARED")
    assert "doomed" not in rig.seen()


def test_a_delayed_task_is_revoked(rig, app):
    doomed = stamped(app, "doomed", 7, countdown=1000)
    until(rig.admitted)
    revoke(app, [6, 7])
    assert_revoked(rig, doomed)


def test_a_task_in_celerys_list_is_revoked(rig, app):
    app.control.cancel_consumer("q", destination=NODE, reply=True, timeout=60)
    until(lambda: [worker.paused for worker in rig.figures().workers.values()] == [True])
    doomed = stamped(app, "doomed", "listed")
    revoke(app, "listed")
    assert rig.redis.llen("q") == 1
    app.control.add_consumer("q", destination=NODE, reply=True, timeout=60)
    assert_revoked(rig, doomed)


def test_a_task_that_is_sent_later_is_revoked_by_any_of_its_values(rig, app):
    revoke(app, "later")
    assert_revoked(rig, stamped(app, "doomed", ["first", "later"]))


def test_the_same_value_under_another_header_is_not_revoked(rig, app):
    revoke(app, "same")
    signature = app.signature("any.name", ["spared"], queue="q")
    signature.stamp(customer="same")
    assert signature.delay().get(60) == "SPARED"


def test_terminate_ends_a_running_task(rig, app):
    running = stamped(app, "gate:terminate", "t")
    until(lambda: "gate:terminate" in rig.seen())
    revoke(app, "t", terminate=True)
    assert_revoked(rig, running)
    rig.open("terminate")


def test_the_command_line_revokes(rig, app):
    done = rig.celery("control", "-d", *NODE, "-t", "60", "revoke_by_stamped_headers", "order=cli")
    assert done.returncode == 0, done.stderr
    assert_revoked(rig, stamped(app, "doomed", "cli"))
