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

import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.compression import compr

from jitney.files.inputs import Format, InputFile
from jitney.files.readers.columns import Columns
from jitney.files.readers.json_arrays import array_items
from jitney.files.rows import BadFile, BadRow

RECORDS = [{"id": "007", "Text": "The bus"}, {"id": "8", "Text": 'Café, "東京"\r\n'}]
CSV = 'id,Text\r\n007,The bus\r\n8,"Café, ""東京""\r\n"\r\n'
FRAME = pandas.DataFrame(RECORDS)
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def parquet(table):
    pq.write_table(table, file := io.BytesIO(), row_group_size=1)
    return file.getvalue()


def arrow(new_writer):
    table = pa.Table.from_pylist(RECORDS)
    with new_writer(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    return file.getvalue()


def feather():
    FRAME.astype({"id": "category"}).to_feather(file := io.BytesIO(), compression="zstd")
    return file.getvalue()


def archive(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as opened:
        for name, content in members.items():
            opened.writestr(name, content)
    return file.getvalue()


def packed(compression, text):
    with compr[compression](file := io.BytesIO(), mode="wb") as opened:
        opened.write(text.encode())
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
    "compressed-within.parquet.gz": PARQUET,
    "a.parquet.gz": gzip.compress(PARQUET),
    "an-export.csv.xls": CSV,
    "a.csv.bz2": packed("bz2", CSV),
    "a.CSV.xz": packed("xz", CSV),
    "frames.jsonl.zst": b"".join(packed("zstd", line) for line in JSON_LINES.splitlines(True)),
    "a.csv.zip": archive({"in/": "", "in/a.csv": CSV, "__MACOSX/in/._a.csv": "\0"}),
    "of-parquet.zip": archive({"a.parquet": PARQUET}),
    "file.arrow": arrow(pa.ipc.new_file),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "a.feather": feather(),
    "wrapped.json": json.dumps({"n": 2, "tags": ["a"], "data": RECORDS, "next": {"page": None}}),
    "wrapped-and-indented": json.dumps({"reviews": RECORDS, "errors": []}, indent=1),
    "lists.json": json.dumps(FRAME.to_dict("list"), indent=1),
    **{f"{one}.json": FRAME.to_json(orient=one) for one in ("columns", "index", "split", "table")},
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
    assert InputFile(name, column=["text"]).extent().total == (4 if ".csv" in name.lower() else 2)


@pytest.mark.parametrize("name", SAME_TABLE)
def test_every_format_comes_through_a_pipe(name, monkeypatch):
    content = SAME_TABLE[name]
    reading, writing = os.pipe()
    os.write(writing, content.encode() if isinstance(content, str) else content)
    os.close(writing)
    monkeypatch.setattr(sys, "stdin", open(reading))  # noqa: SIM115
    assert rows_of("-", column="text") == [(record["Text"], None) for record in RECORDS]


@pytest.mark.parametrize("name", SAME_TABLE)
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"column": ["id,text"]}, "names 2 columns; give --column or --keep once for each"),
        ({"column": ["text"], "keep": ["key"]}, r"'key'.*'id', 'Text'\]"),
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


UNUSABLE = {
    "a.xlsx": (
        archive({"xl/workbook.xml": "<workbook/>"}),
        "cannot read the input as a spreadsheet",
    ),
    "a.xls": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(99), "as a spreadsheet"),
    "two.zip": (archive({"a.csv": CSV, "b.csv": CSV}), "holds 2 files"),
    "cut.zip": (archive({"a.csv": CSV})[:-9], "not a zip file"),
    "cut.csv.zst": (packed("zstd", CSV)[:-4], "cannot read the input"),
    "cut.csv.xz": (packed("xz", CSV)[:-9], "cannot read the input"),
    "cut.arrow": (arrow(pa.ipc.new_stream)[:-30], "cannot read the input as Arrow"),
    "a.png": (b"\x89PNG\r\n\x1a\n\0\0", "is a picture"),
    "cut.csv.gz": (zipped(CSV)[:-12], "cannot read the input"),
    "cut.parquet": (PARQUET[:-9], "cannot read the input as Parquet"),
    "cut.json": (json.dumps(RECORDS, indent=1)[:-9], "item 2 of the JSON array is broken"),
    "comma.json": ('[{"text": "a"},]', "item 2 of the JSON array is broken"),
    "two-lists.json": (
        json.dumps({"train": RECORDS, "test": RECORDS}),
        "its rows may be the list under 'train' or the list under 'test'",
    ),
    "other-keys.json": ('{"data": [{"body": "a"}]}', "those under 'data' have ['body']"),
    "one-row-or-two.json": (
        '{"text": ["a", "b"], "id": [1, 2]}',
        "or --format jsonl if it is one row",
    ),
    "titled.json": ('{"text": "a", "data": [{"text": "b"}]}', "or the document itself"),
    "broken-line.json": ('{"data": [{"text": "a"}],}', "the JSON document is broken"),
    "twice.json": ('{"data": [{"text": "a"}],\n"data": []}', "the key 'data' twice"),
    "cut-document.json": ('{\n"data": [{"text": "a"}]', "the JSON document is broken"),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_a_file_that_cannot_be_used_stops_the_run_with_the_fix(name):
    content, cause = UNUSABLE[name]
    with pytest.raises(BadFile, match=re.escape(cause)):
        rows_of(name, content, column="text")


