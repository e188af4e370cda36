"""Both kinds of connection, against a real server behind a proxy."""

import asyncio
import signal
import threading

import pytest

from jitney import BrokerUnavailable
from jitney.base.options import Options
from jitney.broker import entries
from jitney.broker import producer as producer_calls
from jitney.broker.consumer import steps
from jitney.broker.entries import NewTask
from jitney.broker.keys import Keys
from jitney.broker.redis.async_connection import MAX_CONNECTIONS, AsyncConnections
from jitney.broker.redis.calls import command, pages
from jitney.broker.redis.connection import Connection
from jitney.broker.redis.round_trip import encode_commands
from jitney.broker.redis.topology import Topology
from jitney.config import ConfigError
from support.hand import Hand
from support.layout import MAX_TASKS_PER_CALL, PAGE_BYTES
from support.waiting import until


def on_shared_connections(url, work, **options):
    async def main():
        connections = AsyncConnections(url, **options)
        try:
            return await work(connections)
        finally:
            await connections.close()

    return asyncio.run(main())


def async_round_trip(url, calls):
    return on_shared_connections(url, lambda connections: connections.pipeline("q", calls))


@pytest.mark.parametrize(
    "run",
    [async_round_trip, lambda url, calls: Connection(url, "q").pipeline(calls)],
    ids=["async", "blocking"],
)
def test_a_script_that_ran_behind_a_missing_one_runs_again_in_its_place(rig, inside, producer, run):
    hand = Hand(rig.url)
    rig.queue().submit("x")
    (held,) = hand.pull()
    (start,) = hand.consumer.report(steps.start([held]))
    (hand_back,) = hand.consumer.report(steps.hand_back([held]))
    inside.forget_scripts(but_for=hand_back)
    admit = producer.prepare([1]).call
    assert run(rig.url, [admit, start, hand_back, command("PING")]) == [{}, [], [], b"PONG"]
    assert (rig.counts().waiting, rig.counts().running) == (2, 0)
    assert hand.serve() == ["x", 1]


def test_commands_keep_their_order_when_scripts_must_be_loaded(rig, inside, producer):
    inside.forget_scripts()
    refusals, keys_by_then = producer.pipeline([producer.prepare([1]).call, command("DBSIZE")])
    assert refusals == {}
    assert keys_by_then == rig.redis.dbsize() > 0


def test_scripts_lost_in_mid_round_trip_do_not_give_two_workers_the_same_task(rig, inside):
    hand, other = Hand(rig.url), Hand(rig.url, "other")
    rig.queue().submit("x")
    (pull,) = hand.pull_calls(room=1)
    inside.forget_scripts(but_for=pull)
    consumer = hand.consumer
    *_, pulled = hand.run([consumer.has_backlog(), consumer.heartbeat([], {}, True), pull])
    assert (len(pulled.tasks), other.pull()) == (1, [])


def test_a_large_payload_is_sent_from_where_it_lies():
    payload = bytes(3 * PAGE_BYTES)
    ((entry, _),) = entries.group([NewTask(Options(), payload, b"id")], entries.new_names())
    admit = producer_calls.admit(Keys("q"), [entry], b"", 20)
    pieces = list(encode_commands([("PING",), admit.command]))
    assert sum(len(piece) for piece in pieces if piece.obj is payload) == len(payload)


def test_a_reply_that_has_begun_may_outlast_the_socket_timeout_but_not_silence(rig):
    proxy, value = rig.proxy(), bytes(2**20)
    url, timed_out = proxy.url + "?socket_timeout=1", threading.Event()
    rig.redis.set("big", value)
    pieces = []

    def stall_the_second_piece(data):
        pieces.extend([data] * (len(data) > 1000))
        if len(pieces) == 2:
            timed_out.wait(1.2)  # Nothing sets it: the stall only has to outlast the timeout.
        return data

    proxy.rewrite = stall_the_second_piece
    assert async_round_trip(url, [command("GET", "big")]) == [value]
    with pytest.raises(BrokerUnavailable, match="timed out"):
        async_round_trip(url, [command("BLPOP", "nothing", 0)])


def test_the_timeout_is_for_each_reply_and_a_connection_that_was_closed_is_no_outage(rig):
    async def main():
        connection = AsyncConnections(rig.url + "?socket_timeout=1")
        assert (
            await connection.pipeline("q", [command("BLPOP", "nothing", "0.3")] * 4) == [None] * 4
        )
        rig.redis.client_kill_filter(_type="normal")
        await asyncio.to_thread(until, lambda: len(rig.redis.client_list()) == 1)
        assert await connection.pipeline("q", [command("PING")]) == [b"PONG"]
        await connection.close()

    asyncio.run(main())


