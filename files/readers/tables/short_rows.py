"""Decides whether a row of a table that has fewer cells than the header can be read.

Some programs leave out a row's last cells if they are empty. But a row is also short if it lacks an
earlier cell, or if a line break without quotes has cut it in two. Its input would then be another
column's cell, or half a text. Both show in cells that are unlike those of the table's full rows.
"""

import re

from ...rows import BadRow

_KEY = re.compile(r' *[^\s"]*\d[^\s"]* *')
"""A cell such as an id, a number or a date, which a piece of a sentence seldom looks like."""
_WORD = re.compile(r"\s*\S+\s*")
_NUMBER = re.compile(r" *[+-]?[\d.,]+ *")
_MIN_ROWS_OF_WORDS = 5
"""A few cells without a space may be chance."""


class ShortRows:
    """Judges the short rows of one table, by some of its full rows."""

    def __init__(self, width: int, inputs: list[int], full_rows: list[list[str]]) -> None:
        self._width, self._inputs = width, inputs

        def is_always(pattern: re.Pattern[str], at: int) -> bool:
            return bool(full_rows) and all(pattern.fullmatch(cells[at]) for cells in full_rows)

        others = [at for at in range(width) if at not in inputs]
        self._patterns = {at: _KEY for at in others if is_always(_KEY, at)}
        if 0 in others and len(full_rows) >= _MIN_ROWS_OF_WORDS and is_always(_WORD, 0):
            self._patterns.setdefault(0, _WORD)
        self._numbers = [at for at in range(width) if is_always(_NUMBER, at)]
        self.is_after_piece = False
        """Whether the last record was broken off, so that a short one may be the rest of it."""

    def fault(self, cells: list[str], following: list[str] | BadRow | None) -> BadRow | None:
        """Why a short row cannot be read. `following` is the next row that is not blank."""
        start = self._patterns.get(0, _KEY)
        starts_a_row = bool(start.fullmatch(cells[0]))
        is_rest = self.is_after_piece and not starts_a_row
        is_cut = (
            starts_a_row
            and isinstance(following, list)
            and len(following) < self._width
            and not start.fullmatch(following[0])
        )
        self.is_after_piece = is_cut or is_rest
        counts = f"it has {len(cells)} cells, the header {self._width}"
        if len(cells) <= min(self._inputs):
            return BadRow(counts)
        if is_rest or (is_cut and len(cells) - 1 in self._inputs):
            return BadRow(f"{counts}, and may be part of a row; quote a cell with a line break")
        if self._is_shifted(cells):
            return BadRow(f"{counts}, and the missing ones may not be the last; add the delimiters")
        return None

    def _is_shifted(self, cells: list[str]) -> bool:
        for at, pattern in self._patterns.items():
            if at < len(cells) and cells[at].strip() and not pattern.fullmatch(cells[at]):
                return True
        last = len(cells) - 1
        has_stray_number = last not in self._numbers and _NUMBER.fullmatch(cells[last])
        return bool(has_stray_number) and self._width - 1 in self._numbers
