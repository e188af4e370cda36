"""/metrics, /healthz and /readyz, served from threads so that they answer if the loop is stuck."""

import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Protocol

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.exposition import choose_encoder

from ..base.errors import StartError


class Subject(Protocol):
    def collect(self) -> Iterable[Metric]: ...

    def why_not_alive(self) -> str:
        """The reason, or "" if it is."""

    def why_not_ready(self) -> str: ...


@contextmanager
def serving(subject: Subject, host: str, port: int) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(subject)
    ProcessCollector(registry=registry)
    probes: dict[str, Callable[[], str]] = {
        "/healthz": subject.why_not_alive,
        "/readyz": subject.why_not_ready,
    }

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                encode, kind = choose_encoder(self.headers.get("Accept", ""))
                self._answer(200, encode(registry), kind)
            elif path in probes:
                reason = probes[path]()
                self._answer(503 if reason else 200, f"{reason or 'ok'}\n".encode())
            else:
                self._answer(404, b"try /metrics, /healthz or /readyz\n")

        def _answer(
            self, status: int, body: bytes, kind: str = "text/plain; charset=utf-8"
        ) -> None:
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def handle(self) -> None:
            with suppress(ConnectionError):  # The scraper has given up.
                super().handle()

        def log_message(self, *_: object, **__: object) -> None:
            pass

    # Not an HTTPServer, which asks DNS for its own name, and would block a worker's loop for that.
    class Server(ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise StartError(f"cannot serve metrics on {host}:{port}: {error.strerror}") from None
    with server:
        threading.Thread(target=server.serve_forever, name="jitney-metrics", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
