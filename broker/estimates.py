"""How many tasks will start before a waiting one, and how long that will take.

Redis reports what is waiting. The pure functions here then simulate the order in which
lua/lib/scheduling/fair_order.lua will take it.

An estimate leaves out batch keys, pinning, and tasks that are not yet admitted. It takes each task
to cost what its tenant's recent ones did. Of many tenants, only a sample is read.
"""

import math
from collections.abc import Iterable
from typing import TypedDict

import msgspec

from .keys import Keys
from .redis.calls import Call
from .redis.scripts import script

_LOWER_SHARE = 0.06
"""What a lower priority gets of the device's time, as in scheduler/priorities.py."""
_MAX_PASSING = 0.95
_ROUNDS = 12


class Estimate(TypedDict):
    """Where a task stands that has not started."""

    ahead: int
    """How many of the tasks that wait now will start first."""
    wait_s: float | None
    """The seconds until it starts.

    It is None while the queue is paused, has no worker, or has completed nothing lately.
    """


class Tokens(msgspec.Struct):
    """A rate limit's bucket."""

    rate: float
    saved_s: float
    """It holds the tokens of so many seconds."""

    def seconds_for(self, size: float) -> float:
        return max(0.0, size / self.rate - self.saved_s)


class Work(msgspec.Struct):
    """Some tasks: the device time that they will take, their size and their number."""

    seconds: float = 0
    size: float = 0
    tasks: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.seconds + other.seconds, self.size + other.size, self.tasks + other.tasks)

    def __mul__(self, part: float) -> "Work":
        return Work(part * self.seconds, part * self.size, part * self.tasks)


class Backlog(msgspec.Struct):
    """What one tenant has waiting at one priority."""

    level: int
    size: float
    tasks: float
    weight: float
    cost: float
    """The device time of one unit of size."""
    turn: float = 0
    """The virtual time until its next turn, which is below 0 for a newcomer."""
    tokens: Tokens | None = None
    tenants: float = 1
    """How many tenants it stands for, where only some were read."""
    is_own: bool = False
    """It is of the tenant whose task is estimated."""

    @property
    def work(self) -> Work:
        return Work(self.size * self.cost, self.size, self.tasks)

    def size_by(self, turn: float, turn_size: float) -> float:
        """The size of its turns that begin by a virtual time."""
        turns = (turn - self.turn) * self.weight / (turn_size * self.cost)
        return turn_size * (math.floor(turns) + 1)

    def first(self, size: float, seconds: float) -> Work:
        """Its first tasks up to a size, as far as its rate lets them start within a time."""
        allowed = self.tokens.rate * (seconds + self.tokens.saved_s) if self.tokens else math.inf
        return self.work * (self.tenants * max(0, min(size, allowed, self.size)) / self.size)


class Place(msgspec.Struct):
    """A task's place in the fair order."""

    own: Backlog
    """What its tenant has before it in Redis, at its priority."""
    size: float
    turn_size: float
    others: int
    """All other tenants' tasks."""
    turn: float | None = None
    """The virtual time until its turn begins. None once a worker holds it."""
    rivals: list[Backlog] = []
    advance: float = 0
    """How far virtual time has lately moved while its tenant waited and `spent_s` were spent."""
    spent_s: float = 0

    def rivals_at(self, level: int) -> list[Backlog]:
        return [rival for rival in self.rivals if rival.level == level]


class Outlook(msgspec.Struct):
    """What stands between a task and its start."""

    is_served: bool
    delay_s: float
    held: list[Work]
    """For each priority, what workers hold. Of the task's own, it is what is before the task."""
    place: Place
    running_s: float = 0
    tokens: Tokens | None = None
    arrivals_per_s: float | None = None
    done_per_s: float | None = None
    device_per_s: float | None = None
    """The device time that all workers have lately spent in a second."""


def ask(keys: Keys, task_id: bytes) -> Call[Estimate | None]:
    """The answer is None for a task that has started, has ended or is unknown."""

    def parse(reply: bytes | None) -> Estimate | None:
        return estimate(msgspec.json.decode(reply, type=Outlook)) if reply else None

    return script("producer/estimate", keys, None, [task_id], parse)


