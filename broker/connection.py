"""Open sockets to one Redis server.

redis-py opens each, with TLS and the login. After that hiredis writes and reads it directly, since
redis-py's own bookkeeping for each command costs more than a short trip does.
"""

import os
import queue
import socket
import ssl
import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import hiredis
import redis
from redis.connection import DefaultParser

Command = tuple[Any, ...]

WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
SEND_BYTES = 2**20
"""Large trips go in pieces, since the socket's timeout applies to each send."""
_RECEIVE_BYTES = 2**16
_TRUSTED_S = 0.01
_CONNECTIONS, _CONNECTION_WAIT_S = 16, 20.0


class _Place:
    """Counts against a pool's limit for as long as it exists."""


class Connection:
    def __init__(self, options: Mapping[str, Any], place: _Place | None = None) -> None:
        self._place = place
        opener: Any = redis.ConnectionPool(**options).make_connection()
        opener.connect()
        self._opener = opener
        self.socket: socket.socket = opener._sock
        self.timeout_s = self.socket.gettimeout()
        self._reader: Any = hiredis.Reader(redis.InvalidResponse, DefaultParser.parse_error)
        self._buffer = bytearray(_RECEIVE_BYTES)
        self._used_at = time.monotonic()

    def exchange(self, commands: list[Command]) -> list[Any]:
        """Send commands and wait for every reply. An error reply is returned in its place."""
        packed, replies = pack(map(_without_numbers, commands)), list[Any]()
        for at in range(0, len(packed), SEND_BYTES):
            self.socket.sendall(packed[at : at + SEND_BYTES])
        while len(replies) < len(commands):
            self.receive(replies)
        self._used_at = time.monotonic()
        return replies

    def receive(self, replies: list[Any]) -> None:
        """Read from the socket once, and append the replies that are now whole."""
        count = self.socket.recv_into(self._buffer)
        if not count:
            raise redis.ConnectionError("the server closed the connection")
        self._reader.feed(self._buffer, 0, count)
        while (reply := self._reader.gets()) is not False:
            replies.append(reply)

    def is_sound(self) -> bool:
        """False if the server has closed it while it lay idle. One just used is trusted."""
        if time.monotonic() - self._used_at < _TRUSTED_S:
            return True
        try:
            self.socket.setblocking(False)
            self.socket.recv(1)
        except WOULD_BLOCK:
            self.socket.settimeout(self.timeout_s)
            return True
        except OSError:
            pass
        return False

    def close(self) -> None:
        self._place = None
        self._opener.disconnect()


class Pool:
    """A bounded, thread-safe supply of connections, for the process that made it."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self.pid = os.getpid()
        self._most = options.get("max_connections") or _CONNECTIONS
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        # Weak, so that a place comes free even if an interrupt has kept its holder from saying so.
        self._places: weakref.WeakSet[_Place] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._closed = False

    def take(self) -> Connection:
        give_up_at, wait = time.monotonic() + _CONNECTION_WAIT_S, False
        while time.monotonic() < give_up_at:
            try:
                connection = self._idle.get(wait, timeout=0.1)
            except queue.Empty:
                if opened := self._open():
                    return opened
                wait = True
                continue
            if connection.is_sound():
                return connection
            connection.close()
        raise redis.ConnectionError("every connection is busy")

    def give_back(self, connection: Connection) -> None:
        self._idle.put(connection)
        if self._closed:
            self.close()

    def close(self) -> None:
        """Close the idle connections now, and the others when they come back."""
        self._closed = True
        with suppress(queue.Empty):
            while True:
                self._idle.get_nowait().close()

    def _open(self) -> Connection | None:
        with self._lock:
            if len(self._places) >= self._most:
                return None
            self._places.add(place := _Place())
        try:
            return Connection(self.options, place)
        except BaseException:
            self._places.discard(place)  # The error's traceback may keep it for long.
            raise


def _without_numbers(command: Command) -> Command:
    """hiredis crashes if a signal's handler raises, as Ctrl-C does, while it spells a number."""
    if int not in map(type, command):
        return command
    return tuple(str(word) if type(word) is int else word for word in command)


def pack(commands: Iterable[Command]) -> memoryview:
    return memoryview(b"".join(map(hiredis.pack_command, commands)))
