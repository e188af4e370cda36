"""Inputs and outputs at URLs, on a real S3 server and a real HTTP server."""

import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs

from jitney.files.inputs import InputFile
from jitney.files.outputs import check_output, open_output
from jitney.files.rows import BadFile, Row
from support.programs import needs
from support.s3 import listens, s3_server
from support.servers import free_port
from support.waiting import until

pytestmark = needs("rclone")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    with s3_server(folder) as variables:
        yield folder, variables


@pytest.fixture
def bucket(server, monkeypatch, tmp_path):
    """The folder that s3://data is kept in."""
    folder, variables = server
    for name, value in (variables | {"XDG_STATE_HOME": str(tmp_path / "state")}).items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    (folder / "data").mkdir()
    yield folder / "data"
    shutil.rmtree(folder / "data")


def rows_of(location, **options):
    with InputFile(location, **options).rows() as rows:
        return list(rows)


@pytest.mark.parametrize(
    ("location", "within"),
    [("s3://data/t", ""), ("s3://data/t/", ""), ("s3://data/*/p-?.parquet", "s3://data/t/")],
)
def test_a_prefix_or_a_glob_is_one_table(bucket, location, within):
    (bucket / "t").mkdir()
    (bucket / "t/_SUCCESS").touch()
    for text in "ba":
        pq.write_table(pa.table({"text": [text]}), bucket / f"t/p-{text}.parquet")
    assert [(row.file, row.value) for row in rows_of(location, column="text")] == [
        (f"{within}p-{text}.parquet", text) for text in "ab"
    ]


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/a", "Hudi"),
        ("metadata/1.metadata.json", "Iceberg"),
    ],
)
def test_a_glob_within_a_remote_table_with_stale_rows_is_refused(bucket, log, kind):
    for name in (log, "data/p-0.parquet", "data/p-1.parquet"):
        (bucket / "t" / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"text": ["a"]}), bucket / "t" / name)
    with pytest.raises(BadFile, match=f"in the {kind} format"):
        rows_of("s3://data/t/data/*.parquet", column="text")


def test_a_compressed_file_is_read_over_many_requests(bucket):
    lines = [np.random.default_rng(at).bytes(500).hex() for at in range(9000)]
    (bucket / "a.txt.gz").write_bytes(gzip.compress("\n".join(lines).encode(), 1))
    assert [row.value for row in rows_of("s3://data/a.txt.gz")] == lines


def test_whole_files_come_in_order(bucket):
    names = [f"{at:02}.jpg" for at in range(20)]
    for name in names:
        (bucket / name).write_text(name)
    assert [(row.keep["name"], row.value) for row in rows_of("s3://data")] == [
        (name, name.encode()) for name in names
    ]


def test_a_missing_object_is_named(bucket):
    with pytest.raises(BadFile, match=r"cannot read s3://data/a\.csv: No such file"):
        rows_of("s3://data/a.csv")


def test_a_wrong_key_is_not_taken_for_a_missing_object(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(BadFile, match=r"cannot reach s3://data/a\.csv: Forbidden"):
        rows_of("s3://data/a.csv")


def test_a_missing_back_end_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(BadFile, match="gs:// needs gcsfs; run `pip install gcsfs`"):
        rows_of("gs://data/a.csv")


def test_an_unknown_protocol_is_named():
    with pytest.raises(BadFile, match="no back end is known for s4://"):
        rows_of("s4://data/a.csv")


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    port = free_port()
    command = ["rclone", "serve", "http", tmp_path, f"--addr=127.0.0.1:{port}", "-q", "--config="]
    with subprocess.Popen([*command, "--dir-cache-time=0s"]) as server:
        until(lambda: listens(port))
        yield f"127.0.0.1:{port}"
        server.kill()


def test_a_signed_link_is_read_by_its_name_and_its_secrets_reach_no_record(site):
    Path("a.jsonl").write_text('"a"')
    Path("b.jsonl").write_text('"b"')
    links = [f"http://me:hunter2@{site}/{name}.jsonl?signature=hunter2" for name in "ab"]
    assert [(row.file, row.value) for row in rows_of(links)] == [
        (f"http://{site}/{name}.jsonl", name) for name in "ab"
    ]


def test_a_links_secrets_reach_no_message(site):
    with pytest.raises(BadFile) as refusal:
        rows_of(f"http://me:hunter2@{site}/missing.csv?signature=hunter2")
    assert str(refusal.value) == f"cannot read http://{site}/missing.csv: No such file or directory"


def run(url, count=3, *, resume=False, overwrite=False, stop_after=None):
    """Returns the lines that this run added."""
    rows, added = (Row(line, "input") for line in range(1, count + 1)), []
    check_output(url, None, resume, overwrite)
    with open_output(url, "q", rows if resume else None) as output:
        for row in rows:
            if output.rows == stop_after:
                output.save()
                raise KeyboardInterrupt
            output.add(row, [row.line])
            added.append(row.line)
        output.save(finished=True)
    return added


READ = {
    "o.jsonl": lambda path: [json.loads(line)["output"] for line in path.read_text().splitlines()],
    "o.parquet": lambda path: pq.read_table(path)["output"].to_pylist(),
    "o.npy": lambda path: np.load(path).tolist(),
}


@pytest.mark.parametrize("name", READ)
def test_a_remote_output_is_absent_until_it_is_whole(bucket, name):
    with pytest.raises(KeyboardInterrupt):
        run(f"s3://data/{name}", stop_after=2)
    assert list(bucket.iterdir()) == []
    assert run(f"s3://data/{name}", resume=True) == [3]
    assert READ[name](bucket / name) == [[1], [2], [3]]
    assert list(Path("state/jitney").iterdir()) == []


def test_rows_are_added_to_a_finished_remote_output(bucket):
    run("s3://data/o.jsonl", 2)
    assert run("s3://data/o.jsonl", resume=True) == [3]
    assert READ["o.jsonl"](bucket / "o.jsonl") == [[1], [2], [3]]


@pytest.mark.parametrize(("resume", "cause"), [(False, "exists"), (True, "not from jitney map")])
def test_a_remote_file_of_another_origin_is_left_alone(bucket, resume, cause):
    (bucket / "notes").write_text("my notes")
    with pytest.raises(BadFile, match=cause):
        run("s3://data/notes", resume=resume)
    assert (bucket / "notes").read_text() == "my notes"
    assert list(Path().glob("state/*/*")) == []


def test_an_upload_that_fails_loses_no_row(bucket):
    with pytest.raises(BadFile, match="--resume uploads it"):  # noqa: PT012, SIM117
        with open_output("s3://data/o.parquet", "q", None) as output:
            output.add(Row(1, "input"), [1])
            output.save(finished=True)
            bucket.rmdir()
    bucket.mkdir(exist_ok=True)
    assert run("s3://data/o.parquet", 1, resume=True) == []
    assert READ["o.parquet"](bucket / "o.parquet") == [[1]]


def test_an_output_that_cannot_be_written_is_refused_at_the_start(site):
    with pytest.raises(BadFile, match="cannot write"):
        check_output(f"http://{site}/o.jsonl", None, resume=False, overwrite=False)


def test_a_remote_output_may_not_lie_in_its_input(bucket):
    with pytest.raises(BadFile, match="in its folder"):
        check_output("s3://data/t/o.parquet", "s3://data/t/", resume=False, overwrite=False)
