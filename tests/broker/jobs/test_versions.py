"""A job's outputs hold one model version where their queue refuses to mix."""

import json

import pytest

from jitney import TaskCancelled
from jitney.base.records import Ending, Failure, Run
from jitney.broker.consumer import steps
from support.versions import AGREEING, CONFLICTING, VersionedHand


def job_with_results(rig, results):
    """A job of one row more than there are results, which are given by their fields."""
    hand, job = VersionedHand(rig.url), rig.queue().submit_job(range(len(results) + 1))
    for fields in results:
        (step,) = steps.finish([Ending(task, task.input) for task in hand.pull(1)])
        flat = ["status", "ok", "codec", "msgpack", *sum(fields.items(), ())]
        hand.report([step._replace(blobs=(json.dumps(flat).encode(), *step.blobs[1:]))])
    return job


@pytest.mark.parametrize("results", AGREEING.values(), ids=AGREEING)
def test_results_that_agree_are_stored(rig, results):
    status = job_with_results(rig, results).status()
    assert (status["state"], status["ok"]) == ("running", 2)


@pytest.mark.parametrize(("first", "second", "told"), CONFLICTING.values(), ids=CONFLICTING)
def test_a_result_of_another_version_stops_the_job(rig, first, second, told):
    status = job_with_results(rig, [first, second]).status()
    assert (status["state"], status["ok"]) == ("cancelled", 1)
    assert told in status["error"]


def test_a_stopped_job_keeps_the_outputs_of_its_version(rig):
    hand, job = VersionedHand(rig.url), rig.queue().submit_job(range(200))
    hand.serve_as("v1", 10)
    hand.serve_as("v2", 10)
    outcomes = list(job.results(return_exceptions=True))
    assert (outcomes[:10], job.status()["model_version"]) == ([*range(10)], "v1")
    assert {(type(one), "v1 to v2" in str(one)) for one in outcomes[10:]} == {(TaskCancelled, True)}
    hand.upkeep()
    rig.assert_drained()


@pytest.mark.parametrize(
    ("versions", "stated"), [("aaa", "a"), ("aba", None), (["a", "", "a"], None), ([""] * 3, None)]
)
def test_where_versions_may_mix_the_status_names_only_one_that_all_share(rig, versions, stated):
    hand, job = VersionedHand(rig.url, mixed_versions="allow"), rig.queue().submit_job(range(3))
    for version in versions:
        hand.serve_as(version, 1)
    assert (job.status()["state"], job.status().get("model_version")) == ("done", stated)


def test_a_failure_of_another_version_is_no_output_and_stops_nothing(rig):
    hand, job = VersionedHand(rig.url), rig.queue().submit_job(range(2))
    failure, run = Failure("error", "handler_error", "no"), Run("w/0", 0.0, 0.0, 1, "v1", True)
    hand.report(steps.finish([Ending(*hand.pull(1), failure, run)]))
    hand.serve_as("v2")
    assert (job.status()["state"], job.status()["model_version"]) == ("done", "v2")


def run_chain_twice(rig, forward, hands, changed):
    """Each of a job's two rows goes through all stages. One changes its version between them."""
    job = rig.queue().submit_job(range(2), then=[hand.queue for hand in hands[1:]])
    for row in range(2):
        for hand in hands:
            assert hand.serve_as("new" if row and hand.queue == changed else hand.queue, 1) == 1
            forward(hand.queue)
    return job.status()


@pytest.mark.parametrize("changed", ["q", "b", "c"])
def test_a_change_at_any_stage_of_a_chain_stops_its_job(rig, forward, changed):
    hands = [VersionedHand(rig.url, queue=name) for name in "qbc"]
    status = run_chain_twice(rig, forward, hands, changed)
    assert (status["state"], status["ok"], status["model_version"]) == ("cancelled", 1, "c")
    assert f"from {changed} to new" in status["error"]


@pytest.mark.parametrize("changed", ["q", "b", "c"])
def test_a_stage_that_allows_mixed_versions_may_change(rig, forward, changed):
    hands = [
        VersionedHand(rig.url, queue=name, mixed_versions="allow" if name == changed else "refuse")
        for name in "qbc"
    ]
    assert run_chain_twice(rig, forward, hands, changed)["state"] == "done"
