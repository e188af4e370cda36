"""The figures as Markdown. A cell is the median of the rounds, with their range."""

import statistics
from collections.abc import Iterable, Sequence

from .contenders import CONTENDERS
from .figures import LOADS, TARGETS, Figures, spread

COLUMNS = {
    "noop": ("no-op, tasks/s", ",.0f"),
    "idle": ("idle round trip, ms", ".2f"),
    "share": ("simulated accelerator, share of in-process", ".0%"),
    "embeddings": ("embeddings, texts/s", ",.0f"),
}
_ENGINE_COLUMNS = {
    "engines": ("embeddings, texts/s", ",.0f"),
    "cosine": ("lowest cosine to `encode`", ".5f"),
    "alone": ("generation one at a time, tokens/s", ",.0f"),
    "together": ("8 at a time, tokens/s", ",.0f"),
}
TABLES = (COLUMNS, _ENGINE_COLUMNS)


def closed_loop(figures: Figures, headings: dict[str, tuple[str, str]]) -> str:
    columns = [(figures[name], *column) for name, column in headings.items() if name in figures]
    rows = [
        [contender.label]
        + [spread(rounds[name], form) if name in rounds else "" for rounds, _, form in columns]
        for name, contender in CONTENDERS.items()
        if any(name in rounds for rounds, _, _ in columns)
    ]
    return _table(["", *(heading for _, heading, _ in columns)], rows)


def open_loop(figures: Figures) -> str:
    rows = []
    for name, capacities in figures.get("capacity", {}).items():
        lead = [CONTENDERS[name].label, spread(capacities, ",.0f")]
        for load in LOADS:
            rate = statistics.median(figures[f"rate at {load}"][name])
            latencies = (spread(figures[f"{p} at {load}"][name], ",.0f") for p in ("p50", "p99"))
            rows.append([*lead, f"{load}%", f"{rate:,.0f}", *latencies])
            lead = ["", ""]
    return _table(["", "capacity, tasks/s", "load", "sent, tasks/s", "p50, ms", "p99, ms"], rows)


def targets(figures: Figures) -> tuple[str, bool]:
    """The targets whose contenders ran, and whether all of those were met."""
    rows, all_met = [], True
    for target in TARGETS:
        if found := target.against(figures):
            rival, rounds = found
            met = target.met(rounds)
            wanted = f"at least {target.bound:g}" + ("" if met else " MISSED")
            rows.append([target.what, CONTENDERS[rival].label, spread(rounds, ".2f"), wanted])
            all_met &= met
    return _table(["jitney", "baseline", "ratio", "target"], rows), all_met


def _table(headings: Sequence[str], rows: Sequence[Iterable[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, *rows)]
    lines.insert(1, "|---" * len(headings) + "|")
    return "\n".join(lines) if rows else ""
