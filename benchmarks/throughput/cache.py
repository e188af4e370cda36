"""What the cache gains with repeated inputs, and what it costs with none."""

import random
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import redis

from jitney import Queue
from jitney.broker.admin.queue_admin import QueueAdmin

from ..figures import Figure, Target, compare_rates
from ..handlers import ACCELERATOR, NOOP
from ..harness import Run, check, interleave, workers
from ..limits.scripts import longest_script, watch_scripts
from ..sending import as_job, as_rows, as_tasks, numbered

_CACHE = ("--cache-ttl-s", "3600")


def hits_and_misses(run: Run) -> Iterator[Figure]:
    """A worker with the cache against one without, in 7 rounds after one that fills the cache.

    The hits are 20,000 no-op tasks through `map`, and 300 one at a time. The misses are 8,000 new
    tasks through `map`, on the simulated accelerator.
    """

    def one_by_one(queue: Queue) -> None:
        check([queue.submit(text).result() for text in few] == few, "single tasks")

    def compare(what: str, count: int, send: Callable[[Queue], None], least: float) -> Figure:
        with Queue("cached", run.url) as cached, Queue("plain", run.url) as plain:
            contenders = {"on": partial(send, cached), "off": partial(send, plain)}
            on, off = interleave(contenders, rounds=7, warm_up=True).values()
        return compare_rates(what, count, "tasks/s", on, off, least)

    many, few = numbered(20_000), numbered(300)
    with workers(run.url, ("cached", *NOOP, *_CACHE), ("plain", *NOOP)):
        yield compare("cache hits through `map`", len(many), partial(as_rows, inputs=many), 1)
        yield compare("cache hits one at a time", len(few), one_by_one, 1)
    with workers(run.url, ("cached", *ACCELERATOR, *_CACHE), ("plain", *ACCELERATOR)):
        what = "cache misses on the simulated accelerator"
        yield compare(what, 8000, lambda queue: as_rows(queue, numbered(8000)), 0.95)


def repeats(run: Run) -> Iterator[Figure]:
    """How often three workers run 100,000 shuffled inputs that have 1,000 different values.

    The handler is the simulated accelerator. The longest script is from Redis's slow log.
    """
    ways: dict[str, Callable[[Queue, list[str]], None]]
    ways = {"map": as_rows, "submit_many": as_tasks, "submit_job": as_job}
    with (
        workers(run.url, *[("q", *ACCELERATOR, *_CACHE)] * 3),
        Queue("q", run.url) as queue,
        closing(QueueAdmin(run.url, "q")) as admin,
        redis.Redis.from_url(run.url) as server,
    ):
        watch_scripts(server)
        for name, way in ways.items():
            hits, inputs = admin.figures().cache_hits, numbered(1000) * 100
            random.Random(1).shuffle(inputs)
            way(queue, inputs)
            runs = len(inputs) - (admin.figures().cache_hits - hits)
            yield Figure(f"runs through `{name}`", [runs], target=Target(1000, 1000))
        yield longest_script(server, "the longest script while tasks share runs")
