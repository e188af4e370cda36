"""Servers that answer, but not yet or not to everything, and timeouts that are short."""

import contextlib
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from jitney import BrokerUnavailable, JitneyError, Queue
from support.celery_rig import message, own_rig
from support.rig import JITNEY
from support.scraping import get, metric
from support.servers import free_port
from support.waiting import until

ECHO = "q=support.handlers:echo"
rig = own_rig


def refusals(server, code):
    return server.redis.info("errorstats").get(f"errorstat_{code}", {}).get("count", 0)


def test_every_door_waits_for_a_redis_that_is_loading(rig, monkeypatch):
    monkeypatch.setenv("JITNEY_REDIS_RETRY_S", "100")
    broker, port = rig.server(), free_port()
    broker.redis.lpush("q", message([["celery"], {}, {}], id="c"))
    rig.xadd(input='"kept"')
    for server in (rig.main, broker):
        server.restart_loading()
    with (
        subprocess.Popen(
            [*JITNEY, "status", "--json"], env=rig.environment, stdout=subprocess.PIPE
        ) as status,
        ThreadPoolExecutor() as pool,
    ):
        try:
            until(lambda: refusals(rig.main, "LOADING") > 6)
            submitted = pool.submit(rig.queue().submit, "first")
            worker = rig.bridged(ECHO, wait=False, metrics_port=port, celery_broker_url=broker.url)
            stopped = rig.worker(ECHO, wait=False)
            for one in (worker, stopped):
                one.await_serving()
                assert "LOADING" in until(lambda one=one: one.events("redis_trouble"))[0]["reason"]
            assert (get(port, "/healthz")[0], get(port, "/readyz")[0]) == (200, 503)
            assert stopped.stop() == 0
            assert (status.poll(), submitted.done()) == (None, False)
        finally:
            for server in (rig.main, broker):
                server.end_load()
        assert submitted.result().result(60) == "first"
        assert json.load(status.stdout)["queues"].keys() == {"q"}
    assert rig.results(1)[0]["output"] == '"kept"'
    assert rig.producer().AsyncResult("c").get(60) == "celery"


@contextlib.contextmanager
def busy(rig):
    def spin():
        with contextlib.suppress(redis.ResponseError):
            redis.Redis("127.0.0.1", rig.main.port, socket_timeout=None).eval("while 1 do end", 0)

    def is_busy():
        with contextlib.suppress(redis.ResponseError):
            return not rig.redis.ping()
        return True

    rig.redis.config_set("busy-reply-threshold", 1)
    rig.url = rig.url.replace("/0", "/1")  # So that the handshake fails too.
    threading.Thread(target=spin, daemon=True).start()
    until(is_busy)
    yield "BUSY"
    rig.redis.script_kill()


@contextlib.contextmanager
def master_down(rig):
    rig.redis.config_set("replica-serve-stale-data", "no")
    rig.redis.replicaof("127.0.0.1", free_port())
    yield "cannot serve now"
    rig.redis.replicaof("no", "one")


@contextlib.contextmanager
def cluster_down(rig):
    rig.main = rig.server("cluster-enabled yes", f"cluster-port {free_port()}")
    rig.url = rig.url.replace("redis:", "redis+cluster:")
    yield "CLUSTERDOWN"
    rig.redis.execute_command("CLUSTER ADDSLOTSRANGE 0 16383")


@pytest.mark.parametrize("trouble", [busy, master_down, cluster_down])
def test_a_worker_and_a_first_call_wait_for_a_redis_that_cannot_serve_yet(rig, trouble):
    with ThreadPoolExecutor() as pool:
        with trouble(rig) as reason:
            worker = rig.worker(ECHO, wait=False)
            until(lambda: worker.events("redis_trouble") or worker.process.poll())
            assert reason in worker.events("redis_trouble")[0]["reason"]
            submitted = pool.submit(rig.queue().submit, "first")
            worker.await_serving()
        assert submitted.result().result(60) == "first"


