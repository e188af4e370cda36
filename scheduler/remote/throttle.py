"""Decides from a server's answers who is at fault, and when it may get the next request."""

from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from ...base.records import Ending, Failure, HeldTask, Hold, Refusal
from .breaker import Breaker
from .pace import Pace
from .suspects import History, Suspects

_LIMITED_IN_A_ROW = 3
"""Fewer 429s in a row only slow the pace. So many stop the requests, but for probes."""
_MIN_RATE_WITH_CANARY = 2.0
"""While canaries pass, the server limits something other than requests, such as their size."""
_TASK_HOLD_S = 5.0
_MAX_TASK_HOLDS = 1024
"""All the requests that an instance has in flight may be refused at once."""


class _Sent(NamedTuple):
    """A request in flight."""

    number: int
    at: float
    is_probe: bool


@dataclass
class Verdicts:
    """What becomes of the tasks whose requests have ended. Only the first kind is charged."""

    standing: list[Ending] = field(default_factory=list)
    """They end, or spend an attempt, as they would with any handler."""
    returned: list[HeldTask] = field(default_factory=list)
    """The server is at fault, so they go back to their places."""
    postponed: list[tuple[Ending, float]] = field(default_factory=list)
    """They may be at fault themselves, so they wait for so many seconds, out of others' way."""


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
        """The tasks that were just told to wait, which their callers may want to know.

        Such a hold is certain if the task is postponed, since then no other worker takes it either.
        """
        while self._task_holds and now >= self._task_holds[0][1].refused_at + _TASK_HOLD_S:
            self._task_holds.popleft()
        return dict(self._task_holds)

    def advance(self, now: float) -> float:
        """Let time pass. Returns when to call this again."""
        self._breaker.advance(now)
        self._pace.advance(now)
        return self._breaker.wake_at(now)

    def sent(self, task: HeldTask, now: float) -> None:
        self._in_flight[task.key] = _Sent(next(self._numbers), now, self.is_probing)
        self._breaker.sent(task.key, now)
        self._pace.sent(now)

    def ended(self, task: HeldTask) -> None:
        """The request has ended in a way that tells nothing about the server."""
        self._in_flight.pop(task.key, None)
        self._breaker.ended(task.key)

    def judge(self, endings: list[Ending], now: float) -> Verdicts:
        verdicts = Verdicts()
        for ending in endings:
            task, outcome = ending.task, ending.outcome
            sent = self._in_flight.get(task.key) or _Sent(0, now, is_probe=False)
            self.ended(task)
            if isinstance(outcome, bytes):
                self._succeeded(task, sent, now)
            elif outcome.refusal:
                self._judge_refusal(ending, outcome, sent, now, verdicts)
                continue
            else:  # Even a 400 proves nothing, since a server may check requests while it is down.
                self.suspects.forget(task.id)
            verdicts.standing.append(ending)
        return verdicts

    def _succeeded(self, task: HeldTask, sent: _Sent, now: float) -> None:
        self.suspects.succeeded(task, now)
        self._pace.succeeded(now - sent.at)
        if self._breaker.is_disproved_by(sent.at):
            if sent.is_probe and self._breaker.is_probing:
                self._pace.resumed(sent.at)
            self._server_works()

    def _server_works(self) -> None:
        self.suspects.count_success()
        self._breaker.reset()

    def _judge_refusal(
        self, ending: Ending, failure: Failure, sent: _Sent, now: float, verdicts: Verdicts
    ) -> None:
        assert failure.refusal
        task, refusal, wait_s = ending.task, failure.refusal, failure.delay_s or 0.0
        history = self.suspects.refused(task, refusal, wait_s, now)
        is_own = history.is_suspect(refusal)
        self._learn(task, refusal, is_own, sent, now)

        if refusal.kind == "denied" and is_own and refusal.canary_passed:
            # The credentials work, so this input is forbidden, as a moderated prompt is.
            ending.outcome = replace(failure, retry=False)
            verdicts.standing.append(ending)
        elif self._is_charged(history, refusal):
            verdicts.standing.append(ending)
        elif is_own or (refusal.canary_passed and (wait_s > 1 or history.refusals > 1)):
            verdicts.postponed.append((ending, history.wait_s))
            self._tell_caller(task, refusal, history, is_postponed=True)
        else:
            if self._may_block_others(history, refusal, sent):
                verdicts.postponed.append((ending, 0.0))
            else:
                verdicts.returned.append(task)
            self.suspects.rest(task)
            self._tell_caller(task, refusal, history, is_postponed=False)
            if not refusal.canary_passed:
                is_run = sent.is_probe or self._pace.refusals_in_a_row >= _LIMITED_IN_A_ROW
                slows = refusal.kind != "limited" or is_run
                self._breaker.refused(refusal, wait_s, sent.at, now, slows)

    def _learn(
        self, task: HeldTask, refusal: Refusal, is_own: bool, sent: _Sent, now: float
    ) -> None:
        """Record what a refusal tells about the server. `is_own` if the task is a suspect."""
        if refusal.canary_passed:
            self._server_works()
        elif refusal.canary_passed is False:
            self._breaker.is_certain = True
        elif not is_own:
            self._breaker.count_against_server(task, refusal.kind)
        if refusal.kind == "limited" and not is_own:
            self._pace.refused(sent.number, sent.at, now, slows=not sent.is_probe)
            if refusal.canary_passed:
                self._pace.allow(_MIN_RATE_WITH_CANARY)

    def _is_charged(self, history: History, refusal: Refusal) -> bool:
        """No task is while the server refuses everything, unless it keeps killing the server."""
        if refusal.kind == "cut_off":
            return history.is_guilty
        return not self._breaker.is_certain and (refusal.kind == "failed" or history.is_guilty)

    def _may_block_others(self, history: History, refusal: Refusal, sent: _Sent) -> bool:
        """Whether a refused probe should go to the back of the queue.

        A task probes again only if the worker can reach no untried one. With no canary, as behind
        `webhook`, all those within reach may be bad, and the sound ones behind them need a turn.
        """
        is_unexplained = refusal.canary_passed is None and refusal.kind != "limited"
        is_again = sent.is_probe and history.refusals > 1
        return is_again and is_unexplained and self._breaker.is_certain

    def _tell_caller(
        self, task: HeldTask, refusal: Refusal, history: History, is_postponed: bool
    ) -> None:
        """The usual brief refusal is not worth a place in the counts."""
        is_denied = refusal.kind == "denied" and not refusal.canary_passed
        if is_denied or history.wait_s > 1:
            kind = "unavailable" if refusal.kind == "denied" and not is_denied else refusal.kind
            now, told_s = history.refused_at, history.retry_after_s
            times = history.first_refused_at, now, now + history.wait_s, told_s and now + told_s
            hold = Hold(kind, refusal.reason, *times, is_certain=is_postponed)
            self._task_holds.append((task.id.hex(), hold))
