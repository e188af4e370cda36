import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from jitney import BrokerUnavailable, QueueFull, TaskNotFound
from support.waiting import until


def test_a_restart_with_data_keeps_finished_outputs_and_runs_nothing_twice(rig):
    rig.main = rig.server("appendonly yes", "appendfsync always")
    worker, queue = rig.worker(max_batch_size=1), rig.queue()
    tasks = [rig.block(queue), *queue.submit_many(list("bcd"))]
    until(lambda: rig.consumers() == {"w0/0": -1})
    rig.main.kill()
    rig.open()
    until(lambda: "b" in rig.seen() and worker.events("redis_trouble"))
    rig.main.start()
    assert [task.result(30) for task in tasks] == ["GATE:A", *"BCD"]
    assert (rig.seen(), len(rig.journal("loads"))) == (["gate:a", *"bcd"], 1)
    rig.assert_drained()


@pytest.mark.parametrize("how", ["restart", "flush"])
def test_after_a_loss_of_data_callers_get_an_error_and_new_tasks_are_served(rig, how):
    rig.worker(max_queue_size=7)
    queue = rig.queue()
    lost = rig.block(queue)
    if how == "flush":
        rig.redis.flushall()
    else:
        rig.main.kill()
        rig.main.start()
    with pytest.raises(TaskNotFound, match="lost its data"):
        lost.result(30)
    # A pull can list the worker again before a heartbeat has restored its limits.
    until(lambda: rig.consumers() and rig.inside().limits())
    with pytest.raises(QueueFull, match="max_queue_size is 7"):
        queue.submit_many(["new"] * 8)
    rig.open()
    rig.assert_drained()
    assert rig.seen() == ["gate:a", *["new"] * 7]


def test_a_redis_that_stays_down_is_an_error_not_a_hang(rig, monkeypatch):
    monkeypatch.setenv("JITNEY_REDIS_RETRY_S", "0.3")
    monkeypatch.setenv("JITNEY_REDIS_OUTAGE_S", "0.5")
    worker, queue = rig.worker(), rig.queue()
    task = rig.block(queue, stream=True)
    rig.main.kill()
    for use in (task.result, task.status, lambda: queue.submit(1), lambda: list(task.stream())):
        with pytest.raises(BrokerUnavailable, match="cannot reach Redis"):
            use()
    rig.open()
    assert worker.stop() == 1
    assert "returns when its lease ends" in worker.output


@pytest.mark.parametrize("trouble", ["cut", "swallow", "script flush", "workers lost"])
def test_work_resumes_with_no_reload(rig, trouble):
    proxy = rig.proxy()
    url = f"{proxy.url}?socket_timeout=2"
    worker = rig.worker(redis_url=url, option="batch_s=0.01")
    queue, texts = rig.queue(url=url), [str(number) for number in range(2000)]
    tasks = queue.submit_many(texts, reply_to="me")
    tasks[100].result(30)
    if trouble == "cut":
        proxy.cut()
    elif trouble == "swallow":
        proxy.swallow()
        until(lambda: worker.events("redis_trouble"))
        proxy.recover()
    elif trouble == "script flush":
        rig.redis.script_flush()
    else:
        rig.inside().lose_workers()
    assert queue.submit("after").result(60) == "AFTER"
    assert [task.result(60) for task in tasks] == texts
    assert sorted(int(result["output"][1:]) for result in rig.results(2000, "me")) == list(
        range(2000)
    )
    assert len(rig.journal("loads")) == 1
    rig.assert_drained()


@pytest.mark.parametrize("lost", ["admit", "pull", "finish", "result"])
def test_a_lost_reply_means_one_run_and_one_answer(rig, lost):
    proxy = rig.proxy()
    rig.worker(redis_url=proxy.url)
    queue = rig.queue(url=proxy.url)
    queue.submit("warm").result(30)
    proxy.lose_reply_if = {
        "admit": lambda request, reply: b"needle" in request,
        "pull": lambda request, reply: b"needle" in reply,
        "finish": lambda request, reply: b"NEEDLE" in request,
        "result": lambda request, reply: b"NEEDLE" in reply,
    }[lost]
    task = queue.submit("needle", reply_to="me")
    assert (task.result(30), task.details["attempts"]) == ("NEEDLE", 1)
    # The caller may have its result before the worker's reply is lost, or its call repeated.
    until(lambda: proxy.replies_lost)
    assert queue.submit("after").result(30) == "AFTER"
    rig.assert_drained()
    assert (proxy.replies_lost, len(rig.results(1, "me"))) == (1, 1)
    assert rig.seen() == ["warm", "needle", "after"]


@pytest.mark.parametrize("task_id", [None, "chosen"])
def test_a_submit_whose_reply_is_lost_runs_once_though_its_result_has_expired(rig, task_id):
    proxy = rig.proxy()
    rig.worker()
    queue = rig.queue(url=proxy.url)
    queue.submit("warm").result(30)
    known = rig.inside().task_ids()

    def has_come_and_gone():
        return "needle" in rig.seen() and rig.inside().task_ids() == known

    proxy.lose_reply_if = lambda request, reply: b"needle" in request and until(has_come_and_gone)
    queue.submit("needle", id=task_id, result_ttl=0.01)
    assert (queue.submit("after").result(30), proxy.replies_lost) == ("AFTER", 1)
    assert rig.seen() == ["warm", "needle", "after"]


def test_a_result_is_found_even_if_its_reply_stream_is_lost(rig):
    proxy = rig.proxy()
    task = rig.queue(url=proxy.url).submit("x")
    proxy.swallow()
    rig.worker()
    assert len(until(rig.inside().reply_streams)) == 1
    rig.inside().lose_reply_streams()
    proxy.recover()
    proxy.cut()
    assert task.result(30) == "X"


def test_a_full_redis_refuses_new_tasks_and_workers_drain_it(rig):
    queue = rig.queue()
    tasks = queue.submit_many(["x" * 1000] * 500)
    for number in range(300):
        rig.xadd(input=number)
    rig.redis.config_set("maxmemory", 1)
    with pytest.raises(QueueFull, match="maxmemory") as caught:
        queue.submit("one more")
    assert caught.value.code == "redis_full"
    rig.worker("q=support.handlers:echo")
    assert [task.result(30) for task in tasks] == ["x" * 1000] * 500
    assert len(rig.results(300)) == 300
    rig.assert_drained()


def test_a_spell_as_a_replica_is_sat_out(rig):
    worker, queue = rig.worker(), rig.queue()
    task, silent = rig.block(queue), rig.server()
    silent.process.send_signal(signal.SIGSTOP)
    rig.redis.replicaof("127.0.0.1", silent.port)
    rig.open()
    with ThreadPoolExecutor(1) as pool:
        submitted = pool.submit(queue.submit, "during")
        assert "replica" in until(lambda: worker.events("redis_trouble"))[0]["reason"]
        rig.redis.replicaof("no", "one")
        assert (task.result(30), submitted.result().result(30)) == ("GATE:A", "DURING")
    assert rig.seen() == ["gate:a", "during"]


def test_a_draining_worker_leaves_a_redis_that_came_back_empty(rig):
    worker = rig.worker()
    rig.block(rig.queue())
    worker.signal(signal.SIGTERM)
    rig.main.kill()
    rig.open()
    until(lambda: not worker.children())
    rig.main.start()
    assert worker.process.wait(30) == 0
