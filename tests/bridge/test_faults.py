"""Kills, outages, full queues and other servers: no message and no result is lost."""

import base64
import json
import signal

import pytest

from jitney import TaskRejected
from jitney.broker.celery.lists import Lists
from support.celery_rig import await_listening, message, own_rig
from support.hand import Hand
from support.servers import free_port, tls_listener
from support.waiting import until

ECHO = "q=support.handlers:echo"
rig = own_rig


def stored(server, ids):
    metas = server.redis.mget([f"celery-task-meta-{task_id}" for task_id in ids])
    return all(metas) and [json.loads(meta)["result"] for meta in metas]


def test_sigkill_at_each_step_loses_nothing_and_doubles_nothing(rig):
    broker, backend = rig.server(), rig.server()
    settings = {"celery_broker_url": broker.url, "celery_result_backend": backend.url, "lease_s": 1}
    link = {"task": "next", "args": [], "kwargs": {}, "options": {"queue": "links"}}
    ids = []

    def send(count):
        new = [f"t{len(ids) + number}" for number in range(count)]
        canvases = [{"callbacks": [link] if task_id.endswith("0") else None} for task_id in new]
        messages = [message([[i], {}, c], id=i) for i, c in zip(new, canvases, strict=True)]
        broker.redis.lpush("q", *messages, f"garbage {len(ids)}")
        ids.extend(new)

    def start():
        worker = rig.bridged(**settings)
        send(10)
        until(lambda: stored(backend, ids))
        rig.assert_delivered()
        until(lambda: not set_aside())
        return worker

    def set_aside():
        return broker.redis.llen(Lists("q").keys[-1])

    # Before admission: the paused server drops the call of a client that has gone.
    worker = start()
    rig.redis.client_pause(60_000, all=False)
    send(600)
    until(set_aside)
    worker.kill()
    until(lambda: not rig.redis.info("clients")["blocked_clients"])
    rig.redis.client_unpause()
    assert not rig.admitted()

    # After admission, before the messages leave the broker: the stopped server keeps the call.
    worker = start()
    rig.main.process.send_signal(signal.SIGSTOP)
    send(600)
    until(set_aside)
    broker.redis.client_pause(60_000, all=False)
    rig.main.process.send_signal(signal.SIGCONT)
    until(lambda: rig.inside().has_task(ids[-600]))
    until(lambda: rig.is_idle() and rig.inside().claims())
    worker.kill()
    until(lambda: not broker.redis.info("clients")["blocked_clients"])
    broker.redis.client_unpause()
    assert set_aside()

    # With results in hand that the backend has not got.
    worker = start()
    backend.redis.client_pause(60_000, all=False)
    send(600)
    until(lambda: not any(map(broker.redis.llen, Lists("q").keys)) and rig.is_idle())
    until(rig.inside().claims)
    worker.kill()
    until(lambda: not backend.redis.info("clients")["blocked_clients"])
    backend.redis.client_unpause()

    start()
    assert stored(backend, ids) == [task_id.upper() for task_id in ids]
    assert sorted(rig.seen()) == sorted(ids)
    bodies = [base64.b64decode(json.loads(m)["body"]) for m in broker.redis.lrange("links", 0, -1)]
    assert sorted(json.loads(body)[0][0] for body in bodies) == sorted(
        task_id.upper() for task_id in ids if task_id.endswith("0")
    )
    until(lambda: not broker.redis.exists("q") and not broker.redis.keys("jitney:*"))
    assert rig.figures().dead == 7
    until(lambda: not rig.inside().claims())


def test_a_task_of_a_tenant_that_is_over_its_budget_fails_with_the_periods_end(rig):
    rig.bridged(tenant_device_budgets_s="a=0")
    result = rig.producer().send_task("t", ["x"], queue="q", headers={"jitney_tenant": "a"})
    with pytest.raises(TaskRejected, match=r"the period ends at \d+-\d+-01T00:00:00Z"):
        result.get(60)


def test_messages_stay_in_celerys_lists_while_the_queue_is_full(rig):
    rig.bridged(max_queue_size=4, max_tenant_share=0.5, max_batch_size=1)
    app, queue = rig.producer(), rig.queue()

    def send(text, tenant):
        return app.send_task("t", [text], queue="q", headers={"jitney_tenant": tenant})

    rig.block(queue)
    results = [send(f"a{n}", "a") for n in range(3)] + [send(f"b{n}", "b") for n in range(5)]
    until(lambda: (rig.admitted(), rig.redis.llen("q"), rig.figures().waiting) == (4, 4, 8))
    rig.open()
    assert [result.get(60) for result in results] == [
        "A0",
        "A1",
        "A2",
        *(f"B{n}" for n in range(5)),
    ]
    assert [text for text in rig.seen() if text[0] == "b"] == [f"b{n}" for n in range(5)]
    rig.assert_delivered()


