"""How many tasks will start before a waiting one, and how long that will take.

Redis tells what waits, and pure functions here play the order of lua/lib/fair_order.lua forward.
"""

import math
from collections.abc import Iterable
from typing import TypedDict

import msgspec

from .keys import Keys
from .redis.calls import Call
from .redis.scripts import script

_LOWER_SHARE = 0.06
"""What a lower priority gets of all that is served, as in the fair order."""
_MAX_PASSING = 0.95
_ROUNDS = 12


class Estimate(TypedDict):
    """Where a task stands that has not started."""

    ahead: int
    """The tasks, of those that wait now, that will start first."""
    wait_s: float | None
    """None while the queue is paused, has no worker, or has completed nothing lately."""


class Tokens(msgspec.Struct):
    """A rate limit's bucket."""

    rate: float
    saved_s: float
    """It holds the tokens of so many seconds."""

    def seconds_for(self, size: float) -> float:
        return max(0.0, size / self.rate - self.saved_s)


class Backlog(msgspec.Struct):
    """What one tenant has waiting at one priority."""

    level: int
    size: float
    tasks: float
    weight: float
    turn: float | None = None
    """The virtual time until its next turn. A throttled tenant has none."""
    tokens: Tokens | None = None
    tenants: float = 1
    """How many tenants it stands for, where only some were read."""
    is_own: bool = False
    """It is of the tenant whose task is estimated."""

    def share_started(self, turn: float, seconds: float) -> float:
        """The part of it that starts by a virtual time, and that its rate allows in a real one."""
        step = self.size / self.tasks / self.weight
        first = step if self.turn is None else self.turn
        tasks = math.floor(min(self.tasks, (turn - first) / step + 1))
        allowed = self.tokens.rate * (seconds + self.tokens.saved_s) if self.tokens else math.inf
        return max(0.0, min(tasks / self.tasks, allowed / self.size))


class Place(msgspec.Struct):
    """A task's place in the fair order."""

    own: Backlog
    """What its tenant has before it, at its priority."""
    size: float
    turn: float
    """The virtual time until it is served."""
    others: int
    """All other tenants' tasks."""
    rivals: list[Backlog] = []
    advance: float = 0
    """How far virtual time has lately moved while its tenant waited, and `done` tasks ended."""
    done: int = 0


class Outlook(msgspec.Struct):
    """What stands between a task and its start."""

    is_served: bool
    delay_s: float
    held: int
    """The tasks before it that workers hold."""
    place: Place | None = None
    """None once a worker holds it."""
    tokens: Tokens | None = None
    arrivals_per_s: float | None = None
    done_per_s: float | None = None


def ask(keys: Keys, task_id: bytes) -> Call[Estimate | None]:
    """The answer is None for a task that has started, has ended or is unknown."""

    def parse(reply: bytes | None) -> Estimate | None:
        return estimate(msgspec.json.decode(reply, type=Outlook)) if reply else None

    return script("producer/estimate", keys, None, [task_id], parse)


def estimate(outlook: Outlook) -> Estimate:
    place, held = outlook.place, outlook.held
    rate = (outlook.done_per_s or 0) if outlook.is_served else 0
    ahead, least_s, seconds = float(held), 0.0, math.inf
    if place:
        rate -= _passing_per_s(place, rate, outlook.arrivals_per_s or 0)
        own_s = _wait_for_own_tokens(place)
        # What limited tenants start depends on the wait, and the wait on what they start.
        for _ in range(_ROUNDS):
            size, tasks = _started(place, place.turn, place.own.size, place.own.tasks, seconds)
            queue_s = outlook.tokens.seconds_for(size + place.size) if outlook.tokens else 0
            ahead, least_s = held + tasks, max(own_s, queue_s)
            seconds = max(least_s, ahead / rate) if rate else math.inf
        # While its tenant waits for tokens, others pass it.
        ahead = max(ahead, min(rate * own_s, place.own.tasks + place.others))

    # A running task is half done, on average.
    wait_s = max(least_s, (ahead + 0.5) / rate) if rate else least_s
    is_known = outlook.is_served and (rate or least_s or (outlook.delay_s and not ahead))
    wait_s = round(max(wait_s, outlook.delay_s), 3)
    return {"ahead": round(ahead), "wait_s": wait_s if is_known else None}


def _started(
    place: Place, turn: float, own_size: float, own_tasks: float, seconds: float
) -> tuple[float, float]:
    """The size and the tasks, over all priorities, that start until a virtual time of this one."""

    def total(levels: Iterable[int], until: float) -> tuple[float, float]:
        rivals = [rival for level in levels for rival in place.rivals if rival.level == level]
        parts = [(rival, rival.tenants * rival.share_started(until, seconds)) for rival in rivals]
        return sum(r.size * part for r, part in parts), sum(r.tasks * part for r, part in parts)

    level = place.own.level
    size, tasks = total([level], turn)
    size, tasks = size + own_size, tasks + own_tasks
    # Higher priorities go on until this one has earned the task's size too.
    groups = [(range(level), place.size, 1 / _LOWER_SHARE - 1)]
    groups += [(range(lower, lower + 1), 0, _LOWER_SHARE) for lower in range(level + 1, 3)]
    for levels, more, ratio in groups:
        their_size, their_tasks = total(levels, math.inf)
        part = min(1, (size + more) * ratio / their_size) if their_size else 0
        size, tasks = size + part * their_size, tasks + part * their_tasks
    return size, tasks


def _wait_for_own_tokens(place: Place) -> float:
    own = place.own
    higher = sum(rival.size for rival in place.rivals if rival.is_own and rival.level < own.level)
    return own.tokens.seconds_for(higher + own.size + place.size) if own.tokens else 0


def _passing_per_s(place: Place, done_per_s: float, arrivals_per_s: float) -> float:
    """The rate of the tasks that have yet to come and will start first, if the load is steady.

    These are the recent completions that the backlogs which wait now cannot account for.
    """
    if not (place.done and done_per_s):
        return 0
    own_size = place.advance * place.own.weight
    own_tasks = own_size * (place.own.tasks + 1) / (place.own.size + place.size)
    _, tasks = _started(place, place.advance, own_size, own_tasks, place.done / done_per_s)
    return min(arrivals_per_s, done_per_s * max(0, min(_MAX_PASSING, 1 - tasks / place.done)))
