"""Tasks a second from submit to result, against the same work done without jitney."""

import asyncio
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.request import urlopen

import redis

from jitney import AsyncQueue, Queue
from jitney.broker.redis.embedded import free_port
from jitney.cli.sample import sentences

from .bare_loop import bare_loop
from .harness import Row, check, compare, interleave, spread, worker
from .sending import Way, as_chains, as_job, as_rows, as_tasks, numbered

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def noop(url: str) -> Iterator[Row]:
    inputs, served = numbered(40_000), ("benchmarks.handlers:noop", "--max-batch-size", "64")
    with (
        worker(url, "noop", *served),
        worker(url, "next", *served),
        bare_loop(url, batch=64, window=1024) as bare,
        Queue("noop", url) as queue,
    ):
        ways = {
            "rows through `map`": (3, partial(as_rows, queue, inputs)),
            "rows of a job": (3, partial(as_job, queue, inputs)),
            "tasks through `submit_many`": (1.5, partial(as_tasks, queue, inputs)),
            "chains of two stages": (1, partial(as_chains, queue, inputs, "next")),
        }
        contenders: dict[str, Callable[[], None]] = {name: way for name, (_, way) in ways.items()}
        contenders["bare"] = lambda: check(bare(inputs) == inputs, "the bare loop")
        interleave(contenders, rounds=1)
        seconds = interleave(contenders, rounds=5)
        spent = [_redis_cpu_s(url, contenders["rows through `map`"]) for _ in range(5)]
    for name, (target, _) in ways.items():
        what = f"no-op {name}, against a bare loop"
        yield compare(what, len(inputs), "tasks/s", seconds[name], seconds["bare"], target)
    each_us = 1e6 * statistics.median(spent) / len(inputs)
    yield Row(
        "Redis's time for a row of `map`", f"{each_us:.1f} us", target="2 us", met=each_us <= 2
    )


def _redis_cpu_s(url: str, work: Callable[[], None]) -> float:
    with redis.Redis.from_url(url) as server:
        before: Any = server.info("cpu")
        work()
        after: Any = server.info("cpu")
    return float(sum(after[name] - before[name] for name in ("used_cpu_user", "used_cpu_sys")))


def round_trip(url: str) -> Iterator[Row]:
    """One task at a time, so that nothing is batched and nothing overlaps."""
    with (
        worker(url, "noop", "benchmarks.handlers:noop", "--max-batch-size", "64"),
        bare_loop(url, batch=64, window=1) as bare,
        Queue("noop", url) as queue,
    ):
        ways = (lambda text: queue.submit(text).result(), lambda text: bare.exchange([text])[0])
        ours, theirs = zip(*([median_ms(way) for way in ways] for _ in range(9)), strict=True)
    ratios = [own / base for own, base in zip(ours, theirs, strict=True)]
    figures = [f"{statistics.median(rounds):.2f} ms" for rounds in (ours, theirs)]
    yield Row("idle round trip, against a bare loop", *figures, spread(ratios))


def median_ms(call: Callable[[str], str]) -> float:
    times = []
    for text in numbered(300):
        began = time.perf_counter()
        output = call(text)
        times.append(1000 * (time.perf_counter() - began))
        check(output == text, "a round trip")
    return statistics.median(times)


def single_submits(url: str) -> Iterator[Row]:
    """Callers that each submit one task and wait for it, as a web server's do."""
    inputs = numbered(10_240)

    async def coroutines() -> None:
        async def caller(texts: list[str]) -> None:
            check([await (await twin.submit(one)).result() for one in texts] == texts, "submit")

        await asyncio.gather(*(caller(inputs[first::256]) for first in range(256)))

    def threads() -> None:
        def caller(texts: list[str]) -> None:
            check([queue.submit(one).result() for one in texts] == texts, "submit")

        with ThreadPoolExecutor(64) as pool:
            list(pool.map(caller, (inputs[first::64] for first in range(64))))

    with (
        worker(url, "noop", "benchmarks.handlers:noop", "--max-batch-size", "64"),
        Queue("noop", url) as queue,
    ):
        twin = AsyncQueue("noop", url)
        contenders = {
            "many": lambda: as_tasks(queue, inputs),
            "256 coroutines": lambda: asyncio.run(coroutines()),
            "64 threads": threads,
        }
        seconds = interleave(contenders, rounds=5)
        asyncio.run(twin.close())
    for name in list(contenders)[1:]:
        what = f"single submits from {name}, against `submit_many`"
        yield compare(what, len(inputs), "tasks/s", seconds[name], seconds["many"], None)


