"""An output file holds one model version, over all the runs that write it."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from jitney import ModelVersionChanged
from jitney.files.outputs import open_output
from jitney.files.rows import BadRow, Row
from support.versions import exclusive

V1, V2, FAILED = exclusive("v1"), exclusive("v2"), None
ADDED_TO = ["o.jsonl", "o.npy"]
EVERY_FORMAT = [*ADDED_TO, "o.json", "o.csv", "o.parquet", "o.jsonl.gz"]


def run(name, results, *, resume=True, finished=False, keep=None):
    """Write a row for each result's fields, but for the rows that the output has already."""
    rows = (Row(line, "text", keep) for line in range(1, len(results) + 1))
    with open_output(Path(name), "q", rows if resume else None) as output:
        try:
            for row in rows:
                fields = results[row.line - 1]
                output.add(row, BadRow("no") if fields is FAILED else [1.0], fields or {})
        finally:
            output.save(finished)
    return output


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_a_resumed_run_takes_only_the_version_that_the_output_has(name):
    run(name, [V1, FAILED])
    with pytest.raises(ModelVersionChanged, match="from v1 to v2"):
        run(name, [V1, FAILED, V2])
    assert run(name, [V1, FAILED, V1], finished=True).failed == 1


@pytest.mark.parametrize("name", ADDED_TO)
def test_rows_of_another_version_are_not_added_to_a_finished_output(name):
    run(name, [V1], finished=True)
    before = Path(name).read_bytes()
    with pytest.raises(ModelVersionChanged):
        run(name, [V1, V2])
    assert Path(name).read_bytes() == before


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_a_resumed_chain_keeps_to_the_versions_of_its_earlier_stages(name):
    run(name, [exclusive("v1", "1=a")])
    with pytest.raises(ModelVersionChanged, match="from a to b at an earlier stage"):
        run(name, [V1, exclusive("v1", "1=b")])


@pytest.mark.parametrize("name", ADDED_TO)
def test_an_overwritten_output_takes_the_new_version(name):
    run(name, [V1], finished=True)
    run(name, [V2], resume=False)
    assert run(name, [V2, V2]).rows == 2


def test_the_version_of_a_deleted_output_does_not_bind_a_new_one():
    run("o.npy", [V1], finished=True)
    Path("o.npy").unlink()
    run("o.npy", [V2], finished=True)
    assert np.load("o.npy").shape == (1, 1)


@pytest.mark.parametrize("name", ADDED_TO)
def test_versions_mix_where_their_queue_allows_it(name):
    old, new = {"model_version": "v1"}, {"model_version": "v2"}
    run(name, [old])
    run(name, [old, new], finished=True)
    assert list(Path().iterdir()) == [Path(name)]


@pytest.mark.parametrize("name", [name for name in EVERY_FORMAT if name != "o.npy"])
def test_records_that_say_all_need_no_file_beside_them(name):
    run(name, [V1], finished=True)
    assert list(Path().iterdir()) == [Path(name)]


READERS = {
    "o.jsonl": lambda path: map(json.loads, path.read_text().splitlines()),
    "o.json": lambda path: json.loads(path.read_text()),
    "o.csv": lambda path: csv.DictReader(path.read_text().splitlines()),
    "o.parquet": lambda path: pq.read_table(path).to_pylist(),
}


@pytest.mark.parametrize("name", READERS)
def test_records_have_the_version(name):
    run(name, [FAILED, V1], finished=True)
    assert [one.get("model_version") or None for one in READERS[name](Path(name))] == [None, "v1"]
    assert run(name, [FAILED, V1], finished=True).failed == 1


@pytest.mark.parametrize("name", READERS)
def test_records_of_a_model_with_no_version_have_no_such_field(name):
    run(name, [{}], finished=True, keep={"model_version": "mine"})
    (record,) = READERS[name](Path(name))
    assert "model_version" not in record


def test_a_version_cannot_run_as_a_formula():
    run("o.csv", [exclusive("=A1")], finished=True)
    assert [one["model_version"] for one in READERS["o.csv"](Path("o.csv"))] == ["'=A1"]
