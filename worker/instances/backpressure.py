"""Makes instances wait while their chunks are made faster than Redis takes them."""

import math
import time
from collections.abc import Iterable, Sequence

from ...base.engine import Chunk
from .supervisor import Instance

_MAX_BYTES = 8 * 2**20
_BYTES_PER_CHUNK = 1024
"""What a chunk costs the worker and a round trip, besides its data."""


class Backpressure:
    """Stops reading a queue's instances, from when its chunks reach a limit until Redis has all.

    An instance then blocks once its socket is full. One that is closing would block for as long
    as Redis is unreachable, so after `outage_s` it is interrupted.
    """

    def __init__(self, instances: Iterable[Instance], outage_s: float) -> None:
        self._instances = instances
        self._outage_s = outage_s
        self._give_up_at = math.inf
        self.size = 0
        """The bytes of chunks since Redis last had all of them."""

    def add(self, chunks: Sequence[Chunk]) -> None:
        self.size += sum(len(chunk.data) + _BYTES_PER_CHUNK for chunk in chunks)

    def apply(self, delivered: bool, connected: bool) -> None:
        was_full, now = self.size >= _MAX_BYTES, time.monotonic()
        if delivered:
            self.size = 0
        if connected or not was_full:
            self._give_up_at = now + self._outage_s
        for instance in self._instances if was_full else ():
            instance.process.hold(instance.ready and not delivered)
            if instance.closing and now > self._give_up_at:
                instance.process.interrupt()
