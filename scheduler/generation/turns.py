"""When a lower priority is owed a step of its own, so that it keeps its share of an instance."""

import math
from collections.abc import Collection
from typing import NamedTuple

from ..priorities import LEVELS, LOWER_SHARE


class Use(NamedTuple):
    """The part of a step's time that went to one sequence."""

    priority: int
    seconds: float
    is_owed: bool
    """It was taken from higher priorities, and was not merely left over by them."""


class Turns:
    """Each priority earns a share of every step's time, and spends what it uses of any step.

    Savings that cover the shortest step buy a turn. A turn that takes longer leaves a debt, but
    time that was left over never does.
    """

    def __init__(self) -> None:
        self._credit_s = [0.0 for _ in LEVELS]
        self._shortest_s = math.inf

    def owed(self, present: Collection[int]) -> list[int]:
        """Those of these priorities that may pass the highest of them now, lowest first."""
        lower = sorted(present, reverse=True)[:-1]
        return [level for level in lower if self._credit_s[level] >= self._shortest_s]

    def record(self, seconds: float, uses: Collection[Use], present: set[int]) -> None:
        """A step has taken so long, and the instance has sequences of the `present` priorities."""
        self._shortest_s = min(self._shortest_s, seconds or math.inf)
        credit_s = self._credit_s
        active = present | {use.priority for use in uses}
        # One that is absent earns for a single step, since its next sequence may be on its way.
        for level in set(LEVELS) - active:
            credit_s[level] = min(credit_s[level], 0)
        for level in LEVELS:
            # Nothing passes the highest, so it pays off a debt, but saves no turns for later.
            max_s = max(credit_s[level], 0) if level == min(active, default=0) else math.inf
            credit_s[level] = min(credit_s[level] + LOWER_SHARE * seconds, max_s)
        for level, used_s, is_owed in uses:
            credit_s[level] -= used_s if is_owed else min(used_s, max(credit_s[level], 0))
