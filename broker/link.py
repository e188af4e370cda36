"""The connections to one queue's server. Thread-safe, blocking, and the only place that does I/O.

A trip that fails may or may not have run, so every call is safe to repeat. Errors leave here
as jitney's own.
"""

import re
import threading
import time
from collections.abc import Sequence
from typing import Any, TypeVar

import hiredis
import redis
from redis import exceptions

from ..base.errors import BrokerUnavailable, QueueFull
from .keys import LAYOUT
from .scripts import Call, sources
from .topology import Address, Topology

T = TypeVar("T")

_CONNECTIONS = 16
_MOST_MOVES = 3
_SEND_BYTES = 2**20
"""Large trips go in pieces, since the socket's timeout applies to each send."""
_SENTINEL_RECHECK_S = 1.0
"""A replaced primary takes writes until Sentinel demotes it, so its errors come too late."""
_DENIED = (exceptions.AuthenticationError, exceptions.NoPermissionError)


class RedisRefuses(BrokerUnavailable):
    """Redis answers, but trying again would not help."""


class NewerLayout(RedisRefuses):
    """A newer jitney has written to this queue."""


class Link:
    def __init__(self, url: str, queue: str = "", address: Address | None = None) -> None:
        """The link follows `queue` through failovers, unless it is pinned to an `address`."""
        self.topology = Topology(url)
        self._url = url
        self._queue = queue
        self._pinned = address
        self._lock = threading.Lock()
        self._pool: redis.ConnectionPool | None = None
        self._address: Address | None = None
        self._located_at = 0.0
        self._has_worked = False

    def call(self, call: Call[T], retry_s: float = 0) -> T:
        result: T = self.trip([call], retry_s)[0]
        return result

    def trip(self, calls: Sequence[Call[Any]], retry_s: float = 0) -> list[Any]:
        """Run calls in order, in one round trip. A server never reached is not retried."""
        give_up_at, pause, moves = time.monotonic() + retry_s, 0.02, 0
        while True:
            try:
                replies = self._exchange([call.command for call in calls])
                break
            except (redis.RedisError, OSError) as error:
                ours = self._explain(error)
                if type(ours) is not BrokerUnavailable:
                    raise ours from None
                self.close()
                # A slot that has moved is no outage, so its new node is always tried.
                moves += isinstance(error, exceptions.MovedError)
                follow = isinstance(error, exceptions.MovedError) and moves <= _MOST_MOVES
                if not follow and (not self._has_worked or time.monotonic() + pause > give_up_at):
                    raise ours from None
            time.sleep(pause)
            pause = min(2 * pause, 0.5)
        return [call.parse(reply) for call, reply in zip(calls, replies, strict=True)]

    def to_each_primary(self) -> list["Link"]:
        try:
            return [Link(self._url, address=address) for address in self.topology.primaries()]
        except redis.RedisError as error:
            raise self._explain(error) from None

    def close(self) -> None:
        """Drop the idle connections. The next trip locates the server afresh."""
        pool, self._pool = self._pool, None
        if pool:
            pool.disconnect(inuse_connections=False)

    def _exchange(self, commands: list[tuple[Any, ...]]) -> list[Any]:
        pool = self._current_pool()
        connection = pool.get_connection()
        try:
            replies = _send(connection, commands)
            self._has_worked = True
            missing = [at for at, r in enumerate(replies) if type(r) is exceptions.NoScriptError]
            if missing:
                # Plain commands, such as WAIT, must follow the scripts that they came after.
                later = range(missing[0], len(commands))
                missing = [at for at in later if at in missing or commands[at][0] != "EVALSHA"]
                loads = [("SCRIPT", "LOAD", source) for source in sources().values()]
                again = _send(connection, loads + [commands[at] for at in missing])
                for at, reply in zip(missing, again[len(loads) :], strict=True):
                    replies[at] = again[0] if isinstance(again[0], Exception) else reply
        except BaseException:
            connection.disconnect()  # Unread replies would answer the next trip.
            raise
        finally:
            pool.release(connection)
            if pool is not self._pool:
                pool.disconnect(inuse_connections=False)
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    def _current_pool(self) -> redis.ConnectionPool:
        pool = self._pool
        if pool and not self._must_ask_sentinel():
            return pool
        with self._lock:
            pool = self._pool
            if pool and not self._must_ask_sentinel():
                return pool
            try:
                address = self._pinned or self.topology.locate(self._queue)
            except redis.RedisError:
                if not pool:
                    raise
                address = self._address
            self._located_at = time.monotonic()
            self._has_worked |= bool(self.topology.kind)  # Sentinel or the Cluster has answered.
            if not pool or address != self._address:
                self.close()
                where = {"host": address[0], "port": address[1]} if address else {}
                options = {"max_connections": _CONNECTIONS} | self.topology.options | where
                pool = self._pool = redis.BlockingConnectionPool(**options)
                self._address = address
            return pool

    def _must_ask_sentinel(self) -> bool:
        return (
            self.topology.kind == "sentinel"
            and time.monotonic() - self._located_at > _SENTINEL_RECHECK_S
        )

    def _explain(self, error: Exception) -> Exception:
        where, text = f"Redis at {self.topology.shown}", str(error)
        if isinstance(error, exceptions.OutOfMemoryError):
            return QueueFull(f"{where} is at its maxmemory, and takes no new task", "redis_full")
        if layout := re.match(r"(?:ERR )?LAYOUT (\d+)", text):
            return NewerLayout(
                f"the queue {self._queue!r} has key layout {layout[1]}, and this jitney reads "
                f"up to {LAYOUT}; upgrade jitney"
            )
        if isinstance(error, _DENIED) or re.search(r"\bACL\b|can't (run|access)", text):
            return RedisRefuses(f"{where} denies access: {text}")
        if isinstance(error, exceptions.AskError) and self.topology.kind != "cluster":
            return RedisRefuses(f"{where} is part of a Cluster; write redis+cluster://")
        if "Error compiling script" in text:
            return RedisRefuses(f"{where} is too old; jitney needs Redis 7.0 or later, or Valkey")
        if isinstance(error, redis.ResponseError):
            return BrokerUnavailable(f"{where} cannot serve now: {error.status_code or ''} {text}")
        return BrokerUnavailable(f"cannot reach {where}: {text}")


def _send(connection: Any, commands: list[tuple[Any, ...]]) -> list[Any]:
    """Send commands and read every reply. An error reply is returned in its place."""
    packed = memoryview(b"".join(map(hiredis.pack_command, commands)))
    pieces = [packed[at : at + _SEND_BYTES] for at in range(0, len(packed), _SEND_BYTES)]
    connection.send_packed_command(pieces, check_health=False)
    replies = []
    for _ in commands:
        try:
            replies.append(connection.read_response())
        except redis.ResponseError as error:
            replies.append(error)
    return replies
