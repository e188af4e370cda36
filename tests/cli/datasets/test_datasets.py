"""Shards, templates and schemas through the commands, against real workers."""

import json
import os
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.dataset_hub import dataset_hub
from support.programs import needs
from support.rig import JITNEY, Rig
from support.s3 import s3_server
from support.waiting import until

SCHEMA = {"type": "object", "properties": {"said": {"type": "string"}, "size": {"type": "number"}}}
EXTRACTOR = '''
import json, os, time

def extract(requests):
    """Takes and gives what generate does. A token is a character."""
    return [answer(**request) for request in requests]

def answer(messages, json_schema, require_json, max_tokens=256):
    said = messages[0]["content"]
    while said.endswith("wait") and not os.path.exists("go"):
        open("waiting", "w").close()
        time.sleep(0.01)
    text = json.dumps(dict(zip(json_schema["properties"], (said, len(said)))))
    return {"text": text[:max_tokens], "finish_reason": "length" if text[max_tokens:] else "stop"}
'''


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("datasets"))
    (rig.folder / "extractor.py").write_text(EXTRACTOR)
    (rig.folder / "schema.json").write_text(json.dumps(SCHEMA))
    rig.worker("q=extractor:extract", max_batch_size=8)
    yield rig
    rig.close()


def records(text):
    return [json.loads(line) for line in text.splitlines()]


@needs("rclone")
def test_shards_in_a_bucket_become_a_table_of_fields_though_the_run_is_killed(served, tmp_path):
    texts = [f"row {at}" for at in range(400)]
    texts[200] = "wait"
    table = pa.table({"id": range(400), "meta": [{"text": text} for text in texts]})
    Path("data/reviews").mkdir(parents=True)
    for at in range(8):
        pq.write_table(table.slice(50 * at, 50), f"data/reviews/part-{at}.parquet")
    command = [*JITNEY, "map", "q", "s3://data/reviews/", "--template", "Read: {meta.text}"]
    command += ["--schema", served.folder / "schema.json", "--keep", "id", "--window", "16"]
    command += ["--output", "s3://data/fields.parquet", "--resume"]
    with s3_server(tmp_path) as variables:
        environment = served.environment | variables | {"XDG_STATE_HOME": str(tmp_path / "state")}
        with subprocess.Popen(command, env=environment) as first:
            until((served.folder / "waiting").exists)
            first.kill()
        assert next(Path("state").rglob("*.partial")).stat().st_size
        (served.folder / "go").touch()
        subprocess.run(command, env=environment, check=True)
    written = pq.read_table("data/fields.parquet").flatten()
    assert written.select(["file", "keep.id", "output.said"]).to_pydict() == {
        "file": [f"part-{at // 50}.parquet" for at in range(400)],
        "keep.id": [*range(400)],
        "output.said": [f"Read: {text}" for text in texts],
    }
    assert written["output.size"].type == pa.float64()


@pytest.mark.parametrize("within", [["/data/train-*"], ["", "--include", "train-*"]])
def test_a_split_of_a_dataset_is_read_from_the_hub(served, tmp_path, within):
    Path("data").mkdir()
    Path("README.md").write_text("# Reviews")
    for name in ("train-0", "train-1", "test-0"):
        # A large file is read in ranges, and a small one at once.
        padding = os.urandom(3 * 2**20 if name == "train-1" else 1)
        pq.write_table(pa.table({"text": [name], "padding": [padding]}), f"data/{name}.parquet")
    reading = [f"hf://datasets/me/reviews{within[0]}", *within[1:], "--column", "text"]
    with dataset_hub(tmp_path) as variables:
        done = served.cli("map", "q", *reading, "--schema", "schema.json", **variables)
    assert [one["output"]["said"] for one in records(done.stdout)] == ["train-0", "train-1"], done


def test_a_job_of_shards_under_a_schema_gives_what_map_does(served):
    (served.folder / "a.csv").write_text("id,text\n1,short\n")
    (served.folder / "b.csv").write_text(f"id,text\n2,{'long' * 20}\n")
    reading = ["?.csv", "--template", "{text}", "--schema", "schema.json", "--max-tokens", "50"]
    job = served.cli("job", "submit", "q", *reading).stdout.strip()
    mapped, fetched = served.cli("map", "q", *reading), served.cli("job", "fetch", "q", job)
    assert (fetched.returncode, fetched.stdout) == (mapped.returncode, mapped.stdout)
    whole, cut = records(fetched.stdout)
    assert whole == {"line": 2, "file": "a.csv", "output": {"said": "short", "size": 5}}
    assert (fetched.returncode, cut["code"], "output" in cut) == (3, "cut_off", False)


@pytest.mark.parametrize("command", [["map"], ["job", "submit"]])
def test_an_unknown_column_sends_no_row(served, command):
    done = served.cli(*command, "unserved", "--template", "{titel}", stdin='{"title": "a"}\n' * 2)
    assert (done.returncode, "'titel'" in done.stderr) == (1, True)
    assert served.figures("unserved").waiting == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--schema", "schema.json", "--then", "next"], "takes no --then"),
        (["--output", ""], "an empty name"),
        (["--max-tokens", "5"], "under --schema"),
        (["--template", "{a}", "--column", "a"], "takes no --column"),
        (["--preprocess", "decode"], "--preprocess is for a worker"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(served, flags, cause):
    assert cause in served.cli("map", "q", *flags, stdin="a").stderr


def test_a_handler_takes_a_queues_settings(served):
    (served.folder / "hooks.py").write_text("def decode(text): return text[::-1]")
    flags = ["--handler", "support.handlers:echo", "--preprocess", "hooks:decode"]
    done = served.cli("map", "own", *flags, "--tenant-weights", "a=2", stdin="abc")
    assert records(done.stdout) == [{"line": 1, "output": "cba"}]
