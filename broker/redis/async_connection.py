"""The asyncio connection to Redis, which a worker uses. link.py has the blocking one."""

import asyncio
from collections.abc import Sequence
from typing import Any

import redis
import redis.asyncio

from ...config import ConfigError
from .calls import Call, Command
from .errors import FAULTS
from .round_trip import RoundTrip, pack
from .topology import Primary

_MAX_TIMEOUTS = 3
"""How often in a trip the socket's timeout may pass, each time with part of a reply read."""


class AsyncConnection:
    """One connection to the server that holds a queue, for one coroutine at a time.

    It raises only JitneyErrors, and repeats a failed trip only if a Cluster slot has moved.
    """

    def __init__(self, url: str, queue: str) -> None:
        self._primary = Primary(url, queue)
        self._options: dict[str, Any] | None = None
        self._timeout_s = self._primary.topology.options["socket_timeout"]
        self._connection = _connection(self._primary.topology.options)

    async def pipeline(self, calls: Sequence[Call[Any]]) -> list[Any]:
        """Run calls in order, in one round trip."""
        trip = RoundTrip(calls, self._primary, 0, False)
        timeout_s = max(self._timeout_s, trip.least_timeout_s)
        while True:
            try:
                await self._follow_primary()
                replies = await self._exchange(trip.commands, timeout_s)
                again = trip.with_scripts(replies)
                return trip.answers(replies, again and await self._exchange(again, timeout_s))
            except FAULTS as error:
                await self.close()
                pause_s = trip.pause_after(error)
            await asyncio.sleep(pause_s)

    async def close(self) -> None:
        await self._connection.disconnect(nowait=True)

    async def _follow_primary(self) -> None:
        """A trip waits for Sentinel or the Cluster only if it is the first, or the last failed."""
        if self._primary.recheck_is_due():
            asyncio.get_running_loop().run_in_executor(None, self._primary.recheck)
        options = self._primary.options or await asyncio.to_thread(self._primary.locate)
        if options is not self._options:
            await self.close()
            self._options, self._connection = options, _connection(options)
        try:
            await self._connection.can_read()
        except redis.ConnectionError:  # It has been closed since the last trip, which is no outage.
            await self.close()

    async def _exchange(self, commands: list[Command], timeout_s: float) -> list[Any]:
        for piece in pack(commands):
            async with asyncio.timeout(timeout_s):
                await self._connection.send_packed_command([piece], check_health=False)
        replies: list[Any] = []
        timeouts = 0
        while len(replies) < len(commands):
            try:
                async with asyncio.timeout(timeout_s):
                    replies.append(await self._read())
            except TimeoutError:
                # A large reply may be on a slow network, or this process have been stopped.
                await asyncio.sleep(0)
                timeouts += 1
                if timeouts == _MAX_TIMEOUTS or not await self._connection.can_read():
                    raise
        return replies

    async def _read(self) -> Any:
        try:
            return await self._connection.read_response(disconnect_on_error=False)
        except redis.ResponseError as error:
            return error


def _connection(options: dict[str, Any]) -> Any:
    """It has no timeout of its own, which would cost a task for each send."""
    # redis.asyncio has a twin of each connection class, under the same name.
    twin = getattr(redis.asyncio, options.get("connection_class", redis.Connection).__name__)
    own: dict[str, Any] = {"connection_class": twin, "socket_timeout": None}
    try:
        return redis.asyncio.ConnectionPool(**options | own).make_connection()
    except TypeError as error:
        raise ConfigError(f"redis_url has an option that a worker cannot use: {error}") from None
