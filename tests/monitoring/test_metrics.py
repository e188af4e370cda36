import re
import signal
import subprocess
import sys

import pytest

from jitney import JitneyError
from support.rig import JITNEY, ROOT, SCRIPTED
from support.scraping import get, metric
from support.servers import free_port
from support.waiting import until


def probes(port):
    return get(port, "/healthz")[0], get(port, "/readyz")[0]


def test_each_result_is_counted_once_wherever_it_was_made(rig):
    port, queue = free_port(), rig.queue()
    rig.worker(metrics_port=port, max_batch_size=4, max_attempts=1)
    assert metric(port, "tasks_total") == 0
    cancelled = rig.block(queue)
    tasks = [*queue.submit_many(["a", "b", "c", "refuse"]), queue.submit("x", ttl=0.05)]
    until(lambda: rig.consumers() == {"w0/0": -1})
    assert metric(port, "instance_consumers", queue="q", instance_id="w0/0") == -1
    rig.xadd(colour="red")
    until(lambda: tasks[-1].status() == "expired")
    assert cancelled.cancel()
    assert [metric(port, f"queue_{name}") for name in ("running", "deferred")] == [0, 4]
    rig.open()
    with pytest.raises(JitneyError):
        queue.submit("exit").result(30)

    until(lambda: metric(port, "tasks_total") == 8)
    expected = {"ok": 3, "error": 2, "rejected": 1, "expired": 1, "cancelled": 1}
    assert {one: metric(port, "tasks_total", queue="q", status=one) for one in expected} == expected
    assert [metric(port, "batches_total", reason=why) for why in ("full", "timeout")] == [1, 2]
    assert [metric(port, f"batch_size_{part}") for part in ("count", "sum")] == [2, 5]
    assert metric(port, "queue_wait_seconds_count") == 6
    assert metric(port, "instance_busy_seconds_total") == pytest.approx(
        metric(port, "run_seconds_sum")
    )
    assert until(lambda: metric(port, "instance_restarts_total")) == 1
    assert (metric(port, "queue_dead"), metric(port, "queue_dead_ordinary")) == (2, 1)
    queue.submit("again").result(30)
    until(lambda: metric(port, "device_memory_bytes") > 2**20)

    page = (ROOT / "docs/monitoring.md").read_text()
    names = re.findall(r"^# TYPE (jitney_\w+)", get(port, "/metrics")[1], re.MULTILINE)
    assert {name: len(re.findall(f"`{name}[`{{]", page)) for name in names} == dict.fromkeys(
        names, 1
    )


def test_probes_tell_the_truth(rig):
    port = free_port()
    worker = rig.worker(metrics_port=port, option="load_gate=load", wait=False)
    until(lambda: "loaded its handler" in get(port, "/readyz")[1])
    assert probes(port) == (200, 503)
    rig.open("load")
    rig.block(rig.queue())
    assert probes(port) == (200, 200), "a long batch is no trouble"

    rig.main.kill()
    until(lambda: "Redis cannot be reached" in get(port, "/readyz")[1])
    assert probes(port) == (200, 503)
    assert (metric(port, "queue_readable"), metric(port, "queue_waiting")) == (0, None)
    rig.main.start()
    until(lambda: probes(port) == (200, 200))

    (rig.folder / "gate-load").unlink()
    worker.children()[0].kill()
    until(lambda: probes(port) == (200, 503), what="a restarting instance to be unready")
    assert "cannot serve metrics" in rig.cli("worker", "embed", "--metrics-port", str(port)).stderr


def test_a_worker_whose_loop_is_stuck_is_not_alive(rig):
    port = free_port()
    program = (
        "import time; from jitney.worker.dispatch.dispatcher import Dispatcher\n"
        "Dispatcher.instance_reported = lambda *_: time.sleep(3600)\n"
        "from jitney.cli.main import main; main()"
    )
    command = [sys.executable, "-c", program, "worker", SCRIPTED, "--metrics-port", str(port)]
    with subprocess.Popen(command, env=rig.environment) as worker:
        try:
            until(lambda: probes(port) == (200, 200))
            rig.queue().submit("stuck")
            until(lambda: get(port, "/healthz")[0] == 503)
        finally:
            worker.kill()


def test_the_autoscaler_sees_a_new_an_orphaned_and_a_due_task_with_no_worker(rig):
    port, worker_port, queue = free_port(), free_port(), rig.queue()
    command = [*JITNEY, "exporter", "named", "--metrics-port", str(port)]
    with subprocess.Popen(command, env=rig.environment | {"JITNEY_CELERY": "1"}) as exporter:
        try:
            until(lambda: probes(port) == (200, 200))
            assert metric(port, "queue_waiting", queue="named") == 0
            rig.redis.lpush("named", "a Celery message")
            assert metric(port, "queue_waiting", queue="named") == 1

            def waiting():
                return metric(port, "queue_waiting", queue="q")

            rig.xadd(input='"gate:a"')
            until(lambda: waiting() == 1)
            until(lambda: metric(port, "queue_oldest_wait_seconds", queue="q") > 0)
            victim = rig.worker(lease_s=1)
            until(lambda: waiting() == 0 and rig.seen())
            victim.kill()
            until(lambda: waiting() == 1)
            queue.submit("not yet", delay=1000)
            queue.submit("due", delay=0.1)
            until(lambda: waiting() == 2)

            rig.open()
            rig.worker(metrics_port=worker_port)
            until(lambda: waiting() == 0 == metric(port, "queue_oldest_wait_seconds", queue="q"))
            assert until(lambda: metric(worker_port, "tasks_reclaimed_total")) == 1
            rig.main.kill()
            assert (probes(port), waiting()) == ((200, 503), None)
        finally:
            exporter.terminate()
    assert exporter.returncode == 0


def test_status_watch_shows_rates_until_it_is_interrupted(rig):
    rig.worker()
    screen, queue = rig.folder / "screen", rig.queue()
    environment = rig.environment | {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "120"}
    with screen.open("wb") as out:
        watch = subprocess.Popen([*JITNEY, "status", "--watch"], env=environment, stdout=out)
    try:
        row = r"q( +\d+){6} +[\d.]+ s +[1-9][\d,]* +serving[\s\S]*w0/0 cpu"
        until(lambda: queue.submit("x").result(30) and re.search(row, screen.read_text()))
    finally:
        watch.send_signal(signal.SIGINT)
    assert watch.wait(30) == 0
