"""Figures, each with one value for every round, and the targets that they are held to."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from .contenders import CONTENDERS

Figures = dict[str, dict[str, list[float]]]
"""By measure, then by contender."""

LOADS = (50, 80, 95)
"""The open loop's rates, in percent of a contender's own capacity."""

_PEERS = tuple(name for name, contender in CONTENDERS.items() if contender.peer)
_DURABLE_PEERS = tuple(name for name in _PEERS if CONTENDERS[name].durable)


class Target(NamedTuple):
    what: str
    measure: str
    rivals: tuple[str, ...]
    relation: str
    bound: float

    def against(self, figures: Figures) -> tuple[str, list[float]] | None:
        """The best rival that ran, and jitney's ratio to it in each round."""
        rounds = figures.get(self.measure, {})
        rivals = [name for name in self.rivals if name in rounds]
        if "jitney" not in rounds or not rivals:
            return None
        best = max if self.relation == "at least" else min
        rival = best(rivals, key=lambda name: statistics.median(rounds[name]))
        return rival, ratios(rounds["jitney"], rounds[rival])

    def met(self, rounds: Sequence[float]) -> bool:
        ratio, bound = statistics.median(rounds), self.bound
        verdicts = {"at least": ratio >= bound, "at most": ratio <= bound, "below": ratio < bound}
        return verdicts[self.relation]


TARGETS = (
    Target("no-op, against the bare loop", "noop", ("bare",), "at least", 0.6),
    Target("no-op, against the fastest peer", "noop", _PEERS, "at least", 3),
    Target("no-op, against Celery", "noop", ("celery",), "at least", 25),
    Target("idle round trip, against the bare loop", "idle", ("bare",), "at most", 2.5),
    Target(
        "idle round trip, against the quickest durable peer", "idle", _DURABLE_PEERS, "below", 1
    ),
    Target("embeddings, against encode", "embeddings", ("in-process",), "at least", 1.25),
    Target("embeddings, against the best peer", "embeddings", _PEERS, "at least", 2),
)


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Round by round, so that a change in the machine's speed cancels out."""
    return [own / other for own, other in zip(ours, theirs, strict=True)]


def percentile(values: Sequence[float], percent: int) -> float:
    """By nearest rank, so that it is a latency that some task had."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def spread(rounds: Sequence[float], form: str) -> str:
    return f"{statistics.median(rounds):{form}} ({min(rounds):{form}} to {max(rounds):{form}})"
