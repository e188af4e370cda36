"""A run that version 0.2.0 left unfinished still resumes. These bytes are what it wrote."""

import csv
import gzip
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from jitney.files.inputs import InputFile, Quoting
from jitney.files.outputs import check_output, open_output
from jitney.files.rows import BadFile

TABLE = "id,text\n1,Café\n2,\n\n3,bus\n4,stop\n"
ORIGIN = "the queue q with embed m, options 8b3a3531"
RESUME_FILE = b'{"job":"the queue q with embed m, options 8b3a3531","rows":3,"checksum":611868557}'
UNFINISHED = {
    "out.jsonl": b'{"line":2,"output":[2.0,4.0]}\n'
    b'{"line":3,"error":"its cell in the column \'text\' is empty","code":"bad_row"}\n'
    b'{"line":5,"output":[5.0,3.0]}\n',
    "out.npy": b"\x93NUMPY\x01\x00v\x00"
    + b"{'descr': '<f4', 'fortran_order': False, 'shape': (3, 2), }".ljust(117)
    + b"\n\x00\x00\x00@\x00\x00\x80@\x00\x00\xc0\x7f\x00\x00\xc0\x7f\x00\x00\xa0@\x00\x00@@",
}


def resume(name, table=TABLE):
    path, resume_file = Path(name), Path(f"{name}.resume")
    path.write_bytes(UNFINISHED[name])
    resume_file.write_bytes(RESUME_FILE)
    Path("in.csv").write_text(table, encoding="utf-8")
    with InputFile("in.csv", column="text").rows() as rows, open_output(path, ORIGIN, rows) as out:
        for row in rows:
            out.add(row, np.float32([row.line, len(row.value)]))
        out.save(finished=True)
    assert (out.rows, out.failed, resume_file.exists()) == (4, 1, False)
    return path


def test_json_lines_go_on_from_the_next_row():
    added = b'{"line":6,"output":[6.0,4.0]}\n'
    assert resume("out.jsonl").read_bytes() == UNFINISHED["out.jsonl"] + added


def test_vectors_go_on_from_the_next_row():
    expected = np.float32([[2, 4], [np.nan, np.nan], [5, 3], [6, 4]])
    np.testing.assert_array_equal(np.load(resume("out.npy")), expected, strict=True)


@pytest.mark.parametrize("name", UNFINISHED)
def test_the_stored_checksum_still_catches_an_edited_input(name):
    with pytest.raises(BadFile, match="not what the output was made from"):
        resume(name, TABLE.replace("bus", "van"))


def leave(name, partial=""):
    """What a killed run left, which wrote JSON Lines under any name but .parquet and .npy."""
    Path("in.csv").write_text(TABLE, encoding="utf-8")
    Path(name + partial).write_bytes(UNFINISHED["out.jsonl"] + b'{"line":6,"outp')
    Path(f"{name}.resume").write_bytes(RESUME_FILE)


def finish(name, file="in.csv", origin=ORIGIN, **options):
    """Resume as the command does, and return the inputs that were left."""
    with InputFile(file, column="text", **options).rows() as rows:
        check_output(Path(name), file, resume=True, overwrite=False)
        with open_output(Path(name), origin, rows) as out:
            left = list(rows)
            for row in left:
                out.add(row, row.value)
            out.save(finished=True)
    return [row.value for row in left]


@pytest.mark.parametrize(("name", "partial"), [("out.csv", ""), ("out.csv.gz", ".partial")])
def test_json_lines_under_the_name_of_a_table_end_as_that_table(name, partial):
    leave(name, partial)
    assert finish(name) == ["stop"]
    with (gzip.open if partial else open)(name, "rt") as file:
        outputs = [row["output"] for row in csv.DictReader(file)]
    assert outputs == ["[2.0,4.0]", "", "[5.0,3.0]", "stop"]
    assert sorted(map(str, Path().iterdir())) == ["in.csv", name]


def test_json_lines_under_the_name_of_an_array_end_as_that_array():
    leave("out.json")
    finish("out.json")
    assert [one["line"] for one in json.loads(Path("out.json").read_text())] == [2, 3, 5, 6]


def test_json_lines_under_another_name_stay_there_if_the_input_has_changed():
    leave("out.csv")
    Path("in.csv").write_text(TABLE.replace("bus", "van"), encoding="utf-8")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(BadFile, match="not what the output was made from"):
        finish("out.csv")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("name", "partial"), [("my out.xlsx", ""), ("out.xlsx.gz", ".partial"), ("out.parquet", "")]
)
def test_json_lines_under_the_name_of_another_format_resume_as_the_message_says(name, partial):
    leave(name, partial)
    with pytest.raises(BadFile) as refusal:
        finish(name)
    command, renamed = re.search(r"`(.*)`.*`--output '?(.*?)'?`", str(refusal.value)).groups()
    subprocess.run(command, shell=True, check=True)
    assert finish(renamed) == ["stop"]
    assert sorted(map(str, Path().iterdir())) == ["in.csv", renamed]


READ_OTHERWISE = {
    "in.csv": (
        "id,text,note\n1,a,x\n2,b\n3,c,x\n4,d,x\n",
        '{"line":2,"output":"A"}\n'
        '{"line":3,"error":"it has 2 cells, the header 3","code":"bad_row"}\n'
        '{"line":4,"output":"C"}\n',
        '{"job":"q","rows":3,"checksum":834247796}',
    ),
    "in.tsv": (
        'id\ttext\n1\t"a\n2\tb"\n3\tc\n4\tc\n5\td\n',
        '{"line":2,"output":"A\\n2\\tB"}\n{"line":4,"output":"C"}\n{"line":5,"output":"C"}\n',
        '{"job":"q","rows":3,"checksum":2395111235}',
    ),
    "in.jsonl": (
        '{"text":"x","text":"a"}\n{"text":"b"}\n{"text":"c"}\n{"text":"d"}\n',
        '{"line":1,"output":"A"}\n{"line":2,"output":"B"}\n{"line":3,"output":"C"}\n',
        '{"job":"q","rows":3,"checksum":1168716971}',
    ),
}


def leave_for(file):
    for name, text in zip((file, "out", "out.resume"), READ_OTHERWISE[file], strict=True):
        Path(name).write_text(text)


def test_it_resumes_twice_after_a_short_row_that_was_a_bad_row():
    leave_for("in.csv")
    with InputFile("in.csv", column="text").rows() as rows, open_output(Path("out"), "q", rows):
        pass  # The second time is from the resume file as this version saves it.
    assert finish("out", origin="q") == ["d"]


def test_it_resumes_after_rows_that_were_joined_with_the_option_that_the_message_names():
    leave_for("in.tsv")
    with pytest.raises(BadFile, match="--quoting csv"):
        finish("out", "in.tsv", "q")
    assert finish("out", "in.tsv", "q", quoting=Quoting.CSV) == ["d"]


def test_it_resumes_after_another_misread_row_as_the_message_says():
    leave_for("in.jsonl")
    with pytest.raises(BadFile, match=r"delete out\.resume"):
        finish("out", "in.jsonl", "q")
    Path("out.resume").unlink()
    assert finish("out", "in.jsonl", "q") == ["d"]
