"""Tells from a table's own lines whether its quotes enclose cells, when --quoting does not say.

With tabs there are two customs: spreadsheets and pandas quote as in CSV, and many datasets have
quotes as ordinary text. With any other delimiter quoting is the rule, and the only doubt is whether
a stray quote has made one cell of several rows. A record that makes sense only with quoting shows
that the file has it. A file that can be read both ways is an error.
"""

import re
from collections.abc import Iterator
from itertools import chain, tee

from ...rows import BadFile, BadRow, Line
from .records import Dialect, Record, fits, fitting_lines, quoted_records

_MIN_LINES_AHEAD, _MAX_LINES_AHEAD, _MAX_CHARACTERS_AHEAD = 100, 10_000, 16 * 2**20
_INDENTATION = re.compile(r"[\r\n][ \t]+")
_FIX = "give --quoting csv if quotes enclose cells, or --quoting none if they are ordinary text"


def csv_records(lines: Iterator[Line], dialect: Dialect, width: int) -> Iterator[Record]:
    """The records of a table of `width` columns whose delimiter is not a tab. Raises BadFile."""
    for line in lines:
        cells = dialect.split(line[1])
        if '"' in line[1] and _has_opening_quote(cells):
            rest, ahead = tee(chain([line], lines))
            _refuse_stray_quotes(ahead, dialect, width)
            del ahead  # Or it would hold on to every later line.
            yield from quoted_records(rest, dialect, width)
            return
        yield line[0], cells


def _refuse_stray_quotes(lines: Iterator[Line], dialect: Dialect, width: int) -> None:
    """Raise BadFile if each quoted cell may as well be rows that a stray quote has joined."""
    in_doubt: list[Line] = []
    for taken, cells in _ahead(lines, dialect, width):
        if isinstance(cells, list) and _has_opening_quote(dialect.split(taken[0][1])):
            if not _may_be_csv_rows(taken, cells, dialect, width):
                return
            in_doubt = in_doubt or [*taken]
    if in_doubt:
        raise _both_ways(in_doubt)


def _may_be_csv_rows(lines: list[Line], cells: list[str], dialect: Dialect, width: int) -> bool:
    if len(lines) == 1 or width == 1 or _has_doubled_quote(lines, cells):
        return False
    punctuation = re.compile(re.escape(dialect.delimiter) + r"\s")  # As in a sentence or in code.
    has_id = [text[0].isdigit() for _, text in lines if text.strip()]
    return (
        all(fitting_lines(lines, dialect, width))
        and (all(has_id) or not has_id[0])
        and not any(map(punctuation.search, cells))
    )


def tsv_records(
    lines: Iterator[Line], dialect: Dialect, header_line: int, width: int
) -> Iterator[Record]:
    """The records of a table of `width` columns with tabs between them. Raises BadFile."""
    signs = _TsvSigns(dialect, header_line, width)
    for line in lines:  # Both customs read a file alike until a cell begins with a quote.
        cells = dialect.split(line[1])
        if '"' in line[1] and _has_opening_quote(cells):
            break
        signs.note_unquoted(line[1])
        yield line[0], cells
    else:
        return
    rest, ahead = tee(chain([line], lines))
    is_quoted = signs.is_quoted(ahead)
    del ahead
    if is_quoted:
        for number, found in quoted_records(rest, dialect, width):
            if isinstance(found, BadRow):
                raise _both_customs(signs.quoted_at or line[0], number)
            yield number, found
        return
    for number, text in rest:
        cells = dialect.split(text)
        if len(cells) != width and not fits(cells, width) and any(map(_is_half_quoted, cells)):
            raise _both_customs(number, signs.unquoted_at or line[0])
        yield number, cells


