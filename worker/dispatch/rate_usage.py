"""What one worker has used of a queue's rate limits, which each pull reports to Redis."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import groupby
from operator import attrgetter

from ...base.records import HeldTask
from ...broker.consumer import TenantSizes


class RateUsage:
    """Adds up the sizes of the tasks that start, by tenant, while a rate limit is in force."""

    def __init__(self, unstarted: Callable[[], Iterable[HeldTask]]) -> None:
        self._unstarted = unstarted
        self._is_limited = False
        self._started = Counter[bytes]()

    def note_limit(self, is_in_force: bool) -> None:
        self._is_limited = is_in_force

    def started(self, tasks: Iterable[HeldTask]) -> None:
        if self._is_limited:
            self._started.update(_sizes_by_tenant(tasks))

    def take(self) -> list[TenantSizes]:
        """For each tenant, what waits in this worker and what has started since the last call."""
        if not self._is_limited:
            return []
        held, started = _sizes_by_tenant(self._unstarted()), self._started
        self._started = Counter()
        return [TenantSizes(one, held.get(one, 0), started[one]) for one in held.keys() | started]


def _sizes_by_tenant(tasks: Iterable[HeldTask]) -> dict[bytes, int]:
    sizes: dict[bytes, int] = {}
    for tenant, neighbours in groupby(tasks, attrgetter("tenant")):
        sizes[tenant] = sizes.get(tenant, 0) + sum(map(attrgetter("size"), neighbours))
    return sizes
