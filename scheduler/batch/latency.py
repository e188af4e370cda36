"""Keeps the batches of lower priorities short enough for `latency_target_ms`.

An urgent task waits for the batch that runs, and then takes the time of its own batch. It also
travels: two round trips bring it to the worker and its result back. So a batch of a lower priority
may take what the target leaves after these.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median

from ...base.records import HeldTask, LatencyReport
from ..interface import Batch
from ..priorities import LEVELS

RECENT_S = 20.0
"""A priority counts as in use for so long after its last task."""
_USABLE = 0.9
"""The rest of the target is left for what the worker cannot measure."""
_MIN_PART = 0.25
"""Lower priorities get at least this part of the target, however long urgent batches take."""
_GAIN = 0.5
_MAX_TENANTS = 1000


class LatencyTarget:
    """Learns how long batches take on this worker, and which priority is the urgent one now."""

    def __init__(self, target_s: float) -> None:
        self._target_s = target_s
        self._seen_at = [-math.inf for _ in LEVELS]
        self._latencies = [Recent(200) for _ in LEVELS]
        self._run_times = [Recent(50) for _ in LEVELS]
        self._single_times = Recent(5)
        """Those of the lower priorities' batches that had one task, which none can undercut."""
        self._overruns = Recent(20)
        """How many times longer than expected the lower priorities' batches took."""
        self.round_trips = Recent(50)
        self._costs_s: dict[tuple[bytes, int], float] = {}
        self._size: int | None = None

    def note_task(self, priority: int, at: float) -> None:
        """This worker or another has had a task of that priority."""
        self._seen_at[priority] = max(self._seen_at[priority], at)

    def size_limits(self, tasks: Sequence[HeldTask], now: float) -> dict[bytes, int]:
        """For tasks of one priority: the largest size of each tenant's batches, if any."""
        urgent = self._urgent(now)
        if urgent is None or tasks[0].priority <= urgent:
            return {}
        budget_s, single_s = self._budget_s(urgent, now), self._single_s(now)
        if single_s > max(budget_s, self._target_s - self._run_times[urgent].quantile(0.5, now)):
            # Smaller batches would not meet the target either, and might lose most of the device.
            seconds, rounding = 2 * single_s, 0.5
        else:
            seconds, rounding = budget_s / max(1, self._overruns.quantile(0.9, now)), 0
        limits = {
            tenant: max(1, int(seconds / self._cost_s(task) + rounding))
            for tenant, task in {task.tenant: task for task in tasks}.items()
        }
        self._size = min(limits.values())
        return limits

    def record(self, batch: Batch, seconds: float, now: float) -> None:
        """The handler is done with a batch."""
        self._run_times[batch.priority].add(seconds, now)
        self._latencies[batch.priority].add(now - batch.admitted_at, now)
        parts = batch.parts.items()
        size = sum(part.size for _, part in parts)
        urgent = self._urgent(now)
        if urgent is not None and batch.priority > urgent:
            known = [(self._costs_s.get((name, batch.priority)), part) for name, part in parts]
            if all(cost_s for cost_s, _ in known):
                expected_s = sum((cost_s or 0) * part.size for cost_s, part in known)
                self._overruns.add(seconds / expected_s, now)
            if sum(part.tasks for _, part in parts) == 1:
                self._single_times.add(seconds, now)
        if len(self._costs_s) > _MAX_TENANTS:
            self._costs_s.clear()
        for name in batch.parts:
            old_s = self._costs_s.get((name, batch.priority), seconds / size)
            self._costs_s[name, batch.priority] = old_s + _GAIN * (seconds / size - old_s)

    def report(self, max_size: int, now: float) -> LatencyReport:
        target_ms, urgent = 1000 * self._target_s, self._urgent(now)
        if urgent is None:
            return LatencyReport(target_ms)
        p95_s = self._latencies[urgent].quantile(0.95, now)
        has_bulk = any(now - at < RECENT_S for at in self._seen_at[urgent + 1 :])
        size = min(self._size, max_size) if has_bulk and self._size else None
        obstacle = self._obstacle(urgent, now) if p95_s > self._target_s else ""
        return LatencyReport(target_ms, urgent, round(1000 * p95_s) or None, size, obstacle)

    def _obstacle(self, urgent: int, now: float) -> str:
        own_s, single_s = self._run_times[urgent].quantile(0.95, now), self._single_s(now)
        if own_s > _USABLE * self._target_s:
            return f"a batch of this priority takes {1000 * own_s:.0f} ms by itself"
        if single_s > self._budget_s(urgent, now):
            return f"a single task of a lower priority takes {1000 * single_s:.0f} ms"
        if self._latencies[urgent].quantile(0.5, now) > self._target_s:
            return "tasks of this priority wait for each other"
        return ""

    def _urgent(self, now: float) -> int | None:
        return next((level for level in LEVELS if now - self._seen_at[level] < RECENT_S), None)

    def _budget_s(self, urgent: int, now: float) -> float:
        left_s = _USABLE * self._target_s - self._run_times[urgent].quantile(0.95, now)
        left_s -= 2 * self.round_trips.quantile(0.9, now)
        return max(left_s, _MIN_PART * self._target_s)

    def _single_s(self, now: float) -> float:
        return median(self._single_times.values(now) or [0.0])

    def _cost_s(self, task: HeldTask) -> float:
        """A tenant that nobody has measured yet begins with a single task."""
        fleets_s = task.standing.cost_s if task.standing.is_measured else math.inf
        return self._costs_s.get((task.tenant, task.priority)) or fleets_s


class Recent:
    """The last few measurements of something, as long as they are recent."""

    def __init__(self, count: int) -> None:
        self._samples: deque[tuple[float, float]] = deque(maxlen=count)

    def add(self, value: float, now: float) -> None:
        self._samples.append((now, value))

    def values(self, now: float) -> list[float]:
        return [value for at, value in self._samples if now - at < RECENT_S]

    def quantile(self, part: float, now: float) -> float:
        """It is 0 if there are none."""
        values = sorted(self.values(now))
        return values[math.ceil(part * len(values)) - 1] if values else 0.0
