"""Whose limits hold for a queue, and what a worker reports of trouble in Redis."""

import pytest

from jitney import BrokerUnavailable, TaskRejected
from support.rig import SCRIPTED
from support.scraping import metric
from support.servers import free_port
from support.waiting import until


def limit(rig, name="max_input_bytes"):
    return rig.inside().limits().get(name)


@pytest.mark.parametrize("beside", ["a live worker", "the last limits", "nothing"])
def test_a_worker_that_fails_to_load_leaves_no_limits(rig, beside):
    if beside != "nothing":
        first = rig.worker(max_input_bytes=1000)
        assert beside == "a live worker" or first.stop() == 0
    failed = rig.cli("worker", "q=nothing:here", "--max-input-bytes", "10")
    assert "cannot import" in failed.stderr
    assert limit(rig) == (None if beside == "nothing" else 1000)
    rig.queue().submit("x" * 100)


def test_the_limits_are_the_newest_ready_workers_and_return_when_it_leaves(rig):
    rig.worker(max_input_bytes=1000, tenant_weights="a=2")
    newer = rig.worker(max_input_bytes=10, option="load_gate=load", wait=False)
    until(lambda: len(rig.figures().workers) == 2)
    assert rig.queue().submit("x" * 100).result(30)
    rig.open("load")
    until(lambda: len(rig.consumers()) == 2)
    rig.await_delivery()
    with pytest.raises(TaskRejected, match="max_input_bytes is 10"):
        rig.queue().submit("x" * 100)
    assert rig.inside().tenant_weights() == {}
    assert newer.stop() == 0
    until(lambda: limit(rig) == 1000)
    assert rig.inside().tenant_weights() == {"a": 2}


def test_a_first_workers_limits_hold_while_it_loads(rig):
    rig.worker(max_input_bytes=2**25, option="load_gate=load", wait=False)
    until(lambda: limit(rig) == 2**25)


def test_after_a_loss_of_data_the_limits_are_back_before_a_task_is_served(rig):
    rig.worker(result_ttl_s=400)
    queue = rig.queue()
    for _ in range(3):
        rig.await_delivery()
        rig.inside().lose_all_before_a_submit()
        task = queue.submit("x")
        assert task.result(30) == "X"
        assert rig.inside().task_expiry_s(task.id.encode()) <= 400


def test_a_scripts_own_error_is_reported_as_that_and_not_retried_for_ever(rig):
    worker, queue = rig.worker(redis_outage_s=0.5), rig.queue()
    rig.inside().spoil_admission()
    with pytest.raises(BrokerUnavailable, match=r"script producer/admit failed.*kind of value"):
        queue.submit("x")
    rig.xadd(input=1)
    assert worker.process.wait(60) == 1
    assert "worker/admit_inbox" in worker.events("script_failed")[0]["reason"]
    assert not worker.events("redis_trouble")
    assert "another program writes" in worker.output.splitlines()[-1]


@pytest.mark.parametrize(
    ("text", "status", "sign"), [("needle", "ok", b"NEEDLE"), ("retry:x", "error", b"never x")]
)
def test_results_whose_reply_was_lost_are_counted_once(rig, text, status, sign):
    proxy, port = rig.proxy(), free_port()
    rig.worker(SCRIPTED, redis_url=proxy.url, metrics_port=port, max_attempts=1)
    queue = rig.queue()
    queue.submit("warm", result_ttl=0).result(30)
    rig.await_delivery()
    proxy.lose_reply_if = lambda request, reply: sign in request
    assert len(list(queue.map([text], return_exceptions=True))) == 1
    until(lambda: proxy.replies_lost)
    assert queue.submit("after").result(30) == "AFTER"
    rig.await_delivery()
    assert metric(port, "tasks_total", queue="q", status=status) == (3 if status == "ok" else 1)
