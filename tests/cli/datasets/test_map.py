"""The command itself, against a real worker."""

import csv
import gzip
import json
import os
import pty
import re
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from jitney.cli.datasets.map import _origin
from support.rig import JITNEY, Rig, is_gone
from support.servers import free_port
from support.waiting import until


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("shared"))
    rig.worker(max_batch_size=4)
    yield rig
    rig.close()


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def start(rig, *args, **options):
    return subprocess.Popen([*JITNEY, "map", *args], env=rig.environment, **options)


def test_bad_rows_are_reported_by_line_and_the_others_run(shared):
    lines = '"a"\n\n{oops\n"raise"\n"b"\n'
    done = shared.cli("map", "q", "--format", "jsonl", "--window", "1", stdin=lines)
    assert done.returncode == 3
    assert [(r["line"], r.get("output") or r["code"]) for r in records(done.stdout)] == [
        (1, "A"),
        (3, "bad_row"),
        (4, "handler_error"),
        (5, "B"),
    ]
    assert re.fullmatch(
        "line 3: it is not one JSON value: .*\nline 4: ValueError: cannot serve raise\n"
        "4 rows, 2 failed, .*\n",
        done.stderr,
    )
    assert not shared.inside().task_ids()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_resume_repeats_and_misses_no_row(shared, number, status):
    texts = [f"r{at}-{number}" for at in range(600)]
    texts[300] = f"gate:{number}"
    Path("in.txt").write_text("\n".join(texts))
    output, command = Path("out.jsonl"), ["q", "in.txt", "-o", "out.jsonl", "--window", "64"]
    with start(shared, *command) as first:
        until(lambda: output.exists() and output.read_text().count("\n") >= 297)
        first.send_signal(number)
    assert first.returncode == status
    shared.open(number)
    assert start(shared, *command, "--resume").wait() == 0
    expected = [{"line": at + 1, "output": text.upper()} for at, text in enumerate(texts)]
    assert records(output.read_text()) == expected
    assert shared.seen().count(texts[290]) == 1


def test_a_folder_goes_to_parquet_with_its_names_though_the_run_is_killed(shared):
    Path("in").mkdir()
    for name, text in {"a": "one", "b": "raise", "c": "gate:folder", "d": "two\nlines"}.items():
        Path("in", name).write_text(text)
    command = ["q", "in", "--format", "text", "-o", "out.parquet", "--window", "1"]
    with start(shared, *command) as first:
        until(lambda: "gate:folder" in shared.seen())
        first.kill()
    shared.open("folder")
    assert start(shared, *command, "--resume").wait() == 3
    table = pq.read_table("out.parquet").flatten().select(["keep.name", "output", "code"])
    assert table.to_pydict() == {
        "keep.name": ["a", "b", "c", "d"],
        "output": ["ONE", None, "GATE:FOLDER", "TWO\nLINES"],
        "code": [None, "handler_error", None, None],
    }


@pytest.mark.parametrize("name", ["out.csv", "out.json.gz"])
def test_a_table_or_an_array_is_whole_though_the_run_is_killed(shared, name):
    Path("in.tsv").write_text(f'id\ttext\n-1\t"={name}\n=2\tgate:{name}\n3\tc"\n')
    command = ["q", "in.tsv", "--column", "text", "--keep", "id", "--quoting", "none"]
    command += ["-o", name, "--window", "1"]
    with start(shared, *command) as first:
        until(lambda: f"gate:{name}" in shared.seen())
        first.kill()
    shared.open(name)
    assert start(shared, *command, "--resume").wait() == 0
    if name == "out.csv":
        written = list(csv.DictReader(Path(name).read_text().splitlines()))
        assert [one["id"] for one in written] == ["-1", "'=2", "3"]
    else:
        written = json.loads(gzip.decompress(Path(name).read_bytes()))
    texts = [f'"={name}', f"gate:{name}", 'c"']
    assert [one["output"] for one in written] == [text.upper() for text in texts]
    assert shared.seen().count(texts[0]) == 1


