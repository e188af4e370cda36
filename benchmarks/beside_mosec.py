"""No-op tasks beside mosec: through `map`, and through the gateway."""

import statistics
from collections.abc import Iterator

from jitney import Queue

from .harness import Row, compare, spread, worker
from .peers import routes, workloads
from .peers.figures import AGAINST_MOSEC, ratios
from .peers.job import Job
from .peers.judges import echoed
from .peers.turns import Plan, field
from .throughput import median_ms
from .ways import Way, texts

_NOT_RUN = "not run: `make bench` installs the peers' environment"
_CONNECTIONS, _MAX_LONE = 64, 1.4


def noop(_: str) -> Iterator[Row]:
    plan, what = Plan(["jitney", "mosec"]), "no-op rows through `map`, against mosec"
    target = f"{AGAINST_MOSEC.bound:.2f}"
    if not plan.peers_python.exists():
        yield Row(what, _NOT_RUN, target=target, met=False)
        return
    rates = workloads.noop(plan)["noop"]
    rounds = ratios(rates["jitney"], rates["mosec"])
    figures = [f"{statistics.median(rates[name]):,.0f} rows/s" for name in plan.contenders]
    yield Row(what, *figures, spread(rounds), target, AGAINST_MOSEC.met(rounds))


def http(url: str, rounds: int = 5) -> Iterator[Row]:
    """One no-op task a request, from the same client."""
    plan, flags = Plan(["mosec"]), ("--max-batch-size", "64")
    if not plan.peers_python.exists():
        yield Row("the gateway, against mosec", _NOT_RUN, met=False)
        return
    with (
        field(plan, Job("noop", connections=_CONNECTIONS), ["mosec"]) as (mosec,),
        worker(url, "noop", "benchmarks.handlers:noop", *flags),
        worker(url, routes.SHAPED, "benchmarks.routes:shaped", *flags),
        routes.gateway(url) as port,
        routes.task_route("noop").client(port, _CONNECTIONS) as tasks,
        routes.EMBEDDINGS.client(port, _CONNECTIONS) as embeddings,
        Queue("noop", url) as queue,
    ):
        ways = {
            "the task route": (0.25, Way(6000, tasks.saturate)),
            "`/v1/embeddings`": (0.2, Way(5000, embeddings.saturate)),
        }
        seconds: dict[str, list[float]] = {name: [] for name in (*ways, "mosec")}
        for _ in range(1 + rounds):  # The first is the warm-up.
            for name, (_, way) in ways.items():
                seconds[name].append(1 / way.rate(name, texts(way.count)))
            with mosec.turn():
                seconds["mosec"].append(mosec.time(echoed, "map", texts(20_000)) / 20_000)
        calls = (tasks.call, lambda text: queue.submit(text).result())
        ours, theirs = zip(*([*map(median_ms, calls)] for _ in range(9)), strict=True)
    for name, (target, _) in ways.items():
        what = f"{name} over {_CONNECTIONS} connections, against mosec"
        yield compare(what, 1, "requests/s", seconds[name][1:], seconds["mosec"][1:], target)
    lone = ratios(ours, theirs)
    yield Row(
        "a lone request, against the Python client's round trip",
        *(f"{statistics.median(times):.2f} ms" for times in (ours, theirs)),
        spread(lone),
        f"{_MAX_LONE:.2f} at most",
        statistics.median(lone) <= _MAX_LONE,
    )
