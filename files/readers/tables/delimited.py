"""Reads chosen columns of a CSV file.

The header and the delimiter are found by looking for the first column's name in the first lines.
A row with more cells than the header is never used, since a stray delimiter has shifted them.
"""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from ...rows import BadFile, BadRow, Line, Row, new_row
from ..columns import Columns, is_same_name, refuse_joined_names
from ..text import checked_text
from .quoting import csv_records, tsv_records
from .records import NO_DELIMITER, Dialect, Quoting, Record, records
from .short_rows import ShortRows

_DELIMITERS = ",;\t|"
HEAD_LINES = 100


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


def table_rows(
    lines: Iterator[Line],
    columns: Columns,
    header_line: int | None,
    quoting: Quoting | None,
    is_named_tsv: bool,
) -> Iterator[Row]:
    """The table's rows. Raises BadFile at once if the header is missing or in doubt."""
    if header_line:
        lines = (line for line in lines if line[0] >= header_line)
    head = list(islice(lines, HEAD_LINES))
    header = _find_header(head, next(iter(columns.inputs), None), header_line, quoting)
    body = [line for line in head if line[0] >= header.line]
    dialect = Dialect(
        header.delimiter if len(header.names) > 1 else NO_DELIMITER,
        # Spaces after a delimiter belong to the cell, unless the header has them too.
        spaced=any(name.startswith(" ") for name in header.names[1:]),
    )
    _, names = next(records(body, dialect, quoting or Quoting.CSV))
    assert isinstance(names, list)
    if quoting is Quoting.NONE:
        names = [name.strip('"') for name in names]
    inputs, kept = columns.locate(names, f"the header on line {header.line}")
    lines, width = chain(body, lines), len(names)
    if quoting:
        found = records(lines, dialect, quoting)
    elif dialect.delimiter == "\t" or (width == 1 and is_named_tsv):
        found = tsv_records(lines, dialect, header.line, width)
    else:
        found = csv_records(lines, dialect, width)
    first = []
    for record in found:
        first.append(record)
        if record[0] >= head[-1][0]:
            break
    sample = [cells for _, cells in first[1:] if isinstance(cells, list) and any(cells)]
    # Some programs end each row with a delimiter, but not the header.
    padded = len(sample) > 1 and all(cells[width:] == [""] for cells in sample)
    layout = _Layout(names, inputs, kept, width + padded)
    return _rows(chain(first[1:], found), layout, columns, sample)


def _rows(
    found: Iterator[Record], layout: _Layout, columns: Columns, sample: list[list[str]]
) -> Iterator[Row]:
    names, chosen = layout.names, layout.inputs + layout.kept
    width, widest = len(names), layout.widest
    narrowest = max(at for at, name in enumerate(names) if name.strip() or at in chosen) + 1
    full = [cells for cells in sample if narrowest <= len(cells) <= widest and cells != names]
    short_rows = ShortRows(narrowest, layout.inputs, full)
    only = layout.inputs[0] if len(chosen) == 1 else None
    following = None
    while record := following or next(found, None):
        (line, cells), following = record, None
        if isinstance(cells, BadRow):
            short_rows.is_after_piece = True
            yield Row(line, cells)
        elif only is not None and len(cells) == width and _is_plain(cells[only]) and cells != names:
            short_rows.is_after_piece = False
            # What the branches below would come to, but sooner.
            yield new_row((line, cells[only], None, False, None))
        elif _is_blank(cells) or (cells == names and narrowest > 1):
            continue  # Joined files repeat their header.
        elif len(cells) < narrowest:
            following = next((one for one in found if not _is_blank(one[1])), None)
            fault = short_rows.fault(cells, following[1] if following else None)
            cells = cells + [""] * (width - len(cells))
            row = Row(line, fault) if fault else _row(line, cells, layout, columns)
            yield row._replace(is_short=True)
        else:
            short_rows.is_after_piece = False
            if len(cells) > width and (len(cells) > widest or cells[width]):
                counts = f"it has {len(cells)} cells, the header {width}"
                yield Row(line, BadRow(f"{counts}; quote a cell that holds the delimiter"))
            else:
                yield _row(line, cells, layout, columns)


def _is_plain(cell: str) -> bool:
    return checked_text(cell) is cell and bool(cell.strip())


def _is_blank(cells: list[str] | BadRow) -> bool:
    return isinstance(cells, list) and not "".join(cells).strip()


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


def _find_header(
    head: list[Line], column: str | None, header_line: int | None, quoting: Quoting | None
) -> _Header:
    # Each line is read alone, so that a stray quote in a title cannot hide the header.
    candidates = [
        _Header(number, delimiter, cells)
        for at, (number, _) in enumerate(head[: 1 if header_line else None])
        for delimiter in _DELIMITERS
        for _, cells in islice(records(head[at:], Dialect(delimiter), quoting or Quoting.CSV), 1)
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
        where = f"line {header_line}" if header_line else f"the first {HEAD_LINES} lines"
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
    # A mistyped name may be some row's cell, and the rows above that would pass for a title.
    above = [
        one
        for one in candidates
        if one.delimiter == first.delimiter
        and first.line - 3 <= one.line < first.line
        and one.name_count == first.name_count > 1
    ]
    if len(above) == 3:
        raise BadFile(
            f"{column!r} is first found on line {first.line}, below what look like rows of the "
            f"same table; check the column's name, or give --header-line {first.line}"
        )
    return first


def _normalized(header: _Header) -> list[str]:
    return [name.strip(' "').casefold() for name in header.names]
