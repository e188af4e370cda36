"""An output holds the format that its name promises, and no value is changed on its way there."""

import csv
import gzip
import io
import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jitney.files.outputs import check_output, open_output
from jitney.files.rows import BadFile, BadRow, Row
from jitney.files.writers import parquet

PARTS = [
    {"start": 0, "end": 5, "vector": np.float32([0.1, -2])},
    {"start": 5, "end": 9, "vector": np.float32([3, 4])},
]
PLAIN_PARTS = [part | {"vector": part["vector"].tolist()} for part in PARTS]


def write(name, outcomes, keep=None):
    with open_output(Path(name), "q", None) as output:
        reasons = [output.add(Row(at, "", keep), one) for at, one in enumerate(outcomes, 1)]
        output.save(finished=True)
    return reasons


def text_of(name):
    data = Path(name).read_bytes()
    return (gzip.decompress(data) if name.endswith(".gz") else data).decode()


def table_of(name):
    text = io.StringIO(text_of(name), newline="")
    return list(csv.reader(text, delimiter="\t" if ".tsv" in name else ","))


@pytest.mark.parametrize("name", ["o.csv", "O.CSV", "o.csv.gz", "o.tsv", "o.tsv.gz"])
def test_a_table_has_a_row_for_each_record(name):
    write(name, ['é,\t"b"\r\nc', {"a": [1]}, True, None, 2**63 + 1, BadRow("no")], {"id": "007"})
    assert table_of(name) == [
        ["line", "id", "output", "error", "code"],
        ["1", "007", 'é,\t"b"\r\nc', "", ""],
        ["2", "007", '{"a":[1]}', "", ""],
        ["3", "007", "true", "", ""],
        ["4", "007", "", "", ""],
        ["5", "007", "9223372036854775809", "", ""],
        ["6", "007", "", "no", "bad_row"],
    ]


@pytest.mark.parametrize(
    "formula", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", "\rx", " \n=1", "\uff1d1", "-1+cmd|x"]
)
def test_no_cell_of_a_table_is_a_formula(formula):
    write("o.csv", [formula, BadRow(formula)], {formula: formula})
    inert = f"'{formula}"
    assert table_of("o.csv") == [
        ["line", inert, "output", "error", "code"],
        ["1", inert, inert, "", ""],
        ["2", inert, "", inert, "bad_row"],
    ]


def test_a_text_is_quoted_so_that_no_other_delimiter_begins_a_formula():
    write("o.csv", ["a;=1+1"])
    assert text_of("o.csv").splitlines()[1] == '1,"a;=1+1","",""'


def test_negative_numbers_stay_numbers():
    write("o.csv", [-5, -1.5e-7], {"a": "-12", "b": "-1,5", "c": -3})
    assert [row[1:5] for row in table_of("o.csv")[1:]] == [
        ["-12", "-1,5", "-3", "-5"],
        ["-12", "-1,5", "-3", "-1.5e-07"],
    ]


def test_a_kept_column_never_shares_a_heading():
    write("o.csv", ["a"], {"Code": 1, "line": 2, "keep.line": 3})
    assert table_of("o.csv")[0][:4] == ["line", "keep.Code", "keep.keep.line", "keep.line"]


def test_kept_columns_are_there_though_the_first_row_is_unreadable():
    with open_output(Path("o.csv"), "q", None) as output:
        output.add(Row(1, ""), BadRow("no"))
        output.add(Row(2, "", {"id": "7"}), "a")
        output.save(finished=True)
    assert [row[1] for row in table_of("o.csv")] == ["id", "", "7"]


@pytest.mark.parametrize("name", ["o.json", "o.json.gz"])
@pytest.mark.parametrize("outputs", [[], ["a"], ["a", "b,\n"]])
def test_json_is_one_array(name, outputs):
    write(name, outputs)
    expected = [{"line": at, "output": one} for at, one in enumerate(outputs, 1)]
    assert json.loads(text_of(name)) == expected


