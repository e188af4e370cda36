"""Waits in Redis for signals and inbox entries, on a connection of its own.

A worker that holds nothing may leave its demand standing in Redis. A pull then waits there behind
the lookout's read, so a new task comes with its signal, a trip sooner. Any run of that pull uses
the demand up. The courier must stand down before it pulls or reports what the worker holds, so
Redis and the worker still see one order of events.
"""

import asyncio
from typing import Protocol

from ..base.errors import JitneyError
from ..base.records import Demand
from ..broker.holder import Holder, Pulled
from ..broker.loop_link import LoopLink
from ..broker.scripts import Call

RECONNECT_S = 0.2


class Listener(Protocol):
    @property
    def may_stand(self) -> bool:
        """Whether a standing demand is likely enough for a pull to wait behind the next read."""

    def noticed(self, inbox: bool, kinds: set[str], pulled: Pulled | None) -> bool:
        """Returns whether a trip is due, which the lookout then waits for."""

    def lost_sight(self) -> None:
        """A standing pull may have taken tasks, and its reply will never come."""


class Lookout:
    def __init__(self, holder: Holder, url: str, listener: Listener) -> None:
        self._holder = holder
        self._link = LoopLink(url, holder.keys.queue)
        self._listener = listener
        self._caught_up = asyncio.Event()
        self._no_pull_waits = asyncio.Event()
        self._no_pull_waits.set()
        self._in_doubt = False
        self.standing = False
        """A demand may be in Redis, or the reply to its use on the way."""

    @property
    def can_stand(self) -> bool:
        return not (self.standing or self._no_pull_waits.is_set())

    def stand(self, demand: Demand) -> Call[object]:
        self.standing = True  # Already, since its use may be heard of before its own trip ends.
        return self._holder.stand(demand)

    async def stand_down(self, link: LoopLink, patience_s: float) -> None:
        """When it returns, no task is on its way here."""
        # If the last try's reply was lost, so was its word on whether the demand had been used.
        in_doubt, self._in_doubt = self._in_doubt, True
        (was_used,) = await link.trip([self._holder.stand_down()])
        if (was_used or in_doubt) and self.standing:
            giving_up = asyncio.get_running_loop().call_later(patience_s, self._link.close)
            await self._no_pull_waits.wait()
            giving_up.cancel()
            if self.standing:
                self._listener.lost_sight()
        self.standing = self._in_doubt = False

    def caught_up(self) -> None:
        self._caught_up.set()

    async def run(self) -> None:
        """Errors are the courier's to report: its own trips will meet them too."""
        cursor = b"0-0"
        try:
            while True:
                try:
                    cursor = await self._watch(cursor)
                except JitneyError:
                    cursor = b"0-0"
                    if self.standing:
                        self._listener.lost_sight()
                    await asyncio.sleep(RECONNECT_S)
        finally:
            self._link.close()

    async def _watch(self, cursor: bytes) -> bytes:
        calls = self._holder.watch(cursor)
        if self._listener.may_stand:
            calls.append(self._holder.standing_pull())
            self._no_pull_waits.clear()
        try:
            inbox, news, *answers = await self._link.trip(calls)
        finally:
            self._no_pull_waits.set()
        pulled = answers[0] if answers else None
        self.standing &= not pulled
        if self._listener.noticed(inbox, news.kinds, pulled):
            self._caught_up.clear()
            await self._caught_up.wait()
        return bytes(news.cursor)
