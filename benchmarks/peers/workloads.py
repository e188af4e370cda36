"""What the contenders are put through.

Their speeds differ a hundredfold, so a turn has a set length, and each sends what fills it.
"""

import itertools
import statistics
from functools import partial

from jitney.cli.sample import sentences

from . import engines, poisson
from .contenders import PEERS
from .figures import LOADS, Figures, percentile, ratios
from .job import Job
from .judges import echoed, embedded
from .runner import Runner
from .turns import Plan, field, take_turns

_serial = itertools.count()


def noop(plan: Plan) -> Figures:
    with field(plan, Job("noop"), ["jitney", "gateway", "bare", *PEERS]) as runners:
        return _throughput("noop", runners, plan.rounds or 5, 0.75 * plan.turn_s)


def idle(plan: Plan) -> Figures:
    def turn(runner: Runner, _: int) -> dict[str, float]:
        return {"idle": 1000 * statistics.median(runner.time(echoed, "call", _texts(200)))}

    # A peer that waits for a batch to fill would lose by that wait, so peers do not batch here.
    job = Job("noop", for_latency=True)
    with field(plan, job, ["jitney", "gateway", "bare", *PEERS], peers_batch=1) as runners:
        return take_turns(runners, plan.rounds or 5, turn)


def simulated(plan: Plan) -> Figures:
    names = ["in-process", "jitney", "gateway", "bare", "bare-overlapped", *PEERS]
    with field(plan, Job("accelerator"), names) as runners:
        rates = _throughput("simulated", runners, plan.rounds or 3, plan.turn_s)["simulated"]
    shares = {name: ratios(rounds, rates["in-process"]) for name, rounds in rates.items()}
    return {"simulated": rates, "share": shares}


def embeddings(plan: Plan) -> Figures:
    job = Job("embed", plan.batch, model=plan.model, device=plan.device)
    texts = sentences(plan.texts)
    with field(plan, job, ["in-process", "jitney", "gateway", *PEERS]) as runners:
        vectors, _ = runners[0].ask("map", texts)
        judge = partial(embedded, dict(zip(texts, vectors, strict=True)), plan.tolerance)
        for runner in runners[1:]:
            with runner.turn():
                runner.time(judge, "map", texts[: 2 * plan.batch])

        def turn(runner: Runner, _: int) -> dict[str, float]:
            return {"embeddings": len(texts) / runner.time(judge, "map", texts)}

        return take_turns(runners, plan.rounds or 3, turn)


def open_loop(plan: Plan) -> Figures:
    def turn(runner: Runner, number: int) -> dict[str, float]:
        # Capacity is taken anew in each turn, since the machine's speed drifts by more than 5%.
        capacity = _rate(runner, "saturate", counts[runner.name])
        measured = {"capacity": capacity}
        for load in LOADS:
            offsets = poisson.offsets(capacity * load / 100, plan.turn_s, seed=100 * number + load)
            latencies = runner.time(echoed, "pace", _texts(len(offsets)), offsets)
            measured[f"rate at {load}"] = len(offsets) / plan.turn_s
            for percent in (50, 99):
                measured[f"p{percent} at {load}"] = 1000 * percentile(latencies, percent)
        return measured

    job = Job("accelerator", for_latency=True)
    with field(plan, job, ["jitney", "gateway", "bare", *PEERS]) as runners:
        counts = {runner.name: _fill(runner, "saturate", 0.75 * plan.turn_s) for runner in runners}
        return take_turns(runners, plan.rounds or 3, turn)


WORKLOADS = {
    "noop": noop,
    "idle": idle,
    "simulated": simulated,
    "embeddings": embeddings,
    "open-loop": open_loop,
    "engines": engines.embeddings,
    "generation": engines.generation,
}


def _throughput(measure: str, runners: list[Runner], rounds: int, seconds: float) -> Figures:
    counts = {runner.name: _fill(runner, "map", seconds) for runner in runners}
    return take_turns(
        runners, rounds, lambda runner, _: {measure: _rate(runner, "map", counts[runner.name])}
    )


def _fill(runner: Runner, way: str, seconds: float) -> int:
    """How many tasks, in whole batches, take about that long. Finding out is the warm-up."""
    count = 64
    with runner.turn():
        while count / (rate := _rate(runner, way, count)) < seconds / 5:
            count *= 3
    return 64 * max(1, round(rate * seconds / 64))


def _rate(runner: Runner, way: str, count: int) -> float:
    return count / runner.time(echoed, way, _texts(count))


def _texts(count: int) -> list[str]:
    """Texts of 32 bytes. None repeats, so that a stale output cannot pass for a new one."""
    return [f"task {number:027}" for number in itertools.islice(_serial, count)]
