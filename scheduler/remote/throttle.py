"""Decides from a server's answers who is at fault, and when it may get the next request."""

import math
from collections import deque
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from ...base.records import Ending, Failure, HeldTask, Hold, Refusal
from .breaker import Breaker
from .pace import Pace
from .suspects import MAX_DOUBTED_WAIT_S, Suspects

_LIMITED_IN_A_ROW = 3
"""Fewer 429s in a row only slow the pace. So many stop the requests, but for probes."""
_MAX_TASK_HOLDS, _TASK_HOLD_S = 16, 5.0


class _Sent(NamedTuple):
    """A request in flight."""

    number: int
    at: float
    is_probe: bool


class Throttle:
    """All that one worker knows of the server behind one queue."""

    def __init__(self) -> None:
        self.suspects = Suspects()
        self._breaker = Breaker()
        self._pace = Pace()
        self._numbers = count()
        self._in_flight: dict[int, _Sent] = {}
        self._task_holds: deque[tuple[str, Hold]] = deque(maxlen=_MAX_TASK_HOLDS)

    @property
    def is_probing(self) -> bool:
        return self._breaker.is_probing

    @property
    def rate(self) -> float:
        """The requests a second that may be sent, which is infinite with no known limit."""
        return self._pace.rate

    @property
    def next_at(self) -> float:
        """When the next request may go."""
        return max(self._breaker.next_at, self._pace.next_at)

    def is_troubled(self, now: float) -> bool:
        """Whether the server has lately refused a request, and has taken none since."""
        return self._breaker.is_troubled(now)

    def hold(self, now: float) -> Hold | None:
        return self._breaker.hold(now)

    def task_holds(self, now: float) -> dict[str, Hold]:
        """The tasks that were just told to wait, which their callers may want to know."""
        return {id_: one for id_, one in self._task_holds if now < one.refused_at + _TASK_HOLD_S}

    def advance(self, now: float) -> float:
        """Let time pass. Returns when to call this again."""
        self._breaker.advance(now)
        return self._breaker.wake_at(now)

    def sent(self, task: HeldTask, now: float) -> None:
        self._in_flight[task.key] = _Sent(next(self._numbers), now, self.is_probing)
        self._breaker.sent(task.key, now)
        self._pace.sent(now)

    def ended(self, task: HeldTask) -> None:
        """The request has ended in a way that tells nothing about the server."""
        self._in_flight.pop(task.key, None)
        self._breaker.ended(task.key)

    def judge(self, endings: list[Ending], now: float) -> tuple[list[Ending], list[HeldTask]]:
        """The endings that stand, and the tasks that return to their places at no cost to them."""
        standing, excused = [], []
        for ending in endings:
            task, outcome = ending.task, ending.outcome
            sent = self._in_flight.get(task.key) or _Sent(0, now, is_probe=False)
            self.ended(task)
            refusal = outcome.refusal if isinstance(outcome, Failure) else None
            if isinstance(outcome, bytes) or (refusal and refusal.kind == "bad_request"):
                self._succeeded(task, sent, now)
            elif refusal:
                if self._excuses(task, refusal, outcome.delay_s or 0.0, sent, now):
                    excused.append(task)
                    continue
                if (outcome.delay_s or 0) > MAX_DOUBTED_WAIT_S:
                    ending.outcome = replace(outcome, delay_s=MAX_DOUBTED_WAIT_S)
            standing.append(ending)
        return standing, excused

    def _succeeded(self, task: HeldTask, sent: _Sent, now: float) -> None:
        self.suspects.taken(task)
        if self._breaker.is_disproved_by(sent.at):
            if sent.is_probe and self._breaker.is_probing:
                self._pace.resumed(sent.at)
            self._server_works()

    def _server_works(self) -> None:
        self.suspects.count_success()
        self._breaker.reset()

    def _excuses(
        self, task: HeldTask, refusal: Refusal, wait_s: float, sent: _Sent, now: float
    ) -> bool:
        kind, breaker = refusal.kind, self._breaker
        if refusal.canary_passed is not None:
            self.suspects.count_first_try(was_refused=not refusal.canary_passed)
        if refusal.canary_passed:
            self._server_works()
        history = self.suspects.refused(task, kind, wait_s, now)
        speaks_of_server = not (history.is_suspect(kind) or refusal.canary_passed)
        if speaks_of_server:
            breaker.count_against_server(task, kind)
        is_excused = breaker.is_certain if kind == "failed" else not history.is_guilty
        if not is_excused:
            history.refusals, history.refused_at = 1, -math.inf  # The attempt has its own backoff.
            return False
        if speaks_of_server or breaker.is_probing:
            slows = True
            if kind == "limited":
                self._pace.refused(sent.number, sent.at, now)
                if not sent.is_probe:
                    self._pace.cut(sent.at, now, self.suspects.share)
                slows = sent.is_probe or self._pace.refusals_in_a_row >= _LIMITED_IN_A_ROW
            breaker.refused(refusal, wait_s, sent.at, now, slows)
        if kind != "limited" or wait_s > 1 or history.refusals > 2:
            until = now + wait_s if wait_s else 0.0
            times = history.first_refused_at, now, self.suspects.due_at(task), until
            self._task_holds.append((task.id.hex(), Hold(kind, refusal.reason, *times)))
        return True
