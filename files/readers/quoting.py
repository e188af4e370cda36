"""Splits the lines of a table into cells, with or without CSV's quoting.

With commas, semicolons or bars, a cell that begins with a quote is quoted. With tabs there are two
customs: spreadsheets and pandas quote as in CSV, and many datasets have quotes as ordinary text.
There the file itself must show which it follows. A file that can be read both ways is an error.
"""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from itertools import chain, tee
from typing import NamedTuple

from ..rows import BadFile, BadRow, Line

Record = tuple[int, list[str] | BadRow]
"""The line on which a row of a table starts, and its cells or its error."""

NO_DELIMITER = "\ud800"
"""Never occurs in text. It reads a table of one column, whose cells may hold unquoted commas."""
KEY = re.compile(r' *[^\s"]*\d[^\s"]* *')
"""A cell such as an id, a number or a date, which a piece of a sentence seldom looks like."""

_MAX_CELL_CHARACTERS = 16 * 2**20
_MIN_LINES_AHEAD, _MAX_LINES_AHEAD, _MAX_CHARACTERS_AHEAD = 100, 10_000, 16 * 2**20
_FIX = "give --quoting csv if quotes enclose cells, or --quoting none if they are ordinary text"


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
    return _quoted_records(lines, dialect)


def checked_records(
    lines: Iterator[Line], dialect: Dialect, header_line: int, width: int, is_tsv: bool
) -> Iterator[Record]:
    """The records of a table of `width` columns, from its header on, if no --quoting is given."""
    if is_tsv:
        return _tsv_records(lines, dialect, header_line, width)
    return _quoted_records(lines, dialect, _StrayQuotes(dialect, width).check)


