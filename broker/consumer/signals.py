"""Lets a worker wait for new work without polling, by blocking on each queue's signal stream."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ...base.errors import BrokerUnavailable, JitneyError
from ..keys import Keys
from ..redis.async_connection import AsyncConnections
from ..redis.calls import Call, command
from ..redis.scripts import script

_KEPT = 32
"""How many signals Redis keeps for a queue. A read that brings this many may have missed some."""
_BLOCK_S, _RECONNECT_S = 2, 0.2
_FEW_QUEUES = 16
"""Up to this many queues, one read is cheap enough, and the quiet ones get none of their own."""
_QUIET_S = 10


class Subscription:
    """What has arrived for one queue: the kinds of signal in lua/lib/queue.lua, and "inbox"."""

    def __init__(self, keys: Keys, on_arrival: Callable[[], None]) -> None:
        self.keys = keys
        self.signals, self.inbox = keys.signals.encode(), keys.inbox.encode()
        self.cursor = b"0-0"
        self.watches_inbox = True
        self.reader: _Reader | None = None
        self._arrived_at = -math.inf
        self._on_arrival = on_arrival
        self._kinds: set[str] = set()

    @property
    def is_quiet(self) -> bool:
        return time.monotonic() - self._arrived_at > _QUIET_S

    def take(self) -> set[str]:
        """The kinds that have arrived since the last call."""
        kinds, self._kinds = self._kinds, set()
        return kinds

    def watch_inbox(self) -> None:
        """Watch the inbox again. Call this once the inbox is empty.

        XREAD can only report that the inbox has entries by returning the first, which may be large.
        So after it has done that once, the inbox is left out of the reads until this is called.
        """
        if self.reader and not (self.watches_inbox or "inbox" in self._kinds):
            self.watches_inbox = True
            self.reader.refresh()

    def add(self, kinds: set[str]) -> None:
        if kinds:
            self._kinds |= kinds
            self.watches_inbox &= "inbox" not in kinds
            self._arrived_at = time.monotonic()
            self._on_arrival()


class Signals:
    """Waits for the signals and the inboxes of all of a worker's queues.

    One blocking XREAD serves them all. It must name every stream again after each arrival, which is
    costly with many queues. In that case the quiet queues get a second XREAD, so that a busy queue
    does not pay for naming them.

    On a Cluster a command cannot span slots, so each queue has its own XREAD.
    """

    def __init__(self, url: str, connections: AsyncConnections) -> None:
        self._url = url
        self._connections = connections
        self._subscriptions: list[Subscription] = []
        self._tasks = asyncio.TaskGroup()

    def subscribe(self, keys: Keys, on_arrival: Callable[[], None]) -> Subscription:
        """Call this for each queue before `run`."""
        self._subscriptions.append(Subscription(keys, on_arrival))
        return self._subscriptions[-1]

    async def run(self) -> None:
        """Read until it is cancelled."""
        async with self._tasks:
            if self._connections.is_cluster:
                for one in self._subscriptions:
                    self._start_reader([one])
            elif len(self._subscriptions) <= _FEW_QUEUES:
                self._start_reader(self._subscriptions)
            else:
                busy, quiet = self._start_reader([]), self._start_reader(self._subscriptions)
                busy.place = quiet.place = lambda one: quiet if one.is_quiet else busy

    def _start_reader(self, members: Sequence[Subscription]) -> "_Reader":
        reader = _Reader(self._url, self._interrupt, lambda one: self._start_reader([one]))
        for one in members:
            reader.adopt(one)
        self._tasks.create_task(reader.run())
        return reader

    def _interrupt(self, keys: Keys) -> None:
        """End the read that waits for this queue's signals. If that fails, it soon ends anyway."""

        async def send() -> None:
            with suppress(JitneyError):
                await self._connections.pipeline(keys.queue, [script("worker/interrupt", keys)])

        self._tasks.create_task(send())


