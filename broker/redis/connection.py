"""The blocking connection to Redis."""

import queue
import threading
import time
from collections.abc import Sequence
from typing import Any

import redis

from .calls import Call, Command, T
from .errors import FAULTS, explain
from .round_trip import RoundTrip, encode_commands
from .topology import Primary
from .url import Address, RedisUrl


class _ReentrantQueue(queue.LifoQueue[Any]):
    """A pool's idle connections. A signal's handler may take one amid its thread's own use."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.mutex = lock = threading.RLock()  # type: ignore[assignment]
        self.not_empty, self.not_full = threading.Condition(lock), threading.Condition(lock)


_MAX_QUEUES = 64
_POOL = {"max_connections": 16, "timeout": 20, "queue_class": _ReentrantQueue}


class Connection:
    """A thread-safe pool of connections to the server of a queue. It raises only JitneyErrors.

    It follows the queue through failovers, unless it is pinned to an `address`.
    """

    def __init__(self, url: str, queue: str = "", address: Address | None = None) -> None:
        self._url = url
        self._primary = Primary(url, queue, address)
        self.topology = self._primary.topology
        self._lock = threading.RLock()
        self._pool: redis.BlockingConnectionPool | None = None
        self._options: dict[str, Any] | None = None

    def call(self, call: Call[T], retry_s: float = 0) -> T:
        result: T = self.pipeline([call], retry_s)[0]
        return result

    def pipeline(
        self, calls: Sequence[Call[Any]], retry_s: float = 0, repeated: bool = False
    ) -> list[Any]:
        """Run calls in order, in one round trip. A server never reached is not retried."""
        round_trip = RoundTrip(calls, self._primary, retry_s, repeated)
        while True:
            try:
                replies = self._exchange(round_trip.commands, round_trip.min_timeout_s)
                again = round_trip.with_scripts(replies)
                return round_trip.answers(
                    replies, again and self._exchange(again, round_trip.min_timeout_s)
                )
            except FAULTS as error:
                pause_s = round_trip.pause_after(error)
            time.sleep(pause_s)

    def copy(self) -> "Connection":
        """A connection to the same server that shares no connection and no lock with this one."""
        twin = Connection(self._url)
        twin._primary = self._primary
        return twin

    def to_each_primary(self) -> list["Connection"]:
        try:
            return [Connection(self._url, address=address) for address in self.topology.primaries()]
        except redis.RedisError as error:
            raise explain(error, self.topology, "") from None

    def close(self) -> None:
        """Drop the connections. The next round trip makes new ones."""
        pool, self._pool = self._pool, None
        if pool:
            pool.disconnect(inuse_connections=False)

    def _exchange(self, commands: list[Command], min_timeout_s: float) -> list[Any]:
        # Only if it must be: a timeout of the read's own costs two system calls.
        is_short = self.topology.options["socket_timeout"] < min_timeout_s
        longer = {"timeout": min_timeout_s} if is_short else {}
        pool = self._current_pool()
        try:
            connection = pool.get_connection()
            try:
                connection.send_packed_command(encode_commands(map(_without_numbers, commands)))
                return [_read(connection, longer) for _ in commands]
            except BaseException:
                connection.disconnect()  # Unread replies would answer the next round trip.
                raise
            finally:
                pool.release(connection)
        except BaseException:
            # An interrupt, such as Ctrl-C, can keep a connection from ever returning to its pool.
            self._pool = None
            raise

    def _current_pool(self) -> redis.BlockingConnectionPool:
        with self._lock:
            if self._primary.recheck_is_due():
                self._primary.recheck()
            options, pool = self._primary.options or self._primary.locate(), self._pool
            if pool is None or options is not self._options:
                pool = self._pool = redis.BlockingConnectionPool(**_POOL | options)
                self._options = options
            return pool


class Connections:
    """The Connection for each queue. All have the same, unless a Cluster puts them apart."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.is_cluster = RedisUrl(url).kind == "cluster"
        self._connections: dict[str, Connection] = {}

    def __getitem__(self, queue: str) -> Connection:
        queue = queue if self.is_cluster else ""
        if len(self._connections) > _MAX_QUEUES:  # Producers choose the names.
            self.close()
        return self._connections.get(queue) or self._connections.setdefault(
            queue, Connection(self._url, queue)
        )

    def close(self) -> None:
        connections, self._connections = self._connections, {}
        for connection in list(connections.values()):
            connection.close()


def _without_numbers(command: Command) -> Command:
    """hiredis crashes if a signal's handler raises, as Ctrl-C does, while it spells a number."""
    has_any = int in map(type, command)
    return tuple(str(w) if type(w) is int else w for w in command) if has_any else command


def _read(connection: redis.Connection, options: dict[str, Any]) -> Any:
    try:
        return connection.read_response(**options)
    except redis.ResponseError as error:
        return error
