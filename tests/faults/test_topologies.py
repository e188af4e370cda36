import contextlib
import itertools
import json
import threading

import pytest
from redis.crc import key_slot

from jitney import BrokerUnavailable, Queue
from jitney.config import ConfigError
from support.clusters import cluster_node, form_cluster
from support.layout import Inside
from support.servers import free_port, tls_listener
from support.waiting import until


class Load:
    """Submits steadily from a thread. On exit, every accepted task has its own result."""

    def __init__(self, queue):
        self._queue, self._done = queue, threading.Event()
        self.tasks = []
        self._thread = threading.Thread(target=self._run)

    def _run(self):
        for first in itertools.count(0, 10):
            texts = [f"t{number}" for number in range(first, first + 10)]
            with contextlib.suppress(BrokerUnavailable):
                self.tasks += zip(texts, self._queue.submit_many(texts, reply_to="me"), strict=True)
            if self._done.wait(0.02):
                return

    def flows(self):
        count = len(self.tasks)
        until(lambda: len(self.tasks) > count + 50)
        self.tasks[-1][1].result(60)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def assert_each_answered_once(self, rig):
        assert [task.result(60) for _, task in self.tasks] == [
            text.upper() for text, _ in self.tasks
        ]
        rig.assert_drained()
        answered = [result["id"] for result in rig.results(len(self.tasks), "me")]
        assert len(answered) == len(set(answered))
        assert {task.id for _, task in self.tasks} <= set(answered)
        assert len(rig.journal("loads")) == 1


def is_synced(replica):
    return replica.redis.info("replication").get("master_link_status") == "up"


def test_sentinel_failover_under_load(rig, monkeypatch):
    monkeypatch.setenv("JITNEY_MIN_REPLICAS", "1")
    primary = rig.main
    replica = rig.server(f"replicaof 127.0.0.1 {primary.port}")
    until(lambda: is_synced(replica))
    watch = (
        f"sentinel monitor mine 127.0.0.1 {primary.port} 2",
        "sentinel down-after-milliseconds mine 1500",
    )
    timeout, secret = "sentinel failover-timeout mine 4000", "requirepass s3"
    sentinels = [
        rig.server(*watch, timeout, secret, sentinel=True, password="s3") for _ in range(3)
    ]
    for one in sentinels:
        until(lambda one=one: one.redis.sentinel_master("mine")["num-other-sentinels"] == 2)
        until(lambda one=one: one.redis.sentinel_slaves("mine"))
    hosts = ",".join(
        f"127.0.0.1:{port}" for port in (free_port(), *(one.port for one in sentinels))
    )
    rig.url = url = f"redis+sentinel://{hosts}/mine/0?sentinel_password=s3"
    rig.worker()
    with Load(rig.queue()) as load:
        load.flows()
        primary.kill()
        # Not asked of the replica itself: promotion cuts its connections.
        until(lambda: sentinels[0].redis.sentinel_master("mine")["port"] == replica.port, 120)
        rig.server(f"replicaof 127.0.0.1 {replica.port}")
        load.flows()
    rig.main, rig.url = replica, url
    load.assert_each_answered_once(rig)
    assert json.loads(rig.cli("status", "--json").stdout)["queues"].keys() == {"q"}


def test_a_primary_that_becomes_a_replica_during_blocked_reads_is_left_for_the_new_one(rig):
    old = rig.main
    new = rig.server(f"replicaof 127.0.0.1 {old.port}")
    until(lambda: is_synced(new))
    sentinel = rig.server(f"sentinel monitor mine 127.0.0.1 {old.port} 1", sentinel=True)
    rig.url = f"redis+sentinel://127.0.0.1:{sentinel.port}/mine"
    rig.worker()
    queue = rig.queue()
    task = rig.block(queue)
    until(lambda: old.redis.info("clients")["blocked_clients"] == 2)
    until(
        lambda: [one for one in sentinel.redis.sentinel_slaves("mine") if one["flags"] == "slave"]
    )
    # Redis's own failover swaps the roles with no loss; then Sentinel is told of it.
    old.redis.execute_command("FAILOVER")
    until(lambda: new.redis.role()[0] == b"master" and old.redis.role()[0] == b"slave")
    sentinel.redis.sentinel_remove("mine")
    sentinel.redis.sentinel_monitor("mine", "127.0.0.1", new.port, 1)
    rig.open()
    assert (task.result(60), queue.submit("after").result(60)) == ("GATE:A", "AFTER")
    assert rig.seen() == ["gate:a", "after"]