def test_a_workers_round_trips_go_on_while_sentinel_is_being_asked(rig, monkeypatch):
    sentinel = rig.server(f"sentinel monitor mine 127.0.0.1 {rig.main.port} 1", sentinel=True)
    asked, answered, ask = threading.Event(), threading.Event(), Topology.locate

    def ask_slowly(topology, queue):
        asked.set()
        answered.wait(60)
        return ask(topology, queue)

    async def main():
        connection = AsyncConnections(f"redis+sentinel://127.0.0.1:{sentinel.port}/mine")
        await connection.pipeline("q", [command("PING")])
        monkeypatch.setattr(Topology, "locate", ask_slowly)
        async with asyncio.timeout(30):
            while not asked.is_set():
                await connection.pipeline("q", [command("PING")])
            assert await connection.pipeline("q", [command("PING")]) == [b"PONG"]
        answered.set()
        await connection.close()

    asyncio.run(main())


def test_a_worker_that_was_stopped_in_mid_round_trip_reports_no_outage(rig):
    worker = rig.worker(redis_url=rig.url + "?socket_timeout=3")
    rig.redis.client_pause(60_000, all=False)
    until(lambda: rig.redis.info("clients")["blocked_clients"] == 2, what="a round trip to wait")
    worker.signal(signal.SIGSTOP)
    rig.redis.client_unpause()
    rig.redis.set("timeout", "", px=3100)
    until(lambda: not rig.redis.exists("timeout"))
    worker.signal(signal.SIGCONT)
    assert rig.queue().submit("x").result(30) == "X"
    assert not worker.events("redis_trouble")


def test_an_option_that_only_the_blocking_client_has_is_named():
    with pytest.raises(ConfigError, match=r"redis.asyncio does not take.*ssl_validate_ocsp"):
        AsyncConnections("rediss://localhost?ssl_validate_ocsp=1")


@pytest.mark.parametrize(
    ("weights", "lengths"),
    [
        ([], []),
        ([1] * (MAX_TASKS_PER_CALL + 1), [MAX_TASKS_PER_CALL, 1]),
        ([PAGE_BYTES, 1, 1], [1, 2]),
        ([1, 2 * PAGE_BYTES, PAGE_BYTES // 2, PAGE_BYTES // 2, 1], [2, 2, 1]),
    ],
)
def test_a_page_ends_at_either_cap(weights, lengths):
    assert [len(page) for page in pages(weights, int)] == lengths


def test_the_round_trips_of_many_queues_share_a_few_connections(rig):
    async def work(connections):
        asks = [connections.pipeline(f"q{n}", [command("CLIENT", "ID")]) for n in range(200)]
        return {answer for (answer,) in await asyncio.gather(*asks)}

    assert len(on_shared_connections(rig.url, work)) == MAX_CONNECTIONS


def test_one_queues_slow_round_trip_holds_up_no_other(rig):
    async def work(connections):
        wait = command("BLPOP", "gate", 0, blocks_s=60)
        slow = asyncio.create_task(connections.pipeline("slow", [wait]))
        await asyncio.to_thread(until, lambda: rig.redis.info("clients")["blocked_clients"])
        await connections.pipeline("quick", [command("RPUSH", "gate", "open")])
        return await slow

    assert on_shared_connections(rig.url, work) == [[b"gate", b"open"]]


def test_one_queues_failure_fails_no_other_and_names_that_queue(rig):
    rig.redis.set(Keys("broken").state, "overwritten")

    async def work(connections):
        asks = [connections.pipeline(q, [producer_calls.workers(Keys(q))]) for q in ("broken", "q")]
        return await asyncio.gather(*asks, return_exceptions=True)

    failure, answers = on_shared_connections(rig.url, work, max_connections=1)
    assert "failed on the queue 'broken'" in str(failure)
    assert answers == [([], False)]


def test_those_who_wait_for_a_connection_to_a_silent_server_do_not_time_out_in_turn(rig):
    proxy = rig.proxy()
    proxy.swallow()

    async def work(connections):
        asks = [connections.pipeline("q", [command("PING")]) for _ in range(1000)]
        return await asyncio.gather(*asks, return_exceptions=True)

    # In turn, they would take 500 s.
    failures = on_shared_connections(proxy.url + "?socket_timeout=1", work, max_connections=2)
    assert {type(failure) for failure in failures} == {BrokerUnavailable}


def test_once_a_connection_has_timed_out_the_unused_ones_are_not_tried(rig):
    proxy, ping = rig.proxy(), [command("PING")]

    async def work(connections):
        await asyncio.gather(*(connections.pipeline("q", ping) for _ in range(4)))
        proxy.swallow()
        proxy.recover()
        with pytest.raises(BrokerUnavailable, match="timed out"):
            await connections.pipeline("q", ping)
        return await connections.pipeline("q", ping)

    assert on_shared_connections(proxy.url + "?socket_timeout=2", work) == [b"PONG"]
