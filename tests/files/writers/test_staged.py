"""Outputs that cannot be appended to are whole or absent, and resume as others do."""

import csv
import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jitney.files.outputs import check_output, open_output
from jitney.files.rows import BadFile, BadRow, Row
from jitney.files.writers import parquet

NAMES = ["out.parquet", "out.jsonl.gz", "out.json", "out.json.gz", "out.csv", "out.csv.gz"]
OUTCOMES = [BadRow("no"), np.float32([1, 2]), np.float32([3, 4])]
RECORDS = [
    {"line": 1, "keep": {"id": 0}, "error": "no", "code": "bad_row"},
    {"line": 2, "keep": {"id": 1}, "output": [1, 2]},
    {"line": 3, "keep": {"id": 2}, "output": [3, 4]},
]


def run(path, outcomes=OUTCOMES, *, resume=False, stop_after=None):
    rows = (Row(at + 1, "input", {"id": at}) for at in range(len(outcomes)))
    with open_output(path, "q", rows if resume else None) as output:
        for row in rows:
            if output.rows == stop_after:
                return output.save()
            output.add(row, outcomes[output.rows])
        return output.save(finished=True)


def records(path):
    if path.suffix == ".parquet":
        rows = pq.read_table(path).to_pylist()
    else:
        text = (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()).decode()
        if ".csv" in path.name:
            rows = [*map(record_of_cells, csv.DictReader(text.splitlines()))]
        else:
            rows = (
                [*map(json.loads, text.splitlines())] if ".jsonl" in path.name else json.loads(text)
            )
    return [{name: cell for name, cell in row.items() if cell} for row in rows]


def record_of_cells(cells):
    keep, output = {"id": int(cells.pop("id"))}, json.loads(cells["output"] or "null")
    return cells | {"line": int(cells["line"]), "keep": keep, "output": output}


@pytest.mark.parametrize("name", NAMES)
def test_it_resumes_from_every_torn_record(name):
    path, partial = Path(name), Path(f"{name}.partial")
    run(path, stop_after=2)
    written = partial.read_bytes()
    assert not path.exists()
    with pytest.raises(BadFile, match="partial exists"):
        check_output(path, None, resume=False, overwrite=False)
    for size in range(0, len(written) + 1, 3):
        partial.write_bytes(written[:size] + bytes(size % 2 * 9))  # A power cut pads with NULs.
        run(path, resume=True)
        assert records(path) == RECORDS
    assert list(Path().iterdir()) == [path]


@pytest.mark.parametrize("name", NAMES)
def test_a_finished_file_is_checked_but_not_added_to(name):
    run(path := Path(name))
    run(path, resume=True)
    with pytest.raises(BadFile, match="finished before line 4"):
        run(path, [*OUTCOMES, 1], resume=True)
    assert records(path) == RECORDS


@pytest.mark.parametrize("name", NAMES)
def test_a_file_of_another_origin_is_left_alone(name):
    (path := Path(name)).write_text("my notes")
    with pytest.raises(BadFile, match="from jitney map"):
        run(path, resume=True)
    assert (path.read_text(), list(Path().iterdir())) == ("my notes", [path])


@pytest.mark.parametrize(
    ("outputs", "kind"),
    [
        (OUTCOMES[1:], pa.list_(pa.float32())),
        ([np.eye(2, dtype="i1")], pa.list_(pa.list_(pa.int8()))),
        ([None, 1, 2.5], pa.float64()),
        ([b"\xff"], pa.binary()),
        ([{"label": None}, {"label": "a"}], pa.struct({"label": pa.string()})),
        (["a", 1, {"b": 2}], pa.json_()),
        ([{}], pa.json_()),
        ([2**53 + 1, 0.5], pa.json_()),
    ],
)
@pytest.mark.parametrize("group_rows", [1, 100])
def test_the_output_column_has_a_type_that_suits_every_row(monkeypatch, outputs, kind, group_rows):
    monkeypatch.setattr(parquet, "_GROUP_ROWS", group_rows)
    run(Path("out.parquet"), outputs)
    column = pq.read_table("out.parquet")["output"]
    assert column.type == kind
    cells = [json.loads(cell) if kind == pa.json_() else cell for cell in column.to_pylist()]
    assert cells == [one.tolist() if isinstance(one, np.ndarray) else one for one in outputs]


def test_no_rows_make_an_empty_table():
    run(Path("out.parquet"), [])
    assert pq.read_table("out.parquet").column_names == ["line", "output", "error", "code"]


def test_kept_cells_are_not_dropped_and_a_folder_is_not_its_own_output():
    with pytest.raises(BadFile, match="cannot hold what --keep copies"):
        check_output(Path("out.npy"), None, resume=False, overwrite=False, keeps=True)
    with pytest.raises(BadFile, match="in its folder"):
        check_output(Path("out.jsonl"), ".", resume=False, overwrite=False)
