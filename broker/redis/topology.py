"""Which server holds a queue: the one in the URL, Sentinel's primary, or a Cluster slot's owner.

Whatever the answer, the rest of the broker talks to one plain server. All keys of a queue share a
slot, so a server is chosen once for each queue, and not for each command.

redis-py's `RedisCluster` routes every command. A pipeline of two script calls cost it about three
times the CPU that it costs here, blocking or with asyncio. It also refuses SCRIPT LOAD in a
pipeline, which is how a round trip recovers after a restart. redis-py's `Sentinel` does find the
primary for us, but its pool is not used: that stays on a replaced primary until a write fails,
and what it has written there is lost.
"""

import math
import time
from contextlib import suppress
from typing import Any

import redis
from redis.crc import key_slot
from redis.exceptions import ClusterDownError
from redis.sentinel import Sentinel

from .url import Address, RedisUrl

_ASK_TIMEOUT_S = 1.0
_SENTINEL_RECHECK_S = 1.0
"""A replaced primary takes writes until Sentinel demotes it, so its errors come too late."""


class Topology(RedisUrl):
    """Asks the servers that a URL names where a queue is. Its seeds grow and move as it learns."""

    def locate(self, queue: str) -> Address | None:
        """Where the queue is now; None if the URL itself says. May raise a RedisError."""
        if self.kind == "cluster":
            slot = key_slot(queue.encode())
            for first, last, address in self._slots():
                if first <= slot <= last:
                    return address
            raise ClusterDownError(f"no node serves slot {slot}", "CLUSTERDOWN")
        return self._ask_sentinels() if self.kind else None

    def primaries(self) -> list[Address | None]:
        if self.kind == "cluster":
            return list({address: None for _, _, address in self._slots()})
        return [self.locate("")]

    def _ask_sentinels(self) -> Address:
        sentinels = Sentinel([], sentinel_kwargs={})
        sentinels.sentinels = [self._ask(at, db=0, **self.sentinel_login) for at in self.seeds]
        try:
            host, port = sentinels.discover_master(self.service)
            # It has moved the one that answered to the front; keep it there.
            first = sentinels.sentinels[0].get_connection_kwargs()
            self.seeds = sorted(self.seeds, key=lambda s: s != (first["host"], first["port"]))
            return host, port
        except redis.ConnectionError:
            raise redis.ConnectionError(f"no Sentinel names a primary for {self.service}") from None
        finally:
            for sentinel in sentinels.sentinels:
                sentinel.close()

    def _slots(self) -> list[tuple[int, int, Address]]:
        for seed in (seeds := self.seeds):
            try:
                with self._ask(seed) as node:
                    ranges = node.execute_command("CLUSTER", "SLOTS")
            except redis.RedisError:
                if seed == seeds[-1]:
                    raise
                continue
            nodes = [
                [((host or b"").decode() or seed[0], port) for host, port, *_ in entry[2:]]
                for entry in ranges
            ]
            # Remember every node, and ask another next time: this one's view may be stale.
            others = [other for known in (seeds, *nodes) for other in known if other != seed]
            self.seeds = [*dict.fromkeys(others), seed]
            return [(r[0], r[1], owners[0]) for r, owners in zip(ranges, nodes, strict=True)]
        return []

    def _ask(self, address: Address, **options: Any) -> redis.Redis:
        options |= dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _ASK_TIMEOUT_S)
        return redis.Redis.from_pool(redis.ConnectionPool(**self.options_at(address) | options))

    def options_at(self, address: Address | None) -> dict[str, Any]:
        return self.options | ({"host": address[0], "port": address[1]} if address else {})


class Primary:
    """The server that held a queue when it was last located."""

    def __init__(self, url: str, queue: str, pinned: Address | None = None) -> None:
        self.topology = Topology(url)
        self.queue = queue
        self.options: dict[str, Any] | None = None
        """How to connect to it, or None if it must be located. A new dict means a new server."""
        self.has_answered = False
        self._pinned = pinned
        self._recheck_at = math.inf

    def locate(self) -> dict[str, Any]:
        """Ask Sentinel or the Cluster, if the URL names one. May raise a RedisError."""
        found = self.topology.options_at(self._pinned or self.topology.locate(self.queue))
        self.has_answered |= bool(self.topology.kind)
        if found != (options := self.options) or options is None:
            self.options = options = found
        self._plan_recheck()
        return options

    def forget(self) -> None:
        self.options, self._recheck_at = None, math.inf

    def recheck_is_due(self) -> bool:
        """Whoever gets True calls `recheck`. The next one is due a second later."""
        if due := self._recheck_at <= time.monotonic():
            self._plan_recheck()
        return due

    def recheck(self) -> None:
        """Locate it again. If no Sentinel answers, the known server stays."""
        with suppress(redis.RedisError):
            self.locate()

    def _plan_recheck(self) -> None:
        if self.topology.kind == "sentinel":
            self._recheck_at = time.monotonic() + _SENTINEL_RECHECK_S
