"""A worker with celery_app follows the app's servers and settings, and checks the servers."""

from datetime import timedelta

import pytest
import redis
from celery import chord

from support.celery_rig import await_listening, own_rig
from support.servers import tls_listener
from support.waiting import until

rig = own_rig
ROUTES = {"shout": "q"}


def database(rig, number):
    return redis.Redis("127.0.0.1", rig.main.port, db=number)


def refusal(worker):
    assert worker.process.wait(60) == 1
    return worker.output.splitlines()[-1]


def test_results_go_to_the_apps_database_for_its_result_expires(rig):
    servers = {"broker_url": rig.url[:-1] + "2", "result_backend": rig.url[:-1] + "1"}
    shout = rig.shop(ROUTES, **servers, result_expires=timedelta(days=3)).tasks["shout"]
    rig.bridged(celery_app="shop")
    plain, chained = shout.delay("a"), (shout.s("b") | shout.s()).delay()
    assert (plain.get(60), chained.get(60), chained.parent.get(60)) == ("A", "B", "B")
    for result in (plain, chained, chained.parent):
        assert 259_000 < database(rig, 1).ttl(f"celery-task-meta-{result.id}") <= 259_200


def test_results_that_the_app_keeps_for_ever_do_not_expire(rig):
    shout = rig.shop(ROUTES, result_expires=None).tasks["shout"]
    rig.bridged(celery_app="shop")
    chained = (shout.s("b") | shout.s()).delay()
    assert (chained.get(60), chained.parent.get(60)) == ("B", "B")
    assert {rig.redis.ttl(f"celery-task-meta-{r.id}") for r in (chained, chained.parent)} == {-1}


def test_the_apps_prefixes_and_priority_steps_are_followed(rig):
    lists = {"global_keyprefix": "shop:", "sep": ":", "priority_steps": list(range(10))}
    app = rig.shop(
        ROUTES,
        broker_transport_options=lists,
        result_backend_transport_options={"global_keyprefix": "results"},
        control_exchange="steering",
    )
    shout, mail = app.tasks["shout"], app.tasks["send_mail"]
    rig.bridged(celery_app="shop")
    rig.stock_worker("shop", "celery")
    await_listening(app, "w0")
    assert shout.apply_async(["a"], priority=7).get(60) == "A"
    header = shout.s("b").set(priority=1), mail.s("c")
    assert chord(header, mail.s(), app=app).delay().get(60) == "sent to ['B', 'sent to c']"


def test_servers_with_tls_and_a_password_serve_and_the_password_is_never_logged(rig):
    listener, url = tls_listener(rig.folder)
    rig.server(*listener, "user me on >hunter2 ~* &* +@all")
    url = url.format("me:hunter2") + "&ssl_cert_reqs=required"
    app = rig.shop(ROUTES, broker_url=url, result_backend=url)
    shout, worker = app.tasks["shout"], rig.bridged(celery_app="shop", log_level="debug")
    assert (shout.s("a") | shout.s()).delay().get(60) == "A"
    await_listening(app, "w0")
    inspect = app.control.inspect(["jitney@w0"], 60)
    assert "hunter2" not in worker.output + repr([inspect.conf(), inspect.stats()])
    assert b"hunter2" not in rig.inside().settings_bytes()


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("app = Celery(broker='amqp://me:hunter2@127.0.0.1')", "broker_url is not Redis but amqp"),
        ("raise ValueError('no redis://:hunter2@127.0.0.1')", "no redis://..."),
    ],
    ids=["no Redis", "an import error"],
)
def test_an_app_that_cannot_be_served_stops_the_start_without_its_password(rig, source, complaint):
    (rig.folder / "shop.py").write_text(f"from celery import Celery\n{source}")
    worker = rig.bridged(celery_app="shop", wait=False)
    assert complaint in refusal(worker)
    assert "hunter2" not in worker.output


def test_the_app_decides_which_results_are_ignored(rig):
    app = rig.shop(ROUTES, task_ignore_result=True, task_store_errors_even_if_ignored=True)
    rig.bridged(celery_app="shop")
    done, failed = (app.send_task("shout", [text]) for text in ("a", "raise:x"))
    assert isinstance(failed.get(60, propagate=False), ValueError)
    rig.assert_delivered()
    assert not rig.redis.exists(f"celery-task-meta-{done.id}")


def test_extended_results_name_the_call(rig):
    shout = rig.shop(ROUTES, result_extended=True).tasks["shout"]
    rig.bridged(celery_app="shop")
    last = (shout.s("a") | shout.s()).delay()
    for result, args in ((last, ["A"]), (last.parent, ["a"])):
        result.get(60)
        shown = result.name, result.args, result.worker, result.queue
        assert shown == ("shout", args, "jitney@w0", "q")


@pytest.mark.parametrize("setting", ["celery_broker_url", "celery_result_backend"])
def test_a_server_of_celerys_that_can_lose_work_stops_the_start(rig, setting):
    worker = rig.bridged(wait=False, **{setting: rig.server("appendonly no").url})
    assert refusal(worker).startswith(f"error: {setting}: Redis at")
    assert "appendonly yes" in refusal(worker)


def test_an_apps_broker_is_checked_too(rig):
    rig.shop(ROUTES, broker_url=rig.server("maxmemory 1gb", "maxmemory-policy allkeys-lru").url)
    worker = rig.bridged(celery_app="shop", wait=False)
    assert refusal(worker).startswith("error: Celery's broker_url: Redis at")


def test_allow_volatile_redis_covers_celerys_servers(rig):
    url = rig.server("appendonly no").url
    rig.bridged(celery_broker_url=url, celery_result_backend=url, allow_volatile_redis=True)
    assert rig.producer(url, url).send_task("t", ["a"], queue="q").get(60) == "A"


def test_a_broker_that_is_loading_is_judged_once_it_has_loaded(rig):
    broker = rig.server("appendonly no")
    broker.restart_loading()
    worker = rig.bridged(celery_broker_url=broker.url, wait=False)
    until(lambda: worker.events("celery_trouble"))
    broker.end_load()
    assert "appendonly yes" in refusal(worker)
