"""The asyncio connections to Redis. connection.py has the blocking ones."""

import asyncio
import time
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

import redis
import redis.asyncio

from ...base.timeouts import ReusedTimeout
from ...config import ConfigError
from .calls import Call, Command
from .errors import FAULTS
from .round_trip import RoundTrip, encode_commands
from .topology import Primary

MAX_CONNECTIONS = 16
_MAX_UNUSED_S = 30
"""A connection that has not been needed for so long is closed, before a firewall drops it."""
_MAX_TIMEOUTS = 3
"""How often in a round trip the socket's timeout may pass, each time with part of a reply read."""
_SERVER_FAULTS = (redis.ConnectionError, redis.TimeoutError, redis.ReadOnlyError, OSError)
"""The faults that every connection to a server is likely to meet, if one has."""


class AsyncConnections:
    """Connections that any number of queues share, at most `max_connections` to each server.

    A round trip has a connection to itself, so one that is slow or fails holds up no other. It
    raises only JitneyErrors.
    """

    def __init__(self, url: str, max_connections: int = MAX_CONNECTIONS) -> None:
        self._url = url
        self._max_connections = max_connections
        self._primary = Primary(url, "")
        self.is_cluster = self._primary.topology.kind == "cluster"
        self._cluster_primaries: dict[str, Primary] = {}
        self._locating: dict[Primary, asyncio.Future[dict[str, Any]]] = {}
        self._pools: dict[Hashable, _Pool] = {}
        self._timeout_s = self._primary.topology.options["socket_timeout"]
        _socket_for(self._primary.topology.options)  # An option of no use is refused at once.

    async def pipeline(
        self, queue: str, calls: Sequence[Call[Any]], retry_s: float = 0, repeated: bool = False
    ) -> list[Any]:
        """Run calls in order, in one round trip to the server that holds the queue.

        It is tried again for `retry_s`, and in any case if a Cluster slot has moved.
        """
        primary = self._primary_of(queue)
        round_trip = RoundTrip(calls, primary, retry_s, repeated)
        timeout_s = max(self._timeout_s, round_trip.min_timeout_s)
        while True:
            try:
                if primary.recheck_is_due():
                    asyncio.get_running_loop().run_in_executor(None, primary.recheck)
                pool = self._pool_for(primary.options or await self._locate(primary))
                return await pool.run(round_trip, timeout_s)
            except FAULTS as error:
                pause_s = round_trip.pause_after(error)
            await asyncio.sleep(pause_s)

    def server_of(self, queue: str) -> Hashable:
        """A value that is equal for the queues that were last found on the same server."""
        return _address(self._primary_of(queue).options or {})

    async def close(self) -> None:
        for pool in list(self._pools.values()):
            await pool.close_unused()

    def _primary_of(self, queue: str) -> Primary:
        if not self.is_cluster:
            return self._primary
        if queue not in self._cluster_primaries:
            self._cluster_primaries[queue] = Primary(self._url, queue)
        return self._cluster_primaries[queue]

    async def _locate(self, primary: Primary) -> dict[str, Any]:
        """Round trips wait for this only at first, or after a failure. They share the answer."""
        if not primary.topology.kind:
            return primary.locate()
        if primary not in self._locating:
            asking = asyncio.get_running_loop().run_in_executor(None, primary.locate)
            asking.add_done_callback(lambda _: self._locating.pop(primary).exception())
            self._locating[primary] = asking
        return await asyncio.shield(self._locating[primary])

    def _pool_for(self, options: dict[str, Any]) -> "_Pool":
        if (address := _address(options)) not in self._pools:
            self._pools[address] = _Pool(options, self._max_connections)
        return self._pools[address]


class _Pool:
    """The connections to one server. One is made only when all others are in use.

    redis-py's pool would keep the others after one has failed, each to time out in its turn.
    """

    def __init__(self, options: dict[str, Any], max_connections: int) -> None:
        self._options = options
        self._free_places = asyncio.Semaphore(max_connections)
        self._unused: deque[_Connection] = deque()
        self._answered_at = self._failed_at = 0.0
        self._fault: Exception = redis.ConnectionError()

    async def run(self, round_trip: RoundTrip, timeout_s: float) -> list[Any]:
        asked_at = time.monotonic()
        async with self._free_places:
            if self._answered_at < asked_at < self._failed_at:
                raise self._fault.with_traceback(None)  # Or all who wait would time out in turn.
            await self.close_unused(before=asked_at - _MAX_UNUSED_S)
            connection = self._unused.pop() if self._unused else _Connection(self._options)
            try:
                answers = await connection.run(round_trip, timeout_s)
            except (Exception, asyncio.CancelledError) as error:
                await connection.close()  # Unread replies would answer the next round trip.
                if isinstance(error, _SERVER_FAULTS):
                    self._failed_at, self._fault = time.monotonic(), error
                    await self.close_unused()
                raise
            self._answered_at = connection.used_at = time.monotonic()
            self._unused.append(connection)
            return answers

    async def close_unused(self, before: float = float("inf")) -> None:
        while self._unused and self._unused[0].used_at < before:
            await self._unused.popleft().close()


class _Connection:
    """One of redis-py's connections, for one round trip at a time."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._socket = _socket_for(options)
        self._timeout = ReusedTimeout()
        self.used_at = 0.0

    async def run(self, round_trip: RoundTrip, timeout_s: float) -> list[Any]:
        try:
            await self._socket.can_read()
        except redis.ConnectionError:  # It has been closed since its last use, which is no outage.
            await self.close()
        replies = await self._exchange(round_trip.commands, timeout_s)
        again = round_trip.with_scripts(replies)
        return round_trip.answers(replies, again and await self._exchange(again, timeout_s))

    async def close(self) -> None:
        await self._socket.disconnect(nowait=True)

    async def _exchange(self, commands: list[Command], timeout_s: float) -> list[Any]:
        for piece in encode_commands(commands):
            with self._timeout.at(time.monotonic() + timeout_s):
                await self._socket.send_packed_command([piece], check_health=False)
        replies: list[Any] = []
        timeouts = 0
        while len(replies) < len(commands):
            try:
                with self._timeout.at(time.monotonic() + timeout_s):
                    replies.append(await self._socket.read_response(disconnect_on_error=False))
            except redis.ResponseError as error:
                replies.append(error)
            except TimeoutError:
                # A large reply may be on a slow network, or this process have been stopped.
                await asyncio.sleep(0)
                timeouts += 1
                if timeouts == _MAX_TIMEOUTS or not await self._socket.can_read():
                    raise
        return replies


def _socket_for(options: dict[str, Any]) -> Any:
    """It has no timeout of its own, which would cost a task for each send."""
    # redis.asyncio has a twin of each connection class, under the same name.
    twin = getattr(redis.asyncio, options.get("connection_class", redis.Connection).__name__)
    own: dict[str, Any] = {"connection_class": twin, "socket_timeout": None}
    try:
        return redis.asyncio.ConnectionPool(**options | own).make_connection()
    except TypeError as error:
        raise ConfigError(
            f"redis_url has an option that redis.asyncio does not take: {error}"
        ) from None


def _address(options: dict[str, Any]) -> Hashable:
    return options.get("host"), options.get("port")
