"""How `generate` shares its steps among priorities and tenants, counted in generated tokens."""

import bisect
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from jitney import Queue, Task, TaskCancelled
from jitney.broker.admin import QueueAdmin

from .harness import Row, check, until, worker

_MODEL, _SLOTS, _CACHE_TOKENS = "distilbert/distilgpt2", 8, 4032
_FLAGS = ("--max-batch-size", str(_SLOTS), "--max-cache-tokens", str(_CACHE_TOKENS))
_LONG, _SHORT, _WARM_TOKENS, _MEASURED_TOKENS = 64, 4, 1536, 5120
_FLEETS = {1: "one worker", 3: "three workers"}


def urgent_requests(url: str) -> Iterator[Row]:
    for workers, fleet in _FLEETS.items():
        with _served(url, workers, _MODEL) as queue, closing(QueueAdmin(url, queue.name)) as admin:
            listed = admin.figures().workers.values()
            instances = [instance.id for one in listed for instance in one.instances]
            for what, count, tokens in [("slots", _SLOTS, 480), ("blocks", 4, _CACHE_TOKENS // 4)]:
                steps = _steps_to_first_token(queue, instances, count, tokens)
                name = f"steps to a `high` request's first token, all {what} taken, {fleet}"
                measured = f"{statistics.median(steps):.0f}, at most {max(steps)}"
                yield Row(name, measured, target="3 or fewer", met=max(steps) <= 3)


def long_and_short_requests(url: str) -> Iterator[Row]:
    """The model is random and tiny, so that many requests end in a short time."""
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    with tempfile.TemporaryDirectory() as folder:
        GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=32, n_head=2)).save_pretrained(folder)
        AutoTokenizer.from_pretrained(_MODEL).save_pretrained(folder)
        for workers, fleet in _FLEETS.items():
            with _served(url, workers, folder) as queue:
                long, short = _tokens_by_tenant(queue, workers)
            name = f"a tenant's part in the steps, requests of {_LONG} against {_SHORT}, {fleet}"
            figures = f"{long:,} tokens", f"{short:,} tokens", f"{long / short:.2f}"
            yield Row(name, *figures, "0.9 to 1.1", 0.9 <= long / short <= 1.1)


@contextmanager
def _served(url: str, workers: int, model: str) -> Iterator[Queue]:
    name, flags = f"q{workers}", (*_FLAGS, "--model", model, "--instances", "cpu")
    with ExitStack() as stack:
        for _ in range(workers):
            stack.enter_context(worker(url, name, "generate", *flags, OMP_NUM_THREADS="1"))
        yield stack.enter_context(Queue(name, url))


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
        check(all([low.cancel() for low in lows]), "sequences that should still be running")
    return [sum(began < end <= ended for end in ends[name]) for name, began, ended in waits]


def _tokens_by_tenant(queue: Queue, workers: int) -> list[int]:
    """For each tenant, the tokens of the requests that ended while the first got its measure."""
    supply = 2**14 * workers
    tenants = {
        size: queue.submit_many([_request(size)] * (supply // size), tenant=f"of-{size}")
        for size in (_LONG, _SHORT)
    }

    def served(size: int) -> int:
        """They start in their order and are equally long, so they end nearly in that order."""
        tasks = tenants[size]
        return size * bisect.bisect(tasks, False, key=lambda task: task.status() != "ok")

    until(lambda: served(_LONG) >= workers * _WARM_TOKENS, 0.1)
    before = {size: served(size) for size in tenants}
    until(lambda: served(_LONG) >= before[_LONG] + workers * _MEASURED_TOKENS, 0.1)
    check(max(map(served, tenants)) < supply, "backlogs that should have lasted")
    return [served(size) - before[size] for size in tenants]
