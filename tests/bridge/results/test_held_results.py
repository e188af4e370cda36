"""Results that wait for Celery's backend are counted, listed and bounded, and none is lost."""

import json

from support.celery_rig import message, own_rig
from support.waiting import until

ECHO = "q=support.handlers:echo"
rig = own_rig


def test_results_outlast_their_ttl_in_sight_while_the_backend_is_down(rig):
    backend = rig.server()
    rig.bridged(ECHO, celery_result_backend=backend.url)
    until(lambda: rig.workers[0].events("celery_ready"))
    backend.kill()
    brief = {"jitney_result_ttl": 0.001, "jitney_tenant": "acme"}
    rig.redis.lpush("q", *(message([[name], {}, {}], id=name, **brief) for name in "abc"))
    until(lambda: rig.figures().held == 3 and rig.workers[0].events("celery_trouble"))
    until(lambda: not rig.inside().has_task("c"))

    lines = rig.cli("task", "list", "q", "--status", "held").stdout.splitlines()
    listed = [(one["id"], one["tenant"], one["held_for"]) for one in map(json.loads, lines)]
    assert sorted(listed) == [(name, "acme", "celery") for name in "abc"]
    backend.start()
    app = rig.producer(backend=backend.url)
    assert [app.AsyncResult(name).get(60) for name in "abc"] == ["a", "b", "c"]
    rig.assert_delivered()


def test_tasks_wait_once_held_results_fill_a_quarter_of_maxmemory(rig):
    rig.redis.config_set("maxmemory", 64 * 2**20)
    broker, backend, text = rig.server(), rig.server(), "x" * 2**18
    servers = {"celery_broker_url": broker.url, "celery_result_backend": backend.url}
    rig.bridged(ECHO, max_batch_size=1, **servers)
    until(lambda: rig.workers[0].events("celery_ready"))
    backend.kill()
    for n in range(80):
        broker.redis.lpush("q", message([[text], {}, {}], id=f"t{n}", jitney_result_ttl=0))
    until(lambda: rig.figures().held >= 64 and rig.admitted() == 80)
    for _ in range(20):  # Each would have let one more Celery task run, were they not held back.
        assert rig.queue().submit("native").result(60) == "native"
    assert rig.figures().held < 70

    backend.start()
    until(lambda: len(backend.redis.keys("celery-task-meta-*")) == 80)
    rig.assert_delivered()
