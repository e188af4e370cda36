"""Keeps the leases of a worker's idle queues, so that their own loops can sleep."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import islice
from typing import NamedTuple

from ..base.errors import JitneyError
from ..broker.redis.async_connection import AsyncConnections
from ..broker.redis.calls import Call

_MAX_INTERVAL_S = 2.0
"""The rates in `jitney status` need two samples in five seconds, and each renewal takes one."""
_MIN_WOKEN, _MAX_RENEWALS = 8, 50
"""Each round wakes at least _MIN_WOKEN of the queues that have slept longest, and enough that none
sleeps through more than _MAX_RENEWALS rounds. Their heartbeats do what can wait, such as trimming.
"""


class Sleeper(NamedTuple):
    """The call that renews an idle queue's lease, and the function that wakes its loop."""

    renew: Call[bool]
    wake: Callable[[], None]


class RestingQueues:
    """Renews the leases of all idle queues, in one round trip to each server.

    A renewal only extends an existing lease, so its order among a queue's own round trips does not
    matter. A queue's loop is woken if its renewal fails, or if Redis answers that there is work to
    do.
    """

    def __init__(self, connections: AsyncConnections, lease_s: float) -> None:
        self._connections = connections
        self._interval_s = min(_MAX_INTERVAL_S, lease_s / 4)
        self._sleepers: dict[str, Sleeper] = {}
        """The one that has rested longest is first."""

    def add(self, queue: str, sleeper: Sleeper) -> None:
        self._sleepers[queue] = sleeper

    def discard(self, queue: str) -> None:
        self._sleepers.pop(queue, None)

    async def run(self) -> None:
        """Renew until it is cancelled. A server that does not answer holds up no other."""
        async with asyncio.TaskGroup() as renewals:
            while True:
                await asyncio.sleep(self._interval_s)
                woken = max(_MIN_WOKEN, len(self._sleepers) // _MAX_RENEWALS + 1)
                for sleeper in islice(self._sleepers.values(), woken):
                    sleeper.wake()
                by_server: defaultdict[Hashable, dict[str, Sleeper]] = defaultdict(dict)
                for queue, sleeper in islice(self._sleepers.items(), woken, None):
                    by_server[self._connections.server_of(queue)][queue] = sleeper
                for sleepers in by_server.values():
                    renewals.create_task(self._renew(sleepers))

    async def _renew(self, sleepers: dict[str, Sleeper]) -> None:
        calls = [sleeper.renew for sleeper in sleepers.values()]
        try:
            answers = await self._connections.pipeline(next(iter(sleepers)), calls)
        except JitneyError:  # Each loop finds out for itself whether the fault is its queue's.
            answers = [False] * len(calls)
        for sleeper, may_rest in zip(sleepers.values(), answers, strict=True):
            if not may_rest:
                sleeper.wake()
