"""What `map` and `submit` hold and say while they wait for workers."""

import json
import subprocess
from contextlib import contextmanager

import pytest

from support.rig import JITNEY
from support.waiting import until


@contextmanager
def running(rig, *args):
    errors = rig.folder / "errors"
    with errors.open("w") as stderr:
        streams = {"stdout": subprocess.PIPE, "stderr": stderr}
        process = subprocess.Popen([*JITNEY, *args], cwd=rig.folder, env=rig.environment, **streams)
    with process:
        try:
            yield process, errors
        finally:
            process.kill()


def await_reads(rig, count):
    """A waiting client looks for the reason as the reads of its replies time out."""

    def reads():
        return rig.redis.info("commandstats").get("cmdstat_xread", {"calls": 0})["calls"]

    before = reads()
    until(lambda: reads() >= before + count)


@pytest.mark.parametrize(
    ("command", "advice"),
    [(("map", "q", "in.txt"), "--handler"), (("submit", "q", '"a"'), "`jitney status`")],
    ids=["map", "submit"],
)
def test_a_command_says_once_that_no_worker_serves_the_queue(rig, command, advice):
    (rig.folder / "in.txt").write_text("a\n")
    with running(rig, *command) as (process, errors):
        until(lambda: "o worker serves" in errors.read_text())
        await_reads(rig, 5)
        rig.worker()
        assert b'"A"' in process.communicate(timeout=60)[0]
    said = errors.read_text()
    assert (said.count("o worker serves"), said.count(advice)) == (1, 1)


def test_submit_with_a_timeout_leaves_the_reason_to_its_error(rig):
    (line,) = rig.cli("submit", "q", '"a"', "--timeout", "6").stderr.splitlines()
    assert line.startswith("error: the task")


def test_submit_names_a_task_that_runs_for_long(rig):
    rig.worker()
    with running(rig, "submit", "q", '"gate:a"', "--id", "slow") as (_, errors):
        hint = until(errors.read_text)
    assert hint.startswith("the task 'slow' has no result")


def test_map_sends_64_mib_of_large_files_ahead_of_a_slow_worker(rig):
    (rig.folder / "in").mkdir()
    for number in range(100):
        with (rig.folder / "in" / f"{number:03}").open("wb") as file:
            file.truncate(2**20)
    (rig.folder / "slow.py").write_text(
        "from support.handlers import wait_for_gate\n"
        "def lengths(files):\n    wait_for_gate('a')\n    return [len(one) for one in files]\n"
    )
    rig.worker("q=slow:lengths", max_batch_size=4)
    with running(rig, "map", "q", "in") as (process, _):
        until(lambda: rig.counts().waiting > 40)
        await_reads(rig, 2)
        counts = rig.counts()
        rig.open()
        records = process.communicate(timeout=60)[0].splitlines()
    assert counts.waiting + counts.running <= 64
    assert [json.loads(record)["output"] for record in records] == [2**20] * 100
