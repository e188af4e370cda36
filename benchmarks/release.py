"""This checkout beside the last release, each with its own client, worker and Redis."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from .harness import ROOT, Row, check, interleave, redis_server, spread, starting_worker

RELEASE = "bb7ddca74c3964448e622d532eaa0a5955468242"
NO_RELEASE = f"not run: this clone lacks commit {RELEASE[:7]}"
_LONE, _IDLE, _BULK = 100, 500, 20_000

# It uses only the public client, so both versions can run it.
_CLIENT = f"""
import sys
from jitney import Queue
lone, bulk = Queue("accelerator", sys.argv[1]), Queue("noop", sys.argv[1])
texts = [f"task {{number:027}}" for number in range({_BULK})]
ways = {{
    "lone": ({_LONE}, lambda some: [lone.submit(text).result() for text in some]),
    "idle": ({_IDLE}, lambda some: [bulk.submit(text).result() for text in some]),
    "many": ({_BULK}, lambda some: [task.result() for task in bulk.submit_many(some)]),
    "map": ({_BULK}, lambda some: list(bulk.map(some))),
    "job": ({_BULK}, lambda some: list(bulk.submit_job(some).results())),
    "chain": ({_BULK // 4}, lambda some: list(bulk.map(some, then=["noop"]))),
}}
while line := sys.stdin.readline():
    count, way = ways[line.strip()]
    print(way(texts[:count]) == texts[:count], flush=True)
"""


@contextmanager
def released_source() -> Iterator[str | None]:
    """A folder for PYTHONPATH that has the release, or None if this clone lacks it."""
    archive = subprocess.run(
        ["git", "archive", "--prefix=jitney/", RELEASE], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        yield None
        return
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        yield folder


def beside_the_release(_: str) -> Iterator[Row]:
    with released_source() as folder:
        if not folder:
            yield Row("against the release", NO_RELEASE)
            return
        with _version() as ours, _version(PYTHONPATH=folder) as released:
            for work, count, what, most in (
                ("lone", _LONE, "a lone task on the simulated accelerator", 1.1),
                ("idle", _IDLE, "an idle round trip", 0.65),
                ("many", _BULK, "no-op tasks through `submit_many`", 1.0),
                ("map", _BULK, "no-op rows through `map`", 1.0),
                ("job", _BULK, "no-op rows of a job", 1.0),
                ("chain", _BULK // 4, "no-op chains of two stages", 1.0),
            ):
                contenders = {"ours": partial(ours, work), "released": partial(released, work)}
                interleave(contenders, rounds=1)
                rounds = interleave(contenders, rounds=9).values()
                ratios = [own / base for own, base in zip(*rounds, strict=True)]
                yield Row(
                    f"{what}, time against the release",
                    *(f"{1e6 * statistics.median(one) / count:,.0f} us" for one in rounds),
                    spread(ratios),
                    f"{most:.2f} at most",
                    statistics.median(ratios) <= most,
                )


@contextmanager
def _version(**variables: str) -> Iterator[Callable[[str], None]]:
    """Start one version, and yield a function that has its client do one round of some work."""
    with ExitStack() as stack:
        url = stack.enter_context(redis_server())
        for name in ("accelerator", "noop"):
            served = (name, f"benchmarks.handlers:{name}", "--max-batch-size", "64")
            stack.enter_context(starting_worker(url, *served, **variables))
        client = stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-P", "-c", _CLIENT, url],
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        )

        def run(work: str) -> None:
            assert client.stdin
            assert client.stdout
            print(work, file=client.stdin, flush=True)
            check(client.stdout.readline() == "True\n", f"the {work} tasks")

        yield run
