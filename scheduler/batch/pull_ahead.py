"""How many more batches a worker holds for each instance, to cover the way to a distant Redis.

A worker makes one round trip at a time. What one does not ask for comes with the next, two round
trips from now, so the batches behind the running one must last that long. The staged batch is the
first of them.
"""

import math
from collections import deque
from statistics import median

NEAR_S = 0.003
"""Redis is near if any recent round trip took less. The others were slowed by work."""
MAX_BATCHES = 32
_REMEMBERED_ROUND_TRIPS, _TYPICAL_OF = 64, 9


class PullAhead:
    """The recent times of a worker's round trips and batches, and the batches they call for."""

    def __init__(self) -> None:
        self._round_trips: deque[float] = deque(maxlen=_REMEMBERED_ROUND_TRIPS)
        self._runs: deque[float] = deque(maxlen=_TYPICAL_OF)

    def record_round_trip(self, seconds: float) -> None:
        self._round_trips.append(seconds)

    def record_batch(self, seconds: float) -> None:
        self._runs.append(seconds)

    def batches(self, running_for_s: float) -> int:
        """A batch that has been running for longer than the last ones took sets the pace."""
        if not self._runs or min(self._round_trips, default=0) < NEAR_S:
            return 0
        round_trip_s = median(list(self._round_trips)[-_TYPICAL_OF:])
        batch_s = max(median(self._runs), running_for_s, 2 * round_trip_s / (MAX_BATCHES + 1))
        return min(math.ceil(2 * round_trip_s / batch_s) - 1, MAX_BATCHES)
