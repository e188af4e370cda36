"""Logs failed tasks at a bounded rate, however many fail."""

import asyncio
from collections import Counter
from collections.abc import Iterable

import structlog

from ...base.records import Failure

_EVERY_S = 1.0


class FailureLog:
    """Logs a queue's first failure at once, and then one line a second for each kind of failure."""

    def __init__(self, queue: str) -> None:
        self._log = structlog.get_logger().bind(queue=queue)
        self._counts: Counter[tuple[str, str]] = Counter()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, failures: Iterable[Failure]) -> None:
        final = (one for one in failures if one.status == "error" and not one.retry)
        self._counts.update((failure.code, failure.error_type) for failure in final)
        if not self._timer:
            self.flush()

    def flush(self) -> None:
        for (code, error_type), count in self._counts.items():
            self._log.warning("task_failed", code=code, error_type=error_type, count=count)
        if self._timer:
            self._timer.cancel()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_EVERY_S, self.flush) if self._counts else None
        self._counts.clear()
