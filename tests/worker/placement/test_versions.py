import signal

from jitney.broker.redis.embedded import free_port
from support.modelled import MODELLED, status
from support.scraping import metric
from support.waiting import until


def serve(rig, version, **settings):
    own = {"model": version, "model_version": version, "mixed_versions": "refuse"}
    return rig.worker(f"q={MODELLED}", **own | settings)


def test_results_status_and_metrics_carry_the_version(rig):
    port = free_port()
    serve(rig, "v1", instances="cpu,cpu", metrics_port=port, mixed_versions="allow")
    serve(rig, "v2", mixed_versions="allow")
    queue = rig.queue()
    for instance, version in (("w0/0", "v1"), ("w1/0", "v2")):
        task = queue.submit("a", instance=instance, reply_to="r")
        assert task.result(60) == task.details["model_version"] == version
    assert [result["model_version"] for result in rig.results(2, "r")] == ["v1", "v2"]
    assert status(rig)["model_versions"] == {"v1": 2, "v2": 1}
    assert "model version v2" in rig.cli("status").stdout
    assert metric(port, "queue_model_versions", model_version="v1") == 2


def test_a_worker_of_another_version_stops_at_start_and_says_how_to_change_over(rig):
    first = serve(rig, "v1", idle_unload_s=0.01)
    until(lambda: rig.figures().is_unloaded)
    (rig.folder / "hold-v2").touch()
    for settings in ({}, {"max_loaded": 1}):
        second = serve(rig, "v2", wait=False, **settings)
        assert second.process.wait(60) == 1
        for words in ("version v2", "with v1", "w0", "`jitney reload q`", "mixed_versions"):
            assert words in second.output.splitlines()[-1]
    serve(rig, "v1").stop()
    rig.worker(f"q={MODELLED}", mixed_versions="refuse").stop()  # It states no version.

    (rig.folder / "hold-v2").unlink()
    assert first.stop() == 0
    serve(rig, "v2")
    assert rig.queue().submit("a").result(60) == "v2"


def test_of_workers_that_start_at_once_one_version_wins(rig):
    tasks = rig.queue().submit_many(list("x" * 50))
    rig.redis.client_pause(600_000, all=False)
    workers = {version: serve(rig, version, wait=False, max_batch_size=1) for version in "abc"}
    until(lambda: len(rig.journal("models")) == 3)
    rig.redis.client_unpause()
    (winner,) = {task.result(60) for task in tasks}
    assert [workers[version].process.wait(60) for version in "abc" if version != winner] == [1, 1]
    assert workers[winner].process.poll() is None


def test_a_worker_that_was_taken_for_dead_waits_while_another_version_serves(rig):
    old = serve(rig, "v1", lease_s=0.5)
    old.signal(signal.SIGSTOP)
    until(lambda: not rig.figures().workers)
    new = serve(rig, "v2")
    old.signal(signal.SIGCONT)
    until(lambda: any("with v2" in one.error for one in rig.figures().workers.values()))
    assert set(rig.queue().map(list("x" * 200))) == {"v2"}
    assert new.stop() == 0
    assert rig.queue().submit("x").result(60) == "v1"
