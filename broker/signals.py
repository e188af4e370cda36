"""How a worker hears that a queue has something for it, without asking again and again."""

import asyncio
from collections.abc import Callable

from ..base.errors import JitneyError
from .keys import Keys
from .redis.async_connection import AsyncConnection
from .redis.calls import command

_KEPT = 32
"""The signals that Redis keeps. A read that brings as many may have missed some."""
_BLOCK_S, _RECONNECT_S = 2, 0.2


class Signals:
    """A blocking read of a queue's signals and inbox, on a connection of its own.

    The kinds of signal are those of lua/lib/queue.lua, and "inbox" if that has an entry.
    """

    def __init__(self, url: str, keys: Keys, on_arrival: Callable[[], None]) -> None:
        self._connection = AsyncConnection(url, keys.queue)
        self._keys = keys
        self._on_arrival = on_arrival
        self._cursor = b"0-0"
        self._reading: asyncio.Task[set[str]] | None = None

    def listen(self) -> None:
        """Begin a read, unless one is under way or has yet to be taken."""
        if self._reading is None:
            self._reading = asyncio.create_task(self._read())
            self._reading.add_done_callback(lambda _: self._on_arrival())

    def take(self) -> set[str]:
        """The kinds that have arrived, if any. Nothing more is read until `listen`."""
        if not (self._reading and self._reading.done()):
            return set()
        reading, self._reading = self._reading, None
        return reading.result()

    async def close(self) -> None:
        if self._reading:
            self._reading.cancel()
            await asyncio.wait([self._reading])
        await self._connection.close()

    async def _read(self) -> set[str]:
        signals, inbox = self._keys.signals, self._keys.inbox.encode()
        # COUNT 1 keeps the inbox's payloads out of the reply, so the signals are read apart.
        streams = ("STREAMS", signals, inbox, self._cursor, 0)
        wait = command("XREAD", "COUNT", 1, "BLOCK", 1000 * _BLOCK_S, *streams, blocks_s=_BLOCK_S)
        try:
            woken_by, entries = await self._connection.pipeline(
                [wait, command("XRANGE", signals, b"(" + self._cursor, "+")]
            )
        except JitneyError:  # The worker's own trips will meet the error too, and report it.
            self._cursor = b"0-0"  # Another server may take over, with other entry ids.
            await asyncio.sleep(_RECONNECT_S)
            return set()
        self._cursor = entries[-1][0] if entries else self._cursor
        kinds = {kind.decode() for _, (_, kind) in entries}
        if len(entries) >= _KEPT:
            kinds |= {"upkeep", "heartbeat"}
        return kinds | {"inbox"} if inbox in dict(woken_by or ()) else kinds