def test_a_stage_on_another_node_gets_each_task_once_through_kills(rig):
    durable = "appendonly yes", "appendfsync always", "cluster-require-full-coverage no"
    form_cluster(nodes := [cluster_node(rig, *durable) for _ in range(3)])
    node_of = {name: nodes[key_slot(name.encode()) // 5462] for name in "abc"}
    assert len(set(node_of.values())) == 3
    rig.url = f"redis+cluster://127.0.0.1:{nodes[0].port}"
    first = [rig.worker("a=support.handlers:first", lease_s=1) for _ in range(2)]
    rig.worker("b=support.handlers:second", max_queue_size=400, lease_s=1)
    rig.admin("b").pause(True)
    queue, texts = rig.queue("a"), [f"t{number}" for number in range(600)]
    tasks = queue.submit_many(texts[:300], then=["b"], notify="c")
    first[0].kill()
    until(lambda: rig.figures("b").waiting == 300)
    node_of["b"].kill()
    tasks += queue.submit_many(texts[300:], then=["b"], notify="c")
    until(lambda: first[1].events("delivery_put_off"))
    node_of["b"].start()
    until(lambda: rig.figures("b").waiting == 400 and rig.is_idle("a"))
    first[1].kill()
    assert (tasks[0].status(), tasks[0].cancel()) == ("waiting", True)
    rig.admin("b").pause(False)

    assert [task.result(60) for task in tasks[1:]] == [f"{text} a b" for text in texts[1:]]
    given = sorted(text for batch in rig.journal("b") for text in batch)
    assert given == sorted(f"{text} a" for text in texts[1:])
    until(lambda: not Inside(node_of["a"].redis, "a").stored_for_deliveries())
    assert rig.figures("c").waiting == 600


def test_a_cluster_with_a_slot_move_and_a_failover_under_load(rig, monkeypatch):
    *nodes, standby = everyone = [cluster_node(rig) for _ in range(4)]
    form_cluster(everyone)
    slot = key_slot(b"q")
    source, target = nodes[slot // 5462], nodes[slot // 5462 - 1]
    standby.ask("REPLICATE", target.id)
    until(lambda: is_synced(standby) and all(b"slave" in one.ask("NODES") for one in nodes))

    refused = rig.cli("worker", "embed", "--redis-url", source.url)
    assert "write redis+cluster://" in refused.stderr
    rig.url = url = f"redis+cluster://127.0.0.1:{target.port}"
    rig.worker("q=support.handlers:Scripted", "b=support.handlers:echo", "c=support.handlers:echo")
    assert [rig.queue(name).submit(1).result(30) for name in "bc"] == [1, 1]
    assert [list(rig.queue(name).submit_job([1, 2]).results()) for name in "bc"] == [[1, 2]] * 2
    assert json.loads(rig.cli("status", "--json").stdout)["queues"].keys() == {"q", "b", "c"}

    with Load(rig.queue()) as moving:
        moving.flows()
        target.ask("SETSLOT", slot, "IMPORTING", source.id)
        source.ask("SETSLOT", slot, "MIGRATING", target.id)
        while keys := source.ask("GETKEYSINSLOT", slot, 5):
            source.redis.migrate("127.0.0.1", target.port, keys, 0, 5000)
        for one in (target, *(other for other in nodes if other is not target)):
            one.ask("SETSLOT", slot, "NODE", target.id)
        moving.flows()
    rig.main, rig.url = target, url
    moving.assert_each_answered_once(rig)

    monkeypatch.setenv("JITNEY_MIN_REPLICAS", "1")
    with Load(rig.queue()) as failing:
        failing.flows()
        target.kill()
        until(lambda: standby.redis.role()[0] == b"master", 120)
        spare = cluster_node(rig)
        spare.ask("MEET", "127.0.0.1", standby.port, standby.bus)
        until(lambda: standby.id in spare.ask("NODES"))
        spare.ask("REPLICATE", standby.id)
        failing.flows()
    rig.main, rig.url = standby, url
    failing.assert_each_answered_once(rig)


def test_submit_fails_plainly_if_too_few_replicas_confirm(rig, monkeypatch):
    monkeypatch.setenv("JITNEY_MIN_REPLICAS", "1")
    monkeypatch.setenv("JITNEY_REDIS_RETRY_S", "0")
    with pytest.raises(BrokerUnavailable, match="only 0 of min_replicas = 1"):
        rig.queue().submit("x")


def test_tls_and_an_acl_user_with_only_the_documented_rights(rig):
    listener, url = tls_listener(rig.folder)
    rig.main = rig.server(
        *listener,
        "user jitney on >p@ss ~jitney:* +@all -@dangerous +info",
        "user stranger on >pw ~other:* +@all",
    )
    rig.url = url.format("jitney:p%40ss")
    assert not rig.worker().events("redis_unchecked")
    assert list(rig.queue().map(list("ab"))) == ["A", "B"]
    assert list(rig.queue().submit_job(list("ab")).results()) == ["A", "B"]
    assert rig.queue().submit("x" * 12_000_000).result(60) == "X" * 12_000_000
    assert "w0/0" in rig.cli("status").stdout
    for login in ("jitney:wrong", "stranger:pw"):
        done = rig.cli("worker", "q=support.handlers:echo", "--redis-url", url.format(login))
        assert done.returncode == 1
        assert "denies access" in done.stderr.splitlines()[-1]
    with pytest.raises(BrokerUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
        rig.queue(url=rig.url.partition("?")[0]).submit(1)


def test_a_unix_socket(rig, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "r"
    rig.main = rig.server(f"unixsocket {path}")
    rig.url = f"unix://{path}?db=2"
    rig.worker()
    assert rig.queue().submit("x").result(30) == "X"
    assert rig.redis.info("keyspace").keys() == {"db2"}


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("localhost:6379", "must start with"),
        ("redis://:hunter2/x@localhost", "percent-encode"),
        ("redis://:hunter2#x@localhost", "percent-encode"),
        ("redis://:hunter2?x@localhost", "percent-encode"),
        ("redis://localhost:port", "check its port"),
        ("redis://localhost/zero", "database number"),
        ("redis://localhost?colour=red", "colour"),
        ("redis+sentinel://localhost:26379", "must name the service"),
    ],
)
def test_a_bad_url_names_its_fault_and_not_its_password(url, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        Queue("q", url)
    assert "hunter2" not in str(caught.value)


def test_a_node_that_is_silent_holds_up_no_queue_and_no_chain_on_another(rig):
    config = "cluster-require-full-coverage no"
    form_cluster(nodes := [cluster_node(rig, config) for _ in range(3)])
    names = [[], [], []]
    for name in (f"q{number}" for number in range(100)):
        names[key_slot(name.encode()) // 5462].append(name)
    (healthy, *sources), (second, *_), stranded = names[0][:11], names[1], names[2][:20]
    # No round trip to the silent node ends by itself while this test lasts.
    rig.url = f"redis+cluster://127.0.0.1:{nodes[0].port}?socket_timeout=1000"
    served = [healthy, second, *sources, *stranded]
    handlers = [f"{name}=support.handlers:echo" for name in served]
    rig.worker(*handlers, max_loaded=len(served), wait=False).await_serving(len(served))
    nodes[2].redis.client_pause(1_000_000, all=False)
    for source in sources:
        rig.queue(source).submit("stuck", notify=stranded[0])
    until(lambda: all(rig.figures(source).held for source in sources))
    assert rig.queue(healthy).submit("x", then=[second]).result(30) == "x"
