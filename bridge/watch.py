"""Lets the threads of idle queues sleep, so that they need neither a connection nor a poll each."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..broker.redis.calls import command
from ..broker.redis.connection import Connection
from ..broker.redis.errors import RedisRefuses
from .loops import Loop

MAX_WAITING = 8
"""The threads that may wait in Redis at once. They leave half of a pool's connections for work."""
_QUIET_S = 10
_MIN_INTERVAL_S, _S_PER_SLEEPER = 0.02, 0.0001
_GROUP = 50
"""One command asks for so many sleepers. Each is asked for alone only if one of them has work."""


class Sleeper:
    """A thread that has work if any of its keys exists."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = [key.encode() for key in keys]
        self.alarm = threading.Event()
        self.worked_at = -math.inf


class Watch(Loop):
    """The thread that looks for the work of all that sleep, on one server.

    A thread that waits in Redis itself hears of work sooner, but takes a connection. If there are
    few queues, all do so. If there are many, only a few do, which have had work lately.
    """

    def __init__(self, part: str, connection: Connection, queues: int) -> None:
        super().__init__(part)
        self._connection = connection
        # On a Cluster one command cannot span queues, and each has its own connections anyway.
        self._all_may_wait = queues <= MAX_WAITING or connection.topology.kind == "cluster"
        self._places = threading.Semaphore(MAX_WAITING)
        self._sleepers: set[Sleeper] = set()

    @contextmanager
    def place_for(self, one: Sleeper) -> Iterator[bool]:
        """Whether it may wait in Redis meanwhile. If not, and it has no work, it calls `sleep`."""
        if self._all_may_wait:
            yield True
        elif time.monotonic() - one.worked_at < _QUIET_S and self._places.acquire(blocking=False):
            try:
                yield True
            finally:
                self._places.release()
        else:
            yield False

    def sleep(self, one: Sleeper) -> None:
        """Block until it may have work, or the watch is stopped."""
        one.alarm.clear()
        self._sleepers.add(one)
        if not self._stopping.is_set():
            one.alarm.wait()

    def stop(self) -> None:
        super().stop()
        self._wake(list(self._sleepers))

    def turn(self) -> None:
        sleepers = list(self._sleepers)
        try:
            groups = [sleepers[at : at + _GROUP] for at in range(0, len(sleepers), _GROUP)]
            self._wake(self._with_work([[one] for one in self._with_work(groups)]))
        except RedisRefuses:  # Each finds out for itself whether it is its key that is denied.
            self._wake(sleepers)
        interval_s = max(_MIN_INTERVAL_S, _S_PER_SLEEPER * len(sleepers))
        self._stopping.wait(None if self._all_may_wait else interval_s)

    def _with_work(self, groups: list[list[Sleeper]]) -> list[Sleeper]:
        """The members of each group in which any has work."""
        calls = [command("EXISTS", *[key for one in some for key in one.keys]) for some in groups]
        counts = self._connection.pipeline(calls) if calls else []
        return [one for some, count in zip(groups, counts, strict=True) if count for one in some]

    def _wake(self, sleepers: list[Sleeper]) -> None:
        for one in sleepers:
            self._sleepers.discard(one)
            one.alarm.set()
