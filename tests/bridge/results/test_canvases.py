"""Groups, chains, chords and links, across a jitney worker and a stock Celery worker."""

import json
from datetime import UTC, date, datetime, time

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError

from jitney import TaskFailed
from support.celery_rig import await_listening, send
from support.celery_tasks import ERRORS, TOKYO, SoldOut
from support.rig import SCRIPTED
from support.waiting import until


@pytest.fixture(scope="module")
def app(shared_rig):
    shared_rig.stock_worker()
    alike = "fail=support.celery_tasks:failing", "describe=support.celery_tasks:describing"
    shared_rig.bridged(SCRIPTED, "echo=support.handlers:echo", *alike)
    app = shared_rig.producer()
    await_listening(app, "w0")
    return app


def ours(app, *args, queue="q"):
    return app.signature("any.name", args, queue=queue)


def stock(app, name, *args):
    return app.signature(name, args, queue="stock")


@pytest.mark.parametrize("kind", ERRORS)
def test_an_exception_is_raised_as_from_a_stock_worker(rig, app, kind):
    results = [app.send_task("fail", [kind], queue=queue) for queue in ("fail", "stock")]
    mine, theirs = (result.get(60, propagate=False) for result in results)
    assert (type(mine), repr(mine.args)) == (type(theirs), repr(theirs.args))
    assert isinstance(ERRORS[kind](), type(mine))


def test_an_exception_keeps_its_class_along_a_chain_and_into_a_chords_group(rig, app):
    with pytest.raises(SoldOut) as raised:
        chain(ours(app, "own", queue="fail"), stock(app, "exclaim")).delay().get(60)
    assert raised.value.args == ("tea", 3)
    body = group(stock(app, "join"), stock(app, "join"), app=app)
    result = chord([ours(app, "own", queue="fail"), ours(app, "a")], body, app=app).delay()
    assert [type(one.get(60, propagate=False)) for one in result.results] == [SoldOut] * 2


def test_times_arrive_and_return_as_with_a_stock_worker(rig, app):
    noon = datetime(2024, 5, 1, 12, 0, 0, 7)
    sent = [TOKYO, noon, noon.replace(tzinfo=UTC), {"on": date(2024, 5, 1)}, time(9), "2024-05-01"]
    results = [app.send_task("describe", [sent], queue=queue) for queue in ("describe", "stock")]
    assert [repr(result.get(60)) for result in results] == [repr([repr(sent), sent])] * 2


def test_a_step_with_no_queue_is_warned_of_once(rig, app):
    for _ in range(2):
        chain(ours(app, "a"), app.signature("lost")).delay().parent.get(60)
    assert [json.loads(m)["headers"]["task"] for m in rig.redis.lpop("celery", 9)] == ["lost"] * 2
    warnings = until(lambda: rig.workers[0].events("celery_task_unrouted"))
    assert [warning["task"] for warning in warnings] == ["lost"]


def test_ignore_result_stores_nothing_but_links_go_on(rig, app):
    link = stock(app, "exclaim")
    linked = link.freeze()
    ignored = [send(app, "a", ignore_result=True), send(app, "b", ignore_result=True, link=link)]
    assert linked.get(60) == "B!"
    rig.assert_delivered()
    assert not rig.redis.exists(*(f"celery-task-meta-{result.id}" for result in ignored))


def test_a_group(rig, app):
    members = [ours(app, "a"), stock(app, "exclaim", "b"), ours(app, "c")]
    assert group(members, app=app).delay().get(timeout=60) == ["A", "b!", "C"]


def test_a_chain_passes_between_both_kinds_of_worker(rig, app):
    steps = ours(app, "a"), ours(app, queue="echo"), stock(app, "exclaim"), ours(app, queue="echo")
    result = chain(*steps).delay()
    assert result.get(60) == "A!"
    first = result.parent.parent.parent
    assert first.get(60) == "A"
    assert [child.id for child in first.children] == [result.parent.parent.id]
    with pytest.raises(KeyError):
        chain(ours(app, "refuse:1"), stock(app, "exclaim"), ours(app)).delay().get(60)


