"""jitney beside task queues and model servers, each with its own client process and Redis.

Their speeds differ a hundredfold, so a turn has a set length, and each sends what fills it.
"""

import itertools
import statistics
from collections.abc import Iterator
from functools import partial

from jitney.cli.sample import sentences

from ..figures import Figure, percentile, ratios
from ..harness import Run
from ..sending import numbered
from .clients import poisson
from .contenders import CONTENDERS, PEERS
from .job import Job
from .judges import echoed, embedded
from .runner import Runner
from .turns import Rounds, best_against, chosen, field, of_each, take_turns

_ALL = ["jitney", "jitney-gateway", "bare", *PEERS]
_LOADS = (50, 80, 95)
"""The open loop's rates, in percent of a contender's own capacity."""


def noop(run: Run) -> Iterator[Figure]:
    """No-op tasks beside the peers, in 5 turns of 1.5 s.

    Inputs have 32 bytes, batches 64 tasks, and at most 1,024 tasks are in flight. jitney sends
    through `map`. Its gateway, LitServe and mosec get one task a request, over 1,024 connections.
    Each contender's settings are in its file in benchmarks/peers/contenders.
    """
    with field(run, Job("noop"), chosen(run, _ALL)) as runners:
        rates = _throughput(runners, run.rounds or 5, 0.75 * run.turn_s)
    yield from of_each("no-op", rates, "tasks/s")
    for rival, least in ("bare", 0.6), ("celery", 25), ("mosec", 2):
        what = f"`map`, against {CONTENDERS[rival].label}"
        yield from best_against(what, rates, "tasks/s", ["jitney"], [rival], least)


def idle(run: Run) -> Iterator[Figure]:
    """The median round trip of 200 no-op tasks that come one at a time, in 5 rounds.

    A peer that waits for a batch to fill would lose by that wait, so the peers do not batch here.
    """

    def turn(runner: Runner, _: int) -> dict[str, float]:
        return {"ms": 1000 * statistics.median(runner.time(echoed, "call", numbered(200)))}

    with field(run, Job("noop", for_latency=True), chosen(run, _ALL), peers_batch=1) as runners:
        measured = take_turns(runners, run.rounds or 5, turn)
    yield from of_each("idle round trip", measured["ms"], "ms")


def simulated(run: Run) -> Iterator[Figure]:
    """The share of a simulated accelerator's own rate that each contender keeps, in 3 turns of 2 s.

    The handler sleeps 8 ms for a batch and 0.05 ms for each task, and a batch has up to 64.
    """
    names = ["in-process", *chosen(run, [*_ALL, "bare-overlapped"])]
    with field(run, Job("accelerator"), names) as runners:
        rates = _throughput(runners, run.rounds or 3, run.turn_s)
    own = [rate / 100 for rate in rates.pop("in-process")]
    shares = {name: ratios(rounds, own) for name, rounds in rates.items()}
    yield from of_each("a simulated accelerator", shares, "% of its own rate")


def embeddings(run: Run) -> Iterator[Figure]:
    """Embeddings beside peers that all serve `SentenceTransformer.encode`, in 3 rounds.

    all-MiniLM-L6-v2 embeds 512 sentences of Python's documentation, in batches of 32.
    """
    job = Job("embed", run.batch, model=run.model, device=run.device or "cpu")
    texts = sentences(run.texts)
    with field(
        run, job, ["in-process", *chosen(run, ["jitney", "jitney-gateway", *PEERS])]
    ) as runners:
        vectors, _ = runners[0].ask("map", texts)
        judge = partial(embedded, dict(zip(texts, vectors, strict=True)), run.tolerance)
        for runner in runners[1:]:
            with runner.turn():
                runner.time(judge, "map", texts[: 2 * run.batch])

        def turn(runner: Runner, _: int) -> dict[str, float]:
            return {"rate": len(texts) / runner.time(judge, "map", texts)}

        rates = take_turns(runners, run.rounds or 3, turn)["rate"]
    yield from of_each("embeddings behind a queue or server", rates, "texts/s")
    for what, rivals, least in ("their `encode`", ["in-process"], 1.25), ("the best", PEERS, 2):
        what = f"embeddings beside the peers, against {what}"
        yield from best_against(what, rates, "texts/s", ["jitney"], rivals, least)


def open_loop(run: Run) -> Iterator[Figure]:
    """Latency under Poisson arrivals on the simulated accelerator, in 3 rounds.

    Each contender gets 50%, 80% and 95% of its own capacity for single submits, for 2 s each.
    Latency counts from when a task was due. For a slow peer, p99 rests on few tasks.
    """

    def turn(runner: Runner, number: int) -> dict[str, float]:
        # Capacity is taken anew in each turn, since the machine's speed drifts by more than 5%.
        capacity = _rate(runner, "saturate", counts[runner.name])
        measured = {"capacity": capacity}
        for load in _LOADS:
            offsets = poisson.offsets(capacity * load / 100, run.turn_s, seed=100 * number + load)
            latencies = runner.time(echoed, "pace", numbered(len(offsets)), offsets)
            for percent in (50, 99):
                measured[f"p{percent} at {load}"] = 1000 * percentile(latencies, percent)
        return measured

    with field(run, Job("accelerator", for_latency=True), chosen(run, _ALL)) as runners:
        counts = {runner.name: _fill(runner, "saturate", 0.75 * run.turn_s) for runner in runners}
        measured = take_turns(runners, run.rounds or 3, turn)
    yield from of_each("capacity", measured["capacity"], "tasks/s")
    for name, what, load in itertools.product(counts, ("p50", "p99"), _LOADS):
        rate, who = statistics.median(measured["capacity"][name]) * load / 100, CONTENDERS[name]
        yield Figure(what, measured[f"{what} at {load}"][name], "ms", who=who.label, at=rate)


def _throughput(runners: list[Runner], rounds: int, seconds: float) -> Rounds:
    def turn(runner: Runner, _: int) -> dict[str, float]:
        return {"rate": _rate(runner, "map", counts[runner.name])}

    counts = {runner.name: _fill(runner, "map", seconds) for runner in runners}
    return take_turns(runners, rounds, turn)["rate"]


def _fill(runner: Runner, way: str, seconds: float) -> int:
    """How many tasks, in whole batches, take about that long. Finding out is the warm-up."""
    count = 64
    with runner.turn():
        while count / (rate := _rate(runner, way, count)) < seconds / 5:
            count *= 3
    return 64 * max(1, round(rate * seconds / 64))


def _rate(runner: Runner, way: str, count: int) -> float:
    seconds: float = runner.time(echoed, way, numbered(count))
    return count / seconds
