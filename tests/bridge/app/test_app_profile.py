"""What is read from a stock Celery app, and what is refused by name. Nothing connects."""

import ssl
from datetime import timedelta

import pytest
from celery import Celery

from jitney.base.errors import StartError
from jitney.bridge.app_profile import read_profile
from jitney.bridge.servers import Servers
from jitney.bridge.task_names import TaskNames, choose_names
from jitney.config import QueueSettings, Settings

DAY_S = 86_400
SENTINELS = "sentinel://:pw@127.0.0.1:1/3;sentinel://:pw@127.0.0.1:2/3"
MASTER = {"master_name": "mine", "sentinel_kwargs": {"password": "s"}}


# Celery 5.7 prefers task_routes, but apps still name a queue on the task.
pytestmark = pytest.mark.filterwarnings("ignore::celery.exceptions.CDeprecationWarning")


def idle():
    pass


def profile_of(tasks=None, settings=None, **conf):
    app = Celery(set_as_current=False)
    app.conf.update(conf)
    for name, options in (tasks or {}).items():
        app.task(idle, name=name, shared=False, **options)
    return read_profile(app, Settings(**settings or {}))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("redis://127.0.0.1", "redis://127.0.0.1:6379/0"),
        ("redis://me:p%40ss%2F@127.0.0.1:1/2", "redis://me:p%40ss%2F@127.0.0.1:1/2"),
        ("redis://[::1]:1/2", "redis://[::1]:1/2"),
        ("redis+socket://:pw@/run/r.sock?virtual_host=4", "unix://:pw@/run/r.sock?db=4"),
        (
            "rediss://127.0.0.1:1/2?ssl_cert_reqs=CERT_REQUIRED",
            "rediss://127.0.0.1:1/2?ssl_cert_reqs=required",
        ),
        (SENTINELS, "redis+sentinel://:pw@127.0.0.1:1,127.0.0.1:2/mine/3?sentinel_password=s"),
    ],
    ids=["plain", "login", "ipv6", "socket", "tls", "sentinel"],
)
def test_celerys_urls_become_jitneys(theirs, ours):
    options = {"broker_transport_options": MASTER, "result_backend_transport_options": MASTER}
    profile = profile_of(broker_url=theirs, result_backend=theirs, **options)
    assert (profile.broker_url, profile.backend_url) == (ours, ours)


def test_tls_that_is_set_beside_the_urls_is_kept():
    url, tls = "redis://127.0.0.1:1/0", {"ssl_cert_reqs": ssl.CERT_NONE}
    profile = profile_of(
        broker_url=url, result_backend=url, broker_use_ssl=tls, redis_backend_use_ssl=tls
    )
    assert {profile.broker_url, profile.backend_url} == {
        "rediss://127.0.0.1:1/0?ssl_cert_reqs=none"
    }


@pytest.mark.parametrize("conf", [{}, {"broker_url": "memory://", "result_backend": "disabled"}])
def test_an_app_that_names_no_server_gets_redis_url(conf):
    servers = Servers(settings := Settings(), profile_of(**conf))
    assert {servers.broker.url, servers.backend.url} == {settings.redis_url}


def test_celerys_variables_count_as_the_apps_own(monkeypatch):
    monkeypatch.setenv("CELERY_RESULT_BACKEND", "redis://127.0.0.1:1/7")
    assert Servers(Settings(), profile_of()).backend.url == "redis://127.0.0.1:1/7"


def test_a_setting_outranks_an_app_whose_server_is_no_redis():
    given = {"celery_broker_url": "redis://127.0.0.1:1/5"}
    profile = profile_of(settings=given, broker_url="amqp://127.0.0.1")
    assert Servers(Settings(**given), profile).broker.url == "redis://127.0.0.1:1/5"


