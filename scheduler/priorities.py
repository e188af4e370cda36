"""The share of the device's time that a lower priority keeps while a higher one has a backlog."""

from collections.abc import Collection

LEVELS = range(3)
"""The priorities, from high to low."""
LOWER_SHARE = 0.06


class Shares:
    """Each priority that waits earns a share of the time in which it is passed, and saves that up.

    Once that covers its next work, it is owed a turn, and no higher priority passes that work.
    """

    def __init__(self) -> None:
        self._credit_s = [0.0 for _ in LEVELS]

    def is_owed(self, priority: int, seconds: float) -> bool:
        return self._credit_s[priority] >= seconds > 0

    def spend(self, priority: int, seconds: float) -> None:
        """Take the time of a turn that was owed. A negative time gives it back."""
        self._credit_s[priority] -= seconds

    def record(self, priority: int, seconds: float, waiting: Collection[int]) -> None:
        """Work of one priority has run, while the others among `waiting` had tasks at hand."""
        for level in LEVELS[priority:]:
            if level in waiting:
                self._credit_s[level] += LOWER_SHARE * seconds
            else:
                self._credit_s[level] = min(self._credit_s[level], 0)
