"""Figures, each with one value for every round, and the targets that they are held to."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from .contenders import PEERS

Figures = dict[str, dict[str, list[float]]]
"""By measure, then by contender."""

LOADS = (50, 80, 95)
"""The open loop's rates, in percent of a contender's own capacity."""

_INT8_ENGINES = ("onnxruntime-int8", "ctranslate2-int8", "openvino-int8")


class Target(NamedTuple):
    """The least that jitney's figure may be, as a ratio to that of the best of some rivals."""

    what: str
    measure: str
    rivals: tuple[str, ...]
    bound: float
    ours: str = "jitney"

    def against(self, figures: Figures) -> tuple[str, list[float]] | None:
        """The best rival that ran, and jitney's ratio to it in each round."""
        rounds = figures.get(self.measure, {})
        rivals = [name for name in self.rivals if name in rounds]
        types = ("jitney", "jitney-bfloat16", "jitney-int8") if self.ours == "best" else [self.ours]
        ours = [name for name in types if name in rounds]
        if not ours or not rivals:
            return None
        own, rival = (
            max(names, key=lambda name: statistics.median(rounds[name])) for names in (ours, rivals)
        )
        return rival, ratios(rounds[own], rounds[rival])

    def met(self, rounds: Sequence[float]) -> bool:
        return statistics.median(rounds) >= self.bound


AGAINST_MOSEC = Target("no-op, against mosec", "noop", ("mosec",), 2)

TARGETS = (
    Target("no-op, against the bare loop", "noop", ("bare",), 0.6),
    Target("no-op, against Celery", "noop", ("celery",), 25),
    AGAINST_MOSEC,
    Target("embeddings, against encode", "embeddings", ("in-process",), 1.25),
    Target("embeddings, against the best peer", "embeddings", PEERS, 2),
    Target("int8 embeddings, against float32", "engines", ("jitney",), 1.3, "jitney-int8"),
    Target("int8 embeddings, against the best", "engines", _INT8_ENGINES, 1.2, "jitney-int8"),
    Target("int8 embeddings, lowest cosine", "cosine", ("in-process",), 0.99, "jitney-int8"),
    Target("bfloat16 embeddings, against float32", "engines", ("jitney",), 1.4, "jitney-bfloat16"),
    Target("bfloat16, lowest cosine", "cosine", ("in-process",), 0.9999, "jitney-bfloat16"),
    Target("a lone generation", "alone", ("llama.cpp",), 0.9),
    Target("generation, 8 at a time", "together", ("llama.cpp",), 1.5),
    Target("a lone int8 generation, against float32", "alone", ("jitney",), 1.5, "jitney-int8"),
    Target("a lone generation in the best type", "alone", ("llama.cpp-int8",), 0.9, "best"),
    Target("8 at a time in the best type", "together", ("llama.cpp-int8",), 2, "best"),
)


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Round by round, so that a change in the machine's speed cancels out."""
    return [own / other for own, other in zip(ours, theirs, strict=True)]


def percentile(values: Sequence[float], percent: int) -> float:
    """By nearest rank, so that it is a latency that some task had."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def spread(rounds: Sequence[float], form: str) -> str:
    return f"{statistics.median(rounds):{form}} ({min(rounds):{form}} to {max(rounds):{form}})"
