"""How long urgent tasks wait beside bulk work, under a latency target."""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jitney import Queue, Task
from jitney.cli.sample import sentences

from ..figures import Figure, Target
from ..harness import EMBEDDING_MODEL, Run, check
from ..machine import CORES
from .loads import (
    DEVICE,
    FLEETS,
    MEASURED_S,
    OVERHEAD_MS,
    TASK_MS,
    WARM_S,
    Input,
    ended,
    estimates,
    fleet,
)

_TARGET_MS, _BATCH, _FULL_BATCH_MS = 150, 32, 800
_FLAGS = ("--latency-target-ms", str(_TARGET_MS), "--max-batch-size", str(_BATCH))


def beside_a_job(run: Run) -> Iterator[Figure]:
    """Urgent tasks with a target of 150 ms, beside a backlog whose full batch takes 800 ms.

    The device is simulated. The backlog is at `low`, and runs by itself at first. Then six `high`
    tasks a second come for each worker, at random times, and for 10 s they are timed from the
    submit to the result in hand. The estimates are of the backlog's tasks.
    """
    row: Input = (_FULL_BATCH_MS - OVERHEAD_MS) / _BATCH, ""
    for workers, what in FLEETS.items():
        rows = [row] * (1500 * workers)
        yield from _beside(run.url, workers, what, [DEVICE], rows, (TASK_MS, ""))


def beside_a_job_of_embed(run: Run) -> Iterator[Figure]:
    """As `latency-target`, on all-MiniLM-L6-v2, with ten sentences in each text of the backlog.

    Each instance has one thread, so three workers run only where there are three cores.
    """
    prose = sentences(2000)
    texts = [" ".join(prose[first : first + 10]) for first in range(len(prose) - 10)]
    served = ["embed", "--model", EMBEDDING_MODEL, "--instances", "cpu"]
    served += ["--option", "long_text=truncate"]
    for workers, of_workers in FLEETS.items():
        if workers <= CORES:
            what = f"`embed`, {of_workers}"
            yield from _beside(run.url, workers, what, served, texts * 2 * workers, "a short query")


def _beside(
    url: str, workers: int, what: str, served: Sequence[str], rows: list[Any], query: object
) -> Iterator[Figure]:
    with (
        fleet(url, f"q{workers}", workers, *served, *_FLAGS, OMP_NUM_THREADS="1") as queue,
        ThreadPoolExecutor(1) as pool,
    ):
        tasks = queue.submit_many(rows, priority="low", tenant="job")
        tasks[3 * workers * _BATCH - 1].result()
        alone = _details(ended(tasks))
        usual = workers * statistics.median(
            1000 * one["batch_size"] / one["run_ms"] for one in alone
        )
        _latencies_ms(queue, query, workers, WARM_S + 4)
        done, began = len(ended(tasks)), time.time()
        estimating = pool.submit(estimates, f"beside urgent tasks, {what}", tasks, usual)
        latencies_ms = _latencies_ms(queue, query, workers, MEASURED_S)
        seconds, beside = time.time() - began, _details(ended(tasks)[done:])
        estimated = estimating.result()
        check(len(beside) + done < len(tasks), "a job that should still be running")
    full_ms = statistics.median(one["run_ms"] for one in alone)
    size = statistics.median(one["batch_size"] for one in beside)
    yield Figure(
        f"an urgent task's 95th percentile, {what}",
        [statistics.quantiles(latencies_ms, n=20)[-1]],
        "ms",
        target=Target(most=_TARGET_MS),
        note=f"a full batch takes {full_ms:.0f} ms, and the backlog now runs {size:.0f} at a time",
    )
    device_s = sum(one["run_ms"] / one["batch_size"] for one in beside) / 1000
    yield Figure(
        f"the backlog's share of the device, {what}",
        [device_s / seconds / workers],
        target=Target(0.85),
        note=f"{len(beside) / seconds:,.0f} tasks/s, and {usual:,.0f} by itself",
    )
    yield estimated


def _latencies_ms(queue: Queue, query: object, workers: int, seconds: float) -> list[float]:
    """Queries come at random times, and are timed from the submit to the result in hand."""

    def timed() -> float:
        began = time.monotonic()
        queue.submit(query, priority="high").result()
        return 1000 * (time.monotonic() - began)

    draw, ends_at, calls = random.Random(0), time.monotonic() + seconds, []
    with ThreadPoolExecutor(16) as pool:
        while time.monotonic() < ends_at:
            calls.append(pool.submit(timed))
            time.sleep(draw.expovariate(6 * workers))
    return [call.result() for call in calls]


def _details(tasks: list[Task]) -> list[dict[str, Any]]:
    for task in tasks:
        task.result()
    return [task.details for task in tasks]
