"""A Link for an event loop: one connection, one trip at a time, and no thread in a trip's way.

Only connecting runs in a thread. A failed trip is not repeated, unless its slot has moved.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from .connection import SEND_BYTES, WOULD_BLOCK, Command, Connection, Pool, pack
from .link import FAULTS, Attempts, Link
from .scripts import Call, Reload


class LoopLink:
    def __init__(self, url: str, queue: str) -> None:
        self._link = Link(url, queue)
        self._pool: Pool | None = None
        self._line: _Line | None = None

    async def trip(self, calls: Sequence[Call[Any]]) -> list[Any]:
        commands, attempts = [call.command for call in calls], Attempts(self._link, 0)
        while True:
            try:
                return self._link.answers(calls, await self._exchange(commands))
            except FAULTS as error:
                pause_s = attempts.pause_after(error)
            await asyncio.sleep(pause_s)

    def close(self) -> None:
        if self._line:
            self._line.close()

    async def _exchange(self, commands: list[Command]) -> list[Any]:
        pool = self._link.known_pool() or await asyncio.to_thread(self._link.locate)
        if not self._line or self._line.closed or pool is not self._pool:
            self.close()
            self._line = _Line(await asyncio.to_thread(Connection, pool.options))
            self._pool = pool
        try:
            replies = await self._line.exchange(commands)
            if reload := Reload.needed(commands, replies):
                reload.mend(await self._line.exchange(reload.commands))
        except BaseException:
            self.close()  # Unread replies would answer the next trip.
            raise
        return replies


class _Line:
    """A connection that the loop watches. It closes at any error, also between trips."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._descriptor = connection.socket.fileno()
        self._unsent = memoryview(b"")
        self._replies: list[Any] = []
        self._expected = 0
        self._answered: asyncio.Future[list[Any]] | None = None
        self._moved_at = 0.0
        self._watchdog: asyncio.TimerHandle | None = None
        self._awaits_room = self.closed = False
        connection.socket.setblocking(False)
        self._loop.add_reader(self._descriptor, self._read)

    def exchange(self, commands: list[Command]) -> asyncio.Future[list[Any]]:
        answered = self._answered = self._loop.create_future()
        if self.closed:
            self._fail(ConnectionError("the server closed the connection"))
            return answered
        self._unsent, self._replies, self._expected = pack(commands), [], len(commands)
        self._write()
        if self._watchdog is None:
            self._check_time()
        return answered

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)
            self._connection.close()

    def _write(self) -> None:
        self._moved_at = time.monotonic()
        try:
            sent = self._connection.socket.send(self._unsent[:SEND_BYTES])
            self._unsent = self._unsent[sent:] or memoryview(b"")
        except WOULD_BLOCK:
            pass
        except OSError as error:
            self._fail(error)
            return
        if self._unsent and not self._awaits_room:
            self._loop.add_writer(self._descriptor, self._write)
        elif self._awaits_room and not self._unsent:
            self._loop.remove_writer(self._descriptor)
        self._awaits_room = bool(self._unsent)

    def _read(self) -> None:
        # One read takes a whole TLS record, so none lies decrypted where the loop cannot see it.
        self._moved_at = time.monotonic()
        try:
            self._connection.receive(self._replies)
        except WOULD_BLOCK:
            return
        except FAULTS as error:
            self._fail(error)
            return
        if self._answered and len(self._replies) >= self._expected:
            if not self._answered.done():
                self._answered.set_result(self._replies)
            self._answered, self._replies = None, []

    def _check_time(self) -> None:
        """One timer serves many trips, since setting one for each would show in their cost."""
        self._watchdog = None
        if self._answered and not self.closed and (timeout_s := self._connection.timeout_s):
            if time.monotonic() < (due_at := self._moved_at + timeout_s):
                self._watchdog = self._loop.call_at(due_at, self._check_time)
            else:
                self._fail(TimeoutError("timed out"))

    def _fail(self, error: Exception) -> None:
        self.close()
        if self._answered and not self._answered.done():
            self._answered.set_exception(error)
        self._answered = None
