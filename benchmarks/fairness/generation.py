"""How soon an urgent request starts on a `generate` that is full."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

from jitney import Queue, Task, TaskCancelled
from jitney.broker.admin.queue_admin import QueueAdmin

from ..figures import Figure, Target
from ..harness import Run, check, until
from .loads import FLEETS, fleet

_SLOTS, _CACHE_TOKENS = 8, 4032
_SERVED = (
    *("generate", "--model", "distilbert/distilgpt2", "--instances", "cpu"),
    *("--max-batch-size", str(_SLOTS), "--max-cache-tokens", str(_CACHE_TOKENS)),
)


def urgent_requests(run: Run) -> Iterator[Figure]:
    """The steps until a `high` request's first token, while `low` ones fill `generate`.

    They hold every slot, or reserve every block, of distilgpt2. Then 20 `high` requests of one
    token come one at a time. Steps are counted in the stream of an instance's oldest sequence.
    """
    for workers, of_workers in FLEETS.items():
        with (
            fleet(run.url, f"q{workers}", workers, *_SERVED, OMP_NUM_THREADS="1") as queue,
            closing(QueueAdmin(run.url, f"q{workers}")) as admin,
        ):
            listed = admin.figures().workers.values()
            instances = [instance.id for one in listed for instance in one.instances]
            for what, count, tokens in [("slots", _SLOTS, 480), ("blocks", 4, _CACHE_TOKENS // 4)]:
                steps = _steps_to_first_token(queue, instances, count, tokens)
                name = f"an urgent generation's start with all {what} taken, {of_workers}"
                yield Figure(name, steps, "steps", target=Target(most=3, always=True))


def _request(tokens: int) -> dict[str, Any]:
    """Its prompt is one token and it repeats one word, so each of its steps costs the same."""
    return {"prompt": "Go", "max_tokens": tokens, "logit_bias": {"262": 100}}


def _steps_to_first_token(queue: Queue, instances: list[str], count: int, tokens: int) -> list[int]:
    """An instance's oldest sequence never gives way, so its chunks tell when each step ended."""
    ends: dict[str, list[float]] = {instance: [] for instance in instances}

    def watch(task: Task, instance: str) -> None:
        with suppress(TaskCancelled):
            for _ in task.stream():
                ends[instance].append(time.monotonic())

    lows, waits = [], []
    with ThreadPoolExecutor(len(instances)) as pool:
        for instance in instances:
            options: dict[str, Any] = {"priority": "low", "instance": instance}
            lows.append(queue.submit(_request(tokens), stream=True, **options))
            pool.submit(watch, lows[-1], instance)
            lows += queue.submit_many([_request(tokens)] * (count - 1), **options)
        until(lambda: min(map(len, ends.values())) > 5)
        for number in range(20):
            time.sleep(0.1 + 0.003 * number)  # Arrive at every point of a step.
            began, task = time.monotonic(), queue.submit(_request(1), priority="high")
            task.result()
            waits.append((task.details["instance"], began, time.monotonic()))
        check(
            sum(low.cancel() for low in lows) == len(lows), "sequences that should still be running"
        )
    return [sum(began < end <= ended for end in ends[name]) for name, began, ended in waits]
