"""Dates, times and decimals in Parquet are read exactly, or make a bad row."""

from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jitney.files.inputs import InputFile
from jitney.files.rows import BadRow

LAST_DAY_US = (datetime(9999, 12, 31) - datetime(1970, 1, 1)).days * 86_400 * 10**6
YEAR_10000_US = LAST_DAY_US + 86_400 * 10**6
US, NS = pa.timestamp("us"), pa.timestamp("ns")
NESTINGS = {
    "alone": (lambda kind: kind, lambda cell: cell),
    "struct": (lambda kind: pa.struct({"at": kind, "n": pa.int64()}), lambda c: {"at": c, "n": 7}),
    "list": (pa.list_, lambda cell: [cell, None]),
    "large list": (pa.large_list, lambda cell: [cell]),
    "fixed list": (lambda kind: pa.list_(kind, 1), lambda cell: [cell]),
    "deep": (lambda kind: pa.list_(pa.struct({"at": kind})), lambda cell: [{"at": cell}]),
    "map": (lambda kind: pa.map_(pa.string(), kind), lambda cell: [("k", cell)]),
}


def rows_of(cells, int96=False, **options):
    table = pa.table({"cell": cells, "id": range(len(cells))})
    pq.write_table(table, "a.parquet", use_deprecated_int96_timestamps=int96, row_group_size=50)
    with InputFile("a.parquet", **({"column": "cell"} | options)).rows() as rows:
        return list(rows)


def values_of(column, int96=False):
    return [row.value for row in rows_of(column, int96)]


@pytest.mark.parametrize(
    ("count", "kind", "text"),
    [
        (LAST_DAY_US, US, "9999-12-31 00:00:00.000000000"),
        (YEAR_10000_US - 1, US, "9999-12-31 23:59:59.999999000"),
        (datetime(1, 1, 1), US, "0001-01-01 00:00:00.000000000"),
        (1, NS, "1970-01-01 00:00:00.000000001"),
        (-1, NS, "1969-12-31 23:59:59.999999999"),
    ],
)
def test_an_int96_timestamp_is_exact(count, kind, text):
    assert values_of(pa.array([count], kind), int96=True) == [text]


def test_int96_timestamps_stay_with_their_rows():
    days = pa.array([LAST_DAY_US - day * 86_400 * 10**6 for day in range(300)], US)
    assert [text[:19] for text in values_of(days, int96=True)] == [*map(str, days.to_pylist())]


@pytest.mark.parametrize("int96", [True, False])
@pytest.mark.parametrize("nesting", [*NESTINGS][1:])
def test_the_last_day_is_that_date_inside_a_cell(nesting, int96):
    kind, cell = NESTINGS[nesting]
    expected = [["k", "9999-12-31T00:00:00"]] if nesting == "map" else cell("9999-12-31T00:00:00")
    assert values_of(pa.array([cell(LAST_DAY_US)], kind(US)), int96) == [expected]


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize(
    ("count", "leaf", "int96"),
    [
        (YEAR_10000_US, US, True),
        (YEAR_10000_US, US, False),
        (2**63 - 1, US, True),
        (2**63 - 1, pa.timestamp("us", "Europe/Paris"), False),
        (-(2**62), US, False),
        (2**31 - 1, pa.date32(), False),
        (10**15, pa.time64("ns"), False),
    ],
)
def test_a_time_out_of_range_spoils_only_its_row(nesting, count, leaf, int96):
    kind, cell = NESTINGS[nesting]
    values = values_of(pa.array([cell(0), cell(count), cell(0)], kind(leaf)), int96)
    assert [isinstance(value, BadRow) for value in values] == [False, True, False]
    assert "outside the years 1 to 9999" in str(values[1])


def test_a_row_whose_kept_date_is_out_of_range_keeps_its_other_cells():
    (row,) = rows_of(pa.array([YEAR_10000_US], US), column="id", keep=["id", "cell"])
    assert (type(row.value), row.keep) == (BadRow, {"id": 0, "cell": None})


@pytest.mark.parametrize(
    ("count", "kind", "text"),
    [
        (1, NS, "1970-01-01T00:00:00.000000001"),
        (500, pa.timestamp("ms", "UTC"), "1970-01-01T00:00:00.500000Z"),
        (1, pa.timestamp("ns", "Europe/Paris"), "1970-01-01T01:00:00.000000001+01:00"),
        (1, pa.time64("ns"), "00:00:00.000000001"),
        (3_661_000, pa.time32("ms"), "01:01:01"),
        (1, pa.duration("ns"), "PT0.000000001S"),
        (-90_000_500, pa.duration("ms"), "-P1DT3600.5S"),
        (0, pa.duration("s"), "P0D"),
        (86_400 * 10**10, pa.duration("s"), "P10000000000D"),
        (-1, pa.date32(), "1969-12-31"),
    ],
)
def test_a_time_inside_a_cell_loses_no_digit(count, kind, text):
    assert values_of(pa.array([[count]], pa.list_(kind))) == [[text]]


def test_a_decimal_loses_no_digit():
    digits = "1234567890" * 4 + "." + "1234567890" * 3
    (row,) = rows_of(pa.array([Decimal(digits)], pa.decimal256(70, 30)), column="id", keep=["cell"])
    assert row.keep == {"cell": digits}


def test_a_text_that_is_not_utf8_spoils_only_its_row():
    broken, other = values_of(pa.array([b"caf\xe9", b"a"]).view(pa.string()))
    assert (type(broken), other) == (BadRow, "a")
