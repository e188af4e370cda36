"""Tasks a second from submit to result, against the same work done without jitney."""

from collections.abc import Iterator
from urllib.parse import urlsplit
from urllib.request import urlopen

from jitney import Queue
from jitney.broker.embedded import free_url
from jitney.cli.sample import sentences

from .bare_loop import bare_loop
from .handlers import accelerator
from .harness import Row, check, compare, interleave, worker

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def noop(url: str) -> Iterator[Row]:
    inputs = [f"task {number:027}" for number in range(40_000)]
    with (
        worker(url, "noop", "benchmarks.handlers:noop", "--max-batch-size", "64"),
        bare_loop(url, batch=64, window=1024) as bare,
        Queue("noop", url) as queue,
    ):
        check(list(queue.map(inputs)) == inputs == bare(inputs), "the no-op handler")
        contenders = {"ours": lambda: list(queue.map(inputs)), "bare": lambda: bare(inputs)}
        seconds = interleave(contenders, rounds=5)
    yield compare("no-op, against a bare loop", len(inputs), "tasks/s", *seconds.values(), 0.6)


def with_metrics(url: str) -> Iterator[Row]:
    inputs, port = [f"task {number:027}" for number in range(15_000)], urlsplit(free_url()).port
    served = ("benchmarks.handlers:noop", "--max-batch-size", "64")
    with (
        worker(url, "on", *served, "--metrics-port", str(port)),
        worker(url, "off", *served),
        Queue("on", url) as on,
        Queue("off", url) as off,
    ):

        def scraped() -> None:
            list(on.map(inputs))
            urlopen(f"http://127.0.0.1:{port}/metrics").read()

        seconds = interleave({"on": scraped, "off": lambda: list(off.map(inputs))}, rounds=15)
    yield compare("no-op, metrics on against off", len(inputs), "tasks/s", *seconds.values(), 0.95)


def simulated(url: str) -> Iterator[Row]:
    inputs = [f"task {number:027}" for number in range(64 * 250)]

    def in_process() -> None:
        for first in range(0, len(inputs), 64):
            accelerator(inputs[first : first + 64])

    with (
        worker(url, "simulated", "benchmarks.handlers:accelerator", "--max-batch-size", "64"),
        Queue("simulated", url) as queue,
    ):
        check(list(queue.map(inputs[:2000])) == inputs[:2000], "the simulated accelerator")
        seconds = interleave({"ours": lambda: list(queue.map(inputs)), "own": in_process}, rounds=5)
    what = "simulated accelerator, against in-process"
    yield compare(what, len(inputs), "tasks/s", *seconds.values(), 0.95)


def embeddings(url: str) -> Iterator[Row]:
    import numpy
    from sentence_transformers import SentenceTransformer

    texts, model = sentences(512), SentenceTransformer(_MODEL)
    with worker(url, "embed", "embed", "--model", _MODEL), Queue("embed", url) as queue:
        contenders = {
            "ours": lambda: list(queue.map(texts)),
            "encode": lambda: model.encode(texts, batch_size=32),
        }
        ours, theirs = (numpy.asarray(run()) for run in contenders.values())
        check(numpy.allclose(ours, theirs, atol=1e-4), "embed")
        seconds = interleave(contenders, rounds=5)
    yield compare("embeddings, against encode", len(texts), "texts/s", *seconds.values(), 1.25)
