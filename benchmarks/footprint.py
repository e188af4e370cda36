"""What the worker process itself takes: memory over a long run, and CPU while nothing comes."""

import time
from collections.abc import Iterator

import psutil

from jitney import Queue

from .harness import Row, check, worker

_COUNT, _IDLE_S = 1_000_000, 20
_MOST_MB, _MOST_GROWTH_MB, _MOST_IDLE_SHARE = 100, 2, 0.01


def footprint(url: str) -> Iterator[Row]:
    with (
        worker(url, "q", "benchmarks.handlers:noop", "--max-batch-size", "64") as started,
        Queue("q", url) as queue,
    ):
        process, samples_mb = psutil.Process(started.pid), []
        for number, output in enumerate(queue.map(range(_COUNT))):
            check(output == number, "the no-op handler")
            if number % 10_000 == 0:
                samples_mb.append(process.memory_info().rss / 1e6)
        before_s = sum(process.cpu_times()[:2])
        time.sleep(_IDLE_S)
        idle_share = (sum(process.cpu_times()[:2]) - before_s) / _IDLE_S

    quarter = len(samples_mb) // 4
    early, late = max(samples_mb[:quarter]), max(samples_mb[-quarter:])
    yield Row(
        f"the worker's memory in the last quarter of {_COUNT:,} tasks, against the first",
        f"{late:.1f} MB",
        f"{early:.1f} MB",
        f"{late / early:.2f}",
        f"{_MOST_MB} MB, flat",
        max(samples_mb) < _MOST_MB and late - early <= _MOST_GROWTH_MB,
    )
    yield Row(
        "an idle worker's share of a core",
        f"{idle_share:.2%}",
        target=f"{_MOST_IDLE_SHARE:.0%}",
        met=idle_share < _MOST_IDLE_SHARE,
    )
