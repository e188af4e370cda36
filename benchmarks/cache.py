"""What the cache gains with repeated inputs, and what it costs with none."""

import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import redis

from jitney import Queue
from jitney.broker.admin.queue_admin import QueueAdmin

from .harness import Row, check, compare, interleave, worker
from .scale import MAX_STALL_MS, longest_script, watch_scripts
from .sending import as_job, as_rows, as_tasks, numbered

_BATCH, _CACHE = ("--max-batch-size", "64"), ("--cache-ttl-s", "3600")
_NOOP, _ACCELERATOR = "benchmarks.handlers:noop", "benchmarks.handlers:accelerator"


def hits_and_misses(url: str) -> Iterator[Row]:
    def one_by_one(queue: Queue, inputs: list[str]) -> None:
        check([queue.submit(text).result() for text in inputs] == inputs, "single tasks")

    rows, few = numbered(20_000), numbered(300)
    fresh = map("task {:027}".format, itertools.count())

    def without_repeats(queue: Queue) -> None:
        as_rows(queue, list(itertools.islice(fresh, 8000)))

    seconds = _with_and_without(url, _NOOP, partial(as_rows, inputs=rows))
    yield compare("hits, against no-op rows", len(rows), "rows/s", *seconds, 1)
    seconds = _with_and_without(url, _NOOP, partial(one_by_one, inputs=few))
    yield compare("hits one at a time, against no-op tasks", len(few), "tasks/s", *seconds, 1)
    seconds = _with_and_without(url, _ACCELERATOR, without_repeats)
    yield compare("no repeats, against no cache", 8000, "rows/s", *seconds, 0.95)


def repeats(url: str) -> Iterator[Row]:
    server: Any = redis.Redis.from_url(url)
    watch_scripts(server)
    rows = numbered(1000) * 100
    random.Random(1).shuffle(rows)
    ways = {"map": as_rows, "submit_many": as_tasks, "submit_job": as_job}
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(worker(url, "q", _ACCELERATOR, *_BATCH, *_CACHE))
        queue = stack.enter_context(Queue("q", url))
        admin = stack.enter_context(closing(QueueAdmin(url, "q")))
        for name, way in ways.items():
            hits, inputs = admin.figures().cache_hits, [name + row for row in rows]
            (seconds,) = interleave({name: partial(way, queue, inputs)}, 1)[name]
            runs = len(rows) - (admin.figures().cache_hits - hits)
            measured = f"{runs:,} runs, {len(rows) / seconds:,.0f} rows/s"
            what = f"100,000 rows with 1,000 values, through `{name}`"
            yield Row(what, measured, target="1,000 runs", met=runs == 1000)
    longest_ms, name = longest_script(server)
    measured, met = f"{longest_ms:.1f} ms (`{name}`)", longest_ms <= MAX_STALL_MS
    yield Row("the longest script meanwhile", measured, target=f"{MAX_STALL_MS} ms", met=met)


def _with_and_without(
    url: str, handler: str, send: Callable[[Queue], None]
) -> tuple[list[float], list[float]]:
    """The seconds of each round. One before them fills the cache."""
    with (
        worker(url, "cached", handler, *_BATCH, *_CACHE),
        worker(url, "plain", handler, *_BATCH),
        Queue("cached", url) as cached,
        Queue("plain", url) as plain,
    ):
        seconds = interleave({"on": partial(send, cached), "off": partial(send, plain)}, 8)
    return seconds["on"][1:], seconds["off"][1:]
