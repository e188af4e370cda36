"""What a tenant keeps of a device beside another."""

import itertools
import math
import random
import time
from collections.abc import Iterator

from jitney import Task

from ..figures import Figure, Target
from ..harness import Run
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

_BATCH = 16
_SERVED = (DEVICE, "--max-batch-size", str(_BATCH))
_TASKS_PER_S = 1000 * _BATCH / (OVERHEAD_MS + _BATCH * TASK_MS)
_GOOD: Input = TASK_MS, ""
_NEIGHBOURS: dict[str, list[Input]] = {
    "a like tenant": [_GOOD],
    "inputs 100 times slower": [(100 * TASK_MS, "")],
    "inputs of which a third raise": [_GOOD, _GOOD, (TASK_MS, "raise")],
    "inputs of which 1% crash": [*[_GOOD] * 99, (TASK_MS, "crash")],
}


def bad_neighbours(run: Run) -> Iterator[Figure]:
    """A tenant's throughput beside a bad neighbour, against that beside one like itself.

    The simulated device takes 8 ms for a batch of 16, and 0.5 ms for each task. Both tenants have a
    backlog, and the good one's results are counted for 10 s. The estimates are of its tasks.
    """
    for workers, of_workers in FLEETS.items():
        count, usual = int(workers * _TASKS_PER_S * (WARM_S + MEASURED_S + 1)), 0.0
        for number, (neighbour, inputs) in enumerate(_NEIGHBOURS.items()):
            what = f"beside {neighbour}, {of_workers}"
            with fleet(run.url, f"q{workers}-{number}", workers, *_SERVED) as queue:
                queue.submit_many(itertools.islice(itertools.cycle(inputs), count), tenant="other")
                tasks = queue.submit_many([_GOOD] * count, tenant="good")
                began, estimated = _measure(what, tasks, 0.5 * workers * _TASKS_PER_S)
                rate = len(_served_since(tasks, began)) / MEASURED_S
            if number:
                yield Figure(what, [rate], "tasks/s", [usual], Target(0.8))
            else:
                usual = rate
            yield estimated


def weights(run: Run) -> Iterator[Figure]:
    """The device time of a tenant of weight 3, against that of one of weight 1, over 10 s.

    One tenant's inputs cost ten times the other's. Each cost is exponential, about a mean that
    varies by half from batch to batch. The time is what the simulated device itself measures.
    """
    draw = random.Random(0)

    def inputs(mean_ms: float, seconds: float) -> list[Input]:
        runs = math.ceil(1000 * seconds / (OVERHEAD_MS + _BATCH * mean_ms))
        means = (mean_ms * draw.uniform(0.5, 1.5) for _ in range(runs))
        return [(draw.expovariate(1 / mean), "") for mean in means for _ in range(_BATCH)]

    served = (*_SERVED, "--tenant-weights", '{"three": 3}')
    for workers, (three_ms, one_ms) in itertools.product(FLEETS, [(0.5, 5), (5, 0.5)]):
        seconds = 1.5 * workers * (WARM_S + MEASURED_S)
        what = f"weights of 3 and 1, inputs of {three_ms} and {one_ms} ms, {FLEETS[workers]}"
        with fleet(run.url, f"q{workers}-{three_ms}", workers, *served) as queue:
            one = queue.submit_many(inputs(one_ms, seconds / 2), tenant="one")
            three = queue.submit_many(inputs(three_ms, seconds), tenant="three")
            began, estimated = _measure(what, three, len(three) * 0.75 * workers / seconds)
            three_s, one_s = (sum(_served_since(tasks, began)) for tasks in (three, one))
        yield Figure(what, [three_s], "s", [one_s], Target(2.7, 3.3))
        yield estimated


def _measure(what: str, tasks: list[Task], per_s: float) -> tuple[float, Figure]:
    """Let the load run. Returns when the measured time began, and how good some estimates were."""
    time.sleep(WARM_S)
    began = time.time()
    time.sleep(0.4 * MEASURED_S)
    estimated = estimates(what, tasks, per_s)
    time.sleep(max(0, began + MEASURED_S + 0.2 - time.time()))
    return began, estimated


def _served_since(tasks: list[Task], began: float) -> list[float]:
    """The device seconds of each task that ended in the measured time."""
    outputs = (task.result() for task in ended(tasks))
    return [seconds for at, seconds in outputs if began <= at < began + MEASURED_S]
