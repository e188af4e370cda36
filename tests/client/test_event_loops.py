"""AsyncQueue works in any event loop that calls it, and needs no thread."""

import asyncio
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

from jitney import AsyncQueue, JitneyError
from support.hand import Hand
from support.waiting import until


def test_no_call_starts_a_thread(rig, monkeypatch):
    rig.worker()
    started = []
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(thread.name))

    async def use():
        async with AsyncQueue("q", rig.url) as queue:
            task = await queue.submit("a", id="chosen")
            assert (await task.result(30), await task.forget()) == ("A", True)
            later = await queue.submit("b", delay=1000)
            with pytest.raises(TimeoutError):
                await later.result(0.01)
            assert (await later.status(), await later.cancel()) == ("delayed", True)
            assert [one async for one in queue.map(["cd"])] == ["CD"]
            job = await queue.submit_job(["e"])
            assert [one async for one in job.results()] == ["E"]

    asyncio.run(use())
    assert started == []


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_result_that_is_not_stored_reaches_a_later_loop(rig, run):
    hand, queue = Hand(rig.url), AsyncQueue("q", rig.url)
    task = run(queue.submit("x", result_ttl=0))
    hand.serve()
    until(lambda: not rig.inside().stored_for_tasks())
    assert run(task.result(30)) == "x"


def test_a_loop_that_has_stopped_holds_up_no_other(rig):
    rig.worker()
    queue = AsyncQueue("q", rig.url)
    with asyncio.Runner() as stopped:
        task = stopped.run(queue.submit("gate:a"))
        threading.Timer(0.05, rig.open).start()
        assert asyncio.run(task.result(30)) == "GATE:A"


def test_loops_in_several_threads_share_one_client(rig):
    rig.worker()
    queue = AsyncQueue("q", rig.url)

    async def caller(name):
        tasks = [await queue.submit(f"{name}{number}", result_ttl=0) for number in range(100)]
        return [await task.result(30) for task in tasks]

    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda name: asyncio.run(caller(name)), "abcd"))
    assert outputs == [[f"{name}{number}" for number in range(100)] for name in "ABCD"]


def test_successive_loops_leave_no_connections(rig):
    rig.worker()
    queue = AsyncQueue("q", f"{rig.url}?client_name=looping")

    async def once():
        return await (await queue.submit("x")).result(30)

    assert [asyncio.run(once()) for _ in range(20)] == ["X"] * 20
    until(lambda: "looping" not in {one["name"] for one in rig.redis.client_list()})


def test_closing_ends_the_waits_and_frees_the_reply_stream(rig):
    Hand(rig.url)

    async def use():
        queue = AsyncQueue("q", rig.url)
        waiting = asyncio.create_task((await queue.submit("x")).result())
        await asyncio.sleep(0)
        await queue.close()
        with pytest.raises(JitneyError, match="is closed"):
            await waiting
        return asyncio.all_tasks() - {asyncio.current_task()}

    assert asyncio.run(use()) == set()
    assert not rig.inside().stored_for_readers()


def test_a_caller_that_is_cancelled_takes_no_other_submit_with_it(rig):
    hand = Hand(rig.url)

    async def use():
        async with AsyncQueue("q", rig.url) as queue:
            first, second = (asyncio.create_task(queue.submit(number)) for number in range(2))
            await asyncio.sleep(0)
            first.cancel()
            await second

    asyncio.run(use())
    assert hand.serve() == [0, 1]


def test_map_sends_inputs_that_are_slow_to_come_though_they_block_the_loop(rig):
    Hand(rig.url)

    def slowly():
        for number in range(3):
            time.sleep(0.02)
            yield number
        raise RuntimeError(f"{rig.figures().waiting} were sent")

    async def use():
        async with AsyncQueue("q", rig.url) as queue:
            await anext(queue.map(slowly()))

    with pytest.raises(RuntimeError, match="3 were sent"):
        asyncio.run(use())


DROPS_ITS_LOOP = """
import asyncio, gc, jitney

queue = jitney.AsyncQueue("q")

async def once():
    return await (await queue.submit("x")).result(30)

for closes in (True, False, True):
    loop = asyncio.new_event_loop()
    print(loop.run_until_complete(once()))
    if closes:
        loop.close()
    gc.collect()
"""


def test_a_program_that_drops_its_loops_with_the_client_open_hears_nothing_of_it(rig):
    rig.worker()
    command = [sys.executable, "-P", "-c", DROPS_ITS_LOOP]
    done = subprocess.run(command, env=rig.environment, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("X\n" * 3, "")
