import subprocess
import sys

import pytest

from support.waiting import until


@pytest.mark.parametrize(
    "bug",
    [
        "from jitney.broker.consumer import signals; signals.command = lambda *_, **__: 1 / 0",
        "from jitney.worker.queue_worker import QueueWorker as W; W.receive = lambda *_: 1 / 0",
    ],
    ids=["signals", "replies"],
)
def test_a_bug_in_the_loop_stops_the_worker(rig, bug):
    program = f"{bug}\nfrom jitney.cli.main import main\nmain()"
    command = [sys.executable, "-c", program, "worker", "q=support.handlers:echo"]
    done = subprocess.run(command, env=rig.environment, capture_output=True, timeout=100)
    assert done.returncode == 1
    assert b"ZeroDivisionError" in done.stderr


def test_tasks_sent_one_by_one_run_once_and_in_order(rig):
    rig.worker()
    queue, texts = rig.queue(), [f"t{number}" for number in range(150)]
    assert [queue.submit(text).result(30) for text in texts] == [text.upper() for text in texts]
    assert rig.seen() == texts
    rig.assert_drained()


def test_a_full_inbox_on_a_server_that_refuses_writes_is_not_read_in_a_spin(rig):
    worker = rig.worker()
    with rig.redis.pipeline() as both:
        both.xadd("jitney:{q}:tasks", {"input": '"x"'}).config_set("min-replicas-to-write", 1)
        both.execute()
    until(lambda: worker.events("redis_trouble"))
    rig.redis.config_resetstat()
    until(lambda: rig.redis.info("stats")["total_connections_received"] >= 3, what="three tries")
    assert rig.redis.info("commandstats").get("cmdstat_xread", {"calls": 0})["calls"] <= 1


def test_a_lone_task_costs_the_worker_one_pull_and_one_report_with_a_pull(rig):
    rig.worker("q=support.handlers:echo")
    queue = rig.queue()

    def scripts_for_a_task():
        before = rig.redis.info("commandstats")["cmdstat_evalsha"]["calls"]
        queue.submit("x").result(30)
        return rig.redis.info("commandstats")["cmdstat_evalsha"]["calls"] - before

    # One is the client's. A batch that a loaded machine has slowed costs more, as does a heartbeat.
    until(lambda: [scripts_for_a_task() for _ in range(5)] == [4] * 5)