@pytest.mark.parametrize("name", ["o.jsonl", "o.jsonl.gz", "o.gz", "o", "run.2024-02-01"])
def test_json_lines_are_whole_for_any_reader_of_lines(name):
    write(name, [text := "a\u2028b\u2029c\x85d"], {"id": text})
    records = [*map(json.loads, text_of(name).splitlines())]
    assert records == [{"line": 1, "keep": {"id": text}, "output": text}]


@pytest.mark.parametrize("ending", [".xlsx", ".xlsx.gz", ".parquet.gz", ".npy.gz", ".npz", ".zst"])
def test_a_name_that_promises_another_format_is_refused(ending):
    with pytest.raises(BadFile, match=f"does not write {ending} files"):
        check_output(Path(f"o{ending}"), None, resume=False, overwrite=False)


def test_a_pipe_with_the_name_of_a_table_is_refused():
    os.mkfifo("o.csv")
    with pytest.raises(BadFile, match="takes only JSON Lines"):
        check_output(Path("o.csv"), None, resume=False, overwrite=False)


def test_overwrite_without_an_output_is_refused():
    with pytest.raises(BadFile, match="--overwrite applies only"):
        check_output(None, None, resume=False, overwrite=True)


@pytest.mark.parametrize("group_rows", [1, 100])
def test_the_parts_of_a_text_are_structs_with_float32_lists_in_parquet(monkeypatch, group_rows):
    monkeypatch.setattr(parquet, "_GROUP_ROWS", group_rows)
    write("o.parquet", [[], BadRow("no"), PARTS, PARTS[:1]])
    column = pq.read_table("o.parquet")["output"]
    part = {"start": pa.int64(), "end": pa.int64(), "vector": pa.list_(pa.float32())}
    assert column.type == pa.list_(pa.struct(part))
    assert column.to_pylist() == [[], None, PLAIN_PARTS, PLAIN_PARTS[:1]]


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("o.jsonl", lambda name: json.loads(text_of(name))["output"]),
        ("o.json", lambda name: json.loads(text_of(name))[0]["output"]),
        ("o.csv", lambda name: json.loads(table_of(name)[1][1])),
    ],
)
def test_the_parts_of_a_text_are_exact_in_each_format_of_text(name, read):
    write(name, [PARTS])
    assert read(name) == PLAIN_PARTS


def test_the_parts_of_a_text_stop_a_run_that_writes_npy():
    with pytest.raises(BadFile, match=r"\['start', 'end', 'vector'\].*write \.parquet"):
        write("o.npy", [BadRow("no"), PARTS])


@pytest.mark.parametrize(
    "outputs", [[np.float32([1]), [0.1]], [np.float16([1]), [70_000]], [[1], [2**53 + 1]]]
)
def test_npy_rounds_no_number(outputs):
    first, second = write("o.npy", outputs)
    assert first is None
    assert "would round" in second


@pytest.mark.parametrize("group_rows", [1, 100])
@pytest.mark.parametrize(
    ("outputs", "cells"),
    [
        ([1.5, True], ["1.5", "true"]),
        (["a", b"b"], ['"a"', '"Yg=="']),
        ([[{"v": 1.5}], [{"v": True}]], ['[{"v":1.5}]', '[{"v":true}]']),
        (["a", -np.inf], ['"a"', '"-Infinity"']),
    ],
)
def test_parquet_turns_no_value_into_another_type(monkeypatch, group_rows, outputs, cells):
    monkeypatch.setattr(parquet, "_GROUP_ROWS", group_rows)
    write("o.parquet", outputs)
    assert pq.read_table("o.parquet")["output"].to_pylist() == cells


def test_parquet_cuts_no_array_of_complex_numbers():
    write("o.parquet", [np.ones(2000, complex)])
    assert pq.read_table("o.parquet")["output"][0].as_py().count("j") == 2000
