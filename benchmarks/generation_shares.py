"""How `generate` shares its steps among priorities and tenants."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import date
from functools import reduce
from operator import sub
from typing import Any

from jitney import Queue, Task, TaskCancelled
from jitney.broker.admin.queue_admin import QueueAdmin
from jitney.broker.admin.usage import Usage, UsageReader
from jitney.config import ClientSettings

from .harness import Row, check, until, worker

_MODEL, _SLOTS, _CACHE_TOKENS = "distilbert/distilgpt2", 8, 4032
_FLAGS = ("--max-batch-size", str(_SLOTS), "--max-cache-tokens", str(_CACHE_TOKENS))
_LONG, _SHORT, _WARM_TOKENS, _MEASURED_TOKENS = 64, 4, 1024, 4096
_FLEETS = {1: "one worker", 3: "three workers"}


def urgent_requests(url: str) -> Iterator[Row]:
    for workers, fleet in _FLEETS.items():
        with (
            _served(url, workers, _MODEL) as queue,
            closing(QueueAdmin(url, f"q{workers}")) as admin,
        ):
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
                long, short, seconds = _usage_under_backlogs(url, queue, workers)
            name = f"device time for requests of {_LONG} tokens against {_SHORT}, {fleet}"
            used = (f"{s.device_us / 1e6:.1f} s, {s.output_tokens:,} tokens" for s in (long, short))
            ratio = long.device_us / short.device_us
            yield Row(name, *used, f"{ratio:.2f}", "0.9 to 1.1", 0.9 <= ratio <= 1.1)
            charged_s, whole_s = (long.device_us + short.device_us) / 1e6, workers * seconds
            figures = f"{charged_s:.1f} s", f"{whole_s:.1f} s", f"{charged_s / whole_s:.2f}"
            yield Row(f"their charges against the time that passed, {fleet}", *figures)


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
        check(
            sum(low.cancel() for low in lows) == len(lows), "sequences that should still be running"
        )
    return [sum(began < end <= ended for end in ends[name]) for name, began, ended in waits]


def _usage_under_backlogs(url: str, queue: Queue, workers: int) -> tuple[Usage, Usage, float]:
    """What the two tenants used while the first got its measure of tokens, and in what time."""
    supply = 4 * workers * _MEASURED_TOKENS
    for size in (_LONG, _SHORT):
        last = queue.submit_many([_request(size)] * (supply // size), tenant=str(size))[-1]

    with closing(UsageReader(ClientSettings(redis_url=url), f"q{workers}")) as reader:

        def used(size: int) -> Usage:
            days = reader.days(date.min, tenant=b"%d" % size)
            return reduce(Usage.plus, (one for _, day in days for one in day.values()), Usage())

        def after(tokens: int) -> tuple[Usage, Usage, float]:
            until(lambda: used(_LONG).output_tokens >= workers * tokens, 0.05)
            return used(_LONG), used(_SHORT), time.monotonic()

        first, second = after(_WARM_TOKENS), after(_WARM_TOKENS + _MEASURED_TOKENS)
    check(last.status() == "waiting", "a backlog that should have lasted")
    long, short = (Usage(*map(sub, second[n], first[n])) for n in (0, 1))
    return long, short, second[2] - first[2]
