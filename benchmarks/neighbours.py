"""What a caller keeps beside a bad neighbour or a job, and how good estimates are then."""

import bisect
import itertools
import math
import os
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from jitney import Queue, Task
from jitney.broker.admin.queue_admin import QueueAdmin
from jitney.cli.sample import sentences

from .harness import Row, check, worker
from .operations import estimate_row
from .throughput import EMBEDDING_MODEL

Input = tuple[float, str]
"""The ms that the simulated device takes for it, and what it then does: "", "raise" or "crash"."""

_BATCH, _OVERHEAD_MS, _TASK_MS = 16, 8, 0.5
_DEVICE = ("benchmarks.neighbours:device", "--max-batch-size", str(_BATCH))
_TASKS_PER_S = 1000 * _BATCH / (_OVERHEAD_MS + _BATCH * _TASK_MS)
_WARM_S, _MEASURED_S = 1.5, 10
_TARGET_MS, _JOB_BATCH, _FULL_BATCH_MS = 150, 32, 800
_FLEETS = {1: "one worker", 3: "three workers"}


def device(inputs: list[Input]) -> list[tuple[float, float]]:
    """Each output is the time at which its batch ended, and its part of the batch's seconds."""
    began, work_ms = time.time(), sum(ms for ms, _ in inputs)
    time.sleep((_OVERHEAD_MS + work_ms) / 1000)
    ends = {end for _, end in inputs}
    if "crash" in ends:
        os._exit(1)
    if "raise" in ends:
        raise ValueError("a bad input")
    ended = time.time()
    return [(ended, (ended - began) * ms / work_ms) for ms, _ in inputs]


def bad_neighbours(url: str, workers: int) -> Iterator[Row]:
    good: Input = _TASK_MS, ""
    neighbours: dict[str, list[Input]] = {
        "like itself": [good],
        "whose inputs are 100 times slower": [(100 * _TASK_MS, "")],
        "a third of whose inputs raise": [good, good, (_TASK_MS, "raise")],
        "1% of whose inputs crash": [*[good] * 99, (_TASK_MS, "crash")],
    }
    count, usual = int(workers * _TASKS_PER_S * (_WARM_S + _MEASURED_S + 1)), None
    for number, (what, inputs) in enumerate(neighbours.items()):
        with _served(url, f"q{number}", workers, *_DEVICE) as queue:
            queue.submit_many(itertools.islice(itertools.cycle(inputs), count), tenant="other")
            tasks = queue.submit_many([good] * count, tenant="good")
            began, estimated = _measure(tasks, 0.5 * workers * _TASKS_PER_S)
            rate = len(_served_between(tasks, began)) / _MEASURED_S
        usual = usual or rate
        what = f"beside a tenant {what}, {_FLEETS[workers]}"
        if number:
            figures = f"{rate:,.0f} tasks/s", f"{usual:,.0f} tasks/s", f"{rate / usual:.2f}"
            yield Row(f"a tenant's throughput {what}", *figures, "0.80", rate >= 0.8 * usual)
        yield estimate_row(what, *estimated)


def weights(url: str, workers: int) -> Iterator[Row]:
    """Each input's cost is exponential, about a mean that varies by half from batch to batch."""
    draw = random.Random(0)

    def inputs(mean_ms: float, seconds: float) -> list[Input]:
        runs = math.ceil(1000 * seconds / (_OVERHEAD_MS + _BATCH * mean_ms))
        means = (mean_ms * draw.uniform(0.5, 1.5) for _ in range(runs))
        return [(draw.expovariate(1 / mean), "") for mean in means for _ in range(_BATCH)]

    flags = ("--tenant-weights", '{"three": 3}')
    for three_ms, one_ms in (0.5, 5), (5, 0.5):
        seconds = 1.5 * workers * (_WARM_S + _MEASURED_S)
        with _served(url, f"q{three_ms}", workers, *_DEVICE, *flags) as queue:
            one = queue.submit_many(inputs(one_ms, seconds / 2), tenant="one")
            three = queue.submit_many(inputs(three_ms, seconds), tenant="three")
            began, estimated = _measure(three, len(three) * 0.75 * workers / seconds)
            three_s, one_s = (sum(_served_between(tasks, began)) for tasks in (three, one))
        what = f"by weights of 3 and 1, inputs of {three_ms} and {one_ms} ms, {_FLEETS[workers]}"
        figures = f"{three_s:.1f} s", f"{one_s:.1f} s", f"{three_s / one_s:.2f}"
        yield Row(f"device time {what}", *figures, "2.7 to 3.3", 2.7 <= three_s / one_s <= 3.3)
        yield estimate_row(what, *estimated)


def latency_target(url: str) -> Iterator[Row]:
    row: Input = (_FULL_BATCH_MS - _OVERHEAD_MS) / _JOB_BATCH, ""
    for workers, fleet in _FLEETS.items():
        rows = [row] * (1500 * workers)
        yield from _beside_a_job(url, workers, fleet, _DEVICE[:1], rows, (_TASK_MS, ""))


