"""Starts the chosen contenders and has them take turns, so that noise hits them alike."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ..harness import ROOT
from ..machine import has_bfloat16
from .contenders import CONTENDERS
from .figures import Figures
from .job import Job
from .runner import Runner, running


class Plan(NamedTuple):
    contenders: Sequence[str]
    peers_python: Path = ROOT / ".tools/peers/bin/python"
    rounds: int | None = None
    turn_s: float = 2
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    device: str = "cpu"
    texts: int = 512
    batch: int = 32
    tolerance: float = 1e-3


@contextmanager
def field(
    plan: Plan, job: Job, names: list[str], peers_batch: int = 0, warm_up: Sequence[Any] = "abc"
) -> Iterator[list[Runner]]:
    """Those of the names that were chosen, once every one has loaded and answered."""
    peers_job = job._replace(batch=peers_batch or job.batch)
    with ExitStack() as stack:
        runners = [
            stack.enter_context(
                running(name, peers_job if CONTENDERS[name].peer else job, plan.peers_python)
            )
            for name in names
            if name in plan.contenders or name == "in-process"
            if CONTENDERS[name].dtype != "bfloat16" or has_bfloat16()
        ]
        for runner in runners:
            with runner.turn():
                runner.ask("call", list(warm_up))
        yield runners


def take_turns(
    runners: list[Runner], rounds: int, turn: Callable[[Runner, int], dict[str, float]]
) -> Figures:
    figures: Figures = {}
    for number, runner in itertools.product(range(rounds), runners):
        with runner.turn():
            for measure, value in turn(runner, number).items():
                figures.setdefault(measure, {}).setdefault(runner.name, []).append(value)
    return figures
