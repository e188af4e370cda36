"""Work in bulk: the rows of `map`, jobs, and OpenAI's batches."""

import json
import subprocess
from pathlib import Path

from jitney import Queue

from ..waiting import until
from .processes import (
    SCRIPTED,
    VECTORS,
    VECTORS_BUT_FOR_ONE,
    await_seen,
    await_waiting,
    gateway_client,
    json_lines,
    killed_worker,
    run,
    seen,
    started,
    stopped_worker,
)
from .tasks import abandon_map, numbered, serve_once

ROWS = [*numbered("early", 44), "raise", *numbered("middle", 7), "gate:a", *numbered("late", 200)]
"""A worker ends the rows before the gate, which lies in the middle of a pack of 32."""
LONG_ROWS = [*numbered("early", 70), "gate:a", *numbered("x" * 500, 5000)]
MAPPED = [*numbered("early", 20), "late", *numbered("last", 20)]


def output_names(version):
    return ["out.jsonl", "out.npy"] + (["out.parquet"] if version != "0.1.0" else [])


def map_command(output):
    return "map", "resumed", "in.csv", "--column", "text", "--window", "4", "--output", output


def batch_file(texts):
    shared = {"method": "POST", "url": "/v1/embeddings"}
    lines = (shared | {"custom_id": t, "body": {"model": "vectors", "input": t}} for t in texts)
    return "\n".join(map(json.dumps, lines)).encode()


def resume_files(version):
    Path("in.csv").write_text("\n".join(["id,text", *(f"1,{text}" for text in MAPPED)]))
    with stopped_worker(f"resumed={VECTORS_BUT_FOR_ONE}"):
        for count, name in enumerate(output_names(version), 1):
            with started(*map_command(name)) as command:
                await_seen("late", count)
                command.terminate()
                assert command.wait(60) == 130


def packed_rows(version):
    """Rows are packed by the first worker's batch size, and ended by the second's smaller one."""
    serve_once("rows", "--max-batch-size", "32")
    abandon_map("rows", ROWS)
    listed = json_lines(run("task", "list", "rows", "--inputs", "--limit", "1000"))
    ids = {task["input"]: task["id"] for task in listed}
    with killed_worker(f"rows={SCRIPTED}", "--max-batch-size", "4"), Queue("rows") as queue:
        await_seen("gate:a")
        queue.task(ids["middle6"]).result(60)
    return ids


def rows_handed_back(version):
    """The worker stops in the middle of a pack. Returns the rows that it has not run."""
    rows = [*numbered("early", 6), "gate:stop", *numbered("late", 60)]
    serve_once("rows_back", "--max-batch-size", "32")
    Path("gate-stop").unlink()  # Stopping that worker has opened it.
    abandon_map("rows_back", rows)
    with stopped_worker(f"rows_back={SCRIPTED}", "--max-batch-size", "4"):
        await_seen("gate:stop")
    return [text for text in rows if text not in seen()]


def running_job(version):
    return interrupt_job("running_job")


def versioned_jobs(version):
    """Two jobs have some outputs of one model version, and a third has all."""
    flags = "--model-version", "june"
    with stopped_worker(f"june={SCRIPTED}", *flags), Queue("june") as queue:
        done = queue.submit_job(["a", "raise"])
        done.wait(60)
    ids = {"done": done.id}
    for name in ("june", "july"):
        Path("calls").unlink()
        ids[name] = interrupt_job(name, *flags)
    return ids


def interrupt_job(name, *flags):
    with killed_worker(f"{name}={SCRIPTED}", "--max-batch-size", "4", *flags), Queue(name) as queue:
        job = queue.submit_job(ROWS)
        await_seen("gate:a")
        until(lambda: job.status()["ok"] + job.status()["failed"] == ROWS.index("gate:a"))
    return job.id


def jobs(version):
    Path("in.csv").write_text("name,text\nAda,a\nBo,raise\nCy,c\n")
    with Queue("jobs") as queue:
        with stopped_worker(f"jobs={SCRIPTED}"):
            done = run("job", "submit", "jobs", "in.csv", "--column", "text", "--keep", "name")
            queue.job(done.strip()).wait(60)
        cancelled = queue.submit_job(["unwanted"] * 3)
        assert cancelled.cancel()
        unstarted = queue.submit_job(numbered("unstarted", 3), tenant="acme")
    ids = {"done": done.strip(), "cancelled": cancelled.id, "unstarted": unstarted.id}
    return ids | {"incomplete": _cut_off_an_upload("jobs")}


def _cut_off_an_upload(queue):
    def incomplete():
        listed = json_lines(run("job", "list", queue))
        return [job["id"] for job in listed if job["state"] == "incomplete"]

    with started("job", "submit", queue, "-", stdin=subprocess.PIPE) as command:
        command.stdin.write((b"x" * 999 + b"\n") * 4000)
        command.stdin.flush()
        return until(incomplete)[0]


def job_chain(version):
    with stopped_worker(f"job_first={SCRIPTED}"), Queue("job_first") as queue:
        job = queue.submit_job(numbered("stage:", 20), then=["job_second"])
        await_seen("stage:19")
        await_waiting("job_second", 20)
    return job.id


def long_job(version):
    """Its upload has several pages, of which the first has been fed in part."""
    with killed_worker(f"long_job={SCRIPTED}"), Queue("long_job") as queue:
        job = queue.submit_job(LONG_ROWS)
        await_seen("gate:a")
    return job.id


def batches(version):
    with killed_worker(f"vectors={VECTORS}", "--max-batch-size", "1"), gateway_client() as client:

        def upload(texts):
            return client.files.create(file=("in.jsonl", batch_file(texts)), purpose="batch").id

        def create(texts):
            options = {"endpoint": "/v1/embeddings", "completion_window": "24h"}
            return client.batches.create(input_file_id=upload(texts), **options).id

        done = create(["bus", "raise"])
        until(lambda: client.batches.retrieve(done).status == "completed")
        shown = client.batches.retrieve(done)
        files = shown.output_file_id, shown.error_file_id
        running = create(["tram", "gate:a", "ferry"])
        await_seen("gate:a")
        return {
            "file": upload(["a", "bb"]),
            "running": running,
            "done": shown.to_dict(),
            "result_files": {name: client.files.content(name).text for name in files},
        }
