"""The gateway from start to exit. With no key, it never listens beyond loopback."""

import asyncio
import gc
import ipaddress
import signal
import socket
from functools import partial

import structlog
import uvicorn
from fastapi import FastAPI

from ..base.errors import StartError
from ..base.host.allocator import keep_freed_memory
from ..base.host.open_files import raise_open_files_limit
from ..base.tracing.start import start_tracing
from ..client.core import diagnosis
from ..config import ConfigError, GatewaySettings
from . import limits
from .app import create_app
from .http.connections import BoundedProtocol

log = structlog.get_logger()

_BACKLOG = 2048
_DRAIN_S = 7
"""Under the 10 s that Docker allows, so that requests cut short can still cancel their tasks."""


class _Server(uvicorn.Server):
    """A uvicorn server that tells waiting requests when it begins to stop."""

    def __init__(self, config: uvicorn.Config, app: FastAPI) -> None:
        super().__init__(config)
        self._app = app

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        state = self._app.state
        state.draining.set()
        asyncio.get_running_loop().call_later(_DRAIN_S, state.drained.set)
        await super().shutdown(sockets)


def run_gateway(settings: GatewaySettings, host: str, port: int) -> None:
    keep_freed_memory(2**20, 2**21)  # Left to itself, glibc keeps up to 64 MiB for each thread.
    # Requests in flight hold thousands of objects, which would keep setting off collections.
    gc.set_threshold(10_000, 2, 2)
    diagnosis.log.disabled = True  # Why a queue is slow is for its callers and `jitney status`.
    tracing = start_tracing("jitney-gateway")
    recorder = create_app(settings, tracing)
    protocol = partial(BoundedProtocol, max_connections=_max_connections(settings))
    config = uvicorn.Config(
        recorder,
        interface="asgi3",
        loop="uvloop",
        http=protocol,  # type: ignore[arg-type]
        proxy_headers=False,
        ws="none",
        log_config=None,
        log_level="error",  # Its warnings are plain text, and tell only of malformed requests.
        access_log=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=75,  # Longer than clients and proxies keep a connection idle.
        timeout_graceful_shutdown=_DRAIN_S + 2,
    )
    server = _Server(config, recorder.app)
    # Having drained, uvicorn raises the signal again, for the handler that it found.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    with _listen(host, port, bool(settings.key_owners)) as listener:
        address, port = listener.getsockname()[:2]
        log.info("listening", url=f"http://{f'[{address}]' if ':' in address else address}:{port}")
        server.run([listener])
    if tracing:
        tracing.close()
    log.info("stopped")


def _max_connections(settings: GatewaySettings) -> int:
    """Those past it need files too, until they have been refused."""
    wanted = settings.max_connections
    room = raise_open_files_limit(2 * wanted + limits.OWN_FILES) - limits.OWN_FILES
    if room < wanted:
        log.warning("few_open_files", max_connections=max(1, room), fix="raise `ulimit -Hn`")
    return max(1, min(wanted, room))


def _listen(host: str, port: int, has_key: bool) -> socket.socket:
    try:
        # IPv4 comes first, for a name that has both kinds.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if not has_key and not ipaddress.ip_address(address[0]).is_loopback:
            raise ConfigError(
                f"to listen on {host}, which is not loopback, the gateway needs api_key; "
                "set JITNEY_API_KEY"
            )
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise StartError(f"the gateway cannot listen on {host} port {port}: {error}") from None
    # Connections inherit this. asyncio sets it only on sockets that it has made.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
