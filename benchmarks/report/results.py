"""What a benchmark found, as Markdown and in a run's file."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from ..figures import Figure


class Result(msgspec.Struct):
    machine: str
    method: str = ""
    figures: list[Figure] = []
    seconds: float = 0
    failure: str = ""
    """Why it did not run to its end, if it did not."""


def read(file: Path) -> dict[str, Result]:
    return msgspec.json.decode(file.read_bytes(), type=dict[str, Result])


def save(file: Path, name: str, result: Result) -> None:
    """Put the result in the file. Those of other benchmarks stay, so a run may come in parts."""
    results = read(file) if file.exists() else {}
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(msgspec.json.encode(results | {name: result}))


def section(name: str, result: Result) -> str:
    parts = [f"## {name}, in {result.seconds:.0f} s", result.method]
    if result.figures:
        head = ["", "figure", "baseline", "ratio", "target", "note"]
        rows = [head, ["---"] * len(head), *map(_row, result.figures)]
        parts.append("\n".join(map(table_line, rows)))
    if result.failure:
        parts.append(f"FAILED: {result.failure}")
    return "\n\n".join(parts)


def troubles(results: Mapping[str, Result]) -> list[str]:
    """A line for each target that was missed, and for each benchmark that failed."""
    lines = []
    for name, result in results.items():
        for figure in result.figures:
            if figure.missed:
                cells = figure.cells()
                judged = cells["ratio"] or cells["jitney"]
                lines.append(f"- {name} MISSED {figure.target}: {_name(figure)} is {judged}")
        if result.failure:
            lines.append(f"- {name} FAILED: {result.failure.splitlines()[0]}")
    return lines


def table_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _row(figure: Figure) -> list[str]:
    target = f"{figure.target or ''}" + (", MISSED" if figure.missed else "")
    return [_name(figure), *figure.cells().values(), target, figure.note]


def _name(figure: Figure) -> str:
    name = f"{figure.who}: {figure.what}" if figure.who else figure.what
    return name if figure.at is None else f"{name} at {figure.at:,.0f} tasks/s"
