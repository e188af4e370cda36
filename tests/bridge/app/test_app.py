"""A worker with celery_app, beside a stock Celery worker of the same app."""

import psutil
import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError

from jitney import TaskFailed
from support.celery_rig import await_listening, send
from support.celery_tasks import SoldOut
from support.rig import SCRIPTED, is_gone
from support.waiting import until

ODD = "odd=support.celery_tasks:odd"
APP = """
import os, pathlib
from support.celery_tasks import app
from support.handlers import note
note("imports", os.getpid())
assert not pathlib.Path("broken").exists(), "it is broken"
"""


@pytest.fixture(scope="module")
def app(shared_rig):
    (shared_rig.folder / "shop.py").write_text(APP)
    shared_rig.stock_worker()
    settings = {"celery_app": "shop:app", "lease_s": 1, "batch_timeout_s": 3, "result_ttl_s": 500}
    shared_rig.bridged(SCRIPTED, "fail=support.celery_tasks:failing", ODD, **settings)
    app = shared_rig.producer()
    await_listening(app, "w0")
    return app


def report_of(rig, task_id):
    return until(lambda: [report[1:] for report in rig.journal("reports") if report[0] == task_id])


def misbehave(app, how):
    errback = app.signature("misbehave", kwargs={"how": how})
    return app.send_task("fail", ["own"], queue="fail", link_error=errback)


def test_the_app_is_imported_once_in_a_child_process(rig):
    (pid,) = rig.journal("imports")
    assert psutil.Process(pid).ppid() == rig.workers[0].process.pid


def test_what_follows_a_task_is_routed_by_the_app(rig, app):
    ours = app.signature("any.name", ["a"], queue="q")
    exclaim, whisper, join = map(app.signature, ("exclaim", "whisper", "join"))
    result = chain(ours.clone(), exclaim.clone()).delay()
    assert result.get(60) == "A!"
    assert result.parent.get(60) == "A"
    assert 400 < rig.redis.ttl(f"celery-task-meta-{result.parent.id}") <= 500
    assert (ours.clone() | group(exclaim, whisper, app=app)).delay().get(60) == ["A!", "a"]
    assert chord([ours.clone(), ours.clone()], join, app=app).delay().get(60) == "A+A"
    errback = app.signature("mourn")
    mourned, failed = errback.freeze(), send(app, "raise:x", link_error=errback)
    assert mourned.get(60) == f"mourned {failed.id}"
    assert not rig.workers[0].events("celery_task_unrouted")


def test_an_error_callback_gets_what_it_gets_in_a_stock_worker(rig, app):
    ids = [
        app.send_task("fail", ["own"], queue=queue, link_error=app.signature("report")).id
        for queue in ("fail", "stock")
    ]
    ((pid, *mine),), ((_, *theirs),) = (report_of(rig, task_id) for task_id in ids)
    error = ["support.celery_tasks", "SoldOut", ["tea", 3], True]
    assert mine == theirs == [["fail", ["own"], {}], error, True]
    assert pid == rig.journal("imports")[-1]


def test_a_chords_error_callback_gets_what_it_gets_in_a_stock_worker(rig, app):
    reports = []
    for queue in ("fail", "stock"):
        header = [app.signature("fail", ["own"], queue=queue)]
        body = app.signature("join").on_error(app.signature("report"))
        result = chord(header, body, app=app).delay()
        error = result.get(60, propagate=False)
        assert isinstance(error, ChordError)
        assert str(error).endswith("raised SoldOut('tea', 3)")
        ((_, call, (*kind, _, has_cause), _),) = report_of(rig, result.id)
        reports.append([call, kind, has_cause])
    assert reports == [[["join", [], {}], ["celery.exceptions", "ChordError"], True]] * 2


def test_an_output_that_looks_like_one_of_celerys_types_does_not_end_the_process(rig, app):
    failed = send(app, "marked", "odd", link_error=app.signature("report"))
    with pytest.raises(TaskFailed, match="__type__ and __value__"):
        failed.get(60)
    assert len(report_of(rig, failed.id)) == 1
    assert not rig.workers[0].events("celery_app_lost")


def test_a_callback_that_raises_is_logged_without_its_message(rig, app):
    with pytest.raises(SoldOut):
        misbehave(app, "raise").get(60)
    (event,) = until(lambda: rig.workers[0].events("celery_callback_failed"))
    assert event["error_type"] == "LookupError"
    assert "secret" not in rig.workers[0].output


def test_a_callback_that_loses_the_process_is_tried_twice_and_stops_nothing(rig, app):
    with pytest.raises(SoldOut):
        misbehave(app, "exit").get(60)
    rig.assert_delivered("fail")
    assert rig.journal("misbehaved").count("exit") == 2
    steps = app.signature("any.name", ["a"], queue="q"), app.signature("exclaim")
    assert chain(*steps).delay().get(60) == "A!"


def test_a_callback_that_loses_the_process_takes_no_other_with_it(rig, app):
    errbacks = [app.signature("misbehave", kwargs={"how": "exit"}), app.signature("report")]
    failed = app.send_task("fail", ["own"], queue="fail", link_error=errbacks)
    ((_, call, *_),) = report_of(rig, failed.id)
    assert call == ["fail", ["own"], {}]


def test_a_callback_that_hangs_is_killed_and_canvases_wait_for_an_app_that_loads(rig, app):
    worker, (*_, pid) = rig.workers[0], rig.journal("imports")
    (rig.folder / "broken").touch()
    misbehave(app, "hang")
    until(lambda: is_gone(pid))
    until(
        lambda: any("batch_timeout_s = 3" in e["reason"] for e in worker.events("celery_app_lost"))
    )
    steps = app.signature("any.name", ["a"], queue="q"), app.signature("exclaim")
    waiting = chain(*steps).delay()
    assert "it is broken" in until(lambda: worker.events("celery_app_failed"))[0]["reason"]
    assert send(app, "plain").get(60) == "PLAIN"
    (rig.folder / "broken").unlink()
    assert waiting.get(60) == "A!"


def test_a_name_that_is_no_app_stops_the_start(rig):
    worker = rig.bridged("other=support.handlers:echo", celery_app="os:sep", wait=False)
    assert worker.process.wait(60) == 1
    cause = "cannot import celery_app os:sep: TypeError: it must be a Celery app, not a str"
    assert worker.output.splitlines()[-1] == f"error: {cause}"


def test_the_process_ends_with_a_worker_that_is_stopped_during_the_import_or_killed(rig):
    (rig.folder / "slow.py").write_text(APP + "import time; time.sleep(999)")
    earlier = rig.journal("imports")
    loading = rig.bridged("other=support.handlers:echo", celery_app="slow", wait=False)
    until(lambda: rig.journal("imports") != earlier)
    assert loading.stop() == 0
    rig.workers[0].kill()
    until(lambda: all(map(is_gone, rig.journal("imports"))))
