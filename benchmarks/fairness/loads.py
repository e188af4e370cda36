"""A simulated device whose inputs differ in cost, and how to watch a backlog on it."""

import bisect
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from jitney import Queue, Task

from ..figures import Figure, Target
from ..harness import workers

Input = tuple[float, str]
"""The ms that the simulated device takes for it, and what it then does: "", "raise" or "crash"."""

DEVICE = f"{__name__}:device"
OVERHEAD_MS, TASK_MS = 8, 0.5
WARM_S, MEASURED_S = 1.5, 10
FLEETS = {1: "one worker", 3: "three workers"}


def device(inputs: list[Input]) -> list[tuple[float, float]]:
    """Each output is the time at which its batch ended, and its part of the batch's seconds."""
    began, work_ms = time.time(), sum(ms for ms, _ in inputs)
    time.sleep((OVERHEAD_MS + work_ms) / 1000)
    ends = {end for _, end in inputs}
    if "crash" in ends:
        os._exit(1)
    if "raise" in ends:
        raise ValueError("a bad input")
    now = time.time()
    return [(now, (now - began) * ms / work_ms) for ms, _ in inputs]


@contextmanager
def fleet(url: str, name: str, count: int, *served: str, **variables: str) -> Iterator[Queue]:
    with workers(url, *[(name, *served)] * count, **variables), Queue(name, url) as queue:
        yield queue


def ended(tasks: list[Task]) -> list[Task]:
    return tasks[: bisect.bisect(tasks, False, key=lambda task: task.status() != "ok")]


def estimates(what: str, tasks: list[Task], per_s: float) -> Figure:
    """Of the tasks that are 4 and 6 s deep in a backlog which is served at about that rate."""
    first, asked_at = len(ended(tasks)), time.monotonic()
    probes = [tasks[first + int(seconds * per_s)] for seconds in (4, 6)]
    expected = [(one and one["wait_s"]) or 0 for one in map(Task.estimate, probes)]
    waited = []
    for task in probes:
        task.result()
        waited.append(time.monotonic() - asked_at - task.details["run_ms"] / 1000)
    what = f"estimates against the real waits, {what}"
    return Figure(what, expected, "s", waited, Target(0.7, 1.3, always=True))