def latency_target_of_embed(url: str) -> Iterator[Row]:
    """Each instance has one thread, and needs a core for it."""
    prose = sentences(2000)
    texts = [" ".join(prose[first : first + 10]) for first in range(len(prose) - 10)]
    flags = ("embed", "--model", EMBEDDING_MODEL, "--instances", "cpu")
    flags += ("--option", "long_text=truncate")
    for workers, fleet in _FLEETS.items():
        if workers <= (os.cpu_count() or 1):
            what = f"`embed` with long texts, {fleet}"
            yield from _beside_a_job(url, workers, what, flags, texts * workers, "a short query")


def _beside_a_job(
    url: str, workers: int, what: str, flags: Sequence[str], rows: list[Any], query: object
) -> Iterator[Row]:
    """The job runs by itself at first, and then beside six queries a second for each worker."""
    name, target = f"q{workers}", ("--latency-target-ms", str(_TARGET_MS))
    target += ("--max-batch-size", str(_JOB_BATCH))
    with (
        _served(url, name, workers, *flags, *target, OMP_NUM_THREADS="1") as queue,
        closing(QueueAdmin(url, name)) as admin,
        ThreadPoolExecutor(1) as pool,
    ):
        tasks = queue.submit_many(rows, priority="low", tenant="job")
        tasks[3 * workers * _JOB_BATCH - 1].result()
        alone = _details(_ended(tasks))
        full_ms = statistics.median(one["run_ms"] for one in alone)
        usual = workers * statistics.median(
            1000 * one["batch_size"] / one["run_ms"] for one in alone
        )
        _latencies_ms(queue, query, workers, _WARM_S + 4)
        done, began = len(_ended(tasks)), time.time()
        estimating = pool.submit(_expected_and_waited, tasks, usual)
        latencies_ms = _latencies_ms(queue, query, workers, _MEASURED_S)
        seconds, served = time.time() - began, _details(_ended(tasks)[done:])
        estimated = estimating.result()
        sizes = {one.latency and one.latency.batch_size for one in admin.figures().workers.values()}
        check(len(served) + done < len(tasks), "a job that should still be running")
    p95_ms = statistics.quantiles(latencies_ms, n=20)[-1]
    device_s = sum(one["run_ms"] / one["batch_size"] for one in served) / 1000
    share, rate = device_s / seconds / workers, len(served) / seconds
    yield Row(
        f"an urgent task's 95th percentile beside a job, {what}",
        f"{p95_ms:.0f} ms, in batches of {' or '.join(map(str, sorted(sizes, key=str)))}",
        f"{full_ms:.0f} ms a full batch",
        f"{p95_ms / _TARGET_MS:.2f}",
        f"{_TARGET_MS} ms",
        p95_ms <= _TARGET_MS,
    )
    figures = f"{rate:,.0f} rows/s", f"{usual:,.0f} rows/s alone", f"{share:.2f} of the device"
    yield Row(f"what that job keeps, {what}", *figures, "0.85", share >= 0.85)
    yield estimate_row(f"in that job, {what}", *estimated)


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


@contextmanager
def _served(url: str, name: str, workers: int, *flags: str, **variables: str) -> Iterator[Queue]:
    with ExitStack() as stack:
        for _ in range(workers):
            stack.enter_context(worker(url, name, *flags, **variables))
        yield stack.enter_context(Queue(name, url))


def _measure(tasks: list[Task], per_s: float) -> tuple[float, tuple[list[float], list[float]]]:
    """Let the load run. Returns when the measured time began, and how good some estimates were."""
    time.sleep(_WARM_S)
    began = time.time()
    time.sleep(0.4 * _MEASURED_S)
    estimated = _expected_and_waited(tasks, per_s)
    time.sleep(max(0, began + _MEASURED_S + 0.2 - time.time()))
    return began, estimated


def _ended(tasks: list[Task]) -> list[Task]:
    return tasks[: bisect.bisect(tasks, False, key=lambda task: task.status() != "ok")]


def _details(tasks: list[Task]) -> list[dict[str, Any]]:
    for task in tasks:
        task.result()
    return [task.details for task in tasks]


def _served_between(tasks: list[Task], began: float) -> list[float]:
    """The device seconds of each task that ended in the measured time."""
    outputs = (task.result() for task in _ended(tasks))
    return [seconds for ended, seconds in outputs if began <= ended < began + _MEASURED_S]


def _expected_and_waited(tasks: list[Task], per_s: float) -> tuple[list[float], list[float]]:
    """For the tasks that are 4 and 6 s deep in a backlog which is served at about that rate."""
    first, asked_at = len(_ended(tasks)), time.monotonic()
    probes = [tasks[first + int(seconds * per_s)] for seconds in (4, 6)]
    estimates, waited = [task.estimate() for task in probes], []
    for task in probes:
        task.result()
        waited.append(time.monotonic() - asked_at - task.details["run_ms"] / 1000)
    return [(estimate and estimate["wait_s"]) or 0 for estimate in estimates], waited
