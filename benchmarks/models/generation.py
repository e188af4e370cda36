"""Text generation through the queue, against transformers in-process."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jitney import Queue

from ..figures import Figure, compare_rates
from ..harness import Run, check, interleave, worker
from .baselines import Baselines, Setup, workload

Requests = list[dict[str, Any]]

_ON_CPU = Setup()


def mixed(run: Run, setup: Setup = _ON_CPU) -> Iterator[Figure]:
    """`generate` through the queue, against transformers in-process, in 3 rounds.

    SmolLM2-135M-Instruct answers 16 requests greedily in float32, 8 at a time. Prompts have 8 to
    128 tokens and outputs 6 to 48, and each round starts with a cold cache. The baselines are
    padded `generate()`, and the continuous batching behind `generate_batch`.
    """
    requests = workload(setup.requests, shared_prefix=False)
    yield from _against_baselines(run.url, "generation", requests, setup, 1.5)


def shared_prefix(run: Run, setup: Setup = _ON_CPU) -> Iterator[Figure]:
    """As `generate`, with the same 256 tokens before every prompt."""
    requests = workload(setup.requests, shared_prefix=True)
    yield from _against_baselines(run.url, "generation with a shared prefix", requests, setup, 2.5)


@contextmanager
def served(url: str, name: str, setup: Setup, *flags: str) -> Iterator[Queue]:
    flags += ("--model", setup.model, "--instances", setup.device, "--dtype", setup.dtype)
    flags += ("--max-batch-size", str(setup.batch_size))
    flags += ("--max-cache-tokens", str(setup.cache_tokens))
    with worker(url, name, "generate", *flags), Queue(name, url) as queue:
        queue.submit({"prompt": "Warm up", "max_tokens": 4}).result()
        yield queue


def generate(queue: Queue, requests: Requests) -> list[str]:
    salt = secrets.token_hex()  # No round gains from what an earlier one left in the cache.
    tasks = queue.submit_many([one | {"cache_salt": salt} for one in requests])
    return [task.result()["text"] for task in tasks]


def _against_baselines(
    url: str, what: str, requests: Requests, setup: Setup, least: float
) -> Iterator[Figure]:
    with served(url, "generate", setup) as queue:
        baselines, texts = Baselines(setup), []
        baselines.static([{"prompt": "Warm up", "max_tokens": 4}])
        if setup.for_gpu:
            baselines.continuous([{"prompt": "Warm up", "max_tokens": 4}])
        contenders = {
            "ours": lambda: texts.append(generate(queue, requests)),
            "`generate()`": lambda: texts.append(baselines.static(requests)),
            "`generate_batch`": lambda: texts.append(baselines.continuous(requests)),
        }
        seconds = interleave(contenders, rounds=3)
    check(all(_agree(one, texts[0], setup.dtype) for one in texts), "generate")
    for name, bound in ("`generate()`", least), ("`generate_batch`", 1):
        rounds, count = (seconds["ours"], seconds[name]), 60 * len(requests)
        yield compare_rates(f"{what}, against {name}", count, "requests/min", *rounds, bound)


def _agree(texts: list[str], others: list[str], dtype: str) -> bool:
    pairs = list(zip(texts, others, strict=True))
    if dtype == "float32":
        return texts == others
    # Half precision breaks near ties either way, and all that follows one differs.
    return 2 * sum(one.split()[:1] == other.split()[:1] for one, other in pairs) >= len(pairs)
