"""The blocking reads that a worker's queues share."""

import asyncio
import threading

import pytest

from jitney.broker.consumer import signals as signals_module
from jitney.broker.consumer.signals import Signals
from jitney.broker.keys import Keys
from jitney.broker.redis.async_connection import AsyncConnections
from support.waiting import until


class Listener:
    """Runs Signals for the queues q0, q1 and so on, in a thread."""

    def __init__(self, url, count):
        self._loop = asyncio.new_event_loop()
        self._connections = AsyncConnections(url)
        signals = Signals(url, self._connections)
        self._queues = [signals.subscribe(Keys(f"q{n}"), lambda: None) for n in range(count)]
        self._task = self._loop.create_task(signals.run())
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._run()])
        self._thread.start()

    async def _run(self):
        await asyncio.wait([self._task])
        await self._connections.close()

    def _call(self, function):
        async def call():
            return function()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result(30)

    def arrival(self, number):
        return until(lambda: self._call(self._queues[number].take), what="an arrival")

    def watch_inbox(self, number):
        self._call(self._queues[number].watch_inbox)

    def close(self):
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join()
        self._loop.close()
        assert self._task.cancelled()


@pytest.fixture
def listen(rig, monkeypatch):
    monkeypatch.setattr(signals_module, "_BLOCK_S", 1000)  # No test is saved by a read's end.
    listeners = []

    def listen(count):
        listeners.append(Listener(rig.url, count))
        return listeners[-1]

    yield listen
    for listener in listeners:
        listener.close()


def signal_work(rig, number):
    rig.admin(f"q{number}").pause(False)


def await_blocked_reads(rig, count):
    until(lambda: rig.redis.info("clients")["blocked_clients"] == count)


def traffic(rig):
    stats = rig.redis.info("stats")
    return stats["total_net_input_bytes"] + stats["total_net_output_bytes"]


@pytest.mark.parametrize("count", [3, 100])
def test_each_queue_hears_its_own_signals_and_inbox(rig, listen, count):
    listener = listen(count)
    for number in (2, 0, 2):
        signal_work(rig, number)
        assert listener.arrival(number) == {"work"}
    rig.xadd("q1", input="1")
    assert listener.arrival(1) == {"inbox"}


@pytest.mark.parametrize("count", [1, 3, 100])
def test_an_inbox_is_heard_again_at_once_when_it_has_been_empty(rig, listen, count):
    listener = listen(count)
    for _ in range(3):
        rig.xadd("q0", input="1")
        assert listener.arrival(0) == {"inbox"}
        rig.redis.xtrim(Keys("q0").inbox, maxlen=0, approximate=False)
        listener.watch_inbox(0)


def test_a_large_input_that_stays_in_an_inbox_is_carried_once(rig, listen):
    listener = listen(2)
    rig.xadd("q0", input=bytes(2**20))
    listener.arrival(0)
    before = traffic(rig)
    for _ in range(5):
        signal_work(rig, 1)
        listener.arrival(1)
    assert traffic(rig) - before < 2**20


def test_a_busy_queues_read_does_not_name_the_quiet_ones(rig, listen):
    listener = listen(1000)
    signal_work(rig, 0)
    listener.arrival(0)
    await_blocked_reads(rig, 2)
    before = traffic(rig)
    for _ in range(10):
        signal_work(rig, 0)
        listener.arrival(0)
    assert traffic(rig) - before < 1000 * len(Keys("q0").signals)


def test_a_queue_that_has_fallen_quiet_again_is_still_heard(rig, listen, monkeypatch):
    listener = listen(100)
    for quiet_s in (1000, 0, 0, 1000, 1000):
        monkeypatch.setattr(signals_module, "_QUIET_S", quiet_s)
        signal_work(rig, 7)
        assert listener.arrival(7) == {"work"}


@pytest.mark.parametrize("stream", ["inbox", "signals"])
def test_a_stream_that_another_program_has_overwritten_deafens_no_other_queue(rig, listen, stream):
    rig.redis.set(getattr(Keys("q0"), stream), "overwritten")
    listener = listen(3)
    signal_work(rig, 1)
    assert listener.arrival(1) == {"work"}
