"""No wait of a client is silent, and each takes a timeout."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jitney import AsyncQueue
from support.waiting import until

UNSERVED = "no worker serves the queue 'q'"
WAITS = {
    "map": lambda queue, **timeout: list(queue.map(["x"], **timeout)),
    "result": lambda queue, **timeout: queue.submit("x").result(**timeout),
    "stream": lambda queue, **timeout: list(queue.submit("x", stream=True).stream(**timeout)),
    "job's end": lambda queue, **timeout: queue.submit_job(["x"]).wait(**timeout),
    "job's results": lambda queue, **timeout: list(queue.submit_job(["x"]).results(**timeout)),
}


def logged(caplog):
    return [record.message for record in caplog.records if record.name == "jitney"]


def test_each_wait_logs_once_that_no_worker_serves_the_queue_and_goes_on(rig, caplog):
    with ThreadPoolExecutor(len(WAITS)) as threads:
        waits = [threads.submit(wait, rig.queue(), timeout=200) for wait in WAITS.values()]
        until(lambda: len(logged(caplog)) >= len(WAITS))
        looks = rig.redis.info("commandstats")["cmdstat_xread"]["calls"]
        until(lambda: rig.redis.info("commandstats")["cmdstat_xread"]["calls"] > looks + 12)
        rig.worker()
        assert [wait.result() for wait in waits][:2] == [["X"], "X"]
    assert logged(caplog) == [f"jitney is waiting, since {UNSERVED}"] * len(WAITS)
    assert {record.levelno for record in caplog.records} == {logging.WARNING}


def test_an_async_map_with_no_timeout_logs_it_too(rig, caplog):
    async def wait():
        async with AsyncQueue("q", rig.url) as queue:
            waiting = asyncio.ensure_future(anext(queue.map(["x"])))
            await asyncio.to_thread(until, lambda: logged(caplog))
            waiting.cancel()
            await asyncio.gather(waiting, return_exceptions=True)

    asyncio.run(wait())
    assert UNSERVED in logged(caplog)[0]


def test_a_chain_names_the_stage_that_has_no_worker(rig, caplog):
    rig.worker()
    with ThreadPoolExecutor(1) as thread:
        task = rig.queue().submit("x", then=["typo"])
        thread.submit(task.result, 200)
        until(lambda: any("no worker serves the queue 'typo'" in one for one in logged(caplog)))
        task.cancel()


@pytest.mark.parametrize("name", WAITS)
def test_a_timeout_names_the_cause(rig, monkeypatch, name):
    monkeypatch.setattr(
        "jitney.client.core.diagnosis._ASK_WAIT_S", 60
    )  # The machine may be loaded.
    with pytest.raises(TimeoutError, match=rf"after 0\.05 s.*: {UNSERVED}"):
        WAITS[name](rig.queue(), timeout=0.05)


def test_the_async_twins_time_out(rig):
    async def wait():
        async with AsyncQueue("q", rig.url) as queue:
            task, job = await queue.submit("x", stream=True), await queue.submit_job(["x"])
            for waiting in (
                queue.map(["x"], timeout=0.05),
                task.stream(0.05),
                job.results(timeout=0.05),
            ):
                with pytest.raises(TimeoutError, match=r"has no next \w+ after 0\.05 s"):
                    await anext(waiting)

    asyncio.run(wait())


def test_a_map_that_times_out_cancels_what_is_in_flight(rig):
    with pytest.raises(TimeoutError, match="map has no next output"):
        list(rig.queue().map(["x", "y"], timeout=0.05))
    assert rig.figures().waiting == 0


def test_a_map_times_out_while_it_waits_for_room(rig):
    rig.worker(max_queue_size=1)
    rig.admin().pause(True)
    rig.queue().submit("fills the queue")
    with pytest.raises(TimeoutError, match="map has no next output"):
        list(rig.queue().map(["x"], timeout=0.05))


def test_the_time_that_the_caller_takes_does_not_count_against_the_timeout(rig, monkeypatch):
    rig.worker()
    skipped_s, now = [0], time.monotonic
    clock = type("Clock", (), {"monotonic": staticmethod(lambda: now() + skipped_s[0])})
    monkeypatch.setattr("jitney.client.waiting.time", clock)
    outputs = []
    for output in rig.queue().map(["a", "b", "c"], window=1, timeout=100):
        outputs.append(output)
        skipped_s[0] += 1000
    assert outputs == ["A", "B", "C"]