def test_a_wrapped_list_needs_no_column():
    assert rows_of("d.json", '{"version": 1, "data": ["a", "b"]}') == [("a", None), ("b", None)]


@pytest.mark.parametrize("document", [{"messages": RECORDS}, {"text": "a", "tags": ["x", "y"]}])
def test_a_list_in_what_may_be_one_input_is_not_taken_for_the_rows(document):
    with pytest.raises(BadFile, match="one JSON document"):
        rows_of("d.json", json.dumps(document))


def test_a_shard_with_one_row_gives_that_row():
    assert rows_of("a.json", '{"tags": ["x"], "text": "a"}', column="text") == [("a", None)]


def test_pandas_columns_with_a_gap_or_a_remark_are_still_columns():
    content = '{"note": "May", "id": {"0": 7, "1": 8}, "text": {"1": "b"}}'
    whole, gap = rows_of("a.json", content, column="text", keep=["id"])
    assert (whole, gap[0].startswith("bad"), gap[1]) == (("b", {"id": 8}), True, {"id": 7})


def test_pandas_columns_on_one_long_line_are_not_taken_for_one_row():
    frame = pandas.DataFrame({"text": ["x" * 1000] * 2000})
    assert len(rows_of("unnamed", frame.to_json(), column="text")) == 2000


def test_pandas_columns_are_matched_by_their_labels():
    content = '{"text": {"5": "a", "2": "b"}, "id": {"2": 2, "5": 5}}'
    assert rows_of("a.json", content, column="text", keep=["id"]) == [
        ("a", {"id": 5}),
        ("b", {"id": 2}),
    ]


def test_one_odd_item_among_many_spoils_only_itself():
    items = ['{"text": "a},"}'] * 9000
    items[3000], items[6000] = '{"text": "a", "text": "b"}', '{"text": "c", "score": NaN}'
    values = [value for value, _ in rows_of("a.json", f"[{','.join(items)}]", column="text")]
    assert "twice" in values.pop(3000)
    assert values == ["a},"] * 5999 + ["c"] + ["a},"] * 2999


NESTED = [
    {"meta": {"Text": "a", "at": {"n": 1}}, "turns": [{"say": "hi"}], "x.y": 1, "x": {"y": 2}}
]
NESTED_FILES = {
    "a.jsonl": json.dumps(NESTED[0]),
    "a.parquet": parquet(pa.Table.from_pylist(NESTED)),
}


@pytest.mark.parametrize("name", NESTED_FILES)
@pytest.mark.parametrize(
    ("column", "cell"), [("meta.text", "a"), ("meta.at.n", 1), ("turns.0.say", "hi"), ("x.y", 1)]
)
def test_a_dot_reaches_into_a_cell_unless_a_column_has_that_name(name, column, cell):
    rows = rows_of(name, NESTED_FILES[name], column=column, keep=[column])
    assert rows == [(cell, {column: cell})]


@pytest.mark.parametrize("name", NESTED_FILES)
@pytest.mark.parametrize("column", ["meta.txt", "meta.text.more"])
def test_a_mistyped_dotted_name_stops_the_run(name, column):
    with pytest.raises(BadFile, match=column.rpartition(".")[2]):
        rows_of(name, NESTED_FILES[name], column="meta", keep=[column])


def test_a_null_struct_has_null_fields():
    table = pa.table({"meta": [{"text": "a"}, None]})
    assert "is null" in rows_of("a.parquet", parquet(table), column="meta.text")[1][0]


def test_a_media_column_gives_its_bytes_and_opens_no_file_that_a_row_names():
    Path("private").write_text("secret")
    cells = [{"bytes": b"\xff\xd8", "path": "cat.jpg"}, {"bytes": None, "path": "private"}, None]
    stored, named, null = rows_of(
        "a.parquet", parquet(pa.table({"image": cells})), column="image", keep=["image.path"]
    )
    assert stored == (b"\xff\xd8", {"image.path": "cat.jpg"})
    assert named[0].startswith("bad: it has no bytes, only the path 'private'")
    assert "is null" in null[0]


def test_a_list_of_pictures_gives_a_list_of_bytes():
    table = pa.table({"images": [[{"bytes": b"a", "path": None}, {"bytes": b"b", "path": "b"}]]})
    assert rows_of("a.parquet", parquet(table), column="images") == [([b"a", b"b"], None)]


def test_parquet_without_pyarrow_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "jitney.files.readers.arrow", raising=False)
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
