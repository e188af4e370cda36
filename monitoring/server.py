"""/metrics, /healthz and /readyz, served from threads so that they answer if the loop is stuck.

prometheus-client collects and encodes the metrics, but its server is not used. That answers every
path with the metrics, so a probe could never fail. It also keeps a thread for each connection, with
no limit and no timeout. tests/monitoring/test_server.py checks the limits here.
"""

import io
import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Protocol

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.exposition import choose_encoder

from ..base.errors import StartError

_MAX_CONNECTIONS = 256
_MAX_SCRAPES = 16
"""This is far below the connections, so that scrapes which wait leave room for the probes."""
_MAX_HEAD_BYTES = 32 * 1024


class Subject(Protocol):
    """What the server reports on: a worker, or the exporter. Any thread may ask it."""

    def collect(self) -> Iterable[Metric]: ...

    def why_not_alive(self) -> str:
        """Why it should be restarted, or "" if it is alive."""

    def why_not_ready(self) -> str: ...


@contextmanager
def serving(subject: Subject, host: str, port: int) -> Iterator[None]:
    try:
        server = _Server(subject, host, port)
    except OSError as error:
        raise StartError(f"cannot serve metrics on {host}:{port}: {error.strerror}") from None
    with server:
        threading.Thread(target=server.serve_forever, name="jitney-metrics", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class _Server(ThreadingTCPServer):
    """Gives each connection a thread, and hangs up on those past the limit.

    It is no HTTPServer, which asks DNS for its own name, and would block a worker's loop for that.
    """

    allow_reuse_address = daemon_threads = True
    request_queue_size = _MAX_CONNECTIONS

    def __init__(self, subject: Subject, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.registry = CollectorRegistry()
        self.registry.register(subject)
        ProcessCollector(registry=self.registry)
        self.probes = {"/healthz": subject.why_not_alive, "/readyz": subject.why_not_ready}
        self.scrapes = threading.Semaphore(_MAX_SCRAPES)
        self.connections = threading.Semaphore(_MAX_CONNECTIONS)
        super().__init__((host, port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self.connections.acquire(blocking=False)

    def process_request(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request(request, client_address)
        except RuntimeError:  # The process may have no more threads for now.
            self.connections.release()
            self.shutdown_request(request)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with suppress(ConnectionError, TimeoutError):  # The scraper has given up.
                super().finish_request(request, client_address)
        finally:
            self.connections.release()


class _Handler(BaseHTTPRequestHandler):
    """Answers one request. It reads no body, and no error quotes the request."""

    server: _Server
    timeout = 10

    def handle(self) -> None:
        head = bytearray()
        with self.rfile:
            while (line := self.rfile.readline(_MAX_HEAD_BYTES - len(head))).strip():
                head += line
        self._is_cut, self.rfile = len(head) >= _MAX_HEAD_BYTES, io.BytesIO(head)
        super().handle()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if self._is_cut:
            self._answer(431, f"a request may have {_MAX_HEAD_BYTES} bytes\n".encode())
        elif path in self.server.probes:
            reason = self.server.probes[path]()
            self._answer(503 if reason else 200, f"{reason or 'ok'}\n".encode())
        elif path != "/metrics":
            self._answer(404, b"try /metrics, /healthz or /readyz\n")
        elif not self.server.scrapes.acquire(blocking=False):
            self._answer(503, f"{_MAX_SCRAPES} scrapes are under way; try later\n".encode())
        else:
            try:
                encode, kind = choose_encoder(self.headers.get("Accept", ""))
                self._answer(200, encode(self.server.registry), kind)
            finally:
                self.server.scrapes.release()

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        super().send_error(code)

    def log_message(self, *_: object, **__: object) -> None:
        pass

    def _answer(self, status: int, body: bytes, kind: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
