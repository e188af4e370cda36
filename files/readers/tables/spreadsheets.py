"""Reads one sheet of a workbook as it would read that sheet saved as CSV."""

import io
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time
from typing import Any, BinaryIO

from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from ...places import explaining
from ...rows import BadFile, BadRow, Line, Row
from ..columns import Columns, find_name
from .delimited import HEAD_LINES, table_rows
from .records import Quoting


def sheet_rows(
    file: BinaryIO, columns: Columns, sheet: str | None, header_line: int | None
) -> Iterator[Row]:
    """The rows, under the numbers that a spreadsheet shows. The whole sheet is held in memory."""
    with explaining("cannot read the input as a spreadsheet"):
        book = CalamineWorkbook.from_filelike(io.BytesIO(file.read()))
        chosen = book.get_sheet_by_name(
            _choose_sheet(book, sheet, columns), load_merged_cells=False
        )
        cells: Any = chosen.to_python(skip_empty_area=False, preserve_errors=True)
    if not cells:
        return iter(())
    lines = (_as_csv(number, row) for number, row in enumerate(cells, 1))
    rows = table_rows(lines, columns, header_line, Quoting.CSV, is_named_tsv=False)
    return (_unless_error(row, cells[row.line - 1]) for row in rows)


def _choose_sheet(book: CalamineWorkbook, wanted: str | None, columns: Columns) -> str:
    """The sheet that is named, or else the only visible one that has the column."""
    if wanted is not None:
        if len(found := find_name(book.sheet_names, wanted)) != 1:
            raise BadFile(f"the workbook has no sheet {wanted!r} among {book.sheet_names!r:.400}")
        return book.sheet_names[found[0]]
    names = [
        sheet.name
        for sheet in book.sheets_metadata
        if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
    ]
    if len(names) == 1:
        return names[0]
    sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in names)
    heads = {sheet.name: sheet.to_python(nrows=HEAD_LINES) for sheet in sheets}
    filled = [name for name in names if heads[name]]
    fitting = [
        name
        for name in filled
        for column in columns.inputs[:1]
        if any(find_name([*map(_as_text, row)], column) for row in heads[name])
    ]
    if len(choices := fitting or filled or names[:1]) != 1:
        raise BadFile(f"the table may be in any of {choices!r:.400}; say which with --sheet")
    return choices[0]


def _as_csv(number: int, cells: Sequence[object]) -> Line:
    texts = (_as_text(cell).replace('"', '""') for cell in cells)
    return number, '"' + '","'.join(texts) + '"\n'


def _as_text(cell: object) -> str:
    """A cell's value, whatever its format. A spreadsheet keeps 15 digits of a number."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.0f}" if cell.is_integer() and abs(cell) <= 2**53 else f"{cell:.15g}"
    if isinstance(cell, datetime):
        return cell.isoformat(" ")
    if isinstance(cell, date | time):
        return cell.isoformat()
    return cell.value if isinstance(cell, CellError) else str(cell)


def _unless_error(row: Row, cells: Sequence[object]) -> Row:
    inputs = row.value.values() if isinstance(row.value, dict) else [row.value]
    for cell in cells:
        if isinstance(cell, CellError) and cell.value in inputs:
            return row._replace(value=BadRow(f"its cell holds the error {cell.value}"))
    return row
