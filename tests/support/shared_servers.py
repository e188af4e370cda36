"""Redis servers that the tests of one process use in turn.

A server goes to the next test only if it is set up as at its start, so a test may kill or
reconfigure the one that it has. In between, it is emptied and moves to a new port, where no client
or process that an earlier test has left behind can find it. Only its scripts stay loaded, which
saves a tenth of a second for each test.
"""

import contextlib
import shutil
import tempfile

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from .servers import Server, free_port

_MAX_ANSWER_S = 5
"""A server that is stopped, paused or busy for longer than this is replaced."""
_MAX_FILE_BYTES = 2**28
"""So is one whose append-only file has grown past this."""
_MAX_EMPTY_BYTES = 5 * 2**20
"""And one that uses this much when it is empty, since tests set `maxmemory`."""

_idle = []
"""There are several only after fixtures of different scopes have each used one."""


@contextlib.contextmanager
def borrow():
    """An empty server with the default settings, which nobody else uses until the block ends."""
    server = _idle.pop() if _idle else _SharedServer()
    try:
        yield server
    finally:
        if server.reset():
            _idle.append(server)
        else:
            server.discard()


def stop_all():
    while _idle:
        _idle.pop().discard()


class _SharedServer(Server):
    def __init__(self):
        super().__init__(tempfile.mkdtemp(prefix="jitney-tests-"))
        self._first_process = self.process
        self._first_setup = _setup_of(self.redis)

    def reset(self):
        """Make it like a new one. Returns False if a test has changed more than its data."""
        if self.process is not self._first_process or self.process.poll() is not None:
            return False
        self.redis.close()
        try:
            with self._connect(socket_timeout=_MAX_ANSWER_S) as control:
                control.client_unpause()
                if _setup_of(control) != self._first_setup:
                    return False
                self._move_to(free_port(), control)
                for kind in ("normal", "pubsub"):
                    control.client_kill_filter(_type=kind, skipme=True)
                control.flushall()
                control.eval("collectgarbage()", 0)
                control.slowlog_reset()
                control.config_resetstat()
            self.redis = self._connect()
            return self.redis.info("memory")["used_memory"] < _MAX_EMPTY_BYTES
        except redis.RedisError:
            return False

    def discard(self):
        self.kill()
        shutil.rmtree(self.folder.parent)

    def _connect(self, **options):
        once = Retry(NoBackoff(), 0)
        return redis.Redis("127.0.0.1", self.port, protocol=2, retry=once, **options)

    def _move_to(self, port, control):
        control.config_set("port", port)
        config = self.folder / "redis.conf"  # For a test that kills it and starts it again.
        config.write_text(config.read_text().replace(f"port {self.port}\n", f"port {port}\n"))
        self.port, self.url = port, f"redis://127.0.0.1:{port}/0"


def _setup_of(client):
    """All that a test can change in a server, and that emptying the server does not undo."""
    info = client.info()
    return {
        "config": client.config_get("*") | {"port": None},
        "users": client.acl_list(),
        # The id changes when a replica first connects, and when the server has been one.
        "replication": (info["role"], info["master_replid"]),
        "has_large_file": info.get("aof_current_size", 0) > _MAX_FILE_BYTES,
    }
