"""Parquet, gzip, JSON arrays and folders as inputs, and the cells that --column and --keep name."""

import datetime
import gzip
import io
import json
import os
import random
import re
import sys
import zipfile
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jitney.files.inputs import Format, InputFile
from jitney.files.readers.columns import Columns
from jitney.files.readers.json_arrays import array_items
from jitney.files.rows import BadFile, BadRow

RECORDS = [{"id": "007", "Text": "The bus"}, {"id": "8", "Text": 'Café, "東京"\r\n'}]
CSV = 'id,Text\r\n007,The bus\r\n8,"Café, ""東京""\r\n"\r\n'
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def parquet(table):
    pq.write_table(table, file := io.BytesIO(), row_group_size=1)
    return file.getvalue()


def workbook():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return file.getvalue()


def zipped(text):
    return gzip.compress(text.encode(), mtime=0)


PARQUET = parquet(pa.Table.from_pylist(RECORDS))
SAME_TABLE = {
    "a.csv": CSV,
    "a.csv.gz": zipped(CSV),
    "joined.jsonl.gz": b"".join(map(zipped, JSON_LINES.splitlines(keepends=True))),
    "unpacked-by-a-browser.jsonl.gz": JSON_LINES,
    "lines.json": JSON_LINES,
    "one-line.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-16"),
    "indented.json.gz": zipped(json.dumps(RECORDS, indent=2)),
    "indented": json.dumps(RECORDS, indent=2),
    "a.parquet": PARQUET,
    "part-0": PARQUET,
}


def rows_of(name, content=None, **options):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    with InputFile(name, **options).rows() as rows:
        return [
            (f"bad: {row.value}" if isinstance(row.value, BadRow) else row.value, row.keep)
            for row in rows
        ]


@pytest.mark.parametrize("name", SAME_TABLE)
def test_every_format_gives_the_same_inputs_and_kept_cells(name):
    expected = [(record["Text"], {"ID": record["id"]}) for record in RECORDS]
    assert rows_of(name, SAME_TABLE[name], column=["text"], keep=["ID"]) == expected
    assert rows_of(name, column=["id", "Text"]) == [(record, None) for record in RECORDS]
    assert InputFile(name, column=["text"]).count_lines() == (4 if ".csv" in name else 2)


@pytest.mark.parametrize("name", SAME_TABLE)
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"column": ["id,text"]}, "names 2 columns; give --column or --keep once for each"),
        ({"column": ["text"], "keep": ["key"]}, r"'key'.*\['id', 'Text'\]"),
    ],
)
def test_a_mistyped_name_stops_the_run(name, options, cause):
    with pytest.raises(BadFile, match=cause):
        rows_of(name, SAME_TABLE[name], **options)


def test_an_indented_array_on_standard_input_gives_its_items(monkeypatch):
    piped = io.BufferedReader(io.BytesIO(b'[\n  "a",\n  {"b": 1}\n]\n'))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped))
    assert rows_of("-") == [("a", None), ({"b": 1}, None)]


def test_text_that_only_begins_with_a_bracket_is_text():
    assert rows_of("log", "[INFO] up\n[1]\n") == [("[INFO] up", None), ("[1]", None)]


def test_an_array_gives_its_items_wherever_its_text_is_cut():
    items = [1234567, -1.5e-7, True, None, 'a"\\é😀' * 9, [], {"k": [1, {"]": ","}]}, float("inf")]
    chance = random.Random(1)
    for _ in range(200):
        text = json.dumps(chance.sample(items, len(items)), indent=chance.choice([None, 1]))
        size = chance.randint(1, 40)
        pieces = (text[at : at + size] for at in range(0, len(text), size))
        assert [row.value for row in array_items(pieces, Columns())] == json.loads(text)


def test_an_array_on_one_long_line_is_not_read_at_once():
    Path("a.json").write_text(json.dumps(["x" * 1000] * 3000) + "junk")
    with InputFile("a.json").rows() as rows:
        assert [next(rows).line for _ in range(3000)] == list(range(1, 3001))
        with pytest.raises(BadFile, match="more follows"):
            next(rows)


