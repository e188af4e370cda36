"""Jobs, through the public client and a real worker."""

import asyncio

import pytest

from jitney import AsyncQueue, JitneyError, TaskCancelled, TaskFailed, TaskNotFound, TaskRejected
from jitney.client.drivers import block
from jitney.client.jobs.reading import JobResults
from jitney.client.jobs.upload import Upload
from support.rig import Rig
from support.waiting import until


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("jobs"))
    rig.worker(max_queue_size=10, max_attempts=2, retry_backoff_s=0.01, max_input_bytes=1000)
    yield rig
    rig.close()


def job_keys(rig):
    return rig.inside().stored_for_jobs() | rig.inside().stored_for_tasks()


def test_a_job_far_larger_than_the_queue_gives_its_results_to_any_client_and_again(served):
    texts = [f"t{number}" for number in range(5000)]
    with served.queue() as queue:
        job_id = queue.submit_job(iter(texts)).id
    job = served.queue().job(job_id)
    assert list(job.results()) == list(job.results()) == [text.upper() for text in texts]
    final = {"id": job_id, "state": "done", "total": 5000, "ok": 5000, "failed": 0, "eta_s": 0}
    assert job.wait(60) == job.status() == final
    assert not job.cancel()
    job.delete()
    job.delete()
    assert job_keys(served) == set()
    served.assert_drained()
    with pytest.raises(TaskNotFound, match="has no job"):
        job.status()


def test_each_bad_row_fails_alone_and_in_its_place(served):
    inputs = ["a", "raise", "b", object(), "flaky:1", "exit", "x" * 1001, "c"]
    job = served.queue().submit_job(inputs)
    outcomes = [getattr(one, "code", one) for one in job.results(return_exceptions=True)]
    assert outcomes == [
        *("A", "handler_error", "B", "invalid_task"),
        *("FLAKY:1", "crashed", "invalid_task", "C"),
    ]
    assert [job.wait(60)[name] for name in ("state", "ok", "failed")] == ["done", 4, 4]
    outputs = job.results()
    assert next(outputs) == "A"
    with pytest.raises(TaskFailed, match="cannot serve raise"):
        next(outputs)
    assert not served.inside().task_ids(job.id)
    job.delete()
    assert job_keys(served) == set()


def test_a_cancelled_job_keeps_what_is_done(served):
    job = served.queue().submit_job(["a"] * 64 + ["gate:cancel"] + ["b"] * 1000)
    until(lambda: job.status()["ok"] == 64)
    with pytest.raises(TimeoutError, match=r"running after 0\.01 s, with 64 of 1065 rows ended"):
        job.wait(0.01)
    assert job.cancel()
    assert served.figures().waiting == 0
    served.open("cancel")
    assert [job.wait(0)[name] for name in ("state", "ok", "failed")] == ["cancelled", 64, 1001]
    outcomes = list(job.results(return_exceptions=True))
    assert outcomes[:64] == ["A"] * 64
    assert [*map(type, outcomes[64:])] == [TaskCancelled] * 1001
    job.delete()
    served.assert_drained()
    assert job_keys(served) == set()


def test_kept_bytes_come_back_with_the_rows_that_have_ended(served):
    session = served.queue().session
    upload = Upload(session, {"tenant": "t"}, metadata=b"\xff")
    values = [*["a"] * 12_032, TaskRejected("no good", "bad_row"), "gate:kept"]
    kept = [b"" if 800 < row < 8000 else b"\xff%d" % row for row in range(len(values))]
    for value, own in zip(values, kept, strict=True):
        if upload.add(value, own):
            block(upload.send())
    job = served.queue().job(block(upload.finish()))
    until(lambda: job.status()["ok"] == 12_032)

    def read(wait):
        return [row for rows in JobResults(session, job.id, wait, with_kept=True) for row in rows]

    ended = read(wait=False)
    assert [(row.row, row.kept) for row in ended] == list(enumerate(kept[:-1]))
    assert (ended[-1].outcome().code, str(ended[-1].outcome())) == ("bad_row", "no good")
    served.open("kept")
    assert [row.kept for row in read(wait=True)] == kept
    job.delete()


def test_the_asynchronous_twin(served):
    async def texts():
        for number in range(5000):
            yield f"t{number}"

    async def main():
        async with AsyncQueue("q", served.url) as queue:
            job = queue.job((await queue.submit_job(texts(), priority="high")).id)
            assert [one async for one in job.results()] == [f"T{n}" for n in range(5000)]
            assert (await job.wait(60))["ok"] == (await job.status())["total"] == 5000
            assert not await job.cancel()
            await job.delete()

    asyncio.run(main())
    assert job_keys(served) == set()


def test_an_empty_job_is_done_and_wrong_options_and_ids_are_named(served):
    queue = served.queue()
    job = queue.submit_job([])
    assert (job.wait(0)["state"], list(job.results())) == ("done", [])
    job.delete()
    with pytest.raises(TaskRejected, match="ttl is not an option of a job"):
        queue.submit_job(["a"], ttl=1)
    with pytest.raises(TaskRejected, match="priority must be"):
        queue.submit_job(["a"], priority="urgent")
    for job_id in ("", "unknown", "a:inputs", "\udcff"):
        with pytest.raises(TaskNotFound):
            list(queue.job(job_id).results())
        with pytest.raises(TaskNotFound):
            queue.job(job_id).cancel()
    assert job_keys(served) == set()


def test_a_submit_that_is_cut_off_leaves_an_incomplete_job_that_never_runs(served):
    def cut_off():
        yield from ["never"] * 40_000
        raise KeyboardInterrupt

    queue = served.queue()
    with pytest.raises(KeyboardInterrupt):
        queue.submit_job(cut_off())
    (job_id,) = served.inside().job_ids()
    job = queue.job(job_id)
    later = queue.submit("later", priority="low")
    assert (later.result(60), later.forget()) == ("LATER", True)
    assert (job.status()["state"], served.figures().waiting) == ("incomplete", 0)
    assert "never" not in served.seen()
    with pytest.raises(JitneyError, match="is incomplete"):
        next(job.results())
    with pytest.raises(TimeoutError, match="still incomplete"):
        job.wait(0)
    assert not served.inside().never_expiring(job_keys(served))
    job.delete()
    assert job_keys(served) == set()


def test_a_worker_stops_a_job_that_fills_redis(rig):
    rig.worker("q=support.handlers:filler")
    rig.redis.config_set("maxmemory", rig.redis.info("memory")["used_memory"] + 5_000_000)
    job = rig.queue().submit_job([10_000] * 5000)
    status = job.wait(60)
    assert (status["state"], "maxmemory" in status["error"]) == ("cancelled", True)
    assert 32 <= status["ok"] < 1000
    assert next(job.results()) == bytes(10_000)
