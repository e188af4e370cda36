"""The gateway beside mosec, through the same HTTP client."""

import statistics
import time
from collections.abc import Callable, Iterator

from jitney import Queue

from ..figures import Figure, Target
from ..handlers import NOOP
from ..harness import Run, check, gateway, workers
from ..peers.clients import routes
from ..peers.job import Job
from ..peers.judges import echoed
from ..peers.turns import field
from ..sending import numbered
from .ways import Way

_CONNECTIONS = 64


def beside_mosec(run: Run) -> Iterator[Figure]:
    """One no-op task a request over 64 connections, against mosec, in 5 rounds.

    The gateway writes its access log to a file, and an embedding has 32 numbers. A lone request is
    the median of 300 in each of 9 rounds, against the round trip of the Python client.
    """
    shaped = (routes.SHAPED, f"{routes.__name__}:shaped", "--max-batch-size", "64")
    with (
        field(run, Job("noop", connections=_CONNECTIONS), ["mosec"]) as (mosec,),
        workers(run.url, ("noop", *NOOP), shaped),
        gateway(run.url) as server,
        routes.task_route("noop").client(server.port, _CONNECTIONS) as tasks,
        routes.EMBEDDINGS.client(server.port, _CONNECTIONS) as embeddings,
        Queue("noop", run.url) as queue,
    ):
        ways = {
            "`/queues/Q/tasks`": (0.25, Way(6000, tasks.saturate)),
            "`/v1/embeddings`": (0.2, Way(5000, embeddings.saturate)),
        }
        rates: dict[str, list[float]] = {name: [] for name in (*ways, "mosec")}
        for _ in range(1 + 5):  # The first is the warm-up.
            for name, (_least, way) in ways.items():
                rates[name].append(way.rate(name, numbered(way.small_inputs)))
            with mosec.turn():
                rates["mosec"].append(20_000 / mosec.time(echoed, "map", numbered(20_000)))
        calls = (tasks.call, lambda text: queue.submit(text).result())
        ours, theirs = zip(*([*map(_median_ms, calls)] for _ in range(9)), strict=True)
    for name, (least, _way) in ways.items():
        what = f"{name}, against mosec"
        yield Figure(what, rates[name][1:], "requests/s", rates["mosec"][1:], Target(least))
    yield Figure("a lone request, against the Python client", ours, "ms", theirs, Target(most=1.4))


def _median_ms(call: Callable[[str], str]) -> float:
    times = []
    for text in numbered(300):
        began = time.perf_counter()
        output = call(text)
        times.append(1000 * (time.perf_counter() - began))
        check(output == text, "a round trip")
    return statistics.median(times)