def _quoted_records(
    lines: Iterable[Line],
    dialect: Dialect,
    check: Callable[[list[Line], list[str]], None] | None = None,
    taken: list[Line] | None = None,
) -> Iterator[Record]:
    """After a broken quote, reading starts again on the next line, so that no later row is lost.

    `check` is shown each record of several lines. `taken` holds the lines of the latest record.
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
                if check and len(taken) > 1:
                    check(taken, cells)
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


class _StrayQuotes:
    """Notices a quote that was meant as text, and would make one cell of the rows after it."""

    def __init__(self, dialect: Dialect, width: int) -> None:
        self._dialect, self._width = dialect, width
        self._has_long_cells = False
        """Whether the file has had a cell of several lines that was beyond doubt."""

    def check(self, lines: list[Line], cells: list[str]) -> None:
        if not self.may_be_rows(lines):
            self._has_long_cells = True
        elif _fits(cells, self._width):
            raise _rows_or_cell(lines)
        else:
            raise csv.Error

    def may_be_rows(self, lines: list[Line]) -> bool:
        """Whether each line of a record looks like a row of its own."""
        rows = []
        for _, text in lines:
            if '""' in text or (self._dialect.delimiter not in text and text.strip()):
                return False
            if text.strip():
                rows.append(self._dialect.split(text))
        if any(row[1].startswith(" ") for row in rows[1:]):  # That is a comma in a sentence.
            return False
        # The first cell of the first line, and the last of the last, can lie outside the quotes.
        if keys := [at for at in (0, -1) if KEY.fullmatch(rows[at][at])]:
            return any(all(KEY.fullmatch(row[at]) for row in rows) for at in keys)
        return not self._has_long_cells and all(_fits(row, self._width) for row in rows)


def _tsv_records(
    lines: Iterator[Line], dialect: Dialect, header_line: int, width: int
) -> Iterator[Record]:
    """Both customs read a file alike until a cell begins with a quote. Then one is chosen."""
    signs = _Signs(dialect, header_line, width)
    for line in lines:
        cells = dialect.split(line[1])
        if '"' in line[1] and any(cell.startswith('"') for cell in cells):
            break
        signs.note_unquoted(line[1])
        yield line[0], cells
    else:
        return
    rest, ahead = tee(chain([line], lines))
    quoting = signs.choose(ahead)
    del ahead  # Or it would hold on to every later line.
    if quoting is Quoting.CSV:
        check = None if signs.quoted_at else _StrayQuotes(dialect, width).check
        for number, found in _quoted_records(rest, dialect, check):
            if isinstance(found, BadRow):
                raise _both_customs(signs.quoted_at or line[0], number)
            yield number, found
        return
    for number, text in rest:
        cells = dialect.split(text)
        if len(cells) != width and not _fits(cells, width) and any(map(_is_half_quoted, cells)):
            raise _both_customs(number, signs.unquoted_at or line[0])
        yield number, cells


class _Signs:
    """What the lines of a file with tabs show of its quoting."""

    def __init__(self, dialect: Dialect, header_line: int, width: int) -> None:
        self.quoted_at = self.unquoted_at = 0
        """The first line that makes sense only with quoting, and the first only without."""
        self._dialect, self._header_line, self._width = dialect, header_line, width
        self._has_bare_quote = False
        """A program that quotes cells would have quoted one that has a quote inside."""
        self._quotes_commas_alone = True
        """Excel also quotes each cell that has a comma, though tabs do not call for that."""
        self._quoted_cells = 0
        self._in_doubt: list[Line] = []
        """The lines of the first record that makes sense both ways."""

    def note_unquoted(self, text: str) -> None:
        self._has_bare_quote |= '"' in text
        self._quotes_commas_alone &= "," not in text

    def choose(self, lines: Iterator[Line]) -> Quoting:
        """Look at the lines from the first cell that begins with a quote. Raises BadFile."""
        taken: list[Line] = []
        count = characters = 0
        for _, cells in _quoted_records(lines, self._dialect, taken=taken):
            self._note(taken, cells)
            count, characters = count + 1, characters + sum(len(text) for _, text in taken)
            enough = _MIN_LINES_AHEAD if self.quoted_at or self.unquoted_at else _MAX_LINES_AHEAD
            if count >= enough or characters >= _MAX_CHARACTERS_AHEAD:
                break
        if self.quoted_at and self.unquoted_at:
            raise _both_customs(self.quoted_at, self.unquoted_at)
        if self.quoted_at:
            return Quoting.CSV
        if self.unquoted_at or self._has_bare_quote:
            return Quoting.NONE
        if self._quotes_commas_alone and self._quoted_cells > 1:
            return Quoting.CSV
        if len(self._in_doubt) > 1:
            raise _rows_or_cell(self._in_doubt)
        raise BadFile(f"line {self._in_doubt[0][0]} has a cell between quotes; {_FIX}")

    def _note(self, lines: list[Line], cells: list[str] | BadRow) -> None:
        number, first = lines[0]
        at_tabs = self._dialect._replace(delimiter="\t")  # Also for a table of one column.
        if isinstance(cells, BadRow):
            self.unquoted_at = self.unquoted_at or number
            return
        if not any(cell.startswith('"') for cell in self._dialect.split(first)):
            self.note_unquoted(first)
            return
        rows = [at_tabs.split(text) for _, text in lines if text.strip()]
        fitting = sum(_fits(row, self._width) for row in rows)
        if number == self._header_line or any('""' in text for _, text in lines):
            self.quoted_at = self.quoted_at or number
        elif fitting == len(rows) and not _fits(cells, self._width):
            self.unquoted_at = self.unquoted_at or number
        elif len(lines) == 1 and len(rows[0]) == len(cells):
            self._in_doubt = self._in_doubt or [*lines]
            for written in rows[0]:
                is_quoted = written.startswith('"')
                self._has_bare_quote |= '"' in written and not is_quoted
                self._quotes_commas_alone &= is_quoted == ("," in written)
                self._quoted_cells += is_quoted
        elif len(lines) > 1 and (
            fitting == len(rows)
            or fitting > max(2, len(rows) / 2)
            or _StrayQuotes(self._dialect, self._width).may_be_rows(lines)
        ):
            self._in_doubt = self._in_doubt or [*lines]
            self._quotes_commas_alone = False
        else:
            self.quoted_at = self.quoted_at or number


def _fits(cells: list[str], width: int) -> bool:
    """Some programs end each row with a delimiter, but not the header."""
    return len(cells) == width or cells[width:] == [""]


def _is_half_quoted(cell: str) -> bool:
    return cell.count('"') % 2 == 1 and '"' in (cell[0], cell[-1])


def _rows_or_cell(lines: list[Line]) -> BadFile:
    return BadFile(
        f"lines {lines[0][0]} to {lines[-1][0]} may be a row each, or one row with a quoted cell "
        f"that spans them; {_FIX}"
    )


def _both_customs(quoted_at: int, unquoted_at: int) -> BadFile:
    return BadFile(
        f"line {quoted_at} seems to be quoted as in CSV, but line {unquoted_at} is not; {_FIX}"
    )
