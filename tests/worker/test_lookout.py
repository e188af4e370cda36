import itertools
import random
import signal
import subprocess
import sys
import time

from support.waiting import until


def demand_stands(rig):
    return any(map(rig.redis.get, rig.redis.keys("jitney:{q}:standing:*")))


def keep_brief(rig, queue):
    """A demand is left standing only after a brief batch, and on a busy host some are not."""
    queue.submit("warm").result(30)
    return demand_stands(rig)


def pull_while_frozen(rig, worker, queue, text):
    """A task that Redis has given to the worker while that was stopped, as it still is."""

    def attempt():
        if not keep_brief(rig, queue):
            return None
        worker.signal(signal.SIGSTOP)
        task = queue.submit(text)
        if rig.figures().deferred == 1:
            return task
        assert task.cancel()
        worker.signal(signal.SIGCONT)
        return None

    return until(attempt, what="a standing pull")


def test_an_idle_worker_gets_a_task_without_a_trip_of_its_own(rig):
    worker, queue = rig.worker(), rig.queue()
    task = pull_while_frozen(rig, worker, queue, "x")
    worker.signal(signal.SIGCONT)
    assert task.result(30) == "X"
    rig.assert_drained()


def test_a_worker_that_drains_or_dies_loses_no_task_of_a_standing_pull(rig):
    queue = rig.queue()
    for end in (signal.SIGTERM, signal.SIGKILL):
        worker = rig.worker(lease_s=2)
        task = pull_while_frozen(rig, worker, queue, end.name)
        worker.signal(end)
        worker.signal(signal.SIGCONT)
        worker.process.wait(60)
        rescuer = rig.worker()
        assert (task.result(30), task.details["attempts"]) == (end.name, 1)
        assert rescuer.stop() == 0
    rig.assert_drained()


def test_a_standing_pulls_lost_reply_means_one_run(rig):
    proxy = rig.proxy()
    rig.worker(redis_url=proxy.url)
    queue, texts, sent = rig.queue(), (f"needle {n}" for n in itertools.count()), []
    proxy.lose_reply_if = lambda request, reply: b"XREAD" in request and b"needle" in reply

    def send():
        sent.append(next(texts))
        assert queue.submit(sent[-1]).result(30) == sent[-1].upper()
        return proxy.replies_lost

    until(send)
    assert rig.seen() == sent
    rig.assert_drained()


def test_tasks_that_race_the_withdrawal_of_a_demand_run_once_and_in_order(rig):
    rig.worker()
    queue, chance, texts = rig.queue(), random.Random(8), [f"t{n}" for n in range(150)]
    for text in texts:
        assert queue.submit(text).result(30) == text.upper()
        time.sleep(chance.uniform(0.017, 0.021))  # The worker publishes its counts after 20 ms.
    assert rig.seen() == texts
    rig.assert_drained()


def test_a_bug_in_the_lookout_stops_the_worker(rig):
    program = (
        "from jitney.cli.main import main\n"
        "from jitney.worker.courier import Courier\n"
        "Courier.noticed = lambda *_: 1 / 0\n"
        "main()"
    )
    command = [sys.executable, "-c", program, "worker", "q=support.handlers:echo"]
    rig.xadd(input=1)
    done = subprocess.run(command, env=rig.environment, capture_output=True, timeout=100)
    assert done.returncode == 1
    assert b"ZeroDivisionError" in done.stderr
