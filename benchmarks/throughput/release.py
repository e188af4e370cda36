"""This checkout beside the last release, each with its own client, worker and Redis."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from ..figures import Figure, Target
from ..handlers import ACCELERATOR, NOOP
from ..harness import Run, check, interleave, redis_server, released_source, starting_worker

_LONE, _IDLE, _BULK = 50, 500, 20_000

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


def beside_the_release(_: Run) -> Iterator[Figure]:
    """The time for a task, against that of version 0.2.0.

    Each version has its own client, worker and Redis. In each of 9 rounds, they get 50 tasks one at
    a time on the simulated accelerator, 500 no-op tasks one at a time, 20,000 by each way for many,
    and 5,000 chains.
    """
    with released_source() as folder, _version() as ours, _version(PYTHONPATH=folder) as released:
        for work, count, what, most in (
            ("lone", _LONE, "a lone task on the simulated accelerator", 1.1),
            ("idle", _IDLE, "an idle round trip", 0.65),
            ("many", _BULK, "a task of `submit_many`", 1.0),
            ("map", _BULK, "a task of `map`", 1.0),
            ("job", _BULK, "a task of a job", 1.0),
            ("chain", _BULK // 4, "a chain of two stages", 1.0),
        ):
            contenders = {"ours": partial(ours, work), "released": partial(released, work)}
            seconds = interleave(contenders, rounds=9, warm_up=True)
            now, then = ([1e6 * one / count for one in rounds] for rounds in seconds.values())
            yield Figure(f"{what}, against 0.2.0", now, "µs", then, Target(most=most))


@contextmanager
def _version(**variables: str) -> Iterator[Callable[[str], None]]:
    """Start one version, and yield a function that has its client do one round of some work."""
    with ExitStack() as stack:
        url = stack.enter_context(redis_server())
        for served in ("accelerator", *ACCELERATOR), ("noop", *NOOP):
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
