"""Real Redis servers on free loopback ports."""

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
    def __init__(self, folder, *config, sentinel=False, **client_options):
        assert PROGRAM, "no redis-server or valkey-server is on PATH; `make test` gets one"
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.folder = Path(folder) / f"redis-{self.port}"
        self.folder.mkdir()
        lines = [f"port {self.port}", "bind 127.0.0.1", f"dir {self.folder}", "logfile log"]
        lines += [] if sentinel else ['save ""', "repl-diskless-sync-delay 0"]
        (self.folder / "redis.conf").write_text("\n".join([*lines, *config, ""]))
        self._flags = ["--sentinel"] if sentinel else []
        self.redis = redis.Redis(
            "127.0.0.1", self.port, protocol=2, retry=Retry(NoBackoff(), 0), **client_options
        )
        self.start()

    def start(self):
        self.process = subprocess.Popen([PROGRAM, self.folder / "redis.conf", *self._flags])
        until(self._answers, what="Redis to start")

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.redis.connection_pool.disconnect()

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.redis.ping()
        except redis.ConnectionError:
            return False
