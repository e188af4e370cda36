"""Remembers the tasks that a server has refused, to tell a bad input from bad luck.

A refusal is a strike against a task only if the server has taken another request since the task's
last. It counts for little while sound inputs are being refused too, as under a rate limit.
"""

import math
from dataclasses import dataclass
from itertools import islice

from ...base.backoff import backoff
from ...base.records import HeldTask, Refusal

_FIRST_REST_S, _MAX_REST_S = 0.25, 8.0
MAX_DOUBTED_WAIT_S = 60.0
"""A longer Retry-After stops the whole queue for only this long, and then a probe goes."""

_SUSPECT_STRIKES, _GUILTY_STRIKES = 2, 6
_WEAK_STRIKE = 1 / 32
_RECENT_S = 65.0
"""A little longer than the minute over which most rate limits are counted."""
_MANY_TASKS = 10
_FREE_CRASHES = 2
_REMEMBER_S, _MAX_REMEMBERED = 3600.0, 16_384


@dataclass(slots=True)
class History:
    """What has happened to one task at the server."""

    first_refused_at: float
    successes: int
    """How many requests had succeeded when it was last refused."""
    strikes: float = 0
    refusals: int = 0
    crashes: int = 0
    refused_at: float = 0.0
    retry_after_s: float = 0.0

    def is_suspect(self, refusal: Refusal) -> bool:
        """Whether this refusal says more about the task than about the server."""
        if refusal.canary_passed is False:
            return False
        return self.strikes > 0 if refusal.kind == "failed" else self.strikes >= _SUSPECT_STRIKES

    @property
    def is_guilty(self) -> bool:
        return self.strikes >= _GUILTY_STRIKES or self.crashes > _FREE_CRASHES

    @property
    def wait_s(self) -> float:
        """How long it waits before its next try."""
        return max(backoff(self.refusals - 1, _FIRST_REST_S, _MAX_REST_S), self.retry_after_s)


class Suspects:
    """The histories of one worker's refused tasks. They outlast a task's return to Redis."""

    def __init__(self) -> None:
        self._histories: dict[bytes, History] = {}
        """By task id, in the order of their last refusals."""
        self._resting: set[bytes] = set()
        self._successes = 0
        self._recovered_at = -math.inf
        """When a task that had been refused last succeeded."""

    def __len__(self) -> int:
        return len(self._resting)

    def __contains__(self, task: HeldTask) -> bool:
        """Whether the task has gone back to its place, and so must rest here if it is not due."""
        return task.id in self._resting

    def count_success(self) -> None:
        self._successes += 1

    def succeeded(self, task: HeldTask, now: float) -> None:
        if task.id in self._histories:
            self._recovered_at = now
        self.forget(task.id)

    def forget(self, task_id: bytes) -> None:
        self._histories.pop(task_id, None)
        self._resting.discard(task_id)

    def refused(self, task: HeldTask, refusal: Refusal, wait_s: float, now: float) -> History:
        # With attempts spent it has failed before, perhaps in another worker's hands.
        new = History(now, self._successes, strikes=_WEAK_STRIKE if task.attempts else 0)
        history = self._histories.get(task.id, new)
        self.forget(task.id)
        if history.successes < self._successes or refusal.canary_passed:
            history.strikes += _WEAK_STRIKE if self._may_be_unlucky(refusal, now) else 1
        history.successes, history.refused_at, history.retry_after_s = self._successes, now, wait_s
        history.refusals += 1
        history.crashes += refusal.kind == "cut_off"
        self._forget_old(now)
        self._histories[task.id] = history
        return history

    def rest(self, task: HeldTask) -> None:
        self._resting.add(task.id)

    def due_at(self, task: HeldTask) -> float:
        """When a resting task may be sent again, which is sooner once the server has recovered."""
        if (history := self._histories.get(task.id)) is None:
            return -math.inf
        if history.successes == self._successes:
            return history.refused_at + history.wait_s
        wait_s = history.wait_s if history.strikes else max(_FIRST_REST_S, history.retry_after_s)
        return history.refused_at + min(wait_s, MAX_DOUBTED_WAIT_S)

    def last_tried_at(self, task: HeldTask) -> float:
        history = self._histories.get(task.id)
        return history.refused_at if history else -math.inf

    def runs_alone(self, task: HeldTask) -> bool:
        """Whether the next crash of the server would be charged to it, and so to no mate."""
        history = self._histories.get(task.id)
        return history is not None and history.crashes >= _FREE_CRASHES

    def _may_be_unlucky(self, refusal: Refusal, now: float) -> bool:
        """Whether the server is refusing sound inputs too.

        It is if one has lately passed on a later try. A limit on tokens lets small requests pass
        while all large ones wait, so 429s for many different tasks show the same.
        """
        if now < self._recovered_at + _RECENT_S:
            return True
        older = next(islice(reversed(self._histories.values()), _MANY_TASKS, None), None)
        is_many = older is not None and now < older.refused_at + older.wait_s + _RECENT_S
        return is_many and refusal.kind == "limited"

    def _forget_old(self, now: float) -> None:
        """A task may end in another worker, or as a dead letter, and never come back here."""
        for task_id, history in list(islice(self._histories.items(), 2)):
            is_old = now > history.refused_at + history.wait_s + _REMEMBER_S
            if is_old or len(self._histories) >= _MAX_REMEMBERED:
                self.forget(task_id)