class _TsvSigns:
    """What the lines of a file with tabs show of its quoting."""

    def __init__(self, dialect: Dialect, header_line: int, width: int) -> None:
        self.quoted_at = self.unquoted_at = 0
        """The first line that makes sense only with quoting, and the first only without."""
        self._dialect, self._header_line, self._width = dialect, header_line, width
        self._has_bare_quote = False
        """A program that quotes cells would have quoted one that has a quote inside."""
        self._is_like_excel = True
        """Excel quotes each cell that has a comma, though tabs do not call for that."""
        self._in_doubt: list[Line] = []
        """The lines of the first record that makes sense both ways."""

    def note_unquoted(self, text: str) -> None:
        self._has_bare_quote |= '"' in text
        self._is_like_excel &= "," not in text

    def is_quoted(self, lines: Iterator[Line]) -> bool:
        """Look at the lines from the first cell that begins with a quote. Raises BadFile."""
        for count, (taken, cells) in enumerate(_ahead(lines, self._dialect, self._width), 1):
            self._note(taken, cells)
            if count >= _MIN_LINES_AHEAD and (self.quoted_at or self.unquoted_at):
                break
        if self.quoted_at and self.unquoted_at:
            raise _both_customs(self.quoted_at, self.unquoted_at)
        if self.quoted_at or self.unquoted_at or self._has_bare_quote:
            return bool(self.quoted_at)
        if not self._is_like_excel:
            raise _both_ways(self._in_doubt)
        return True

    def _note(self, lines: list[Line], cells: list[str] | BadRow) -> None:
        number, text = lines[0]
        written = self._dialect.split(text)
        if not _has_opening_quote(written):
            self.note_unquoted(text)
        elif isinstance(cells, BadRow) or (
            len(lines) == 1 and fits(written, self._width) and not fits(cells, self._width)
        ):
            self.unquoted_at = self.unquoted_at or number
        elif number == self._header_line or self._needs_quotes(lines, cells):
            self.quoted_at = self.quoted_at or number
        elif len(lines) > 1:
            self._in_doubt, self._is_like_excel = self._in_doubt or [*lines], False
        else:
            self._in_doubt = self._in_doubt or [*lines]
            for cell in written:
                if cell.startswith('"'):
                    self._is_like_excel &= "," in cell
                else:
                    self.note_unquoted(cell)

    def _needs_quotes(self, lines: list[Line], cells: list[str]) -> bool:
        """Whether a cell holds a quote, a tab, or lines that cannot be rows of this table."""
        if _has_doubled_quote(lines, cells):
            return True
        if len(lines) == 1:
            return "\t" in "".join(cells) or '""' in self._dialect.split(lines[0][1])
        if self._width == 1:
            return "\t" in cells[0]
        fitting = fitting_lines(lines, self._dialect, self._width)
        # Joined rows leave tabs in a cell. One that starts a line indents code, or ends an
        # empty first cell if this record has one too.
        held = "|".join(cells)
        has_tabs = "\t" in (_INDENTATION.sub("", held) if cells[0] else held)
        return not has_tabs or sum(fitting) < len(fitting) / 2


def _ahead(
    lines: Iterator[Line], dialect: Dialect, width: int
) -> Iterator[tuple[list[Line], list[str] | BadRow]]:
    """The lines and the cells of as many records as may be held in memory, read as quoted."""
    taken: list[Line] = []
    count = characters = 0
    for _, cells in quoted_records(lines, dialect, width, taken):
        yield taken, cells
        count, characters = count + 1, characters + sum(len(text) for _, text in taken)
        if count >= _MAX_LINES_AHEAD or characters >= _MAX_CHARACTERS_AHEAD:
            return


def _has_opening_quote(written: list[str]) -> bool:
    return any(cell.startswith('"') for cell in written)


def _has_doubled_quote(lines: list[Line], cells: list[str]) -> bool:
    """Whether a quoted cell has one. Two quotes in a bare cell, as in JSON, do not count."""
    text = "".join(text for _, text in lines)
    return any('"' + cell.replace('"', '""') + '"' in text for cell in cells if '"' in cell)


def _is_half_quoted(cell: str) -> bool:
    return cell.count('"') % 2 == 1 and '"' in (cell[0], cell[-1])


def _both_ways(lines: list[Line]) -> BadFile:
    first, last = lines[0][0], lines[-1][0]
    if first == last:
        return BadFile(f"line {first} has a cell between quotes; {_FIX}")
    return BadFile(
        f"lines {first} to {last} may be a row each, or one row with a quoted cell that spans "
        f"them; {_FIX}"
    )


def _both_customs(quoted_at: int, unquoted_at: int) -> BadFile:
    return BadFile(
        f"line {quoted_at} seems to be quoted as in CSV, but line {unquoted_at} is not; {_FIX}"
    )
