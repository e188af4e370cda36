"""Splits the lines of a table into records of cells, with or without CSV's quoting."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

from ...rows import BadRow, Line

Record = tuple[int, list[str] | BadRow]
"""The line on which a row of a table starts, and its cells or its error."""

NO_DELIMITER = "\ud800"
"""Never occurs in text. It reads a table of one column, whose cells may hold unquoted commas."""

_MAX_CELL_CHARACTERS = 16 * 2**20


class Quoting(StrEnum):
    """What a quote at the start of a cell means."""

    CSV = "csv"
    NONE = "none"


class Dialect(NamedTuple):
    """How a table is written. If it is `spaced`, the spaces after a delimiter are in no cell."""

    delimiter: str
    spaced: bool = False

    def split(self, line: str) -> list[str]:
        """A line's cells, if quotes are ordinary text."""
        cells = line.rstrip("\r\n").split(self.delimiter)
        return [cell.lstrip(" ") for cell in cells] if self.spaced else cells


def records(lines: Iterable[Line], dialect: Dialect, quoting: Quoting) -> Iterator[Record]:
    """The records of a table whose quoting is known."""
    if quoting is Quoting.NONE:
        return ((number, dialect.split(text)) for number, text in lines)
    return quoted_records(lines, dialect)


def quoted_records(
    lines: Iterable[Line], dialect: Dialect, width: int = 0, taken: list[Line] | None = None
) -> Iterator[Record]:
    """After a broken quote, reading starts again on the next line, so that no later row is lost.

    Given the table's `width`, a quote is also broken if it joins lines that are whole rows into
    a record that is not. `taken` is kept filled with the lines of the latest record.
    """
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    source, again, taken = iter(lines), deque[Line](), [] if taken is None else taken

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(source, None):
            taken.append(line)
            yield line[1]

    while True:
        try:
            for cells in csv.reader(
                feed(), delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, strict=True
            ):
                is_misfit = len(taken) > 1 and width and not fits(cells, width)
                if is_misfit and all(fitting_lines(taken, dialect, width)):
                    raise csv.Error
                yield taken[0][0], cells
                taken.clear()
            return
        except csv.Error as error:
            reason = "a quote in it is not closed, or not doubled"
            if "field limit" in str(error):
                reason += f", or a cell is over {_MAX_CELL_CHARACTERS} characters"
            yield taken[0][0], BadRow(reason)
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def fits(cells: list[str], width: int) -> bool:
    """Whether these are a whole row. Some programs end each row with a delimiter."""
    return len(cells) == width or cells[width:] == [""]


def fitting_lines(lines: list[Line], dialect: Dialect, width: int) -> list[bool]:
    """For each line that is not blank, whether it is a whole row if quotes are ordinary text."""
    return [fits(dialect.split(text), width) for _, text in lines if text.strip()]
