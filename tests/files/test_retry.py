"""After a retry of its failed rows, an output is what a run without those failures would be."""

from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from jitney import ModelVersionChanged, TaskFailed
from jitney.files.outputs import open_output
from jitney.files.retry import check_retry, open_for_retry
from jitney.files.rows import BadFile, BadRow, Row
from support.versions import exclusive

WITH_RECORDS = ["o.jsonl", "o.json", "o.csv", "o.tsv.gz", "o.parquet", "o.jsonl.gz"]
EVERY_FORMAT = [*WITH_RECORDS, "o.npy"]
VECTORS = [np.array([n, 0.1], np.float32) for n in range(5)]
OUTPUTS = {
    "vectors": VECTORS,
    "texts": ["=1+1", 'a "b",\tc\r\nd\u2028', "", "'007", "[1]"],
    "numbers": [2**62 + 1, 3, -1, 0, 7],
    "floats": [0.1, 1e-9, 1e22, 3.0, -0.5],
    "objects": [{"v": vector, "tags": ["a", None], "on": True} for vector in VECTORS],
    "matrices": [np.full((2, 2), n, np.float16) for n in range(5)],
    "mixed": ["a", None, {"b": 1}, 1.5, [True]],
    "bytes": [bytes([n, 255]) for n in range(5)],
    "times": [datetime(2020, 1, n, tzinfo=UTC) for n in range(1, 6)],
}
V1, V2 = exclusive("v1"), exclusive("v2")


def rows_for(name, file=None):
    keeps = not name.endswith(".npy")
    return [
        Row(2 * n + 1, n, {"id": f"-{n}x", "line": n, "file": "f"} if keeps else None, file=file)
        for n in range(5)
    ]


def add(output, rows, outputs, failing, fields):
    for row in rows:
        failure = TaskFailed('="wrong"\nagain') if row.value in failing else None
        output.add(row, failure or outputs[row.value], fields)


def run(name, rows, outputs=VECTORS, failing=(), fields=V1, finished=True):
    with open_output(Path(name), "q", None) as output:
        add(output, rows, outputs, failing, fields)
        output.save(finished)


def retry(name, rows, outputs=VECTORS, failing=(), fields=V1):
    """Returns the values of the rows that ran, and how many failures are left."""
    check_retry(name, resume=False, overwrite=False)
    with open_for_retry(name, iter(rows), None) as output:
        ran = list(output.failed_rows)
        add(output, ran, outputs, failing, fields)
    return [row.value for row in ran], output.failed


def content(name):
    return pq.read_table(name) if name.endswith(".parquet") else Path(name).read_bytes()


@pytest.mark.parametrize("file", [None, "=a.csv"])
@pytest.mark.parametrize(
    ("name", "kind"),
    [*((name, kind) for name in WITH_RECORDS for kind in OUTPUTS), ("o.npy", "matrices")],
)
def test_the_other_records_stay_exactly_as_they_were(name, kind, file):
    rows, outputs = rows_for(name, file), OUTPUTS[kind]
    run(name, rows, outputs, failing=[0, 3])
    assert retry(name, rows, outputs, failing=[3]) == ([0, 3], 1)
    assert retry(name, rows, outputs) == ([3], 0)
    run(f"whole-{name}", rows, outputs)
    assert content(name) == content(f"whole-{name}")
    assert retry(name, rows, outputs) == ([], 0)
    assert not [*Path().glob("*.partial*"), *Path().glob("*.resume")]


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_rows_that_could_not_be_read_run_once_the_input_is_mended(name):
    rows, bad = rows_for(name), BadRow("it has too many cells")
    run(name, [Row(row.line, bad) for row in rows], failing=[bad])
    assert retry(name, rows) == ([0, 1, 2, 3, 4], 0)
    run(f"whole-{name}", rows)
    assert content(name) == content(f"whole-{name}")


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_a_retry_that_is_interrupted_keeps_its_records_and_the_other_errors(name):
    rows = rows_for(name)
    run(name, rows, failing=[1, 2, 4])
    with pytest.raises(KeyboardInterrupt), open_for_retry(name, iter(rows), None) as output:  # noqa: PT012
        add(output, [next(output.failed_rows)], VECTORS, (), V1)
        raise KeyboardInterrupt
    run(f"same-{name}", rows, failing=[2, 4])
    assert content(name) == content(f"same-{name}")


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_it_takes_only_the_version_that_the_output_has(name):
    rows = rows_for(name)
    run(name, rows, failing=[4])
    before = content(name)
    with pytest.raises(ModelVersionChanged, match="from v1 to v2"):
        retry(name, rows, fields=V2)
    assert content(name) == before


@pytest.mark.parametrize("name", WITH_RECORDS)
@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows[:-1],
        lambda rows: [*rows, Row(99, 0)],
        lambda rows: [*rows[:-1], rows[-1]._replace(line=99)],
        lambda rows: [row._replace(keep={"other": 1}) for row in rows],
        lambda rows: [row._replace(keep=None) for row in rows],
    ],
)
def test_another_input_is_refused_before_any_row_runs(name, change):
    run(name, rows_for(name), failing=[0])
    with pytest.raises(BadFile, match=r"not what the output was made from|no record for line 99"):
        open_for_retry(name, iter(change(rows_for(name))), None).__enter__()


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_an_output_that_is_missing_unfinished_or_foreign_is_refused(name):
    with pytest.raises(BadFile, match="needs the output of an earlier run"):
        retry(name, rows_for(name))
    Path(name).write_text("line,output\n1,something else\n")
    with pytest.raises(BadFile, match="not a finished output"):
        retry(name, rows_for(name))
    run(name, rows_for(name), finished=False)
    with pytest.raises(BadFile, match="--resume first"):
        retry(name, rows_for(name))


@pytest.mark.parametrize(("failing", "left"), [(0, None), (1, 1)])
def test_an_output_of_another_shape_costs_no_earlier_one(failing, left):
    rows = rows_for("o.npy")
    run("o.npy", rows, failing=[failing])
    before = content("o.npy")
    if left:
        assert retry("o.npy", rows, [[1.0]] * 5) == ([failing], left)
    else:
        with pytest.raises(BadFile, match="unlike an earlier one"):
            retry("o.npy", rows, [[1.0]] * 5)
    assert content("o.npy") == before
