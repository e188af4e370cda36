"""Finds the rate at which a server takes requests, from nothing but its 429s.

It works as TCP's congestion control does. Requests go freely until one is refused. From then on
they are evenly spaced. Each refusal slows them a little, and while none comes they speed up, gently
at first and then ever faster. So the rate swings closely around the server's limit, and about one
request in twelve is refused. Several workers each do the same, and share the limit between them.
"""

import math
from collections import deque

_CUT = 0.05
"""The share of the rate that a refusal takes away. The nth refusal in a row takes n times this."""
_GROWTH = 0.00002
"""The nth step since the last refusal adds this share of the rate, times n squared."""
_FIRST_GROWTH = 4
"""Until the first cut, the rate also grows by this much each second, since it began as a guess."""
_MAX_STEPS = 100
"""After so many steps with no refusal the limit has gone, and so does the pace."""
_LAPSE_S = 300.0
"""The same holds after so long with no refusal."""
_LONG_RUN = 6
"""So many refusals in a row show a limit that is counted over more than a second."""
_MAX_FALL = 3
_MIN_RATE = 1 / 60
_TIMER_SLACK_S = 0.002
_SHARE_WEIGHT = 1 / 16


class Pace:
    """The rate at which one worker sends requests, and the time of its next."""

    def __init__(self) -> None:
        self.rate = math.inf
        """In requests a second. It is infinite while the server is not known to have a limit."""
        self.next_at = -math.inf
        self.refusals_in_a_row = 0
        self._last_second: deque[float] = deque()
        """When the last second's requests were sent, while they go freely."""
        self._last_refused = -math.inf
        self._began_at = self._cut_at = self._grown_at = -math.inf
        self._round_trip_s = 0.0
        self._steps = 0
        self._refused_at = -math.inf
        self._refused_share = 0.0
        """A moving average, over the recent requests."""
        self._best_rate = 0.0
        """The highest recent rate at which the server took most requests. It is 0 until a cut."""
        self._resumed_at: float | None = None
        self._taken = 0
        """The requests that the server has taken since `_resumed_at`."""

    def advance(self, now: float) -> None:
        if self._steps > _MAX_STEPS or now > self._refused_at + _LAPSE_S:
            self.rate, self._resumed_at, self._steps = math.inf, None, 0

    def sent(self, now: float) -> None:
        self._taken += 1
        self._refused_share *= 1 - _SHARE_WEIGHT
        if self.rate == math.inf:
            self._last_second.append(now)
            while self._last_second[0] < now - 1:
                self._last_second.popleft()
            return
        # A step's effect shows only after a round trip, so there is at most one in that time.
        if now >= self._grown_at + self._round_trip_s:
            self._grown_at, self._steps = now, self._steps + 1
            if now < self.next_at + 1 / self.rate:  # A rate that is not used up proves nothing.
                self.rate *= 1 + _GROWTH * self._steps**2
                self.rate += 0 if self._best_rate else _FIRST_GROWTH / self.rate
        self.next_at = max(self.next_at, now - _TIMER_SLACK_S) + 1 / self.rate

    def refused(self, number: int, sent_at: float, now: float, slows: bool) -> None:
        """Record a 429. `number` is the request's place among all that were sent."""
        self._refused_at, self._refused_share = now, min(self._refused_share + _SHARE_WEIGHT, 1)
        follows_on = number <= self._last_refused + 1
        self.refusals_in_a_row = self.refusals_in_a_row + 1 if follows_on else 1
        self._last_refused = max(self._last_refused, number)
        self._round_trip_s, self._steps, self._taken = now - sent_at, 0, self._taken - 1
        if self.rate == math.inf:
            self._began_at, self._best_rate, self.rate = now, 0.0, len(self._last_second)
            self.next_at = self._last_second[0] + 1 if self._last_second else now
        if sent_at <= self._began_at:  # The first guess is what the server took in the last second.
            self.rate = max(self.rate - 1, 1)
        elif slows and sent_at > self._cut_at:  # One sent before the last cut is no news.
            self._cut(now)

    def succeeded(self, took_s: float) -> None:
        """One slow refusal, as on a new connection, must not slow the steps for good."""
        self._round_trip_s = min(self._round_trip_s, took_s)

    def allow(self, rate: float) -> None:
        """The server is known to take at least so many requests a second."""
        self.rate = max(self.rate, rate)

    def resumed(self, now: float) -> None:
        """The server takes requests again, after it had refused them all for a while.

        What it took since the last such time is what it allows, even if it counts by the minute.
        """
        if self.refusals_in_a_row < _LONG_RUN:
            return
        if self._resumed_at is not None and self.rate < math.inf:
            allowed = max(self._taken, 1) / (now - self._resumed_at)
            self.rate = min(self.rate, max(allowed, self.rate / _MAX_FALL, _MIN_RATE))
            self._best_rate = self.rate
        self._resumed_at, self._taken, self.refusals_in_a_row = now, 0, 0

    def _cut(self, now: float) -> None:
        self._cut_at = now
        most_pass = self._refused_share < 0.5
        self._best_rate = max(self._best_rate, self.rate) if most_pass else self.rate
        self.rate = max(self.rate * (1 - min(_CUT * self.refusals_in_a_row, 0.5)), _MIN_RATE)
        if self.rate < self._best_rate / _MAX_FALL:
            # Slowing down has not helped: this server refuses some requests at any rate.
            self.rate = self._best_rate