def test_a_chain_whose_first_step_has_a_fixed_id_runs_each_time_it_is_sent(rig, app):
    def run():
        return chain(ours(app, "twice").set(task_id="fixed"), stock(app, "exclaim")).delay()

    assert [result.get(60) for result in (run(), run())] == ["TWICE!"] * 2
    assert run().get(60) == "TWICE!"
    assert rig.seen().count("twice") == 3


def test_chords_of_both_kinds_of_worker(rig, app):
    def header():
        return [ours(app, "a"), stock(app, "exclaim", "b"), ours(app, "c") | stock(app, "exclaim")]

    assert chord(header(), stock(app, "join"), app=app).delay().get(60) == "A+b!+C!"
    assert chord(header(), ours(app, queue="echo"), app=app).delay().get(60) == ["A", "b!", "C!"]
    fan_out = ours(app, "a") | group(ours(app), stock(app, "exclaim"), app=app) | stock(app, "join")
    assert fan_out.delay().get(60) == "A+A!"
    broken = chord([ours(app, "a"), ours(app, "raise:x")], stock(app, "join"), app=app).delay()
    error = broken.get(60, propagate=False)
    assert isinstance(error, ChordError)
    assert "cannot serve raise:x" in str(error)


def test_a_chord_outlives_the_worker_that_claimed_its_body(rig, app):
    result = chord([ours(app, "gate:chord")], stock(app, "join"), app=app).delay()
    claim = f"celery-taskset-meta-{result.parent.id}.c"
    rig.redis.set(claim, "a dead worker's")
    rig.open("chord")
    result_of_next = send(app, "next")
    assert result_of_next.get(60) == "NEXT"
    until(lambda: rig.figures().held == 1)
    assert len(rig.inside().claims()) == 1
    # Both the claim and the lease run out.
    rig.redis.delete(claim)
    rig.inside().abandon_claims()
    assert result.get(60) == "GATE:CHORD"


def test_links_and_error_links(rig, app):
    links = [stock(app, "exclaim"), ours(app, queue="echo")]
    errback = stock(app, "mourn")
    linked, mourned = [link.freeze() for link in links], errback.freeze()
    send(app, "a", link=links)
    assert [result.get(60) for result in linked] == ["A!", "A"]
    failed = send(app, "raise:x", link_error=errback)
    assert mourned.get(60) == f"mourned {failed.id}"


def test_a_link_that_cannot_be_sent_fails_its_task_and_no_other(rig, app):
    rig.redis.set("taken", "by another kind of key")
    for link in ({"no": "task"}, app.signature("t", queue="taken")):
        with pytest.raises(TaskFailed, match="canvas cannot be sent"):
            send(app, "a", link=link).get(60)
    assert send(app, "b").get(60) == "B"


def test_two_bridges_and_a_stock_worker_share_a_queue_and_no_message(rig, app):
    workers = [rig.bridged("stock=support.handlers:Scripted", wait=False) for _ in range(2)]
    for worker in workers:
        worker.await_serving()
    ids = []

    def all_kinds_have_served():
        new = [f"shared-{len(ids) + number}" for number in range(50)]
        ids.extend(new)
        for task_id in new:
            app.send_task("exclaim", [task_id], queue="stock", task_id=task_id)
        outputs = {task_id: app.AsyncResult(task_id).get(60) for task_id in ids}
        return len({output[-1] == "!" for output in outputs.values()}) == 2 and outputs

    outputs = until(all_kinds_have_served)
    assert [worker.stop() for worker in workers] == [0, 0]
    rig.assert_delivered("stock")
    by_jitney = [task_id for task_id in ids if outputs[task_id] == task_id.upper()]
    assert sorted(text for text in rig.seen() if text in outputs) == sorted(by_jitney)
