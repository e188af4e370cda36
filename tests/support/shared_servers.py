"""Redis servers that the tests of one process use in turn.

A server goes to the next test only if it is as it was at its start, so a test may kill or
reconfigure the one that it has. It is emptied in between, and moves to a new port, where no client
or process that an earlier test has left behind can find it. Only its scripts stay loaded.
"""

import contextlib
import tempfile

import psutil
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from .servers import Server, free_port

_ANSWER_S = 5
"""A server that is busy or paused for longer than this is replaced."""


class _SharedServer(Server):
    def __init__(self, folder):
        super().__init__(folder)
        self._first_process = self.process
        self._first_setup = _setup_of(self.redis)

    def reset(self):
        """Make it like a new one. Returns False if a test has changed more than its data."""
        if self.process is not self._first_process or self.process.poll() is not None:
            return False
        if psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED:
            return False
        self.redis.close()
        try:
            with self._connect(socket_timeout=_ANSWER_S) as control:
                control.client_unpause()
                if _setup_of(control) != self._first_setup:
                    return False
                self._move_to(free_port(), control)
                for kind in ("normal", "pubsub"):
                    control.client_kill_filter(_type=kind, skipme=True)
                control.flushall()
                control.slowlog_reset()
                control.config_resetstat()
        except redis.RedisError:
            return False
        self.redis = self._connect()
        return self.redis.ping()

    def _connect(self, **options):
        return redis.Redis(
            "127.0.0.1", self.port, protocol=2, retry=Retry(NoBackoff(), 0), **options
        )

    def _move_to(self, port, control):
        control.config_set("port", port)
        config = self.folder / "redis.conf"  # For a test that kills it and starts it again.
        config.write_text(config.read_text().replace(f"port {self.port}\n", f"port {port}\n"))
        self.port, self.url = port, f"redis://127.0.0.1:{port}/0"


def _setup_of(client):
    """All that a test can change in a server and that emptying it does not undo."""
    replication = client.info("replication")
    return {
        "config": client.config_get("*") | {"port": None},
        "users": client.acl_list(),
        "replication": [replication[name] for name in ("role", "master_replid")],
        "snapshots": client.info("persistence")["rdb_saves"],
    }


class SharedServers:
    """It has several only while fixtures of different scopes each use one."""

    def __init__(self):
        self._folder = None
        self._idle = []

    @contextlib.contextmanager
    def borrow(self):
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="jitney-tests-")
        server = (
            self._idle.pop()
            if self._idle
            else _SharedServer(tempfile.mkdtemp(dir=self._folder.name))
        )
        is_reusable = False
        try:
            yield server
        finally:
            try:
                is_reusable = server.reset()
            finally:
                if is_reusable:
                    self._idle.append(server)
                else:
                    server.kill()

    def close(self):
        while self._idle:
            self._idle.pop().kill()
        if self._folder:
            self._folder.cleanup()
            self._folder = None