class _Reader:
    """One blocking read after another, on a connection of its own."""

    def __init__(
        self, url: str, interrupt: Callable[[Keys], None], isolate: Callable[[Subscription], object]
    ) -> None:
        self.place: Callable[[Subscription], _Reader] = lambda _: self
        """The reader that a queue belongs with after a read."""
        self._members: dict[Subscription, None] = {}
        self._connection = AsyncConnections(url)
        self._interrupt = interrupt
        self._isolate = isolate
        self._changed = asyncio.Event()
        self._blocked_on: Keys | None = None
        """One queue of the read that is under way, unless that has been interrupted already."""

    def adopt(self, one: Subscription) -> None:
        if one.reader:
            del one.reader._members[one]
        one.reader, self._members[one] = self, None
        self.refresh()

    def refresh(self) -> None:
        """Restart the current read, because there is a new stream for it to wait for."""
        self._changed.set()
        if self._blocked_on:
            self._interrupt(self._blocked_on)
            self._blocked_on = None

    async def run(self) -> None:
        try:
            while True:
                await self._await_need()
                members = list(self._members)
                try:
                    await self._read(members)
                except JitneyError as error:  # The queues' own round trips report it.
                    await self._recover(members, error)
                for one in members:
                    if one.reader is self and (reader := self.place(one)) is not self:
                        reader.adopt(one)
                await asyncio.sleep(0)  # The queues' loops go first, since their callers wait.
        finally:
            await self._connection.close()

    async def _await_need(self) -> None:
        """Wait until some queue watches its inbox.

        Until then, every queue's loop is admitting its inbox and goes to Redis all the time anyway.
        """
        while not any(one.watches_inbox for one in self._members):
            self._changed.clear()
            await self._changed.wait()

    async def _read(self, members: list[Subscription]) -> None:
        signals, cursors = [one.signals for one in members], [one.cursor for one in members]
        inboxes = [one.inbox for one in members if one.watches_inbox]
        # COUNT 1 keeps all but one of an inbox's payloads out, so the signals are read again.
        streams = [b"STREAMS", *signals, *inboxes, *cursors, *[b"0"] * len(inboxes)]
        wait = command("XREAD", "COUNT", 1, "BLOCK", 1000 * _BLOCK_S, *streams, blocks_s=_BLOCK_S)
        read_all = command("XREAD", "COUNT", _KEPT, "STREAMS", *signals, *cursors)
        self._blocked_on = members[0].keys
        try:
            replies = await self._pipeline(members, [wait, read_all])
        finally:
            self._blocked_on = None
        found = dict(replies[0] or ()) | dict(replies[1] or ())
        for one in members if found else ():
            if one.signals in found or one.inbox in found:
                entries = found.get(one.signals, ())
                one.cursor = entries[-1][0] if entries else one.cursor
                one.add(_kinds_of(entries) | ({"inbox"} if one.inbox in found else set()))

    async def _recover(self, members: list[Subscription], error: JitneyError) -> None:
        for one in members:
            one.cursor = b"0-0"  # Another server may take over, with other entry ids.
        if len(members) > 1 and "WRONGTYPE" in str(error):
            # Another program has overwritten a stream, which fails the read for all queues.
            calls = [command("TYPE", key) for one in members for key in (one.signals, one.inbox)]
            with suppress(BrokerUnavailable):
                types = await self._pipeline(members, calls)
                for one, *both in zip(members, types[::2], types[1::2], strict=True):
                    if set(both) - {b"stream", b"none"}:
                        self._isolate(one)
        await asyncio.sleep(_RECONNECT_S)

    async def _pipeline(self, members: list[Subscription], calls: list[Call[Any]]) -> list[Any]:
        return await self._connection.pipeline(members[0].keys.queue, calls)


def _kinds_of(entries: Sequence[Any]) -> set[str]:
    kinds = {kind.decode() for _, (_, kind) in entries} - {"interrupt"}
    return kinds | {"upkeep", "heartbeat"} if len(entries) >= _KEPT else kinds
