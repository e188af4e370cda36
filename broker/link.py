"""The blocking, thread-safe way to one queue's server, and what to do when a trip fails.

A trip that fails may or may not have run, so every call is safe to repeat. Errors leave here
as jitney's own.
"""

import os
import re
import threading
import time
from collections.abc import Sequence
from typing import Any, TypeVar

import redis
from redis import exceptions

from ..base.errors import BrokerUnavailable, QueueFull
from .connection import Command, Pool
from .keys import LAYOUT
from .scripts import Call, Reload
from .topology import Address, Topology

T = TypeVar("T")

FAULTS = (redis.RedisError, OSError)
_MOST_MOVES = 3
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
        self.has_worked = False
        self._url = url
        self._queue = queue
        self._pinned = address
        self._lock = threading.Lock()
        self._pool: Pool | None = None
        self._address: Address | None = None
        self._located_at = 0.0

    def call(self, call: Call[T], retry_s: float = 0) -> T:
        result: T = self.trip([call], retry_s)[0]
        return result

    def trip(
        self, calls: Sequence[Call[Any]], retry_s: float = 0, repeated: bool = False
    ) -> list[Any]:
        """Run calls in order, in one round trip. A server never reached is not retried."""
        commands, attempts = [call.command for call in calls], Attempts(self, retry_s, repeated)
        while True:
            try:
                return attempts.answers(calls, self._exchange(commands))
            except FAULTS as error:
                pause_s = attempts.pause_after(error)
            time.sleep(pause_s)

    def to_each_primary(self) -> list["Link"]:
        try:
            return [Link(self._url, address=address) for address in self.topology.primaries()]
        except redis.RedisError as error:
            raise self.explain(error) from None

    def close(self) -> None:
        """Drop the idle connections. The next trip locates the server afresh."""
        pool, self._pool = self._pool, None
        if pool:
            pool.close()

    def known_pool(self) -> Pool | None:
        """The server's connections, unless it must be located first."""
        pool = self._pool
        asks_sentinel = self.topology.kind == "sentinel"
        if asks_sentinel and time.monotonic() - self._located_at > _SENTINEL_RECHECK_S:
            return None
        return pool if pool and pool.pid == os.getpid() else None

    def locate(self) -> Pool:
        with self._lock:
            if pool := self.known_pool():
                return pool
            pool = self._pool if self._pool and self._pool.pid == os.getpid() else None
            try:
                address = self._pinned or self.topology.locate(self._queue)
            except redis.RedisError:
                if not pool:
                    raise
                address = self._address
            self._located_at = time.monotonic()
            self.has_worked |= bool(self.topology.kind)  # Sentinel or the Cluster has answered.
            if not pool or address != self._address:
                self.close()
                where = {"host": address[0], "port": address[1]} if address else {}
                pool = self._pool = Pool(self.topology.options | where)
                self._address = address
            return pool

    def explain(self, error: Exception) -> Exception:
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

    def _exchange(self, commands: list[Command]) -> list[Any]:
        pool = self.known_pool() or self.locate()
        connection = pool.take()
        try:
            replies = connection.exchange(commands)
            self.has_worked = True
            if reload := Reload.needed(commands, replies):
                reload.mend(connection.exchange(reload.commands))
        except BaseException:
            connection.close()  # Unread replies would answer the next trip.
            raise
        pool.give_back(connection)
        return replies


class Attempts:
    """What a trip's replies come to, and whether it is made again if it fails."""

    __slots__ = ("_give_up_at", "_link", "_may_have_run", "_moves", "_pause_s")

    def __init__(self, link: Link, retry_s: float, may_have_run: bool = False) -> None:
        self._link = link
        self._may_have_run = may_have_run
        self._give_up_at = time.monotonic() + retry_s
        self._pause_s = 0.02
        self._moves = 0

    def answers(self, calls: Sequence[Call[Any]], replies: list[Any]) -> list[Any]:
        answers = []
        for call, reply in zip(calls, replies, strict=True):
            if not isinstance(reply, Exception):
                answers.append(call.parse(reply))
            elif call.if_full and isinstance(full := self._explain(reply), QueueFull):
                answers.append(call.if_full(full))
            else:
                raise reply
        return answers

    def pause_after(self, error: Exception) -> float:
        """How long to wait before the next attempt. If there is none, the error is raised."""
        ours = self._explain(error)
        if type(ours) is not BrokerUnavailable:
            raise ours from None
        self._link.close()
        self._may_have_run |= not isinstance(error, exceptions.MovedError)
        # A slot that has moved is no outage, so its new node is always tried.
        self._moves += isinstance(error, exceptions.MovedError)
        follow = isinstance(error, exceptions.MovedError) and self._moves <= _MOST_MOVES
        pause_s, self._pause_s = self._pause_s, min(2 * self._pause_s, 0.5)
        in_time = self._link.has_worked and time.monotonic() + pause_s <= self._give_up_at
        if not (follow or in_time):
            raise ours from None
        return pause_s

    def _explain(self, error: Exception) -> Exception:
        ours = self._link.explain(error)
        if self._may_have_run and isinstance(ours, QueueFull):
            # QueueFull promises that nothing was admitted, which is no longer known.
            return BrokerUnavailable(f"{ours}; an earlier try may have been admitted")
        return ours
