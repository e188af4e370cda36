"""`map` against real workers, where rows share entries."""

import asyncio
import itertools
import threading

import pytest

from jitney import AsyncQueue, BrokerUnavailable, Queue, TaskExpired, TaskFailed
from jitney.base.values import codec
from support.waiting import until


def test_each_row_has_its_own_fate_and_a_failed_one_becomes_a_dead_letter(rig):
    rig.worker(max_attempts=2, retry_backoff_s=0.01)
    texts = [f"t{number}" for number in range(100)]
    fates = {3: "raise", 20: "refuse", 21: "unsendable", 40: "exit", 70: "retry:x", 80: "flaky:1"}
    texts = [fates.get(number, text) for number, text in enumerate(texts)]
    outputs = list(rig.queue().map(texts, return_exceptions=True))
    failed = [text for text, out in zip(texts, outputs, strict=True) if out != text.upper()]
    assert failed == ["raise", "refuse", "unsendable", "exit", "retry:x"]
    assert all(type(outputs[texts.index(text)]) is TaskFailed for text in failed)
    letters = [codec.decode(one.input, "msgpack") for one in rig.admin().dead_letters()]
    assert sorted(letters) == ["exit", "raise", "refuse", "retry:x", "unsendable"]
    rig.assert_drained()
    assert not rig.inside().stored_for_tasks()


def test_rows_share_entries_and_batches_keep_to_their_limit(rig):
    rig.worker(max_batch_size=10)
    queue, texts = rig.queue(), [f"t{number}" for number in range(300)]
    rig.block(queue)
    outputs = []
    reader = threading.Thread(target=lambda: outputs.extend(queue.map(texts, size=2)))
    reader.start()
    until(lambda: rig.figures().waiting == 300)
    assert rig.inside().entries() < 70
    rig.open()
    reader.join()
    assert outputs == [text.upper() for text in texts]
    assert max(map(len, rig.journal())) == 5


def test_a_row_that_kills_its_worker_fails_alone(rig):
    rig.worker(lease_s=1, max_attempts=1)
    outputs, texts = [], ["a", "b", "kill-worker", "c"]
    rows = rig.queue().map(texts, return_exceptions=True)
    reader = threading.Thread(target=lambda: outputs.extend(rows))
    reader.start()
    for _ in range(3):
        rig.workers[-1].process.wait(60)
        rig.worker(lease_s=1, max_attempts=1, wait=False)
    reader.join()
    assert [getattr(output, "code", output) for output in outputs] == ["A", "B", "crashed", "C"]
    assert rig.figures().dead == 1


def test_rows_expire_one_by_one(rig):
    rig.worker()
    queue = rig.queue()
    rig.block(queue)
    outputs = list(queue.map(list("abc"), ttl=0.05, return_exceptions=True))
    assert list(map(type, outputs)) == [TaskExpired] * 3


def test_a_few_slow_rows_spread_over_all_instances(rig, monkeypatch):
    monkeypatch.setattr("jitney.client.intake.LINGER_S", 60)  # A slow machine sends them whole too.
    for _ in range(2):
        rig.worker(instances="cpu,cpu", max_batch_size=2)
    texts, outputs = [f"gate:{number // 2}" for number in range(8)], []
    reader = threading.Thread(target=lambda: outputs.extend(rig.queue().map(texts)))
    reader.start()
    until(lambda: rig.figures().running == 8)
    for gate in range(4):
        rig.open(gate)
    reader.join()
    assert outputs == [text.upper() for text in texts]


def test_a_row_runs_while_the_next_is_slow_to_come_and_its_output_does_not_wait_for_more(rig):
    rig.worker()

    def trickle():
        for number in itertools.count():
            yield f"t{number}"
            until(lambda number=number: f"t{number}" in rig.seen())
            rig.await_delivery()

    assert next(rig.queue().map(trickle())) == "T0"
    assert len(rig.seen()) < 100, "far fewer than the window"


def test_the_same_holds_for_an_async_map(rig):
    rig.worker()

    async def trickle():
        for text in "abc":
            yield text
            await asyncio.to_thread(until, lambda text=text: text in rig.seen())

    async def main():
        async with AsyncQueue("q", rig.url) as queue:
            return [output async for output in queue.map(trickle())]

    assert asyncio.run(main()) == ["A", "B", "C"]


def test_a_failure_to_send_while_the_next_row_is_slow_to_come_is_raised(rig, monkeypatch):
    monkeypatch.setenv("JITNEY_REDIS_RETRY_S", "0")
    rig.worker()
    proxy = rig.proxy()
    proxy.lose_reply_if = lambda request, reply: b"unlucky" in request

    def trickle():
        yield "unlucky"
        until(lambda: proxy.replies_lost)
        yield "next"

    with Queue("q", proxy.url) as queue, pytest.raises(BrokerUnavailable):
        list(queue.map(trickle()))


@pytest.mark.parametrize("side", ["client", "worker"])
def test_a_lost_reply_doubles_no_row(rig, side):
    proxy, texts = rig.proxy(), [f"t{number}" for number in range(200)]
    marker = b"t150" if side == "client" else b"T150"
    proxy.lose_reply_if = lambda request, reply: marker in request
    rig.worker(**({"redis_url": proxy.url} if side == "worker" else {}))
    queue = rig.queue(url=proxy.url if side == "client" else None)
    queue.submit("first").result(60)
    assert list(queue.map(texts)) == [text.upper() for text in texts]
    assert (proxy.replies_lost, sorted(rig.seen()[1:])) == (1, sorted(texts))
    rig.assert_drained()


def test_reading_goes_on_while_earlier_rows_are_on_their_way(rig):
    rig.worker()
    proxy, is_held, go_on = rig.proxy(), threading.Event(), threading.Event()
    queue = rig.queue(url=proxy.url)

    def hold_reply(request, reply):
        if b"held" in request:
            is_held.set()
            go_on.wait(60)

    def rows():
        yield "held"
        assert is_held.wait(60)
        yield from "abc"
        assert "a" not in rig.seen()
        go_on.set()

    proxy.lose_reply_if = hold_reply
    assert list(queue.map(rows())) == ["HELD", "A", "B", "C"]
