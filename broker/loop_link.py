"""A Link for an event loop: one connection, whose trips run in order and wait for no thread.

Only connecting runs in a thread. A failed trip is not repeated, unless its slot has moved.
"""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from .connection import SEND_BYTES, WOULD_BLOCK, Command, Connection, Pool, pack
from .link import FAULTS, Attempts, Link
from .scripts import Call, Reload

Sent = asyncio.Future[list[Any] | Exception]
"""A trip under way. An error is its result, since nobody may be left to await it."""


class LoopLink:
    def __init__(self, url: str, queue: str) -> None:
        self._link = Link(url, queue)
        self._pool: Pool | None = None
        self._watched: _Watched | None = None

    def send(self, calls: Sequence[Call[Any]]) -> Sent | None:
        """Begin a trip at once, behind any that are under way, if the connection is open."""
        watched = self._open()
        return watched.send([call.command for call in calls]) if watched else None

    async def trip(self, calls: Sequence[Call[Any]], sent: Sent | None = None) -> list[Any]:
        """Make a trip, or see through one that was `sent`. One coroutine at a time may."""
        commands, attempts = [call.command for call in calls], Attempts(self._link, 0)
        while True:
            try:
                return attempts.answers(calls, await self._exchange(commands, sent))
            except FAULTS as error:
                pause_s, sent = attempts.pause_after(error), None
            await asyncio.sleep(pause_s)

    def close(self) -> None:
        if self._watched:
            self._watched.close()

    def _open(self) -> "_Watched | None":
        if self._watched and not self._watched.closed and self._link.known_pool() is self._pool:
            return self._watched
        return None

    async def _connect(self) -> "_Watched":
        pool = self._link.known_pool() or await asyncio.to_thread(self._link.locate)
        if not self._watched or self._watched.closed or pool is not self._pool:
            self.close()
            self._watched = _Watched(await asyncio.to_thread(Connection, pool.options))
            self._pool = pool
        return self._watched

    async def _exchange(self, commands: list[Command], sent: Sent | None) -> list[Any]:
        replies = await (sent or (self._open() or await self._connect()).send(commands))
        if isinstance(replies, Exception):
            raise replies
        if reload := Reload.needed(commands, replies):
            again = await (await self._connect()).send(reload.commands)
            if isinstance(again, Exception):
                raise again
            reload.mend(again)
        return replies


class _Watched:
    """A connection that the loop watches. It closes at any error, also between trips."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._descriptor = connection.socket.fileno()
        self._unsent: deque[memoryview] = deque()
        self._replies: list[Any] = []
        self._under_way: deque[tuple[int, Sent]] = deque()
        self._moved_at = 0.0
        self._watchdog: asyncio.TimerHandle | None = None
        self._awaits_room = self.closed = False
        connection.socket.setblocking(False)
        self._loop.add_reader(self._descriptor, self._read)

    def send(self, commands: list[Command]) -> Sent:
        sent: Sent = self._loop.create_future()
        self._under_way.append((len(commands), sent))
        self._unsent.append(pack(commands))
        self._write()
        if self._watchdog is None:
            self._check_time()
        return sent

    def close(self, cause: Exception | None = None) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)
            self._connection.close()
        while self._under_way:
            self._end_trip(cause or ConnectionError("the connection was closed"))

    def _end_trip(self, outcome: list[Any] | Exception) -> None:
        _, sent = self._under_way.popleft()
        if not sent.cancelled():
            sent.set_result(outcome)

    def _write(self) -> None:
        unsent = self._unsent
        try:
            unsent[0] = unsent[0][self._connection.socket.send(unsent[0][:SEND_BYTES]) :]
        except WOULD_BLOCK:
            pass
        except OSError as error:
            self.close(error)
            return
        self._moved_at = time.monotonic()
        if not unsent[0]:
            unsent.popleft()
        if unsent and not self._awaits_room:
            self._loop.add_writer(self._descriptor, self._write)
        elif self._awaits_room and not unsent:
            self._loop.remove_writer(self._descriptor)
        self._awaits_room = bool(unsent)

    def _read(self) -> None:
        # One read takes a whole TLS record, so none lies decrypted where the loop cannot see it.
        replies = self._replies
        try:
            self._connection.receive(replies)
        except WOULD_BLOCK:
            return
        except FAULTS as error:
            self.close(error)
            return
        self._moved_at = time.monotonic()
        while self._under_way and (count := self._under_way[0][0]) <= len(replies):
            self._end_trip(replies[:count])
            del replies[:count]

    def _look_again(self) -> None:
        if self._under_way:
            self._read()  # If this process was stopped, its timers run before it sees the reply.
        self._check_time()

    def _check_time(self) -> None:
        """One timer serves many trips, since setting one for each would show in their cost."""
        self._watchdog = None
        if self._under_way and (timeout_s := self._connection.timeout_s):
            if time.monotonic() < (due_at := self._moved_at + timeout_s):
                self._watchdog = self._loop.call_at(due_at, self._look_again)
            else:
                self.close(TimeoutError("timed out"))
