"""A job's rows in Redis, one transition at a time."""

import contextlib
import math
from collections import Counter

import pytest

from jitney import QueueFull, TaskCancelled, TaskNotFound, TaskRejected
from jitney.base.options import Options
from jitney.base.values import codec
from jitney.broker import jobs
from jitney.client.core.session import Session
from jitney.client.drivers import block
from jitney.client.jobs.control import Jobs
from jitney.client.jobs.reading import JobResults
from support.hand import Hand, inputs
from support.layout import MAX_JOB_ROWS_PER_READ, MAX_JOB_ROWS_UNDER_WAY
from support.waiting import until


@pytest.fixture
def session(rig):
    with contextlib.closing(Session("q", rig.url)) as session:
        yield session


def serve(hand, room=32, output=None):
    """One round of a worker. Returns the inputs that it got."""
    tasks = hand.pull(room)
    hand.finish(tasks, output)
    return inputs(tasks)


def leftovers(inside):
    return inside.stored_for_jobs() | inside.stored_for_tasks()


@pytest.mark.parametrize("settings", [{}, {"max_batch_size": 1}, {"handler": "generate"}])
def test_all_rows_count_as_waiting_though_few_are_admitted(rig, inside, settings):
    hand = Hand(rig.url, **settings)
    job = rig.queue().submit_job(range(1100), tenant="t")
    assert hand.has_backlog()
    served = []
    while len(served) < 1100:
        left = 1100 - len(served)
        assert (rig.figures().waiting, rig.waiting_by_tenant()) == (left, {b"t": left})
        assert inside.job_rows_under_way() <= 64
        served += serve(hand)
    assert served == list(job.results()) == [*range(1100)]
    assert rig.admin().ended_so_far() == 1100
    job.delete()
    rig.assert_drained()
    assert not leftovers(inside)


def test_a_job_counts_against_neither_the_queues_size_nor_its_tenants_share(rig):
    hand, queue = Hand(rig.url, max_queue_size=4, max_tenant_share=0.5), rig.queue()
    queue.submit_job(range(1000), tenant="a")
    for tenant, limit in (("a", "its share"), ("b", "queue is full")):
        queue.submit_many(["x", "y"], tenant=tenant)
        with pytest.raises(QueueFull, match=limit):
            queue.submit("z", tenant=tenant)
    assert sorted(inputs(hand.pull(4))) == [*"xxyy"]


def test_jobs_of_one_tenant_take_turns_and_tenants_keep_their_weights(rig):
    hand, queue = Hand(rig.url, tenant_weights={"heavy": 3}), rig.queue()
    for name, tenant in (("a", "light"), ("b", "light"), ("c", "heavy")):
        queue.submit_job([name] * 5000, tenant=tenant)
    served = Counter(name for _ in range(80) for name in serve(hand))
    assert served == pytest.approx({"a": 320, "b": 320, "c": 1920}, abs=64)


def test_more_jobs_than_one_call_visits_all_end(rig, session):
    hand, queue = Hand(rig.url), rig.queue()
    submitted = [queue.submit_job(range(70), tenant=str(number % 3)) for number in range(40)]
    while serve(hand, 256):
        pass
    assert [list(job.results()) for job in submitted] == [[*range(70)]] * 40
    listed = block(Jobs(session).oldest_first("1"))
    assert {info.status["id"] for info in listed} == {job.id for job in submitted[1::3]}


def test_a_pause_and_a_rate_limit_hold(rig):
    hand = Hand(rig.url, rate_limit=10)
    job = rig.queue().submit_job(range(1000))
    rig.admin().pause(True)
    assert (serve(hand), serve(hand), job.status()["eta_s"]) == ([], [], None)
    rig.admin().pause(False)
    allowed = hand.pull_under_rate_limits().tasks
    assert inputs(allowed) == [*range(10)]
    assert hand.pull_under_rate_limits(held=allowed).tasks == []


