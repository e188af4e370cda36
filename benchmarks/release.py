"""This checkout beside the last release, each with its own client, worker and Redis."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from .harness import ROOT, Row, check, interleave, redis_server, spread, worker

RELEASE = "bb7ddca74c3964448e622d532eaa0a5955468242"
_LONE, _BULK = 100, 20_000

# It uses only the public client, so both versions can run it.
_CLIENT = f"""
import sys
from jitney import Queue
lone, bulk = Queue("accelerator", sys.argv[1]), Queue("noop", sys.argv[1])
texts = [f"task {{number:027}}" for number in range({_BULK})]
while line := sys.stdin.readline():
    if line == "lone\\n":
        outputs = [lone.submit(text).result() for text in texts[:{_LONE}]]
    elif line == "map\\n":
        outputs = list(bulk.map(texts))
    else:
        outputs = [task.result() for task in bulk.submit_many(texts)]
    print(outputs == (texts[:{_LONE}] if line == "lone\\n" else texts), flush=True)
"""


def beside_the_release(_: str) -> Iterator[Row]:
    archive = subprocess.run(
        ["git", "archive", "--prefix=jitney/", RELEASE], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        yield Row("against the release", f"not run: this clone lacks commit {RELEASE[:7]}")
        return
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        with _version() as ours, _version(PYTHONPATH=folder) as released:
            for work, count, what, most in (
                ("lone", _LONE, "a lone task on the simulated accelerator", 1.1),
                ("many", _BULK, "no-op tasks through `submit_many`", 1.2),
                ("map", _BULK, "no-op rows through `map`", 1.2),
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
            stack.enter_context(worker(url, *served, **variables))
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
