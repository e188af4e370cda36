"""A sheet gives the rows that it shows, under the numbers that it shows."""

import datetime
import sys

import pytest
import xlsxwriter

from jitney.files.inputs import InputFile
from jitney.files.rows import BadFile, BadRow

TABLE = [["id", "Text"], [7, 'Café, "東京"\nbus']]


def rows_of(sheets, name="a.xlsx", at=(0, 0), hidden=(), **options):
    with xlsxwriter.Workbook(name, {"default_date_format": "yyyy-mm-dd hh:mm"}) as book:
        for title, rows in sheets.items():
            sheet = book.add_worksheet(title)
            for number, row in enumerate(rows, at[0]):
                for place, cell in enumerate(row, at[1]):
                    if cell == "#N/A":
                        sheet.write_formula(number, place, "=NA()", None, cell)
                    else:
                        sheet.write(number, place, cell)
            if title in hidden:
                sheet.hide()
    with InputFile(name, **{"column": "text"} | options).rows() as rows:
        return list(rows)


@pytest.mark.parametrize("name", ["a.xlsx", "renamed.csv"])
def test_a_table_is_found_below_a_title_and_beside_empty_columns(name):
    (row,) = rows_of({"a": [["Reviews; May"], [], *TABLE]}, name, at=(2, 1), keep=["id"])
    assert (row.line, row.value, row.keep) == (6, TABLE[1][1], {"id": "7"})


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ("007", "007"),
        (123456789012345, "123456789012345"),
        (0.1 + 0.2, "0.3"),
        (True, "TRUE"),
        (datetime.date(2024, 2, 1), "2024-02-01"),
        (datetime.datetime(2024, 2, 1, 9, 30), "2024-02-01 09:30:00"),
        ('"a";b\t|', '"a";b\t|'),
    ],
)
def test_a_cell_is_text(cell, text):
    assert rows_of({"a": [["text"], [cell]]})[0].value == text


def test_a_cell_with_an_error_is_a_bad_row():
    (row,) = rows_of({"a": [["text"], ["#N/A"]]})
    assert (type(row.value), "#N/A" in str(row.value)) == (BadRow, True)


def test_the_only_visible_sheet_with_the_column_is_read():
    sheets = {"Notes": [["Read me"]], "Old": [["text"], ["old"]], "Data": TABLE, "Empty": []}
    assert rows_of(sheets, hidden=["Old"])[0].value == TABLE[1][1]


def test_two_sheets_with_the_column_need_a_choice():
    sheets = {"May": TABLE, "June": [["text"], ["later"]]}
    with pytest.raises(BadFile, match=r"\['May', 'June'\]; say which with --sheet"):
        rows_of(sheets)
    assert rows_of(sheets, sheet="june")[0].value == "later"


def test_an_unknown_sheet_is_told_the_others():
    with pytest.raises(BadFile, match=r"no sheet 'July' among \['May'\]"):
        rows_of({"May": TABLE}, sheet="July")


def test_without_its_reader_a_spreadsheet_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "jitney.files.readers.tables.spreadsheets", raising=False)
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(BadFile, match=r"\[excel\] extra"):
        rows_of({"a": TABLE})
