import json
import subprocess

import pytest

from support.rig import JITNEY, Rig
from support.waiting import until

TABLE = "id,text\n007,a\n\n8,raise\n9,b,extra\n10,é\n"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("job"))
    rig.worker()
    yield rig
    rig.close()


def test_fetch_writes_what_map_writes(served):
    (served.folder / "in.csv").write_text(TABLE)
    reading = ("in.csv", "--column", "text", "--keep", "id")
    submitted = served.cli("job", "submit", "q", *reading, "--tenant", "t\x1b")
    job = submitted.stdout.strip()
    assert "line 5" in submitted.stderr
    mapped, fetched = served.cli("map", "q", *reading), served.cli("job", "fetch", "q", job)
    assert (fetched.returncode, fetched.stdout) == (3, mapped.stdout)
    assert '{"line":2,"keep":{"id":"007"},"output":"A"}' in fetched.stdout

    out = served.folder / "out.jsonl"
    out.write_text(mapped.stdout[: mapped.stdout.index("raise")])
    assert served.cli("job", "fetch", "q", job, "-o", out, "--resume").returncode == 3
    assert out.read_text() == mapped.stdout

    (listed,) = map(json.loads, served.cli("job", "list", "q").stdout.splitlines())
    assert [listed[key] for key in ("id", "state", "ok", "failed", "tenant")] == [
        *(job, "done", 2, 2, "t\x1b")
    ]
    assert served.cli("job", "delete", "q", job).returncode == 0
    gone = served.cli("job", "status", "q", job)
    assert (gone.returncode, "has no job" in gone.stderr) == (1, True)


def test_fetch_writes_the_format_that_the_name_promises(served):
    job = served.queue().submit_job(["=a", "b"])
    for name in ("o.csv", "o.json"):
        assert served.cli("job", "fetch", "q", job.id, "-o", name).returncode == 0
    refused = served.cli("job", "fetch", "q", job.id, "-o", "o.xlsx")
    job.delete()
    assert (served.folder / "o.csv").read_text().splitlines()[1] == '1,"\'=A","",""'
    assert json.loads((served.folder / "o.json").read_text())[1] == {"line": 2, "output": "B"}
    assert (refused.returncode, (served.folder / "o.xlsx").exists()) == (1, False)


def test_a_running_job_can_be_watched_fetched_and_cancelled(served):
    job = served.queue().submit_job(["a"] * 32 + ["gate:watch"] * 100)
    until(lambda: job.status()["ok"] == 32)
    command = [*JITNEY, "job", "status", "q", job.id, "--watch"]
    with subprocess.Popen(command, env=served.environment, stdout=subprocess.PIPE) as watch:
        assert json.loads(watch.stdout.readline())["state"] == "running"
        so_far = served.cli("job", "fetch", "q", job.id, "--no-wait")
        assert served.cli("job", "cancel", "q", job.id).returncode == 0
        assert json.loads(watch.stdout.readline()) == job.status()
    served.open("watch")
    assert [*map(json.loads, so_far.stdout.splitlines())] == [
        {"line": line, "output": "A"} for line in range(1, 33)
    ]
    assert (so_far.returncode, so_far.stderr) == (0, "32 rows, 0 failed; 100 more had not ended.\n")
    job.delete()


def test_a_submit_names_a_later_stage_that_no_worker_serves(rig):
    rig.worker()
    done = rig.cli("job", "submit", "q", "--then", "typo", "--then", "typo", stdin="a\n")
    assert done.returncode == 0
    assert done.stderr.count("the job waits: no worker serves the queue 'typo'\n") == 1


@pytest.mark.parametrize("waiting", [["status", "--watch"], ["fetch"]])
def test_a_wait_names_each_stage_that_no_worker_serves(rig, waiting):
    job = rig.queue().submit_job(["a"], then=["typo"])
    log = rig.folder / "wait.log"
    command = [*JITNEY, "job", *waiting, "q", job.id]
    with log.open("w") as file, subprocess.Popen(command, env=rig.environment, stderr=file) as wait:
        try:
            until(lambda: "'typo'" in log.read_text())
        finally:
            wait.kill()
    assert log.read_text().splitlines() == [
        f"warning: the job waits: no worker serves the queue {queue!r}" for queue in ("q", "typo")
    ]


def test_a_killed_submit_is_incomplete_and_purge_and_delete_cover_jobs(rig):
    command = [*JITNEY, "job", "submit", "q"]
    with subprocess.Popen(command, env=rig.environment, stdin=subprocess.PIPE) as submit:
        submit.stdin.write(b"some text\n" * 100_000)
        (job_id,) = until(rig.inside().job_ids)
        submit.kill()
    refused = rig.cli("job", "fetch", "q", job_id, "-o", "out.jsonl")
    assert (refused.returncode, "is incomplete" in refused.stderr) == (1, True)
    assert not (rig.folder / "out.jsonl").exists()

    ours, theirs = (rig.queue().submit_job(range(1000), tenant=name) for name in "ab")
    purged = rig.cli("queue", "purge", "q", "--tenant", "a", "--yes")
    assert purged.stdout == "Cancelled 1000 tasks of the tenant 'a'.\n"
    assert (ours.status()["state"], theirs.status()["state"]) == ("cancelled", "running")
    assert rig.figures().waiting == 1000
    assert rig.cli("queue", "delete", "q", "--yes").stdout.endswith("cancelled 1000 tasks.\n")
    assert rig.key_names() == set()


@pytest.mark.parametrize("name", ["o.jsonl", "o.parquet"])
def test_a_fetch_is_not_resumed_over_errors_that_a_retry_has_replaced(rig, name):
    rig.worker(max_attempts=1)
    job = rig.queue().submit_job(["a", "flaky:1"])
    fetch = ("job", "fetch", "q", job.id, "-o", name)
    assert rig.cli(*fetch).returncode == 3
    job.retry()
    refused = rig.cli(*fetch, "--resume")
    assert (refused.returncode, "give --overwrite" in refused.stderr) == (1, True)
    assert rig.cli(*fetch, "--overwrite").returncode == 0
    assert rig.cli(*fetch, "--resume").returncode == 0