def test_priorities_of_messages_sent_before_any_worker(rig):
    app = rig.producer()
    calls = {f"p{level}": {"priority": level} for level in (9, 3, 2, 0)}
    calls["high"] = {"headers": {"jitney_priority": "high"}}
    results = [app.send_task("t", [text], queue="q", **call) for text, call in calls.items()]
    # An instance would let a lower priority pass whenever the machine has slowed a batch.
    rig.bridged(option="load_gate=never", wait=False)
    until(lambda: rig.admitted() == 5)
    assert Hand(rig.url, "by-hand").serve() == ["high", "p2", "p0", "p3", "p9"]
    assert [result.get(60) for result in results] == list(calls)


def test_it_sits_out_an_outage_and_a_full_server(rig, monkeypatch):
    other = rig.server()
    monkeypatch.setenv("CELERY_BROKER_URL", f"redis://127.0.0.1:{rig.main.port}/5")
    worker = rig.bridged(celery_broker_url=other.url, celery_result_backend=other.url)
    monkeypatch.delenv("CELERY_BROKER_URL")
    other.redis.lpush("q", message([["gate:a"], {}, {}], id="during"))
    until(lambda: rig.figures().running)
    other.kill()
    rig.open()
    until(lambda: "delivery" in [line["part"] for line in worker.events("celery_trouble")])
    assert rig.queue().submit("native").result(60) == "NATIVE"
    other.start()
    app = rig.producer(other.url, other.url)
    assert app.AsyncResult("during").get(60) == "GATE:A"
    await_listening(app, "w0")
    assert worker.events("variable_ignored")

    with other.redis.pipeline() as together:
        together.lpush("q", message([["backlog"], {}, {}], id="backlog"))
        together.config_set("maxmemory", 1).execute()
    assert until(lambda: stored(other, ["backlog"])) == ["BACKLOG"]
    other.kill()
    assert worker.stop() == 0


def test_a_link_that_redis_denies_waits_and_holds_up_nothing(rig):
    rig.redis.execute_command("ACL SETUSER me on >pw ~jitney:* ~q* ~celery* ~_kombu* &* +@all")
    rig.bridged(ECHO, redis_url=rig.url.replace("//", "//me:pw@"), lease_s=1)
    app = rig.producer()
    links = [app.signature("t", queue=name) for name in ("q-allowed", "denied")]
    linked = app.send_task("t", ["x"], queue="q", link=links)
    until(lambda: rig.workers[0].events("celery_canvas_put_off"))
    assert app.send_task("t", ["y"], queue="q").get(60) == "y"
    rig.redis.execute_command("ACL SETUSER me ~denied*")
    assert linked.get(60) == "x"
    assert rig.redis.llen("denied") == rig.redis.llen("q-allowed") == 1


def sentinel(rig):
    watch = f"sentinel monitor mine 127.0.0.1 {rig.main.port} 1"
    port = rig.server(watch, "requirepass s3", sentinel=True, password="s3").port
    return f"redis+sentinel://127.0.0.1:{port}/mine/0?sentinel_password=s3"


def unix_socket(rig):
    rig.main = rig.server("unixsocket ../socket")
    return f"unix://{rig.folder / 'socket'}"


def tls(rig):
    listener, url = tls_listener(rig.folder)
    rig.main = rig.server(*listener, "user me on >p@ss ~* &* +@all -@dangerous")
    return url.format("me:p%40ss")


@pytest.mark.parametrize("kind", [sentinel, unix_socket, tls])
def test_celery_uses_any_kind_of_redis_url(rig, kind):
    url = kind(rig)
    worker, app = rig.bridged(ECHO, redis_url=url), rig.producer()
    step = app.signature("t", queue="q")
    assert (step.clone(["x"]) | step).delay().get(60) == "x"
    await_listening(app, "w0")
    assert worker.stop() == 0
    assert not worker.events("celery_trouble")


def test_queues_may_lie_in_a_cluster_if_celery_does_not(rig):
    node = rig.server("cluster-enabled yes", f"cluster-port {free_port()}")
    node.redis.execute_command("CLUSTER ADDSLOTSRANGE 0 16383")
    until(lambda: node.redis.execute_command("CLUSTER INFO")["cluster_state"] == "ok")
    plain, app = rig.url, rig.producer()
    rig.url = node.url.replace("redis:", "redis+cluster:")
    rig.bridged(ECHO, celery_broker_url=plain, celery_result_backend=plain)
    assert app.send_task("t", ["x"], queue="q").get(60) == "x"


def test_a_server_that_celery_cannot_use_stops_the_start(rig):
    node = rig.server("cluster-enabled yes", f"cluster-port {free_port()}")
    cluster = node.url.replace("redis:", "redis+cluster:")
    cases = (
        ("--redis-url", cluster, "Celery cannot use a Redis Cluster, which redis_url names"),
        ("--celery-result-backend", node.url, "Cluster, which celery_result_backend names"),
        ("--celery-broker-url", "amqp://me:hunter2@127.0.0.1", "celery_broker_url must start with"),
    )
    workers = [rig.bridged(ECHO, flag, url, wait=False) for flag, url, _ in cases]
    for worker, (_, _, complaint) in zip(workers, cases, strict=True):
        assert worker.process.wait(60) != 0
        assert complaint in worker.output.splitlines()[-1]
        assert "hunter2" not in worker.output