def tasks_with_metrics(url: str) -> Iterator[Row]:
    yield _with_metrics(url, as_tasks, "tasks")


def rows_with_metrics(url: str) -> Iterator[Row]:
    yield _with_metrics(url, as_rows, "rows")


def _with_metrics(url: str, send: Way, unit: str) -> Row:
    inputs, port = numbered(15_000), free_port()
    served = ("benchmarks.handlers:noop", "--max-batch-size", "64")
    with (
        worker(url, "on", *served, "--metrics-port", str(port)),
        worker(url, "off", *served),
        Queue("on", url) as on,
        Queue("off", url) as off,
    ):

        def scraped() -> None:
            send(on, inputs)
            urlopen(f"http://127.0.0.1:{port}/metrics").read()

        seconds = interleave({"on": scraped, "off": lambda: send(off, inputs)}, rounds=15)
    what = f"no-op {unit}, metrics on against off"
    return compare(what, len(inputs), f"{unit}/s", *seconds.values(), 0.95)


def idle_rate_limits(url: str) -> Iterator[Row]:
    """Limits that are set, and far above what the queue can do."""
    inputs = numbered(15_000)
    served = ("benchmarks.handlers:noop", "--max-batch-size", "64")
    with (
        worker(url, "on", *served, "--rate-limit", "1e8", "--tenant-rate-limits", "*=1e8"),
        worker(url, "off", *served),
        Queue("on", url) as on,
        Queue("off", url) as off,
    ):
        for send, unit in ((as_tasks, "tasks"), (as_rows, "rows")):
            contenders = {"on": partial(send, on, inputs), "off": partial(send, off, inputs)}
            seconds = interleave(contenders, rounds=11)
            what = f"no-op {unit}, idle rate limits against none"
            yield compare(what, len(inputs), f"{unit}/s", *seconds.values(), 0.95)


def embeddings(
    url: str,
    name: str = EMBEDDING_MODEL,
    device: str = "cpu",
    dtype: str = "float32",
    count: int = 512,
    batch: int = 32,
) -> Iterator[Row]:
    import numpy

    texts = sentences(count)
    with embedders(url, name, device, dtype, texts, batch) as (queued, encode):
        ours, theirs = numpy.asarray(queued()), numpy.asarray(encode())
        check(numpy.allclose(ours, theirs, atol=1e-4 if dtype == "float32" else 2e-2), "embed")
        seconds = interleave({"ours": queued, "encode": encode}, rounds=5)
    yield compare("embeddings, against encode", len(texts), "texts/s", *seconds.values(), 1.25)


@contextmanager
def embedders(
    url: str, name: str, device: str, dtype: str, texts: list[str], batch: int, *flags: str
) -> Iterator[tuple[Callable[[], Any], Callable[[], Any]]]:
    """Two calls that embed `texts`: through a worker with these flags, and in this process."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device=device, model_kwargs={"dtype": dtype})
    flags += ("--model", name, "--instances", device, "--dtype", dtype)
    flags += ("--option", "long_text=truncate")  # As `encode` does, if the model's limit is low.
    with (
        worker(url, "embed", "embed", *flags, "--max-batch-size", str(batch)),
        Queue("embed", url) as queue,
    ):
        yield lambda: list(queue.map(texts)), lambda: model.encode(texts, batch_size=batch)
