"""A worker starts only on a Redis that keeps what it accepts."""

import re
from contextlib import closing

import pytest

from jitney.broker.redis.connection import Connection
from jitney.broker.redis.server_check import check_server
from support.servers import free_port
from support.waiting import until

ECHO = "q=support.handlers:echo"
STOCK = "appendonly no"


def warning_for(url, allow_volatile=False):
    with closing(Connection(url, "q")) as connection:
        return check_server(connection, allow_volatile)


def refusal(rig):
    done = rig.cli("worker", ECHO)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    return line


def test_a_stock_server_is_refused_with_the_line_to_set(rig):
    rig.main = rig.server(STOCK, "save 3600 1 300 100 60 10000")
    assert "put `appendonly yes` in its redis.conf" in refusal(rig)


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-lru"])
def test_a_server_that_evicts_is_refused_with_the_line_to_set(rig, policy):
    rig.redis.config_set("maxmemory", "100mb", "maxmemory-policy", policy)
    assert re.search(f"is {policy}.*put `maxmemory-policy noeviction` in", refusal(rig))


def test_the_command_in_a_refusal_mends_every_cause(rig):
    rig.main = rig.server(STOCK, "maxmemory 100mb", "maxmemory-policy allkeys-random")
    rig.redis.execute_command(*re.search("`(CONFIG SET .*?)`", refusal(rig))[1].split())
    assert warning_for(rig.url) == {}


def test_allow_volatile_redis_serves_with_one_warning(rig):
    rig.main = rig.server(STOCK, "maxmemory 100mb", "maxmemory-policy allkeys-lru")
    worker = rig.worker(ECHO, "b=support.handlers:echo", allow_volatile_redis=True)
    assert rig.queue().submit("x").result(60) == "x"
    assert len(worker.events("redis_volatile")) == 1


def test_an_evicting_policy_with_no_maxmemory_is_a_warning(rig):
    rig.redis.config_set("maxmemory-policy", "volatile-lru")
    assert "volatile-lru" in warning_for(rig.url)["reason"]


def test_a_replica_stands_in_for_the_append_only_file(rig):
    primary = rig.server(STOCK)
    rig.server(STOCK, f"replicaof 127.0.0.1 {primary.port}")
    until(lambda: primary.redis.info("replication")["connected_slaves"])
    assert warning_for(primary.url) == {}


def behind_sentinel(rig):
    rig.main = rig.server(STOCK)
    sentinel = rig.server(f"sentinel monitor mine 127.0.0.1 {rig.main.port} 1", sentinel=True)
    rig.url = f"redis+sentinel://127.0.0.1:{sentinel.port}/mine"


def in_a_cluster(rig):
    rig.main = rig.server(STOCK, "cluster-enabled yes", f"cluster-port {free_port()}")
    rig.redis.execute_command("CLUSTER ADDSLOTSRANGE 0 16383")
    rig.url = rig.url.replace("redis:", "redis+cluster:")


@pytest.mark.parametrize("set_up", [behind_sentinel, in_a_cluster])
def test_where_failovers_happen_a_missing_replica_is_a_warning(rig, set_up):
    set_up(rig)
    assert "nor a replica" in warning_for(rig.url)["reason"]


@pytest.mark.parametrize("set_up", [behind_sentinel, in_a_cluster])
def test_where_failovers_happen_eviction_is_still_refused(rig, set_up):
    set_up(rig)
    rig.redis.config_set("maxmemory", "100mb", "maxmemory-policy", "allkeys-lru")
    assert "`CONFIG SET maxmemory-policy noeviction`" in refusal(rig)


def test_a_server_that_will_not_tell_is_a_warning(rig):
    server = rig.server(STOCK, 'rename-command INFO ""')
    assert warning_for(server.url)["event"] == "redis_unchecked"


def test_a_server_that_is_loading_is_refused_once_it_has_loaded(rig):
    rig.main = rig.server(STOCK)
    rig.main.restart_loading()
    worker = rig.worker(ECHO, wait=False)
    until(lambda: worker.events("redis_trouble"))
    rig.main.end_load()
    assert worker.process.wait(60) == 1
    assert "`appendonly yes`" in worker.output.splitlines()[-1]