def estimate(outlook: Outlook) -> Estimate:
    place, is_pulled = outlook.place, outlook.place.turn is None
    rate = (outlook.device_per_s or 0) if outlook.is_served else 0
    rate *= 1 - _share_passing(outlook)
    tokens = None if is_pulled else outlook.tokens
    own_s = 0 if is_pulled else _wait_for_own_tokens(place)
    # The running batches are half done, on average. The task's batch mates start with it, but a
    # latency target may keep batches far below a turn, and the running ones then show that.
    mates_s = min(place.own.size % place.turn_size * place.own.cost, outlook.running_s)
    more_s = outlook.running_s / 2 - mates_s
    wait_s = math.inf
    # What limited tenants start depends on the wait, and the wait on what they start.
    for _ in range(_ROUNDS):
        work = _before(outlook, wait_s)
        min_s = max(own_s, tokens.seconds_for(work.size + place.size) if tokens else 0)
        wait_s = max(min_s, (work.seconds + more_s) / rate) if rate else math.inf
    # While its tenant waits for tokens, others pass it.
    passing = (outlook.done_per_s or 0) * own_s if rate else 0
    ahead = max(work.tasks, min(passing, place.own.tasks + place.others))

    is_known = outlook.is_served and (rate or min_s or (outlook.delay_s and not ahead))
    wait_s = round(max(wait_s if rate else min_s, outlook.delay_s), 3)
    return {"ahead": round(ahead), "wait_s": wait_s if is_known else None}


def _before(outlook: Outlook, seconds: float) -> Work:
    """What starts before the task, if it waits so long."""
    place, level = outlook.place, outlook.place.own.level
    work = outlook.held[level] + place.own.work
    if (turn := place.turn) is not None:
        rivals = place.rivals_at(level)
        work += _total(one.first(one.size_by(turn, place.turn_size), seconds) for one in rivals)
    return _with_other_priorities(outlook, work, seconds)


def _with_other_priorities(outlook: Outlook, work: Work, seconds: float) -> Work:
    """Add what they start while the task's priority does this work."""
    place, level = outlook.place, outlook.place.own.level
    waiting = [
        held + _total(rival.first(math.inf, seconds) for rival in place.rivals_at(other))
        for other, held in enumerate(outlook.held)
    ]
    # Higher priorities go on until this one has earned the task's own time too.
    if (higher := _total(waiting[:level])).seconds:
        earned_s = work.seconds + place.size * place.own.cost
        work += higher * min(1, earned_s * (1 / _LOWER_SHARE - 1) / higher.seconds)
    for lower in waiting[level + 1 :]:
        if lower.seconds:
            work += lower * min(1, work.seconds * _LOWER_SHARE / lower.seconds)
    return work


def _total(works: Iterable[Work]) -> Work:
    return sum(works, Work())


def _wait_for_own_tokens(place: Place) -> float:
    own = place.own
    higher = sum(rival.size for rival in place.rivals if rival.is_own and rival.level < own.level)
    return own.tokens.seconds_for(higher + own.size + place.size) if own.tokens else 0


def _share_passing(outlook: Outlook) -> float:
    """The device's share of tasks that have yet to come and will start first, under a steady load.

    It is the part of the recent device time that the backlogs which wait now cannot account for.
    """
    place, rate, done_per_s = outlook.place, outlook.device_per_s, outlook.done_per_s
    if not (place.spent_s and rate and done_per_s):
        return 0
    seconds = place.spent_s / rate
    work = Work(place.advance * place.own.weight) + _total(
        rival.first(place.advance * rival.weight / rival.cost, seconds)
        for rival in place.rivals_at(place.own.level)
    )
    unexplained = 1 - _with_other_priorities(outlook, work, seconds).seconds / place.spent_s
    return max(0, min(unexplained, _MAX_PASSING, (outlook.arrivals_per_s or 0) / done_per_s))