def test_a_number_that_python_writes_spoils_no_row():
    assert rows_of("a.jsonl", '{"text": "a", "score": NaN}\n', column="text") == [("a", None)]


def test_a_bad_row_keeps_its_id():
    (row,) = rows_of("a.csv", "id,text\n7,\n", column="text", keep=["id"])
    assert row == ("bad: its cell in the column 'text' is empty", {"id": "7"})


def test_parquet_cells_keep_their_types_or_become_text():
    day = datetime.date(2024, 2, 1)
    table = pa.table(
        {
            "audio": [b"\xff\0", None],
            "id": [2**62 + 1, None],
            "day": [day, day],
            "price": [Decimal("1.50"), Decimal("2.00")],
            "at": pa.array([1, None], pa.timestamp("ns")),
        }
    )
    first, second = rows_of(
        "a.parquet", parquet(table), column="audio", keep=table.column_names[1:]
    )
    at = "1970-01-01 00:00:00.000000001"
    assert first == (b"\xff\0", {"id": 2**62 + 1, "day": "2024-02-01", "price": "1.50", "at": at})
    assert second[0] == "bad: its cell in the column 'audio' is null"


def test_a_folder_gives_its_files_in_order_with_their_names():
    files = {"b.txt": "\ufeffCafé\r\n", "a/z.txt": "deep", "c": "", ".DS_Store": "x", "\udce9": "y"}
    Path("in/a").mkdir(parents=True)
    for name, text in files.items():
        Path("in", name).write_bytes(text.encode())
    os.mkfifo("in/pipe")
    assert rows_of("in") == [
        (b"deep", {"name": "a/z.txt"}),
        ("\ufeffCafé\r\n".encode(), {"name": "b.txt"}),
        ("bad: the file is empty", {"name": "c"}),
        ("bad: it is not a plain file, or a link to one", {"name": "pipe"}),
        (b"y", {"name": "\\xe9"}),
    ]
    assert rows_of("in", format=Format.TEXT)[1] == ("Café\r\n", {"name": "b.txt"})
    with pytest.raises(BadFile, match="is a folder"):
        rows_of("in", column="text")


DOCUMENT = {"data": [{"text": "a"}, {"text": "b"}]}
UNUSABLE = {
    "a.xlsx": (workbook(), "the input is a spreadsheet; save it as CSV"),
    "a.xls": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(99), "save it as CSV"),
    "renamed.csv": (workbook(), "save it as CSV"),
    "a.csv.zst": (b"\x28\xb5\x2f\xfd\x04", "not with gzip; unpack it"),
    "cut.csv.gz": (zipped(CSV)[:-12], "cannot read the input"),
    "cut.parquet": (PARQUET[:-9], "cannot read the input as Parquet"),
    "cut.json": (json.dumps(RECORDS, indent=1)[:-9], "item 2 of the JSON array is broken"),
    "comma.json": ('[{"text": "a"},]', "item 2 of the JSON array is broken"),
    "document.json": (json.dumps(DOCUMENT), "`jq .data FILE"),
    "indented.json": (json.dumps(DOCUMENT, indent=2), "`jq .data FILE"),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_a_file_that_cannot_be_used_stops_the_run_with_the_fix(name):
    content, cause = UNUSABLE[name]
    with pytest.raises(BadFile, match=re.escape(cause)):
        rows_of(name, content, column="text")


def test_a_whole_document_is_not_taken_for_one_input():
    with pytest.raises(BadFile, match="one JSON document"):
        rows_of("d.json", json.dumps(DOCUMENT))


def test_parquet_without_pyarrow_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "jitney.files.readers.parquet", raising=False)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(BadFile, match=re.escape("[parquet] extra")):
        rows_of("a.parquet", PARQUET, column="text")


def test_a_gzipped_file_in_a_folder_of_text_gives_its_text_or_fails_alone(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress("é".encode()))
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(b"cut off")[:-9])
    with InputFile(str(tmp_path), Format.TEXT).rows() as rows:
        whole, cut = (row.value for row in rows)
    assert whole == "é"
    assert "cannot be read" in str(cut)
