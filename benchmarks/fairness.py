"""How long a small tenant waits while another floods the queue."""

import statistics
import time
from collections.abc import Iterator

from jitney import Queue

from .harness import Row, check, worker

_FLOOD = 100_000
_BATCH_MS = 8 + 0.05 * 64


def flood(url: str) -> Iterator[Row]:
    with (
        worker(url, "flood", "benchmarks.handlers:accelerator", "--max-batch-size", "64"),
        Queue("flood", url) as small,
    ):
        with Queue("flood", url) as large:
            last = large.submit_many(range(_FLOOD), tenant="large")[-1].id
        waits_ms = []
        for number in range(100):
            task = small.submit(number, tenant="small")
            check(task.result() == number, "the small tenant")
            waits_ms.append(task.details["queued_ms"])
            time.sleep(0.001 * (number % 11))  # Arrive at every point of a batch.
        check(small.task(last).status() == "waiting", "a flood that should still be waiting")
    median, worst = statistics.median(waits_ms), max(waits_ms)
    yield Row(
        f"a small tenant's wait behind {_FLOOD:,} tasks",
        f"{median:.0f} ms, at most {worst} ms",
        f"{_BATCH_MS:.1f} ms a batch",
        f"{median / _BATCH_MS:.1f} batches",
        "3 or fewer",
        median <= 3 * _BATCH_MS,
    )
