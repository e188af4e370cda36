"""A job keeps the inputs of its failed rows, and a retry runs them into their places."""

import asyncio

import pytest

from jitney import AsyncQueue, JitneyError, ModelVersionChanged, QueueFull, TaskCancelled
from jitney.base.records import Failure
from jitney.broker import jobs
from jitney.client.core.session import Session
from jitney.client.drivers import block
from jitney.client.jobs.control import Jobs
from support.hand import Hand, inputs
from support.versions import VersionedHand

WRONG = Failure("error", "handler_error", "wrong", "ValueError", "a traceback")


def serve(hand, failing=(), failure=WRONG):
    """Echo all inputs but those. Returns all that it has seen."""
    seen = []
    while tasks := hand.pull(100):
        seen += inputs(tasks)
        pairs = zip(tasks, inputs(tasks), strict=True)
        hand.end([(task, failure if value in failing else task.input) for task, value in pairs])
    return seen


def counts(job):
    return tuple(map(job.status().get, ("state", "ok", "failed")))


@pytest.fixture
def session(rig):
    session = Session("q", rig.url)
    yield session
    session.close()


def test_only_the_failed_rows_run_again_as_often_as_it_takes(rig, inside):
    hand, job = Hand(rig.url), rig.queue().submit_job(range(300))
    failing = [0, 7, *range(60, 140), 299]
    serve(hand, failing)
    assert (job.retry(), counts(job)) == (83, ("running", 217, 0))
    inside.assert_consistent()
    assert serve(hand, [7, 100]) == failing
    assert (counts(job), rig.figures().dead) == (("done", 298, 2), 2)
    inside.assert_consistent()
    assert (job.retry(), serve(hand)) == (2, [7, 100])
    assert (list(job.results()), job.retry(), rig.figures().dead) == ([*range(300)], 0, 0)
    rig.assert_drained()


def test_a_reader_waits_for_the_new_result_and_never_gets_the_old_error(rig):
    hand, job = Hand(rig.url), rig.queue().submit_job(range(3))
    serve(hand, [0, 2])
    job.retry()
    with pytest.raises(TimeoutError):
        next(job.results(return_exceptions=True, timeout=0.05))
    hand.serve(1)
    results = job.results(timeout=0.05)
    assert (next(results), next(results)) == (0, 1)
    with pytest.raises(TimeoutError):
        next(results)


def test_the_kept_inputs_count_for_the_tenant_until_their_rows_succeed(rig, session):
    hand, values = Hand(rig.url), ["a" * 50_000, "b"]
    rig.queue().submit_job(values, tenant="lucky")
    while hand.finish(hand.pull(1)) or not rig.is_idle():
        pass
    job = rig.queue().submit_job(values, tenant="again")
    hand.end([(task, WRONG) for task in hand.pull()[:2]])
    assert block(Jobs(session).stored_bytes("again")) > 50_000
    job.retry()
    while hand.finish(hand.pull(1)) or not rig.is_idle():
        pass
    assert block(Jobs(session).stored_bytes("again")) == block(Jobs(session).stored_bytes("lucky"))


@pytest.mark.parametrize("room", [0, 10**6])
def test_it_needs_no_dead_letter(rig, room):
    hand, job = Hand(rig.url, max_dead_bytes=room), rig.queue().submit_job([0, 1])
    serve(hand, [1], Failure("error", "invalid_input", "not a text") if room else WRONG)
    assert (rig.figures().dead, job.retry(), serve(hand)) == (0, 1, [1])


def test_a_row_that_was_too_large_runs_once_the_limit_is_raised(rig):
    hand, job = Hand(rig.url, max_input_bytes=50), rig.queue().submit_job(["a", "b" * 99, object()])
    serve(hand)
    hand.leave()
    hand = Hand(rig.url, "other")
    assert (job.retry(), serve(hand), counts(job)) == (1, ["b" * 99], ("done", 2, 1))


def test_a_row_that_failed_at_a_later_stage_starts_from_the_first(rig, forward, inside):
    first, later = Hand(rig.url), Hand(rig.url, queue="b")
    job = rig.queue().submit_job(range(3), then=["b"], notify="n")
    for failing, expected in (([1], [0, 1, 2]), ([], [1])):
        assert serve(first) == expected
        forward("q")
        inside.assert_consistent()
        serve(later, failing)
        forward("b", "q")
        assert (rig.figures("b").dead, job.retry(), rig.figures("b").dead) == (
            len(failing),
        ) * 2 + (0,)
    assert list(job.results()) == [0, 1, 2]
    assert [notice["failed"] for notice in Hand(rig.url, queue="n").serve()] == [1, 0]
    rig.assert_drained()


