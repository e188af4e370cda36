"""How layout 1 stores tasks. These tests go with that layout, and only they name its keys.

Each section names the promise that its forms serve, and the file that tests that promise.
"""

import pytest

from jitney.base import codec
from jitney.broker import producer
from jitney.broker.redis.calls import MAX_BYTES
from support.hand import Hand
from support.hand_clients import HandProducer

LINE = "jitney:{q}:line"
LARGE, COUNT = bytes(4 * MAX_BYTES + 1), 3


@pytest.fixture
def rows(rig):
    return HandProducer(rig.url, rows=True)


# Rows share an entry, a pack, since Redis's cost is by the entry. See test_bulk.py.


@pytest.mark.parametrize(
    ("settings", "options", "entries"),
    [
        ({}, {}, 4),
        ({"max_batch_size": 1024}, {}, 2),
        ({"max_batch_size": 100}, {}, 3),
        ({"preferred_batch_sizes": [4, 8]}, {}, 16),
        ({}, {"size": 8}, 32),
        ({}, {"size": 17}, 128),
        ({}, {"ttl": 100}, 128),
        ({}, {"reply_to": "other"}, 128),
        ({}, {"stream": True}, 128),
        ({}, {"instance": "w/0"}, 128),
    ],
)
def test_a_pack_is_never_more_than_a_batch_and_some_options_rule_it_out(
    rig, rows, settings, options, entries
):
    Hand(rig.url, instances=["w/0"], **settings)
    rows.send(range(128), **options)
    assert rig.redis.xlen(LINE) == entries


def test_a_pack_ends_before_a_refused_row_and_at_its_limit_in_bytes(rig, rows):
    Hand(rig.url, max_input_bytes=300_000)
    values = ["a", "b", "x" * 300_001, "c", "d", "y" * 200_000, "z" * 200_000]
    assert rows.call(rows.prepare(values).call).packs == [[0, 2], [3, 3]]


def test_a_call_that_is_repeated_tells_of_the_same_packs(rig, rows):
    Hand(rig.url, max_queue_size=40)
    call = rows.prepare(range(65)).call
    assert rows.call(call).packs == rows.call(call).packs == [[0, 32], [32, 8]]


def test_a_pack_is_pulled_whole(rig, rows):
    hand = Hand(rig.url)
    rows.send(range(5))
    assert hand.serve(1) == [*range(5)]


def test_a_pack_that_is_handed_back_whole_stays_a_pack(rig, rows):
    hand = Hand(rig.url, max_batch_size=4)
    rows.send(range(12))
    held = hand.pull(8)
    hand.hand_back([*held[4:], held[3], held[1]])
    assert rig.redis.xlen(LINE) == 3 + 2, "three packs, and the two rows that have left the first"


def test_a_heartbeat_tells_of_cancelled_rows_apart_from_cancelled_tasks(rig, rows):
    hand = Hand(rig.url)
    ids = rows.send(range(2)) + rows.send([2], rows=False)
    held = hand.pull()
    rows.cancel(ids[1:])
    told = hand.beat(held)
    assert (told.ended_rows, told.lost) == ({held[1].ticket}, {held[2].ticket})


def test_a_pack_whose_states_were_evicted_runs_only_once(rig, rows):
    hand = Hand(rig.url)
    ids = rows.send(range(4))
    rig.redis.delete("jitney:{q}:packs")
    hand.serve()
    hand.beat()
    assert (hand.pull(), rows.outcomes(ids)) == ([], [None] * 4)


# No script may block Redis for long. Here a script copies the input of each task that it moves, so
# it stops after a page. See test_byte_caps.py, test_holding.py and test_unended.py.


def hold_large_tasks(rig):
    hand = Hand(rig.url)
    rig.queue().submit_many([LARGE] * COUNT)
    assert [len(hand.pull()) for _ in range(COUNT)] == [1] * COUNT
    return hand


@pytest.mark.parametrize("way", ["reclaim", "leave", "heartbeat"])
def test_held_tasks_return_one_large_input_at_a_time(rig, inside, way):
    hand = hold_large_tasks(rig)
    if way == "reclaim":
        inside.expire_leases(hand)
        inside.end_grace_period()
    one_call = {"reclaim": hand.upkeep_once, "leave": hand.leave, "heartbeat": hand.beat}[way]
    for returned in range(1, COUNT + 1):
        one_call()
        assert len(rig.redis.xpending_range(LINE, "workers", "-", "+", 9, "{}")) == returned


def test_a_reindex_takes_one_large_input_at_a_time(rig, inside):
    hand = hold_large_tasks(rig)
    inside.destroy_consumer_group()
    hand.beat()
    hand.upkeep_once()
    assert rig.redis.zcard("jitney:{q}:lane:1: ") == 1


def test_a_cancel_of_large_tasks_stops_short(rig, producer):
    Hand(rig.url)
    assert producer.cancel_once(producer.send([LARGE] * COUNT)) == ["cancelled"]


def test_a_cancel_of_rows_in_large_packs_stops_short(rig, rows):
    Hand(rig.url)
    ids = [one for _ in range(4) for one in rows.send(["x" * 130_000] * 8)]
    assert len(rows.cancel_once(ids)) == 10, "the rows of about 1 MiB"


def test_a_look_up_that_expires_tasks_stops_short(rig, producer):
    Hand(rig.url)
    assert len(producer.look_up_once(producer.send([LARGE] * COUNT, ttl=0))) == 1


def test_a_purge_takes_one_large_input_at_a_time(rig, operator):
    Hand(rig.url)
    rig.queue().submit_many([bytes(MAX_BYTES)] * 3)
    waiting = set()
    operator.before_each_call = lambda: waiting.add(rig.figures().waiting)
    assert (operator.purge(), waiting) == (3, {3, 2, 1, 0})


def test_a_heartbeat_returns_a_page_of_unknown_tasks_and_asks_for_another_heartbeat(rig):
    hand = Hand(rig.url)
    rig.queue().submit_many(range(250))
    hand.pull(250)
    hand.beat()
    assert {b"kind": b"heartbeat"} in dict(rig.redis.xrange("jitney:{q}:signals")).values()
    assert hand.serve(250) == list(range(100))


# A job loses no result. Here they wait in a stream until a worker stores them. See test_jobs.py.


def test_the_stream_of_jobs_results_never_expires(rig):
    hand = Hand(rig.url, result_ttl_s=0.001)
    rig.queue().submit_job(range(32))
    hand.finish(hand.pull())
    assert rig.redis.ttl("jitney:{q}:results:{open}jobs") == -1


def test_results_that_the_last_worker_left_unstored_count_as_one_waiting_task(rig):
    hand = Hand(rig.url)
    job = rig.queue().submit_job(range(32))
    hand.finish(hand.pull())
    hand.leave()
    assert (job.status()["state"], rig.figures().waiting) == ("running", 1)


# A client that is gone gets no second copy of its results. See test_release.py.


def test_a_task_that_names_a_stream_of_a_0_1_0_client_ends_without_making_it(rig):
    hand, stream = Hand(rig.url), "jitney:{q}:results:{py}gone"
    hand.run([producer.admit(hand.consumer.keys, "{py}gone", (), [(b"old", codec.encode("a"))])])
    rig.redis.delete(stream)  # Such a client never kept it open.
    hand.serve()
    assert (rig.queue().task("old").result(0), rig.redis.exists(stream)) == ("a", 0)
