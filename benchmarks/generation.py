"""Text generation through the queue, against transformers in-process."""

import secrets
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from jitney import Queue, Task

from .generation_baselines import BATCH_SIZE, MODEL, Baselines, workload
from .harness import Row, check, compare, interleave, worker

Requests = list[dict[str, Any]]


def mixed(url: str) -> Iterator[Row]:
    with _served(url, "generate") as queue:
        yield from _against_baselines("generation", queue, workload(False), 1.5)
        yield _first_tokens("time to first token", queue, workload(False))


def shared_prefix(url: str) -> Iterator[Row]:
    what, requests = "shared prefix", workload(True)
    with _served(url, "aware") as aware:
        yield from _against_baselines(what, aware, requests, 2.5)
        with _served(url, "unaware", "--no-enable-prefix-aware-scheduling") as unaware:
            contenders = {
                "on": lambda: _generate(aware, requests),
                "off": lambda: _generate(unaware, requests),
            }
            on, off = interleave(contenders, rounds=3).values()
            name = f"{what}, prefix-aware against not"
            yield compare(name, 60 * len(requests), "requests/min", on, off, None)
            yield _first_tokens(f"{what}, time to first token", aware, requests)
            yield _first_tokens(f"{what}, the same, not prefix-aware", unaware, requests)


@contextmanager
def _served(url: str, name: str, *flags: str) -> Iterator[Queue]:
    flags += ("--model", MODEL, "--max-batch-size", str(BATCH_SIZE), "--instances", "cpu")
    with worker(url, name, "generate", *flags), Queue(name, url) as queue:
        queue.submit({"prompt": "Warm up", "max_tokens": 4}).result()
        yield queue


def _submit(queue: Queue, requests: Requests, stream: bool = False) -> list[Task]:
    salt = secrets.token_hex()  # No round gains from what an earlier one left in the cache.
    return queue.submit_many([one | {"cache_salt": salt} for one in requests], stream=stream)


def _generate(queue: Queue, requests: Requests) -> list[str]:
    return [task.result()["text"] for task in _submit(queue, requests)]


def _against_baselines(what: str, queue: Queue, requests: Requests, target: float) -> Iterator[Row]:
    baselines, texts = Baselines(), []
    baselines.static([{"prompt": "Warm up", "max_tokens": 4}])
    contenders = {
        "ours": lambda: texts.append(_generate(queue, requests)),
        "static": lambda: texts.append(baselines.static(requests)),
        "continuous": lambda: texts.append(baselines.continuous(requests)),
    }
    ours, static, continuous = interleave(contenders, rounds=3).values()
    check(all(one == texts[0] for one in texts), "generate")
    count = 60 * len(requests)
    yield compare(f"{what}, against static generate()", count, "requests/min", ours, static, target)
    yield compare(f"{what}, against generate_batch", count, "requests/min", ours, continuous, 1.0)


def _first_tokens(what: str, queue: Queue, requests: Requests) -> Row:
    began = time.perf_counter()

    def first_token(task: Task) -> float:
        next(task.stream(), None)
        seconds = time.perf_counter() - began
        task.result()
        return seconds

    with ThreadPoolExecutor(len(requests)) as pool:
        burst = statistics.median(pool.map(first_token, _submit(queue, requests, stream=True)))
    began = time.perf_counter()
    alone = first_token(*_submit(queue, requests[:1], stream=True))
    return Row(what, f"{alone:.2f} s alone, {burst:.2f} s in the burst")
