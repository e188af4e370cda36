"""No test may meet what an earlier one has done to the Redis server that they share."""

import signal

import pytest
import redis

from support import shared_servers
from support.servers import free_port
from support.waiting import until


def test_the_next_test_gets_the_same_process_with_no_data_and_no_statistics():
    with shared_servers.borrow() as first:
        first.redis.set("key", 1)
        first.redis.eval("redis.call('SELECT', 3) redis.call('SET', 'key', 1)", 0)
        pid = first.process.pid
    with shared_servers.borrow() as second:
        assert (second.process.pid, second.redis.info("keyspace")) == (pid, {})
        assert "cmdstat_set" not in second.redis.info("commandstats")


def test_a_client_that_was_left_behind_cannot_reach_the_next_test():
    with shared_servers.borrow() as first:
        left_behind = redis.Redis("127.0.0.1", first.port, retry=None)
        listener = left_behind.pubsub()
        listener.subscribe("channel")
        left_behind.ping()
    with shared_servers.borrow() as second:
        until(lambda: len(second.redis.client_list()) == 1)
        with pytest.raises(redis.ConnectionError):
            left_behind.set("key", 1)


def test_a_server_that_has_moved_starts_again_on_its_new_port_and_empty():
    with shared_servers.borrow():
        pass
    with shared_servers.borrow() as server:
        server.redis.set("key", 1)
        server.kill()
        server.start()
        assert server.redis.dbsize() == 0


def test_a_pause_does_not_last_into_the_next_test():
    with shared_servers.borrow() as first:
        first.redis.client_pause(600_000, all=False)
    with shared_servers.borrow() as second:
        assert second.redis.set("key", 1)


CHANGES = {
    "kill": lambda server: server.kill(),
    "restart": lambda server: (server.kill(), server.start()),
    "stop": lambda server: server.process.send_signal(signal.SIGSTOP),
    "setting": lambda server: server.redis.config_set("maxmemory", 1),
    "password": lambda server: server.redis.config_set("requirepass", "hunter2"),
    "user": lambda server: server.redis.execute_command("ACL SETUSER me on nopass"),
    "role": lambda server: server.redis.replicaof("127.0.0.1", free_port()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_server_that_a_test_has_changed_is_ended_and_replaced(change, monkeypatch):
    monkeypatch.setattr(shared_servers, "_MAX_ANSWER_S", 0.2)
    with shared_servers.borrow() as first:
        change(first)
    assert (first.process.poll(), first.folder.exists()) == (-signal.SIGKILL, False)
    with shared_servers.borrow() as second:
        assert second.redis.set("key", 1)
