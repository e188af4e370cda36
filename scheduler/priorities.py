"""The share of the device's time that a lower priority keeps while a higher one has a backlog."""

import math
from collections.abc import Mapping

LEVELS = range(3)
"""The priorities, from high to low."""
LOWER_SHARE = 0.065
"""Of the time in which it is passed. That is over 5% of all, even if two get theirs."""
_MAX_BATCHES_OWED = 32


class Shares:
    """Each priority that waits earns a share of the time in which it is passed, and saves that up.

    Once that covers its next work, it is owed a turn, and no higher priority passes that work.
    """

    def __init__(self) -> None:
        self._credit_s = [0.0 for _ in LEVELS]
        self._batch_s = [math.inf for _ in LEVELS]

    def is_owed(self, priority: int, seconds: float) -> bool:
        return self._credit_s[priority] >= seconds > 0

    def spend(self, priority: int, seconds: float) -> None:
        """Take the time of a turn that was owed. A negative time gives it back."""
        self._credit_s[priority] -= seconds

    def batches_owed(self, priority: int) -> int:
        """It may be several, where its batches are much shorter than those that pass it."""
        return int(max(0, self._credit_s[priority]) / self._batch_s[priority])

    def earn(self, priority: int, seconds: float, waiting: Mapping[int, float]) -> None:
        """Work of one priority has run. `waiting` has a batch's time for each one at hand."""
        for level in LEVELS[priority + 1 :]:
            if level in waiting:
                self._batch_s[level] = waiting[level]
                earned_s = self._credit_s[level] + LOWER_SHARE * seconds
                self._credit_s[level] = min(earned_s, _MAX_BATCHES_OWED * waiting[level])
            else:
                self.forfeit(level)

    def forfeit(self, priority: int) -> None:
        """Nothing of this priority is being passed, so it keeps no credit."""
        self._credit_s[priority] = min(self._credit_s[priority], 0)
