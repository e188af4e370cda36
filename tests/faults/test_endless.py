"""Generators that never return."""

import signal

import psutil
import pytest

from jitney import TaskFailed
from support.waiting import until

ENDLESS = "q=support.handlers:endless"


def test_chunks_count_against_max_output_bytes(rig):
    rig.worker(ENDLESS, max_output_bytes=100_000)
    task, chunks = rig.queue().submit("endless:1000", stream=True), []
    with pytest.raises(TaskFailed, match="max_output_bytes is 100000"):
        task.result(20)
    with pytest.raises(TaskFailed):
        chunks.extend(task.stream())
    assert len(chunks) == 100
    rig.assert_drained()


@pytest.mark.parametrize("stream", [True, False])
def test_cancelling_closes_a_generator_that_yields_as_fast_as_it_can(rig, stream):
    rig.worker(ENDLESS)
    queue = rig.queue()
    task = queue.submit("endless:0", stream=stream)
    until(lambda: (rig.folder / "yields").exists())
    assert task.cancel()
    assert queue.submit("next").result(20) == "next"
    assert rig.journal("closed") == [["endless:0"], ["next"]]
    assert len(rig.journal("yields")) < 500_000


def await_held(rig, worker):
    """Start a stream of 50 MB, take Redis away, and wait until the generator stands still."""
    task = rig.queue().submit("gate:a " + " ".join(["huge:100000"] * 500), stream=True)
    until(lambda: task.status() == "running")
    rig.await_delivery()
    rig.main.kill()
    until(lambda: worker.events("redis_trouble"))
    (instance,), process = worker.children(), psutil.Process(worker.process.pid)
    before = process.memory_info().rss
    rig.open()
    until(lambda: process.memory_info().rss > before + 4 * 2**20)
    until(lambda: instance.cpu_percent(0.3) == 0)
    assert process.memory_info().rss < before + 40 * 2**20
    return task


def test_a_generator_waits_while_redis_is_down_and_then_goes_on(rig):
    rig.main = rig.server("appendonly yes", "appendfsync always")
    worker = rig.worker("q=support.handlers:spell")
    task = await_held(rig, worker)
    rig.main.start()
    assert [len(chunk) for chunk in task.stream()] == [6, *[100_000] * 500]
    assert not worker.events("instance_lost")


def test_a_worker_whose_generator_waits_for_redis_still_stops(rig):
    worker = rig.worker("q=support.handlers:spell", redis_outage_s=0.5)
    await_held(rig, worker)
    worker.signal(signal.SIGTERM)
    assert worker.process.wait(30) == 1


def test_a_streaming_neighbour_does_not_keep_a_hung_instance_alive(rig):
    (rig.folder / "both.py").write_text(
        "import time\n"
        "def run(texts):\n"
        "    while texts == ['hang']:\n"
        "        time.sleep(60)\n"
        "    yield 0, bytes(9 * 2**20)\n"
        "    return texts\n"
    )
    settings = {"batch_timeout_s": 2, "max_attempts": 1, "max_batch_size": 1}
    rig.worker("q=both:run", instances="cpu,cpu", **settings)
    queue = rig.queue()
    hung = queue.submit("hang", instance="w0/0")

    def stream_and_look():
        neighbour = queue.submit("x", instance="w0/1", stream=True)
        assert (neighbour.result(30), neighbour.forget()) == ("x", True)
        return hung.status() == "error"

    until(stream_and_look)
