"""How many bytes of inputs one call of `map` may have in flight."""

import math
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress

from ..base.errors import JitneyError
from ..broker import producer
from ..broker.keys import Keys
from .drivers import Driver

MAX_WINDOW_BYTES = 64 * 2**20
_MIN_BATCHES = 4
"""For each instance. A window is refilled at three: the worker holds two, and Redis has one."""
_ASK_EVERY_S = 1.0


class ByteBudget:
    """Counts the bytes of the inputs in flight, which are taken in the order that they were added.

    The budget is `MAX_WINDOW_BYTES`, or as many inputs as keep every instance's batches full if
    those weigh more. Redis is asked about the instances only when the bytes run short.
    """

    def __init__(self, driver: Driver, queue: str, options: Mapping[str, object]) -> None:
        then, size = options.get("then"), options.get("size")
        self._driver = driver
        self._queues = [queue, *then] if isinstance(then, list | tuple) else [queue]
        self._task_size = size if isinstance(size, int) and size > 0 else 1
        self._sizes: deque[int] = deque()
        self._bytes = self._min_rows = 0
        self._ask_at = -math.inf

    @property
    def has_room(self) -> bool:
        """Whether a quarter of the budget is free."""
        return self._is_light or 4 * len(self._sizes) <= 3 * self._min_rows

    def add(self, size: int) -> bool:
        """Count an input. Returns whether another may follow."""
        self._sizes.append(size)
        self._bytes += size
        return self._bytes < MAX_WINDOW_BYTES or len(self._sizes) < self._min_rows

    def remove_oldest(self) -> None:
        self._bytes -= self._sizes.popleft()

    async def fit_to_workers(self) -> None:
        """Learn how many inputs the workers need, if that matters now."""
        if self._is_light or time.monotonic() < self._ask_at:
            return
        # The last answer stands if Redis is down. Sending reports that, and any bad name in `then`.
        with suppress(JitneyError, ValueError, TypeError):
            self._min_rows = _MIN_BATCHES * sum(
                [await self._rows_at_once(one) for one in self._queues]
            )
        self._ask_at = time.monotonic() + _ASK_EVERY_S

    @property
    def _is_light(self) -> bool:
        return 4 * self._bytes <= 3 * MAX_WINDOW_BYTES

    async def _rows_at_once(self, queue: str) -> int:
        """One batch for each instance, or what runs now if an async handler runs more than that."""
        keys = Keys(queue)
        calls = producer.workers(keys), producer.limits(keys), producer.count_running(keys)
        (workers, _), limits, running = await self._driver.pipeline(calls, queue=queue)
        instances = sum(len(one.instances) + one.loading for one in workers)
        return int(max(instances * math.ceil(limits.max_batch_size / self._task_size), running))