@pytest.mark.parametrize(
    ("conf", "complaint"),
    [
        ({"broker_url": "amqp://me:hunter2@127.0.0.1"}, "broker_url is not Redis but amqp"),
        ({"broker_url": "hunter2"}, "broker_url is not Redis"),
        ({"result_backend": "db+postgresql://me:hunter2@127.0.0.1"}, "is not Redis but db.post"),
        ({"result_backend": "django-db"}, "result_backend is not Redis.*celery_result_backend"),
        ({"result_backend": "rpc://"}, "result_backend is not Redis but rpc"),
        ({"broker_url": "redis://:hunter2/x@127.0.0.1"}, "broker_url has a port"),
        ({"result_backend": "redis://:hunter2#x@127.0.0.1"}, "result_backend has a port"),
        ({"broker_url": "redis://:hunter2@127.0.0.1:1;redis://127.0.0.1:2"}, "fail over"),
        ({"broker_read_url": "redis://:hunter2@127.0.0.1"}, "broker_read_url"),
        ({"task_serializer": "pickle"}, "task_serializer is 'pickle'"),
        ({"result_serializer": "msgpack"}, "result_serializer is 'msgpack'"),
    ],
    ids=range(11),
)
def test_what_a_worker_cannot_follow_is_refused_by_name_and_without_secrets(conf, complaint):
    with pytest.raises(StartError, match=complaint) as refused:
        profile_of(**conf)
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize(
    ("conf", "settings", "result_s", "failure_s", "chord_s"),
    [
        ({}, {}, DAY_S, DAY_S, DAY_S),
        ({"result_expires": timedelta(days=7)}, {}, 7 * DAY_S, 7 * DAY_S, 7 * DAY_S),
        ({"result_expires": 60, "result_failure_expires": 600}, {}, 60, 600, DAY_S),
        ({"result_expires": 60, "result_chord_expires": 600}, {}, 60, 60, 600),
        ({"result_expires": None}, {}, 0, 0, 0),
        ({"result_expires": 60}, {"result_ttl_s": 3600}, 3600, 3600, DAY_S),
    ],
    ids=["default", "timedelta", "failures", "chords", "never", "set to jitney's default"],
)
def test_how_long_results_are_kept(conf, settings, result_s, failure_s, chord_s):
    expiry = Servers(Settings(), profile_of(**conf)).expiry(QueueSettings(**settings))
    assert expiry == (result_s, failure_s, chord_s)


@pytest.mark.parametrize(
    ("tasks", "conf"),
    [
        ({"a": {"queue": "q"}, "b": {}}, {}),
        ({"a": {}, "b": {}}, {"task_routes": {"a": {"queue": "q"}}}),
        ({"a": {}, "b": {}}, {"task_routes": lambda name, *_, **__: {"a": "q"}[name]}),
        ({"b": {}}, {"task_routes": {"a": "q", "celery.chord_unlock": "q"}}),
    ],
    ids=["decorator", "table", "function", "only in the routes"],
)
def test_a_queue_stands_for_the_one_task_that_the_app_routes_to_it(tasks, conf):
    assert choose_names("q", QueueSettings(), profile_of(tasks, **conf)) == TaskNames(routed="a")


@pytest.mark.parametrize(
    ("tasks", "conf", "complaint"),
    [
        ({"a": {}}, {"task_default_queue": "q"}, "default queue.*celery_tasks"),
        ({"a": {}, "b": {}}, {"task_routes": {"*": "q"}}, "such as a and b.*celery_tasks"),
        ({"b": {"queue": "q"}}, {"task_routes": {"a": "q"}}, "such as a and b.*celery_tasks"),
        ({"a": {"queue": "q", "serializer": "pickle"}}, {}, "a has the serializer pickle"),
        ({"a": {"queue": "q", "rate_limit": "30/m"}}, {}, "rate_limit of 0.5 a second"),
        ({"a": {"queue": "q", "backend": "its own"}}, {}, "a backend of its own"),
    ],
    ids=["default", "shared", "shared with a route", "serializer", "rate", "backend"],
)
def test_a_queue_that_cannot_be_served_as_the_app_means_it_is_refused(tasks, conf, complaint):
    with pytest.raises(StartError, match=complaint):
        choose_names("q", QueueSettings(), profile_of(tasks, **conf))


def test_the_queues_rate_limit_stands_in_for_the_tasks():
    profile = profile_of({"a": {"queue": "q", "rate_limit": "30/m"}})
    assert choose_names("q", QueueSettings(rate_limit=0.5), profile).include("a")


def test_no_pattern_covers_any_of_celerys_own_tasks():
    own = [name for name in Celery(set_as_current=False).tasks if name.startswith("celery.")]
    assert len(own) >= 9
    assert not any(map(TaskNames(("*",)).include, own))
