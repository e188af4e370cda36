"""A circuit breaker: while a server refuses every request, only single probes are sent to it."""

import math

from ...base.backoff import backoff
from ...base.records import HeldTask, Hold, Refusal, RefusalKind
from .suspects import MAX_DOUBTED_WAIT_S

_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.05, 5.0
_SHOWN_AFTER_S = 1.0
"""A shorter hold is part of a healthy server's day, and is not reported."""
_SHOWN_FOR_S = 60.0
"""With no task to probe the server, a hold is reported for so long after it was last confirmed."""


class Breaker:
    """The refusals since a server's last success, and when it may get its next request.

    Each probe that is refused doubles the pause before the next. One that the server keeps for
    longer than it takes to refuse halves the pause, since a long answer may be minutes away.
    """

    def __init__(self) -> None:
        self._level = 0
        """How many times the pause has grown. At 0, requests go freely."""
        self.is_certain = False
        """Whether different inputs have been refused, with no success between."""
        self._first: tuple[bytes, int] | None = None
        """The id of the first task that was refused, and the hash of its input."""
        self._refusal: Refusal | None = None
        self._since: float | None = None
        self._raised_at = self._refused_at = self._closed_until = -math.inf
        self._until = self._refusal_s = 0.0
        self._probe: tuple[int, float] | None = None
        """The key of the task whose answer is awaited, and when it was sent."""

    @property
    def is_probing(self) -> bool:
        return self._level > 0

    @property
    def next_at(self) -> float:
        """When the next request may go."""
        return max(self._closed_until, self._probe_ends_at if self._level else -math.inf)

    def wake_at(self, now: float) -> float:
        """When `advance` or `hold` will next give something new."""
        times = [self._probe_ends_at]
        if self._since is not None:
            times += self._since + _SHOWN_AFTER_S, self._shown_until
        return min((moment for moment in times if moment > now), default=math.inf)

    def is_troubled(self, now: float) -> bool:
        return self._since is not None and now < self._shown_until

    def hold(self, now: float) -> Hold | None:
        if self._refusal is None or self._since is None:
            return None
        if not self._since + _SHOWN_AFTER_S <= now < self._shown_until:
            return None
        times = self._since, self._refused_at, max(self._closed_until, self._refused_at)
        return Hold(self._refusal.kind, self._refusal.reason, *times, self._until, self.is_certain)

    def advance(self, now: float) -> None:
        if self._probe and now >= self._probe_ends_at:
            self._probe, self._level = None, max(self._level - 1, 0)
            self._since = self._since if self._level else None

    def sent(self, key: int, now: float) -> None:
        if self._since is not None and not self._probe:
            self._probe = key, now

    def ended(self, key: int) -> None:
        if self._probe and self._probe[0] == key:
            self._probe = None

    def count_against_server(self, task: HeldTask, kind: RefusalKind) -> None:
        """A caller who sends one bad input twice must not stop the queue, so those count once."""
        first_id, first_input = self._first = self._first or (task.id, hash(task.input))
        is_repeat = kind == "failed" and hash(task.input) == first_input
        self.is_certain |= task.id != first_id and not is_repeat

    def refused(
        self, refusal: Refusal, wait_s: float, sent_at: float, now: float, slows: bool
    ) -> None:
        """`wait_s` is the server's Retry-After. Only a refusal that `slows` leads to probes."""
        if not self.is_troubled(now):
            self._since = now
        self._refusal, self._refused_at, self._refusal_s = refusal, now, now - sent_at
        self._until = now + wait_s if wait_s else 0.0
        # Requests that were in flight together are one piece of news.
        if slows and sent_at >= self._raised_at and (self.is_certain or not self._level):
            self._level += self._pause_s < _MAX_PAUSE_S
            self._raised_at, self._closed_until = now, now + self._pause_s
        # The header counts whole seconds, so 1 stands for any short wait.
        if self.is_certain and wait_s > 1:
            self._closed_until = now + min(wait_s, MAX_DOUBTED_WAIT_S)

    def is_disproved_by(self, sent_at: float) -> bool:
        """Whether the success of a request that was sent then shows that the server works now.

        A server that says it takes no requests may still finish those that it had taken before.
        """
        if self._since is None or self._refusal is None:
            return True
        return self._refusal.kind == "failed" or sent_at > self._since

    def reset(self) -> None:
        self._level, self._since, self._probe, self._closed_until = 0, None, None, -math.inf
        self.is_certain, self._first = False, None

    @property
    def _pause_s(self) -> float:
        return backoff(max(self._level - 1, 0), _FIRST_PAUSE_S, _MAX_PAUSE_S)

    @property
    def _probe_ends_at(self) -> float:
        wait_s = max(self._pause_s, min(2 * self._refusal_s, _MAX_PAUSE_S))
        return self._probe[1] + wait_s if self._probe else -math.inf

    @property
    def _shown_until(self) -> float:
        return max(self._refused_at + self._refusal_s, self._closed_until) + _SHOWN_FOR_S
