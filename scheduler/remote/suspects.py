"""Remembers the tasks that a server has refused, to tell a bad input from bad luck.

A task is only ever blamed for a refusal if the server has taken other requests since its last.
"""

import math
from dataclasses import dataclass

from ...base.backoff import backoff
from ...base.records import HeldTask, RefusalKind

_FIRST_REST_S, _MAX_REST_S = 0.25, 8.0
MAX_DOUBTED_WAIT_S = 60.0
"""A longer Retry-After holds in full only until the server has taken another request."""

_SUSPECT_BELOW, _GUILTY_BELOW = 0.02, 2e-6
_MIN_CHANCE = 0.1
_SHARE_WEIGHT = 1 / 16
_FREE_CRASHES = 2
_CANARY_AFTER, _CANARY_AFTER_LIMITED = 2, 12
"""In refusals. A limit on tokens lets a canary pass, so it first gets a minute to renew itself."""
_MAX_REMEMBERED = 16_384


@dataclass(slots=True)
class History:
    """What has happened to one task at the server."""

    successes: int
    """How many requests had succeeded when it was last refused."""
    first_refused_at: float
    refusals: int = 0
    refused_at: float = 0.0
    retry_after_s: float = 0.0
    chance: float = 1.0
    """How likely it is that a sound input would have been refused as often, among successes."""
    crashes: int = 0
    wants_canary: bool = False

    def is_suspect(self, kind: RefusalKind) -> bool:
        """Whether a refusal of this task says more about the task than about the server."""
        return self.chance < (1 if kind == "failed" else _SUSPECT_BELOW)

    @property
    def is_guilty(self) -> bool:
        return self.chance < _GUILTY_BELOW or self.crashes > _FREE_CRASHES


class Suspects:
    """The histories of one worker's refused tasks. They outlast a task's return to Redis."""

    def __init__(self) -> None:
        self.share = 0.0
        """The share of recent tasks that were refused at their first try."""
        self._histories: dict[bytes, History] = {}
        self._successes = 0

    def __len__(self) -> int:
        return len(self._histories)

    def __contains__(self, task: HeldTask) -> bool:
        return task.id in self._histories

    def taken(self, task: HeldTask) -> None:
        """The server has taken the task's request."""
        if not self._histories.pop(task.id, None):
            self.count_first_try(was_refused=False)

    def count_first_try(self, was_refused: bool) -> None:
        self.share += _SHARE_WEIGHT * (was_refused - self.share)

    def count_success(self) -> None:
        self._successes += 1

    def refused(self, task: HeldTask, kind: RefusalKind, wait_s: float, now: float) -> History:
        history = self._histories.pop(task.id, None)
        if history is None:
            # With attempts spent, it has failed before, perhaps in another worker's hands.
            history = History(self._successes, now, chance=0.5 if task.attempts else 1.0)
            self.count_first_try(was_refused=True)
        elif history.successes < self._successes:
            history.chance *= min(max(self.share, _MIN_CHANCE), 0.99)
        history.successes, history.refused_at, history.retry_after_s = self._successes, now, wait_s
        history.refusals += 1
        enough = _CANARY_AFTER_LIMITED if kind == "limited" else _CANARY_AFTER
        history.wants_canary = history.refusals >= enough
        history.crashes += kind == "cut_off"
        self._histories[task.id] = history
        if len(self._histories) > _MAX_REMEMBERED:
            del self._histories[next(iter(self._histories))]
        return history

    def due_at(self, task: HeldTask) -> float:
        """When the task may be sent again."""
        if (history := self._histories.get(task.id)) is None:
            return -math.inf
        rest_s, wait_s = _FIRST_REST_S, history.retry_after_s
        has_recovered = history.successes < self._successes
        if history.chance < 1 or not has_recovered:
            rest_s = backoff(history.refusals - 1, _FIRST_REST_S, _MAX_REST_S)
        if has_recovered:
            wait_s = min(wait_s, MAX_DOUBTED_WAIT_S)
        return history.refused_at + max(rest_s, wait_s)

    def wants_canary(self, task: HeldTask) -> bool:
        """Without one, a bad input that no sound one follows would hold its queue for ever."""
        history = self._histories.get(task.id)
        return bool(history and history.wants_canary and history.successes == self._successes)

    def last_tried_at(self, task: HeldTask) -> float:
        history = self._histories.get(task.id)
        return history.refused_at if history else -math.inf

    def runs_alone(self, task: HeldTask) -> bool:
        """Whether the next crash of the server would be charged to it, and so to no mate."""
        history = self._histories.get(task.id)
        return history is not None and history.crashes >= _FREE_CRASHES
