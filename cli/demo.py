"""jitney demo: a private Redis, a real worker and model, real text, and what batching gained."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, NamedTuple

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from ..client import Queue
from .private import PrivateWorker, private_worker
from .sample import sentences

app = typer.Typer()

_QUEUE, _MAX_BATCH_SIZE = "embed", 32
_TASK_SIZES = {"unbatched": _MAX_BATCH_SIZE, "batched": 1}
"""A task that fills a batch runs alone, so one copy of the model serves both runs."""
_LONE_REQUESTS = 20


class _Measured(NamedTuple):
    """The figures of one run, with batching or without."""

    texts_per_s: float
    lone_ms: float
    burst_ms: float
    batch_sizes: list[int]


@app.command()
def demo(
    model: Annotated[
        str, typer.Option(help="The embedding model.")
    ] = "sentence-transformers/all-MiniLM-L6-v2",
    texts: Annotated[int, typer.Option(min=1, max=100_000, help="How many texts to embed.")] = 512,
) -> None:
    """Embed real text through a private Redis and a real worker, with batching and without."""
    console, sample = Console(markup=False, highlight=False), sentences(texts)
    with _worker(model) as worker:
        console.print(f"Loading {model}; the first run downloads it.")
        worker.await_ready(_QUEUE)
        console.print(f"Embedding {len(sample)} sentences from Python's own documentation.")
        with Progress(console=console) as progress:
            runs = {name: _measure(worker.url, name, sample, progress) for name in _TASK_SIZES}
    console.print(_table(runs))
    gain = runs["batched"].texts_per_s / runs["unbatched"].texts_per_s
    console.print(f"Batching gave {gain:.1f} times the throughput.")


@contextmanager
def _worker(model: str) -> Iterator[PrivateWorker]:
    """A worker in a folder of its own, apart from the user's settings."""
    model = os.path.abspath(model) if os.path.isdir(model) else model
    env = {k: v for k, v in os.environ.items() if not k.upper().startswith("JITNEY_")}
    arguments = [_QUEUE, f"--model={model}", f"--max-batch-size={_MAX_BATCH_SIZE}"]
    arguments.append("--option=long_text=truncate")  # Another --model may have a low limit.
    with (
        tempfile.TemporaryDirectory(prefix="jitney-demo-") as folder,
        private_worker(arguments, folder, env) as worker,
    ):
        yield worker


def _measure(url: str, name: str, sample: list[str], progress: Progress) -> _Measured:
    bar, size = progress.add_task(name, total=len(sample)), _TASK_SIZES[name]
    with Queue(_QUEUE, url) as queue:
        lone = []
        for text in sample[:_LONE_REQUESTS]:
            began = time.perf_counter()
            queue.submit(text, size=size).result()
            lone.append(time.perf_counter() - began)

        began, arrivals = time.perf_counter(), []
        tasks = queue.submit_many(sample, size=size)
        for task in tasks:
            task.result()
            arrivals.append(time.perf_counter() - began)
            progress.advance(bar)
    return _Measured(
        len(sample) / arrivals[-1],
        1000 * statistics.median(lone),
        1000 * statistics.median(arrivals),
        [task.details["batch_size"] // size for task in tasks],
    )


def _table(runs: dict[str, _Measured]) -> Table:
    table = Table("", caption="Latencies are medians, from submit to result.")
    for heading in ("texts/s", "latency, alone", "latency, in the burst", "mean batch size"):
        table.add_column(heading, justify="right")
    for name, run in runs.items():
        mean_batch = statistics.harmonic_mean(run.batch_sizes)  # A batch of n is listed n times.
        latencies = f"{run.lone_ms:,.0f} ms", f"{run.burst_ms:,.0f} ms"
        table.add_row(name, f"{run.texts_per_s:,.0f}", *latencies, f"{mean_batch:.1f}")
    return table
