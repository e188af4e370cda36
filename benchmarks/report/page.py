"""Puts a run's figures into the tables of a page, so that none is typed by hand.

The page decides what it shows. A row whose first cell is a figure's name gets that figure under the
headings `jitney`, `baseline` and `ratio`. A row whose first cell is a contender gets its figures
under headings that are a figure's name and unit, such as `embeddings, texts/s`.
"""

import re
import textwrap
from collections.abc import Iterable

from ..figures import Figure
from .results import table_line

_MACHINE = re.compile(r"^The CPU is .*?(?=\n\n)", re.MULTILINE | re.DOTALL)
_NO_FIGURES = "command"
"""The first heading of a table that is to be left alone."""


def fill(page: str, figures: Iterable[Figure], machine: str) -> tuple[str, list[str]]:
    """The page with the figures in it, and the names of the rows that the run has nothing for."""
    cells, lines, unfilled, any_filled = _cells(figures), [], [], False
    headings: list[str] = []
    for line in page.split("\n"):
        row = [cell.strip() for cell in line.split("|")[1:-1]]
        if not line.startswith("|"):
            headings = []
        elif not headings:
            headings = row
        elif headings[0] != _NO_FIGURES and not row[0].startswith("-"):
            places = [(row[0], heading) for heading in headings]
            if cells.keys().isdisjoint(places):
                unfilled.append(row[0])
            else:
                line, any_filled = table_line(map(cells.get, places, row)), True
        lines.append(line)
    page = "\n".join(lines)
    if any_filled:
        page = _MACHINE.sub(lambda _: textwrap.fill(machine, 100, break_on_hyphens=False), page)
    return page, unfilled


def _cells(figures: Iterable[Figure]) -> dict[tuple[str, str], str]:
    """Each text that a table may have, by its row and its heading."""
    cells = {}
    for figure in figures:
        if figure.who:
            heading = f"{figure.what}, {figure.unit}" if figure.unit else figure.what
            cells[figure.who, heading] = figure.spread()
        else:
            cells |= {(figure.what, heading): text for heading, text in figure.cells().items()}
    return cells