def test_rows_that_do_not_end_bound_the_feed_and_a_cancel_finds_them_all(rig, inside):
    hand = Hand(rig.url, max_batch_size=512)
    job, held = rig.queue().submit_job(range(20_000)), []
    while tasks := hand.pull(512):
        held += tasks
    assert len(held) == MAX_JOB_ROWS_UNDER_WAY
    hand.retry_later(held[:100], 1000)
    hand.hand_back(held[200:300])
    assert rig.figures().delayed == 100
    assert job.cancel()
    rig.assert_drained()
    assert not inside.stored_for_tasks()


def test_results_outlast_the_queues_result_ttl(rig, inside):
    hand = Hand(rig.url, result_ttl_s=0.001)
    job = rig.queue().submit_job(range(32))
    hand.finish(hand.pull())
    until(lambda: not inside.stored_for_tasks())
    assert list(job.results()) == [*range(32)]


def test_inputs_over_max_job_bytes_are_refused_and_leave_nothing(rig, inside):
    Hand(rig.url, max_job_bytes=100_000, max_tenant_job_bytes=150_000)
    with pytest.raises(TaskRejected, match="inputs are over max_job_bytes, 100000"):
        rig.queue().submit_job(["x" * 1000] * 4500)
    assert not leftovers(inside)


def test_a_tenant_over_max_tenant_job_bytes_is_refused_until_it_deletes_a_job(rig, session):
    Hand(rig.url, max_job_bytes=100_000, max_tenant_job_bytes=150_000)
    queue, rows = rig.queue(), ["x" * 1000] * 90
    first, *_ = (queue.submit_job(rows, tenant=tenant) for tenant in ("a", "b", None, None))
    with pytest.raises(TaskRejected, match="over max_tenant_job_bytes, 150000") as refused:
        queue.submit_job(rows, tenant="a")
    assert refused.value.code == "job_too_large"
    first.delete()
    assert block(Jobs(session).stored_bytes("a")) == 0
    queue.submit_job(rows, tenant="a")
    assert rig.figures().waiting == 4 * 90


def test_inputs_count_against_their_tenant_until_their_rows_end(rig, session):
    hand = Hand(rig.url)
    rig.queue().submit_job(["x" * 10_000] * 10, tenant="a")
    tasks, stored = hand.pull(), []
    for ended in ([], tasks[:5], tasks[5:]):
        hand.finish(ended, codec.encode(1))
        stored.append(block(Jobs(session).stored_bytes("a")))
    assert stored == pytest.approx([100_000, 50_000, 0], abs=2000)


@pytest.mark.parametrize("limit", ["max_job_bytes", "max_tenant_job_bytes", "maxmemory"])
def test_outputs_over_a_limit_stop_the_job_and_what_is_done_stays(rig, limit):
    hand = Hand(rig.url, **{} if limit == "maxmemory" else {limit: 1_000_000})
    job, output = rig.queue().submit_job(range(1000), tenant="t"), "x" * 10_000
    if limit == "maxmemory":
        rig.redis.config_set(limit, rig.redis.info("memory")["used_memory"] + 1_000_000)
    while serve(hand, output=codec.encode(output)):
        pass
    status, outcomes = job.wait(0), list(job.results(return_exceptions=True))
    assert (status["state"], limit in status["error"]) == ("cancelled", True)
    assert 0 < status["ok"] == 1000 - status["failed"] < 200
    assert outcomes[: status["ok"]] == [output] * status["ok"]
    assert {(type(one), limit in str(one)) for one in outcomes[status["ok"] :]} == {
        (TaskCancelled, True)
    }
    job.delete()
    rig.assert_drained()


def test_a_full_redis_refuses_a_job_and_lets_one_go_on_that_frees_memory(rig, session):
    hand, queue = Hand(rig.url), rig.queue()
    shrinking = queue.submit_job(["x" * 1000] * 200)
    rig.redis.config_set("maxmemory", rig.redis.info("memory")["used_memory"] + 2_000_000)
    with pytest.raises(QueueFull, match=r"the job was refused.*maxmemory"):
        queue.submit_job(["x" * 10_000] * 1000)
    assert block(Jobs(session).ids()) == [shrinking.id]
    rig.redis.config_set("maxmemory", 1)
    while serve(hand, output=codec.encode(1)):
        pass
    assert list(shrinking.results()) == [1] * 200


