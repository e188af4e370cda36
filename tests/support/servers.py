"""Real Redis servers on free loopback ports."""

import contextlib
import os
import random
import shutil
import socket
import subprocess
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from .waiting import until

PROGRAM = (
    os.environ.get("REDIS_SERVER") or shutil.which("redis-server") or shutil.which("valkey-server")
)
# Below the range that the kernel gives out, and apart for each test process, so that a port is
# still free when its server restarts.
_FIRST_PORT = 11_000 + 2_000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw9")[2:]) % 10)
_ports = iter(random.SystemRandom().sample(range(_FIRST_PORT, _FIRST_PORT + 2_000), 2_000) * 100)


def free_port():
    for port in _ports:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port
    raise AssertionError("no free port")


def tls_listener(folder):
    """A server's lines for a TLS port with a new certificate, and a URL with {} for the login."""
    key, certificate, port = folder / "key.pem", folder / "cert.pem", free_port()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    request += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    files = f"tls-cert-file {certificate}", f"tls-key-file {key}"
    url = f"rediss://{{}}@127.0.0.1:{port}/0?ssl_ca_certs={certificate}"
    return (f"tls-port {port}", *files, "tls-auth-clients no"), url


class Server:
    """A server that a worker accepts: it has an append-only file, which is never synced.

    That file goes when it is killed, as with a lost disk, unless `config` says `appendonly`.
    """

    def __init__(self, folder, *config, sentinel=False, **client_options):
        assert PROGRAM, "no redis-server or valkey-server is on PATH; `make test` gets one"
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.folder = Path(folder) / f"redis-{self.port}"
        self.folder.mkdir()
        lines = [f"port {self.port}", "bind 127.0.0.1", f"dir {self.folder}", "logfile log"]
        lines += [] if sentinel else ['save ""', "repl-diskless-sync-delay 0"]
        self._keeps_files = sentinel or any("appendonly" in line for line in config)
        if not self._keeps_files:
            lines += ["appendonly yes", "appendfsync no", "auto-aof-rewrite-percentage 0"]
        (self.folder / "redis.conf").write_text("\n".join([*lines, *config, ""]))
        self._flags = ["--sentinel"] if sentinel else []
        self.redis = redis.Redis(
            "127.0.0.1", self.port, protocol=2, retry=Retry(NoBackoff(), 0), **client_options
        )
        self.start()

    def start(self):
        self._spawn()
        until(lambda: self._state() == "ready", what="Redis to start")

    def restart_loading(self):
        """Kill it, and return once it has started again with its data and answers LOADING.

        That lasts until `end_load`, or for about a minute. Keys in database 15 slow the load, so a
        Cluster cannot do it.
        """
        fill = "redis.call('SELECT', 15) for n = 1, 10000 do redis.call('SET', n, ARGV[1]) end"
        self.redis.eval(fill, 0, os.urandom(100))
        self._save_snapshot()
        self._kill_process()
        self._spawn("--key-load-delay", "5000", "--loading-process-events-interval-bytes", "1024")
        until(self._state, what="Redis to begin loading")

    def end_load(self):
        self.redis.config_set("key-load-delay", 0)
        until(lambda: self._state() == "ready", what="Redis to load")
        self.redis.eval("redis.call('SELECT', 15) redis.call('FLUSHDB')", 0)

    def kill(self):
        self._kill_process()
        if not self._keeps_files:
            shutil.rmtree(self.folder / "appendonlydir", ignore_errors=True)

    def _save_snapshot(self):
        """Redis answers often while it loads a snapshot, and seldom while it replays commands."""
        if not self.redis.info("persistence")["aof_enabled"]:
            self.redis.save()
            return
        until(self._is_not_rewriting)
        with contextlib.suppress(redis.ResponseError):  # It has just begun one by itself.
            self.redis.bgrewriteaof()
        until(self._is_not_rewriting)

    def _is_not_rewriting(self):
        state = self.redis.info("persistence")
        return not (state["aof_rewrite_in_progress"] or state["aof_rewrite_scheduled"])

    def _kill_process(self):
        self.process.kill()
        self.process.wait()
        self.redis.connection_pool.disconnect()

    def _spawn(self, *flags):
        self.process = subprocess.Popen([PROGRAM, self.folder / "redis.conf", *self._flags, *flags])

    def _state(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.redis.ping() and "ready"
        except redis.BusyLoadingError:
            return "loading"
        except redis.ConnectionError:
            return None