def test_a_spreadsheet_as_the_output_is_refused_before_any_row_runs(shared):
    done = shared.cli("map", "q", "-o", "out.xlsx", stdin="never run")
    assert (done.returncode, "does not write .xlsx" in done.stderr) == (1, True)
    assert "never run" not in shared.seen()
    assert not list(shared.folder.glob("out.xlsx*"))


def test_submit_prints_one_line_for_any_reader(shared):
    done = shared.cli("submit", "q", r'"a\u2028b"')
    assert [*map(json.loads, done.stdout.splitlines())] == ["A\u2028B"]


def test_submit_refuses_a_key_with_two_values(shared):
    done = shared.cli("submit", "q", '{"a": 1, "a": 2}')
    assert (done.returncode, "the key 'a' twice" in done.stderr) == (1, True)


def test_a_terminal_shows_rate_and_time_left(shared, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    Path("in.txt").write_text("sleep:0.12\n" * 3 + "gate:bar\n")
    ours, theirs = pty.openpty()
    with start(shared, "q", "in.txt", "-o", "out", "--window", "1", stderr=theirs) as process:
        os.close(theirs)
        shown = ""
        try:
            while not re.search(r"75% 3 rows, [\d.]+/s \d:\d\d:\d\d left", shown):
                shown += re.sub(r"\x1b\[[\d;]*m", "", os.read(ours, 2**16).decode(errors="ignore"))
        finally:
            shared.open("bar")
        with suppress(OSError):
            while os.read(ours, 2**16):
                pass
    os.close(ours)
    assert process.returncode == 0


def test_with_a_handler_it_needs_no_server_and_ends_when_its_worker_does(shared):
    Path("own.py").write_text(
        "import time\n"
        "def slow(texts):\n"
        "    print('noise', flush=True)\n"
        "    time.sleep(300 * (texts == ['wait']))\n"
        "    return texts\n"
    )
    Path("in.txt").write_text("a\nwait\n")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with start(
        shared, "own", "in.txt", "--handler", "own:slow", "--window", "1", **pipes
    ) as process:
        assert json.loads(process.stdout.readline()) == {"line": 1, "output": "a"}
        command = psutil.Process(process.pid)
        family = command.children(recursive=True)
        (worker,) = [child for child in command.children() if "worker" in child.cmdline()]
        worker.kill()
        assert process.stderr.read().startswith("error: the worker ended with status -9")
    assert process.returncode == 1
    until(lambda: all(is_gone(child.pid) for child in family))
    assert not shared.redis.keys("jitney:{own*")


def test_with_a_handler_the_settings_of_the_shared_servers_do_not_apply(shared):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        Path("jitney.toml").write_text(
            f"min_replicas = 1\nmetrics_port = {taken.getsockname()[1]}\nredis_retry_s = 0\n"
            f'celery = true\ncelery_broker_url = "redis://127.0.0.1:{free_port()}/0"\n'
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with start(shared, "q", "--handler", "support.handlers:echo", **pipes) as process:
            assert records(process.communicate("a")[0]) == [{"line": 1, "output": "a"}]
    assert process.returncode == 0


def test_a_handler_that_cannot_load_leaves_the_output_alone(shared):
    (shared.folder / "kept").write_text("kept")
    done = shared.cli("map", "q", "--handler", "no:such", "-o", "kept", "--overwrite", stdin="a")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "cannot import the handler no:such" in done.stderr
    assert (shared.folder / "kept").read_text() == "kept"


def test_a_run_is_told_apart_by_its_handler_model_and_options(monkeypatch):
    origins = [_origin("q", None, {}), _origin("q", "embed", {}), _origin("q", "m:f", {})]
    origins += [_origin("q", "embed", {"options": [f"prompt={text}"]}) for text in "ab"]
    monkeypatch.setenv("JITNEY_MODEL", "other")
    origins.append(_origin("q", "embed", {}))
    assert len(set(origins)) == 6


def test_a_run_is_described_in_the_words_that_resume_files_of_version_0_1_hold():
    assert _origin("q", None, {}) == "the queue q"
    flags = {"model": "m", "options": ["prompt=a"]}
    assert _origin("q", "embed", flags) == "the queue q with embed m, options 8b3a3531"