def test_a_running_job_does_not_expire(rig, inside):
    Hand(rig.url, job_ttl_s=1000)
    job = rig.queue().submit_job(["a", "b"], tenant="t", result_ttl=0.2)
    assert inside.job_expiry_s(job.id) == inside.job_index_expiry_s() == math.inf


@pytest.mark.parametrize("has_worker", [True, False])
def test_ended_and_abandoned_jobs_expire(rig, inside, producer, has_worker):
    hand = Hand(rig.url, job_ttl_s=1000)
    done = rig.queue().submit_job(["a", "b"], tenant="t", result_ttl=0.2)
    serve(hand)
    Hand(rig.url, job_ttl_s=0.2)
    producer.call(jobs.create(producer.keys, "left", Options(), b""))
    producer.call(jobs.upload(producer.keys, "left", jobs.UploadPage(0, [b"1"], [b"kept"])))

    def all_is_gone():
        if has_worker:
            hand.upkeep()
        return not leftovers(inside)

    until(all_is_gone)
    with pytest.raises(TaskNotFound):
        done.status()


def test_result_ttl_does_not_end_a_job_whose_inputs_are_slow_to_come(rig, inside, producer):
    Hand(rig.url, job_ttl_s=1000)
    producer.call(jobs.create(producer.keys, "slow", Options(result_ttl=0.2), b""))
    assert 900 < inside.job_expiry_s("slow") < math.inf


def test_a_job_ends_with_its_last_result_and_needs_no_worker_after_that(rig):
    hand = Hand(rig.url)
    job = rig.queue().submit_job(range(32))
    hand.finish(hand.pull())
    hand.leave()
    assert (job.status()["state"], rig.figures().waiting) == ("done", 0)


def test_an_input_that_no_queue_can_take_fails_alone_and_is_not_sent(rig, monkeypatch):
    monkeypatch.setattr("jitney.client.jobs.upload.MAX_INPUT_BYTES", 1000)
    hand = Hand(rig.url, max_job_bytes=1000)
    job = rig.queue().submit_job([1, bytes(2000), 2])
    assert serve(hand) == [1, 2]
    assert "max_input_bytes" in str(list(job.results(return_exceptions=True))[1])


def test_results_that_were_freed_are_not_read_as_none_at_all(rig, producer):
    hand, job = Hand(rig.url), rig.queue().submit_job(["a", "b"])
    serve(hand)
    assert producer.call(jobs.annotate(producer.keys, job.id, b"", b"freed", drop_results=True))
    with pytest.raises(TaskNotFound, match="result files were deleted"):
        list(job.results())


def test_an_upload_that_is_sent_twice_counts_once_and_one_with_a_gap_never_starts(rig, producer):
    hand, keys = Hand(rig.url), producer.keys
    first, second = (jobs.UploadPage(row, [codec.encode(row)], [b""]) for row in range(2))
    create = jobs.create(keys, "j", Options(), b"")
    sent = [create, jobs.upload(keys, "j", first), jobs.upload(keys, "j", second)]
    start = jobs.start(keys, "j", 2)
    assert producer.pipeline([create, sent[2], start])[-1][0].code == "job_gone"
    assert not any(producer.pipeline([*sent, start] * 2))
    assert (serve(hand), serve(hand)) == ([0, 1], [])
    assert list(rig.queue().job("j").results()) == [0, 1]


def test_a_reader_pauses_only_once_it_has_all_that_has_ended(rig, session):
    hand, queue = Hand(rig.url), rig.queue()
    job, served = queue.submit_job(range(20_000)), 0
    while served < MAX_JOB_ROWS_PER_READ + 900:
        served += len(serve(hand))
    reading = JobResults(session, job.id)
    assert (len(block(reading.fetch())), reading.pause_s) == (MAX_JOB_ROWS_PER_READ, 0)
    assert (len(block(reading.fetch())), reading.pause_s > 0) == (
        served - MAX_JOB_ROWS_PER_READ,
        True,
    )

    not_waiting = JobResults(session, job.id, wait=False)
    assert {not_waiting.pause_s for _ in not_waiting} == {0}
