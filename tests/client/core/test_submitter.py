import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import psutil
import pytest

from jitney import AsyncQueue, BrokerUnavailable, QueueFull, TaskRejected
from support.hand import Hand
from support.waiting import until


def scripts_run(rig):
    return rig.redis.info("commandstats")["cmdstat_evalsha"]["calls"]


def gathered(url, *submits):
    async def main():
        async with AsyncQueue("q", url) as queue:
            sending = (queue.submit(value, **options) for value, options in submits)
            return await asyncio.gather(*sending, return_exceptions=True)

    return asyncio.run(main())


def test_threads_that_submit_during_a_round_trip_share_the_next(rig, monkeypatch):
    hand, queue = Hand(rig.url), rig.queue()
    queue.submit("first")
    before = scripts_run(rig)
    rig.main.process.send_signal(signal.SIGSTOP)
    until(lambda: psutil.Process(rig.main.process.pid).status() == psutil.STATUS_STOPPED)
    submitter = queue.session._submitter
    monkeypatch.setattr(submitter, "admit", Mock(wraps=submitter.admit))
    with ThreadPoolExecutor(50) as pool:
        sent = [pool.submit(queue.submit, number) for number in range(2)]
        until(lambda: len(submitter.admit.call_args_list) == 2)
        sent += [pool.submit(queue.submit, number) for number in range(2, 50)]
        until(lambda: submitter._batcher._waiting.qsize() == 48)
        assert not any(future.done() for future in sent)
        rig.main.process.send_signal(signal.SIGCONT)
    assert scripts_run(rig) - before == 3
    served = hand.serve(100)
    assert sorted(served[1:]) == [future.result().result(30) for future in sent] == list(range(50))


def test_coroutines_share_round_trips_and_keep_their_order(rig):
    hand = Hand(rig.url)
    before = scripts_run(rig)
    gathered(rig.url, *((number, {}) for number in range(1000)))
    assert scripts_run(rig) - before < 200
    assert [number for _ in range(5) for number in hand.serve(200)] == list(range(1000))


def test_each_task_of_a_shared_round_trip_has_its_own_options_and_its_own_fate(rig):
    hand = Hand(rig.url, max_queue_size=3)
    outcomes = gathered(
        rig.url,
        ("a", {"id": "x"}),
        ("a", {"id": "x"}),
        ("b", {"id": "x"}),
        ("c", {"priority": "urgent"}),
        ("d", {"priority": "high"}),
        ("e", {}),
        ("f", {}),
    )
    codes = [one.code if isinstance(one, TaskRejected) else "" for one in outcomes]
    assert codes == ["", "", "id_conflict", "invalid_task", "", "", "queue_full"]
    assert hand.serve() == ["d", "a", "e"]


def test_when_redis_fills_in_mid_round_trip_only_the_later_tasks_are_refused(rig):
    hand = Hand(rig.url)
    rig.redis.config_set("maxmemory", rig.redis.info("memory")["used_memory"] + 2 * 2**20)
    outcomes = gathered(rig.url, *((bytes(40_000), {"tenant": str(n)}) for n in range(100)))
    admitted = {str(n).encode() for n, one in enumerate(outcomes) if not isinstance(one, QueueFull)}
    assert 0 < len(admitted) < 100
    assert {task.tenant for _ in range(4) for task in hand.pull(100)} == admitted


def test_an_outage_reaches_every_caller_and_the_client_works_after_it(rig, monkeypatch):
    monkeypatch.setenv("JITNEY_REDIS_RETRY_S", "0.2")
    queue = rig.queue()
    queue.submit("before")
    rig.main.kill()
    with ThreadPoolExecutor(20) as pool:
        errors = [
            future.exception() for future in [pool.submit(queue.submit, 1) for _ in range(20)]
        ]
    assert all(type(one) is BrokerUnavailable and "cannot reach" in str(one) for one in errors)
    assert len(set(map(id, errors))) == 20
    rig.main.start()
    queue.submit("after")
    assert Hand(rig.url).serve() == ["after"]


def test_a_cancelled_submit_harms_no_other_and_the_thread_goes_with_its_client(rig):
    before = set(threading.enumerate())

    async def main():
        async with AsyncQueue("q", rig.url) as queue:
            unwanted, wanted = (asyncio.create_task(queue.submit(text)) for text in "ab")
            await asyncio.sleep(0)
            unwanted.cancel()
            with pytest.raises(asyncio.CancelledError):
                await unwanted
            assert await (await wanted).status() == "waiting"

    asyncio.run(main())
    until(lambda: set(threading.enumerate()) <= before)


def test_tasks_that_nobody_holds_are_forgotten(rig):
    queue = rig.queue()
    kept = queue.submit("kept")
    for _ in range(20):
        queue.submit_many(range(500))
    assert len(queue.session.reader._tracked) < 6000
    assert Hand(rig.url).serve(1) == [kept.result(30)]


def test_a_task_that_may_have_been_admitted_is_never_called_refused(rig, monkeypatch):
    monkeypatch.setenv("JITNEY_REDIS_RETRY_S", "0.3")
    proxy = rig.proxy()
    queue = rig.queue(url=proxy.url)
    queue.submit("warm")
    proxy.lose_reply_if = lambda request, _: (
        b"needle" in request and rig.redis.config_set("maxmemory", 1)
    )
    with pytest.raises(BrokerUnavailable):
        queue.submit("needle")
    assert rig.figures().waiting == 2


INTERRUPTED = """
import random, signal, jitney
from jitney.broker.redis.calls import command
queue, inner, chance = jitney.Queue("q"), [], random.Random(1)
warm = queue.submit("warm")
signal.signal(signal.SIGALRM, lambda *_: inner.append(queue.submit("inner")))
signal.setitimer(signal.ITIMER_REAL, 0.001)
while not inner:
    queue.submit("outer")
uses = warm.status, lambda: queue.submit("x")
for outer, use in (uses, uses[::-1]):
    signal.signal(signal.SIGALRM, lambda *_: inner.append(use()))
    for count in range(len(inner), len(inner) + 400):
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 3e-4))
        while len(inner) == count:
            outer()

def interrupt(*_):
    fired.append(True)  # Raising alone may not end the loop: a finaliser swallows what it meets.
    raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt)
numbers = command("EXISTS", *range(2000))
for use in (lambda: queue.submit("x"), lambda: queue.session.driver._own.call(numbers)):
    for _ in range(150):
        fired = []
        try:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-3))
            while not fired:
                use()
        except KeyboardInterrupt:
            pass
print(queue.submit("last").status())
"""


def test_a_signals_handler_may_submit_or_raise_in_mid_submit(rig):
    command = [sys.executable, "-c", INTERRUPTED]
    done = subprocess.run(command, env=rig.environment, capture_output=True, timeout=100)
    assert done.stdout == b"waiting\n", done.stderr