def test_rows_that_shared_a_run_are_retried_too(rig):
    rig.worker(cache_ttl_s=60, max_attempts=1)
    rig.worker("b=support.handlers:second", max_attempts=1)
    job = rig.queue().submit_job(
        ["raise", "raise", "stage: b=raise:", "stage: b=raise:"], then=["b"]
    )
    for _ in range(2):  # The second time, the cache answers for the last two.
        assert (job.wait(60)["failed"], rig.figures().dead, rig.figures("b").dead) == (4, 2, 2)
        assert job.retry() == 4


def test_other_dead_letters_stay(rig):
    hand, job = Hand(rig.url), rig.queue().submit_job([1])
    rig.queue().submit_job([1])
    rig.queue().submit(1)
    serve(hand, [1])
    assert (job.retry(), rig.figures().dead) == (1, 2)


def test_rows_of_another_version_fail_again_and_nothing_is_lost(rig):
    hand, job = VersionedHand(rig.url), rig.queue().submit_job(range(3))
    hand.serve_as("v1", 2)
    serve(hand, [2])
    job.retry()
    hand.serve_as("v2", 1)
    *_, error = job.results(return_exceptions=True)
    assert (counts(job), error.code) == (("done", 2, 1), "model_version_changed")
    job.retry()
    hand.serve_as("v1", 1)
    assert (list(job.results()), job.status()["model_version"]) == ([0, 1, 2], "v1")


def test_it_is_refused_while_only_another_version_is_served(rig):
    worker = rig.worker(model_version="v1", mixed_versions="refuse")
    job = rig.queue().submit_job(["a", "raise"])
    job.wait(60)
    worker.stop()
    rig.worker(model_version="v2", mixed_versions="refuse")
    with pytest.raises(ModelVersionChanged, match="v1, but v2 is served"):
        job.retry()
    assert (counts(job), rig.figures().dead) == (("done", 1, 1), 1)


def test_a_job_that_runs_or_was_cancelled_says_so(rig, inside):
    hand, job = Hand(rig.url), rig.queue().submit_job(range(3))
    hand.end([(task, WRONG) for task in hand.pull(1)])
    with pytest.raises(JitneyError, match="still running"):
        job.retry()
    job.cancel()
    with pytest.raises(JitneyError, match="submit it again"):
        job.retry()
    inside.assert_consistent()


def test_a_retry_can_be_cancelled_and_deleted(rig, inside):
    hand, job = Hand(rig.url), rig.queue().submit_job(range(200))
    serve(hand, range(1, 200))
    job.retry()
    job.cancel()
    first, *others = job.results(return_exceptions=True)
    assert (first, {*map(type, others)}) == (0, {TaskCancelled})
    job.delete()
    assert not inside.stored_for_jobs()


def test_the_kept_inputs_expire_with_the_job_and_not_while_it_runs(rig, inside):
    hand, job = Hand(rig.url), rig.queue().submit_job(range(200))
    serve(hand, range(200))
    assert not inside.never_expiring(inside.stored_for_jobs())
    job.retry()
    assert inside.never_expiring(inside.stored_for_jobs()) == inside.stored_for_jobs()


def test_a_call_that_is_repeated_retries_once(rig, session):
    hand, job = Hand(rig.url), rig.queue().submit_job([0])
    serve(hand, [0])
    call = jobs.retry(session.keys, job.id)
    assert (block(session.call(call)), serve(hand, [0])) == (1, [0])
    assert (block(session.call(call)), serve(hand)) == (1, [])


def test_a_full_redis_refuses_it_and_the_letters_stay(rig):
    hand, job = Hand(rig.url), rig.queue().submit_job([0])
    serve(hand, [0])
    rig.redis.config_set("maxmemory", 1)
    with pytest.raises(QueueFull):
        job.retry()
    assert (counts(job), rig.figures().dead) == (("done", 0, 1), 1)


def test_the_async_twin(rig):
    async def retry(job_id):
        async with AsyncQueue("q", rig.url) as queue:
            return await queue.job(job_id).retry()

    hand, job = Hand(rig.url), rig.queue().submit_job([0, 1])
    serve(hand, [1])
    assert (asyncio.run(retry(job.id)), serve(hand)) == (1, [1])
