"""How long a single task waits while a flood or a job fills the queue."""

import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice

from jitney import Queue
from jitney.broker.admin.queue_admin import QueueAdmin

from .harness import Row, check, worker

_FLOOD = 100_000
_BATCH_MS = 8 + 0.05 * 64
_SERVED = ("benchmarks.handlers:accelerator", "--max-batch-size", "64")


def flood(url: str) -> Iterator[Row]:
    behind = f"a small tenant's wait behind {_FLOOD:,}"
    yield _row(f"{behind} tasks", _behind_tasks(url))
    yield _row(f"{behind} rows of a `map`", _behind_rows(url))


def beside_a_job(url: str) -> Iterator[Row]:
    """The job is of the same tenant, so only its priority lets the task pass. All waits count."""
    with worker(url, "job", *_SERVED), Queue("job", url) as queue:
        job = queue.submit_job(range(_FLOOD), tenant="small")
        check(next(job.results()) == 0, "the job")
        waits_ms = _waits_ms(queue)
        check(job.status()["state"] == "running", "a job that should still be running")
    row = _row(f"an interactive task's wait beside a job of {_FLOOD:,} rows", waits_ms)
    worst = max(waits_ms) / _BATCH_MS
    yield row._replace(ratio=f"{row.ratio}, at most {worst:.1f}", met=worst <= 3)


def _behind_tasks(url: str) -> list[int]:
    with worker(url, "tasks", *_SERVED), Queue("tasks", url) as small:
        with Queue("tasks", url) as large:
            last = large.submit_many(range(_FLOOD), tenant="large")[-1].id
        waits_ms = _waits_ms(small)
        check(small.task(last).status() == "waiting", "a flood that should still be waiting")
    return waits_ms


def _behind_rows(url: str) -> list[int]:
    with (
        worker(url, "rows", *_SERVED),
        Queue("rows", url) as small,
        Queue("rows", url) as large,
        closing(QueueAdmin(url, "rows")) as admin,
        closing(large.map(range(_FLOOD), window=_FLOOD, tenant="large")) as outputs,
    ):
        # The window takes the whole flood, so all of it is sent before the first output comes.
        check(next(outputs) == 0, "the large tenant")
        waits_ms = _waits_ms(small)
        check(admin.figures().waiting > 1024, "a flood that should still be waiting")
        check(list(islice(outputs, 10_000)) == list(range(1, 10_001)), "the large tenant")
    return waits_ms


def _waits_ms(small: Queue) -> list[int]:
    waits_ms = []
    for number in range(100):
        task = small.submit(number, tenant="small")
        check(task.result() == number, "the small tenant")
        waits_ms.append(task.details["queued_ms"])
        time.sleep(0.001 * (number % 11))  # Arrive at every point of a batch.
    return waits_ms


def _row(what: str, waits_ms: list[int]) -> Row:
    median, worst = statistics.median(waits_ms), max(waits_ms)
    return Row(
        what,
        f"{median:.0f} ms, at most {worst} ms",
        f"{_BATCH_MS:.1f} ms a batch",
        f"{median / _BATCH_MS:.1f} batches",
        "3 or fewer",
        median <= 3 * _BATCH_MS,
    )
