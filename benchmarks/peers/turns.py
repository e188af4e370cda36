"""Starts the chosen contenders and has them take turns, so that noise hits them alike."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ..figures import Figure, Target
from ..harness import Run
from ..machine import has_bfloat16
from .contenders import CONTENDERS
from .job import Job
from .runner import Runner, running

Rounds = dict[str, list[float]]
"""One measure's value in each round, by contender."""


def chosen(run: Run, names: Sequence[str]) -> list[str]:
    """Those of the contenders that the run asks for, and whose type the CPU has."""
    return [
        name
        for name in names
        if name in (run.contenders or CONTENDERS)
        if CONTENDERS[name].dtype != "bfloat16" or has_bfloat16()
    ]


@contextmanager
def field(
    run: Run, job: Job, names: list[str], peers_batch: int = 0, warm_up: Sequence[Any] = "abc"
) -> Iterator[list[Runner]]:
    """These contenders, once every one has loaded and answered."""
    if any(CONTENDERS[name].peer for name in names) and not run.peers_python.exists():
        raise LookupError(f"there is no {run.peers_python}; make bench-peers installs the peers")
    peers_job = job._replace(batch=peers_batch or job.batch)
    with ExitStack() as stack:
        runners = [
            stack.enter_context(
                running(name, peers_job if CONTENDERS[name].peer else job, run.peers_python)
            )
            for name in dict.fromkeys(names)
        ]
        for runner in runners:
            with runner.turn():
                runner.ask("call", list(warm_up))
        yield runners


def take_turns(
    runners: list[Runner], rounds: int, turn: Callable[[Runner, int], dict[str, float]]
) -> dict[str, Rounds]:
    """A turn gives a value for each of some measures. They are returned by measure."""
    measured: dict[str, Rounds] = defaultdict(dict)
    for number, runner in itertools.product(range(rounds), runners):
        with runner.turn():
            for measure, value in turn(runner, number).items():
                measured[measure].setdefault(runner.name, []).append(value)
    return measured


def of_each(what: str, rounds: Rounds, unit: str) -> Iterator[Figure]:
    for name, values in rounds.items():
        yield Figure(what, values, unit, who=CONTENDERS[name].label)


def best_against(
    what: str, rounds: Rounds, unit: str, ours: Sequence[str], rivals: Sequence[str], least: float
) -> Iterator[Figure]:
    """The best of ours against the best of the rivals, if one of each ran."""
    sides = [[name for name in side if name in rounds] for side in (ours, rivals)]
    if all(sides):
        own, rival = (max(side, key=lambda one: statistics.median(rounds[one])) for side in sides)
        note = f"{CONTENDERS[own].label} against {CONTENDERS[rival].label}"
        yield Figure(what, rounds[own], unit, rounds[rival], Target(least), note=note)
