"""Reads chosen columns of a CSV file.

The header and the delimiter are found by looking for the first column's name in the first lines.
A row is used only if it has as many cells as the header, since a stray delimiter shifts them.
"""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from ..rows import BadFile, BadRow, Line, Row
from .columns import Columns, is_same_name, refuse_joined_names
from .text import checked_text

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\ud800"
"""Never occurs in text. It reads a table of one column, whose cells may hold unquoted commas."""
_HEAD_LINES = 100
_MOST_CELL_CHARACTERS = 16 * 2**20


class _Header(NamedTuple):
    """A candidate for the header: one line, split into column names at one delimiter."""

    line: int
    delimiter: str
    names: list[str]

    @property
    def name_count(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


class _Layout(NamedTuple):
    """A table's column names, the indexes of the chosen ones, and the most cells in a row."""

    names: list[str]
    inputs: list[int]
    kept: list[int]
    widest: int


def table_rows(lines: Iterator[Line], columns: Columns, header_line: int | None) -> Iterator[Row]:
    """The table's rows. Raises BadFile at once if the header is missing or in doubt."""
    csv.field_size_limit(_MOST_CELL_CHARACTERS)
    lines = (line for line in lines if line[0] >= (header_line or 0))
    head = list(islice(lines, _HEAD_LINES))
    header = _find_header(head, next(iter(columns.inputs), None), header_line)
    body = [line for line in head if line[0] >= header.line]
    delimiter = header.delimiter if len(header.names) > 1 else _NO_DELIMITER
    # Spaces after a delimiter belong to the cell, unless the header has them too.
    spaced = any(name.startswith(" ") for name in header.names[1:])
    (_, names), *sample = _records(body, delimiter, spaced)
    assert isinstance(names, list)
    inputs, kept = columns.locate(names, f"the header on line {header.line}")
    # Some programs end each row with a delimiter, but not the header.
    full = [cells for _, cells in sample if isinstance(cells, list) and any(cells)]
    padded = len(full) > 1 and all(cells[len(names) :] == [""] for cells in full)
    records = islice(_records(chain(body, lines), delimiter, spaced), 1, None)
    layout = _Layout(names, inputs, kept, len(names) + padded)
    return _rows(records, layout, columns)


def _rows(
    records: Iterable[tuple[int, list[str] | BadRow]], layout: _Layout, columns: Columns
) -> Iterator[Row]:
    names, chosen = layout.names, layout.inputs + layout.kept
    narrowest = max(at for at, name in enumerate(names) if name.strip() or at in chosen) + 1
    for line, cells in records:
        if isinstance(cells, BadRow):
            yield Row(line, cells)
        elif not "".join(cells).strip() or (cells == names and narrowest > 1):
            continue  # Joined files repeat their header.
        elif not narrowest <= len(cells) <= layout.widest or "".join(cells[len(names) :]):
            fix = "; quote a cell that holds the delimiter" if len(cells) > len(names) else ""
            yield Row(line, BadRow(f"it has {len(cells)} cells, the header {len(names)}{fix}"))
        else:
            yield _row(line, cells, layout, columns)


def _row(line: int, cells: list[str], layout: _Layout, columns: Columns) -> Row:
    inputs, kept = [cells[at] for at in layout.inputs], [cells[at] for at in layout.kept]
    if isinstance(fault := checked_text("".join(kept)), BadRow):
        return Row(line, fault)
    keep, text = columns.kept_of(kept), checked_text("".join(inputs))
    if isinstance(text, BadRow):
        return Row(line, text, keep)
    if not text.strip():  # As in a row of totals or units.
        name = layout.names[layout.inputs[0]]
        return Row(line, BadRow(f"its cell in the column {name!r} is empty"), keep)
    return Row(line, columns.input_of(inputs), keep)


def _find_header(head: list[Line], column: str | None, header_line: int | None) -> _Header:
    # Each line is read alone, so that a stray quote in a title cannot hide the header.
    candidates = [
        _Header(number, delimiter, cells)
        for at, (number, _) in enumerate(head[: 1 if header_line else None])
        for delimiter in _DELIMITERS
        for _, cells in islice(_records(head[at:], delimiter, False), 1)
        if isinstance(cells, list)
    ]
    matches = [
        candidate
        for candidate in candidates
        if column and any(is_same_name(name.strip(' "'), column) for name in candidate.names)
    ]
    if column and all(len(match.names) == 1 for match in matches):
        # Split at another delimiter, the header id,text is one column of that name.
        for candidate in candidates:
            if not matches or candidate.line == matches[0].line:
                refuse_joined_names(candidate.names, column)
    if not column or not matches:
        likely = max(
            candidates[: 10 * len(_DELIMITERS)], key=lambda one: one.name_count, default=None
        )
        seen = f"; line {likely.line} has {likely.names[:20]!r:.400}" if likely else ""
        if not column:
            raise BadFile(f"name the column to read with --column{seen}")
        where = f"line {header_line}" if header_line else f"the first {_HEAD_LINES} lines"
        raise BadFile(f"no header in {where} has a column named {column!r}{seen}")
    first = max((one for one in matches if one.line == matches[0].line), key=lambda o: len(o.names))
    # A title may name the column too, and may have a comma in it.
    near = [number for number, text in head if number > first.line and text.strip()][:3]
    alternatives = (
        one
        for one in matches
        if one.name_count > first.name_count == 1
        or (one.line in near and one.name_count > 1 and _normalized(one) != _normalized(first))
    )
    if other := next(alternatives, None):
        raise BadFile(
            f"the header may be line {first.line} or line {other.line}, since both name "
            f"{column!r}; say which with --header-line"
        )
    return first


def _normalized(header: _Header) -> list[str]:
    return [name.strip(' "').casefold() for name in header.names]


def _records(
    lines: Iterable[Line], delimiter: str, spaced: bool
) -> Iterator[tuple[int, list[str] | BadRow]]:
    """Yield each CSV record's first line, and its cells or its error.

    After a broken quote, reading starts again on the next line, so that no later row is lost.
    """
    source = iter(lines)
    again: deque[Line] = deque()
    taken: list[Line] = []

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(source, None):
            taken.append(line)
            yield line[1]

    while True:
        try:
            for cells in csv.reader(
                feed(), delimiter=delimiter, skipinitialspace=spaced, strict=True
            ):
                yield taken[0][0], cells
                taken.clear()
            return
        except csv.Error as error:
            reason = "a quote in it is not closed, or not doubled"
            if "field limit" in str(error):
                reason += f", or a cell is over {_MOST_CELL_CHARACTERS} characters"
            yield taken[0][0], BadRow(reason)
            again.extendleft(reversed(taken[1:]))
            taken.clear()
