"""A private Redis server: persistent, bounded, only on this host, and never outliving its owner."""

import fcntl
import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...base.errors import BrokerUnavailable, StartError
from ...base.host.memory import usable_memory
from ...base.host.orphans import Child
from .calls import command
from .connection import Connection
from .errors import RedisRefuses
from .url import RedisUrl

_LOOPBACK = {"127.0.0.1": "127.0.0.1", "localhost": "127.0.0.1", "::1": "::1"}
_MEMORY_SHARE = 0.5
"""The rest is for the models, for results past maxmemory, and for the fork of a rewrite."""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def free_url() -> str:
    return f"redis://127.0.0.1:{free_port()}/0"


@contextmanager
def embedded_redis(url: str, folder: Path) -> Iterator[None]:
    """Run a server at `url`, with its files in `folder`, for as long as the block lasts."""
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if not program:
        raise StartError(
            "no redis-server or valkey-server is on PATH; install one, "
            "as with `apt install redis-server` or `brew install redis`"
        )
    connection = Connection(url)
    config = _configure(connection, folder)
    with _locked(folder):
        log = folder / "redis.log"
        server = Child([program, "-"], log, signal.SIGTERM, stdin=subprocess.PIPE, umask=0o077)
        try:
            assert server.stdin
            with server.stdin:  # A password on the command line would show in `ps`.
                server.stdin.write(config.encode())
            _await_server(connection, server)
            yield
        finally:
            connection.close()
            server.terminate()
            server.wait()


def _configure(connection: Connection, folder: Path) -> str:
    settings = _listener(connection.topology) | {
        "dir": str(folder.resolve()),
        "requirepass": connection.topology.options.get("password", ""),
        "appendonly": "yes",
        "save": "",
        "maxmemory": str(int(usable_memory() * _MEMORY_SHARE)),
    }
    return "".join(f'{name} "{_escaped(value)}"\n' for name, value in settings.items())


def _listener(url: RedisUrl) -> dict[str, str]:
    """The settings that make it listen on a loopback port, or on a socket that only we may open."""
    options, host = url.options, _LOOPBACK.get(url.options.get("host", ""))
    is_socket = url.base == "unix"
    if options.get("username") or not (is_socket or (host and url.shown.startswith("redis://"))):
        raise StartError(
            "embedded_redis needs a redis_url like redis://127.0.0.1:PORT or unix:///PATH, "
            f"not {url.shown}"
        )
    if is_socket:
        path = options["path"]
        if os.path.exists(path) and not Path(path).is_socket():  # Redis would delete it.
            raise StartError(f"embedded_redis cannot listen on {path}, which is not a socket")
        _refuse_if_in_use(socket.AF_UNIX, path, path)
        return {"port": "0", "unixsocket": path, "unixsocketperm": "600"}
    port = options.get("port", 6379)
    family = socket.AF_INET6 if host == "::1" else socket.AF_INET
    _refuse_if_in_use(family, (host, port), f"port {port}")
    return {"bind": str(host), "port": str(port)}


def _refuse_if_in_use(family: socket.AddressFamily, address: Any, shown: str) -> None:
    with suppress(OSError), socket.socket(family) as probe:
        probe.settimeout(1)
        probe.connect(address)
        raise StartError(
            f"embedded_redis cannot listen on {shown}, which is in use; "
            "drop --embedded-redis to use that server, or name another in --redis-url"
        )


def _escaped(value: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in value.encode())


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Two servers that append to one file would corrupt it."""
    try:
        _make_private(folder)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise StartError(f"embedded_redis cannot use data_dir: {error}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartError(
                f"another embedded Redis keeps its files in {folder}; name another --data-dir"
            ) from None
        yield


def _make_private(folder: Path) -> None:
    """Its files hold every input and output, so keep them from other users, and out of git."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(PermissionError):  # A mounted folder may belong to another user.
        folder.chmod(0o700)
    (folder / ".gitignore").write_text("*\n")


def _await_server(connection: Connection, server: Child) -> None:
    while server.poll() is None:
        try:
            connection.call(command("PING"))
            return
        except RedisRefuses:
            raise
        except BrokerUnavailable:
            time.sleep(0.02)
    raise StartError(f"the embedded Redis did not start: {server.last_words()}")
