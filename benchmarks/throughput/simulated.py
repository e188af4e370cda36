"""How well jitney feeds a simulated device, which sleeps and so needs no core."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from jitney import Queue, Task

from ..figures import Figure, compare_rates
from ..handlers import ACCELERATOR, accelerator, accelerator_s, ten_ms
from ..harness import Run, interleave, worker
from ..peers.clients import poisson
from ..sending import as_rows, numbered
from .delaying_proxy import delayed

_BATCH, _BATCHES = 64, 250
_POINT_S = 2.5
_RATES = (20, 100, 300, 600, 850, 1500, 2500, 3500, 4500, 5000)
_SETTINGS = ((8, 0), (64, 0), (64, 5), (64, 25))
"""Each is a batch size and a wait timeout in ms."""


def accelerators(run: Run) -> Iterator[Figure]:
    """Simulated accelerators that are fed through `map`, against calling one in a loop.

    The handler sleeps 8 ms for a batch and 0.05 ms for each task. Each instance gets 250 batches of
    64 in each of 3 rounds. The baseline of four instances is four times the loop's rate.
    """
    for what, count, least in ("a simulated accelerator", 1, 0.95), ("four of them", 4, 0.9):
        name, instances = f"q{count}", ("--instances", ",".join(["cpu"] * count))
        with worker(run.url, name, *ACCELERATOR, *instances), Queue(name, run.url) as queue:
            yield _against_a_loop(what, queue, accelerator, count, window=1024, least=least)


def distant_redis(run: Run) -> Iterator[Figure]:
    """A device whose worker is 20 ms from Redis, against calling the device in a loop.

    A batch of 64 takes 10 ms, and `map` sends 250 of them in each of 3 rounds. Only the worker is
    behind the proxy that delays the packets.
    """
    served = ("benchmarks.handlers:ten_ms", "--max-batch-size", str(_BATCH))
    with delayed(run.url, 20) as far, worker(far, "q", *served), Queue("q", run.url) as queue:
        what = "batches of 10 ms, with Redis 20 ms away"
        yield _against_a_loop(what, queue, ten_ms, instances=1, window=4096, least=0.9)


def _against_a_loop(
    what: str, queue: Queue, device: Callable[[Any], Any], instances: int, window: int, least: float
) -> Figure:
    inputs = numbered(_BATCH * _BATCHES * instances)
    as_rows(queue, inputs[:window], window)
    contenders: dict[str, Callable[[], object]] = {
        "ours": partial(as_rows, queue, inputs, window),
        "loop": lambda: [device(inputs[:_BATCH]) for _ in range(_BATCHES)],
    }
    ours, loop = interleave(contenders, rounds=3).values()
    return compare_rates(what, len(inputs), "tasks/s", ours, loop, least)


def latency_curve(run: Run) -> Iterator[Figure]:
    """Latency against throughput on the simulated accelerator, for four settings of its batches.

    Each point is 2.5 s of Poisson arrivals, which are sent whether or not results have come.
    Latency counts from when a task was due. The busy share is worked out from the batch sizes.
    """
    for size, wait_ms in _SETTINGS:
        flags = ("--max-batch-size", str(size), "--batch-wait-timeout-ms", str(wait_ms))
        name, who = f"q{size}-{wait_ms}", f"batch {size}, wait {wait_ms} ms"
        with worker(run.url, name, ACCELERATOR[0], *flags), Queue(name, run.url) as queue:
            queue.submit(0).result()
            for rate in _RATES:
                if rate < size / accelerator_s(size):
                    yield from _point(queue, rate, who)


def _point(queue: Queue, rate: int, who: str) -> Iterator[Figure]:
    def finish(task: Task) -> Task:
        task.result()
        return task

    offsets = poisson.offsets(rate, _POINT_S, seed=rate)
    tasks, latencies = poisson.drive(offsets, range(len(offsets)), queue.submit_many, finish)
    seconds, sizes = offsets[-1] + latencies[-1], [task.details["batch_size"] for task in tasks]
    served, busy_s = len(tasks) / seconds, sum(accelerator_s(size) / size for size in sizes)
    yield Figure("median latency", [1000 * statistics.median(latencies)], "ms", who=who, at=served)
    yield Figure("device busy", [100 * busy_s / seconds], "%", who=who, at=served)
