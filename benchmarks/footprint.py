"""What the worker process itself takes: memory over a long run, and CPU while nothing comes."""

import time
from collections.abc import Iterator

import psutil

from jitney import Queue

from .harness import Row, check, worker
from .sending import as_tasks

_COUNT, _SAMPLE_EVERY, _IDLE_S = 1_000_000, 1000, 20
_MAX_MB, _MAX_GROWTH_MB, _MAX_IDLE_SHARE = 100, 2, 0.01
_SERVED = ("benchmarks.handlers:noop", "--max-batch-size", "64")


def after_rows(url: str) -> Iterator[Row]:
    with worker(url, "q", *_SERVED) as started, Queue("q", url) as queue:
        process = psutil.Process(started.pid)
        yield _memory("rows of a `map`", process, _send_rows(queue))
        yield _idle_share(process)


def after_tasks(url: str) -> Iterator[Row]:
    with worker(url, "q", *_SERVED) as started, Queue("q", url) as queue:
        yield _memory("tasks", psutil.Process(started.pid), _send_tasks(queue))


def _send_tasks(queue: Queue) -> Iterator[None]:
    """Yield whenever a sample is due. Results expire soon, or Redis would keep them all."""
    for first in range(0, _COUNT, _SAMPLE_EVERY):
        as_tasks(queue, list(range(first, first + _SAMPLE_EVERY)), result_ttl=15)
        yield


def _send_rows(queue: Queue) -> Iterator[None]:
    """Yield whenever a sample is due."""
    for number, output in zip(range(_COUNT), queue.map(range(_COUNT)), strict=True):
        check(output == number, "the no-op handler")
        if number % _SAMPLE_EVERY == 0:
            yield


def _memory(what: str, process: psutil.Process, sending: Iterator[None]) -> Row:
    samples_mb = [process.memory_info().rss / 1e6 for _ in sending]
    quarter = len(samples_mb) // 4
    early, late = max(samples_mb[:quarter]), max(samples_mb[-quarter:])
    return Row(
        f"the worker's memory in the last quarter of {_COUNT:,} {what}, against the first",
        f"{late:.1f} MB",
        f"{early:.1f} MB",
        f"{late / early:.2f}",
        f"{_MAX_MB} MB, flat",
        max(samples_mb) < _MAX_MB and late - early <= _MAX_GROWTH_MB,
    )


def _idle_share(process: psutil.Process) -> Row:
    before_s = sum(process.cpu_times()[:2])
    time.sleep(_IDLE_S)
    share = (sum(process.cpu_times()[:2]) - before_s) / _IDLE_S
    return Row(
        "an idle worker's share of a core",
        f"{share:.2%}",
        target=f"{_MAX_IDLE_SHARE:.0%}",
        met=share < _MAX_IDLE_SHARE,
    )