@pytest.mark.parametrize("appendonly", ["no", "yes"])
def test_a_first_call_gives_up_on_a_load_after_redis_retry_s(rig, monkeypatch, appendonly):
    monkeypatch.setenv("JITNEY_REDIS_RETRY_S", "0.1")
    rig.main = rig.server(f"appendonly {appendonly}")
    rig.redis.set("kept", 1)
    rig.main.restart_loading()
    with pytest.raises(BrokerUnavailable, match="cannot serve now: LOADING"):
        rig.queue().submit("x")
    rig.main.end_load()
    assert rig.redis.get("kept") == b"1"


@pytest.mark.parametrize(
    "line", ['rename-command INFO ""', "user default on nopass ~* &* +@all -info"]
)
def test_with_no_info_every_door_serves_and_a_worker_warns_once_for_each_server(rig, line):
    rig.main, other, port = rig.server(line), rig.server(line), free_port()
    celery = {"celery_broker_url": other.url, "celery_result_backend": other.url}
    command = [*JITNEY, "exporter", "--metrics-port", str(port)]
    with subprocess.Popen(command, env=rig.environment) as exporter:
        try:
            worker = rig.bridged(ECHO, "b=support.handlers:echo", **celery)
            until(lambda: get(port, "/readyz")[0] == 200)
        finally:
            exporter.terminate()
    assert rig.queue().submit("x").result(60) == "x"
    assert rig.producer(other.url, other.url).send_task("t", ["y"], queue="q").get(60) == "y"
    warned = [event.get("setting") for event in worker.events("redis_unchecked")]
    assert warned == [None, "celery_broker_url"]


def test_a_short_socket_timeout_makes_no_blocking_call_an_outage(rig, monkeypatch):
    rig.redis.config_set("hz", 1)  # Even Celery's short waits then last up to a second.
    url = rig.url + "?socket_timeout=0.5"
    monkeypatch.setenv("JITNEY_REDIS_OUTAGE_S", "0")
    worker, queue = rig.bridged(ECHO, redis_url=url), rig.queue(url=url)
    assert queue.submit("warm").result(60) == "warm"

    def readers():
        return {one["id"] for one in rig.redis.client_list() if one["cmd"] in ("xread", "blmove")}

    before = until(lambda: len(found := readers()) == 3 and found)
    assert queue.submit("late", delay=2).result(60) == "late"
    assert before <= {one["id"] for one in rig.redis.client_list()}
    assert not worker.events("redis_trouble") + worker.events("celery_trouble")

    monkeypatch.setenv("JITNEY_MIN_REPLICAS", "1")
    monkeypatch.setenv("JITNEY_REDIS_RETRY_S", "0")
    with pytest.raises(BrokerUnavailable, match="only 0 of min_replicas"):
        rig.queue(url=url).submit("x")


def test_celerys_lists_count_as_waiting_if_the_settings_are_flags(rig):
    broker, port = rig.server(), free_port()
    broker.redis.lpush("q", *(message([[n], {}, {}], id=str(n)) for n in range(5)))
    settings = {"celery_broker_url": broker.url, "metrics_port": port, "max_queue_size": 2}
    rig.bridged(option="load_gate=load", wait=False, **settings)
    until(lambda: broker.redis.llen("q") == 3 and not broker.redis.keys("jitney:*"))
    assert metric(port, "queue_waiting") == 5
    rig.open("load")


@pytest.mark.parametrize(("name", "value"), [("REDIS_RETRY_S", "soon"), ("REDIS_URL", "nowhere")])
def test_a_bad_setting_is_a_jitney_error_and_a_value_error(monkeypatch, name, value):
    monkeypatch.setenv(f"JITNEY_{name}", value)
    with pytest.raises(JitneyError, match=name.lower()) as caught:
        Queue("q")
    assert isinstance(caught.value, ValueError)


def test_a_server_that_quotes_the_password_is_not_quoted(rig):
    server = rig.server('rename-command AUTH ""')
    with pytest.raises(JitneyError, match="AUTH") as caught:
        rig.queue(url=server.url.replace("//", "//me:hunter2@")).submit(1)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("command", [["status", "q"], ["exporter"]])
def test_a_bad_celery_url_is_named_as_that(rig, command):
    port = str(free_port())
    done = rig.cli(*command, JITNEY_CELERY_BROKER_URL="amqp://:hunter2@x", JITNEY_METRICS_PORT=port)
    assert done.returncode == 2
    assert done.stderr.startswith("error: celery_broker_url must start with")
