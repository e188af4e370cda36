"""`reload`, `map` and `job fetch` when the model's version changes, with real workers."""

import json
from concurrent.futures import ThreadPoolExecutor

from support.modelled import MODELLED
from support.versions import VersionedHand
from support.waiting import until


def to(version, queue="q"):
    return "reload", queue, "--model", version, "--model-version", version


def serve(rig, *others, **settings):
    own = {"model": "v1", "model_version": "v1", "mixed_versions": "refuse", "max_batch_size": 1}
    return rig.worker(*(f"{name}={MODELLED}" for name in ("q", *others)), **own | settings)


def half_done_job(rig):
    """Its first rows have ended, and the others wait in the paused queue."""
    job = rig.queue().submit_job(["x", "gate:a", *"x" * 100])
    until(lambda: "gate:a" in rig.seen())
    rig.admin().pause(True)
    rig.await_heartbeat()
    rig.open()
    return job


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_reload_names_an_unfinished_job_and_changes_nothing(rig):
    serve(rig)
    job = half_done_job(rig)
    refused = rig.cli(*to("v2"))
    assert (refused.returncode, rig.admin().reload_progress()) == (1, None)
    assert job.id in refused.stderr
    assert "--force" in refused.stderr


def test_after_a_forced_reload_a_job_stops_with_the_outputs_of_one_version(rig):
    serve(rig)
    job = half_done_job(rig)
    assert rig.cli(*to("v2"), "--force").returncode == 0
    rig.admin().pause(False)
    fetched = rig.cli("job", "fetch", "q", job.id)
    done = [one for one in records(fetched.stdout) if "output" in one]
    assert {(one["output"], one["model_version"]) for one in done} == {("v1", "v1")}
    assert (fetched.returncode, "from v1 to v2" in fetched.stderr) == (3, True)
    assert rig.cli(*to("v3")).returncode == 0, "a job that has ended holds up no reload"


def test_a_forced_reload_that_keeps_the_version_lets_a_job_finish(rig):
    serve(rig)
    job = half_done_job(rig)
    assert rig.cli("reload", "q", "--force").returncode == 0
    rig.admin().pause(False)
    assert list(job.results()) == ["v1"] * 102


def test_where_versions_may_mix_a_job_holds_up_no_reload(rig):
    serve(rig, mixed_versions="allow")
    job = half_done_job(rig)
    assert rig.cli(*to("v2")).returncode == 0
    rig.admin().pause(False)
    assert set(job.results()) == {"v1", "v2"}


def test_reload_names_the_jobs_of_other_queues_that_pass_through_its_own(rig):
    serve(rig, "b", "c", "d")
    rig.queue().submit("x", then=["b", "c", "d"]).result(60)
    rig.admin().pause(True)
    through, other = (rig.queue().submit_job(["x"], then=then) for then in (["b", "c"], ["b"]))
    refusal = rig.cli(*to("v2", "c")).stderr
    assert f"{through.id} of the queue 'q' (0 of 1 rows)" in refusal
    assert other.id not in refusal


def test_map_stops_at_a_change_and_says_how_to_go_on(rig):
    hand = VersionedHand(rig.url)
    with ThreadPoolExecutor(1) as pool:
        mapping = pool.submit(rig.cli, "map", "q", "-o", "o.jsonl", stdin="a\nb\nc\n")
        until(lambda: rig.figures().waiting == 3)
        hand.serve_as("v1", 2)
        hand.serve_as("v2")
    told = " ".join(mapping.result().stderr.split())
    assert (mapping.result().returncode, "from v1 to v2" in told) == (1, True)
    assert "stops after 2 rows; give --overwrite" in told
    assert records((rig.folder / "o.jsonl").read_text()) == [
        {"line": 1, "output": "a", "model_version": "v1"},
        {"line": 2, "output": "b", "model_version": "v1"},
    ]


def test_map_resumes_only_with_the_version_that_began_its_output(rig):
    serve(rig)
    command = "map", "q", "-o", "o", "--resume"
    assert rig.cli(*command, stdin="a\n").returncode == 0
    assert rig.cli(*to("v2")).returncode == 0
    assert "from v1 to v2" in rig.cli(*command, stdin="a\nb\n").stderr
    assert rig.cli(*to("v1")).returncode == 0
    assert rig.cli(*command, stdin="a\nb\n").returncode == 0
    assert [one["output"] for one in records((rig.folder / "o").read_text())] == ["v1", "v1"]
