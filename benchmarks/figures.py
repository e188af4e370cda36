"""A measured figure, its target, and how it is written."""

import math
import statistics
from collections.abc import Sequence

import msgspec


class Target(msgspec.Struct, frozen=True):
    """The bounds for a figure's median, or for its median ratio if it has a baseline."""

    least: float | None = None
    most: float | None = None
    always: bool = False
    """Whether the bounds hold for every round, and not only for the median."""

    def admits(self, rounds: Sequence[float]) -> bool:
        least = -math.inf if self.least is None else self.least
        most = math.inf if self.most is None else self.most
        judged = rounds if self.always else [statistics.median(rounds)]
        return all(least <= value <= most for value in judged)

    def __str__(self) -> str:
        bounds = {"at least": self.least, "at most": self.most}
        said = " and ".join(f"{how} {at:,g}" for how, at in bounds.items() if at is not None)
        return said + (", every time" if self.always else "")


class Figure(msgspec.Struct, frozen=True, omit_defaults=True):
    what: str
    """Its name. No other figure has it, unless `who` or `at` differs."""
    values: Sequence[float]
    """One for each round."""
    unit: str = ""
    baseline: Sequence[float] = ()
    """What it is compared with, in the same unit and the same rounds."""
    target: Target | None = None
    who: str = ""
    """The contender, where several have this figure."""
    at: float | None = None
    """The tasks a second at which it was taken, if it is a point of a curve."""
    note: str = ""
    digits: int | None = None
    """The decimal places, where three significant digits are too few."""

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def ratios(self) -> list[float]:
        return ratios(self.values, self.baseline) if self.baseline else []

    @property
    def missed(self) -> bool:
        return bool(self.target and not self.target.admits(self.ratios or self.values))

    def cells(self) -> dict[str, str]:
        """Its texts, by their headings in a table. Only what a target would judge has a range."""
        if not self.baseline:
            return {"jitney": self.spread(self.unit), "baseline": "", "ratio": ""}
        ours, theirs = (
            spread([statistics.median(rounds)], self.digits, self.unit)
            for rounds in (self.values, self.baseline)
        )
        return {"jitney": ours, "baseline": theirs, "ratio": spread(self.ratios, self.digits or 2)}

    def spread(self, unit: str = "") -> str:
        return spread(self.values, self.digits, unit)


def compare_rates(
    what: str,
    count: int,
    unit: str,
    our_seconds: Sequence[float],
    their_seconds: Sequence[float],
    least: float | None = None,
) -> Figure:
    """The rates at which two contenders did `count` things in each round."""
    ours, theirs = ([count / one for one in rounds] for rounds in (our_seconds, their_seconds))
    return Figure(what, ours, unit, theirs, Target(least) if least else None)


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Round by round, so that a change in the machine's speed cancels out."""
    return [own / other for own, other in zip(ours, theirs, strict=True)]


def percentile(values: Sequence[float], percent: int) -> float:
    """By nearest rank, so that it is a latency that some task had."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def spread(rounds: Sequence[float], digits: int | None = None, unit: str = "") -> str:
    """The median, and the range if the rounds differ."""
    median = statistics.median(rounds)
    if digits is None:
        whole = all(value == round(value) for value in rounds)
        digits = 0 if whole or median >= 100 else 1 if median >= 10 else 2
    middle, low, high = (f"{value:,.{digits}f}" for value in (median, min(rounds), max(rounds)))
    return f"{middle} {unit}".strip() + ("" if low == high else f" ({low} to {high})")
