"""A script copies about one page of inputs or outputs, and one item beyond it at most."""

import pytest

from jitney import TaskRejected
from jitney.base.values import codec
from jitney.broker.consumer import PlacedChunk
from support.hand import Hand, inputs
from support.layout import PAGE_BYTES

LARGE, COUNT = bytes(4 * PAGE_BYTES + 1), 3


@pytest.fixture
def hand(rig):
    return Hand(rig.url)


@pytest.fixture
def tasks(rig, hand):
    return rig.queue().submit_many([LARGE] * COUNT)


def hold_all(hand):
    return [task for _ in range(COUNT) for task in hand.pull()]


@pytest.mark.parametrize("way", ["reclaim", "leave", "heartbeat"])
def test_all_held_tasks_return_though_each_fills_a_page(rig, inside, hand, tasks, way):
    hold_all(hand)
    if way == "reclaim":
        inside.expire_leases(hand)
        inside.end_grace_period()
    one_call = {"reclaim": hand.upkeep_once, "leave": hand.leave, "heartbeat": hand.beat}[way]
    for _ in range(COUNT):
        one_call()
    assert inputs(hold_all(Hand(rig.url, "heir"))) == [LARGE] * COUNT


def test_a_map_that_is_closed_cancels_all_its_large_inputs_and_no_others(rig, tasks):
    outputs = rig.queue().map([object(), *[LARGE] * COUNT], return_exceptions=True)
    next(outputs)
    assert rig.figures().waiting == 2 * COUNT
    outputs.close()
    assert rig.figures().waiting == COUNT


def test_a_look_up_finds_all_large_tasks_expired(hand, producer):
    ids = producer.send([LARGE] * COUNT, ttl=0)
    assert producer.outcomes(ids) == ["expired"] * COUNT


def test_a_pull_reads_only_a_page_of_the_entries_that_it_takes_in_part(rig, hand, producer):
    for tenant in range(16):
        producer.send([bytes(PAGE_BYTES // 260)] * 64, tenant=tenant)
    (pulled,) = hand.run(hand.pull_calls(room=512))
    assert (len({task.entry for task in pulled.tasks}), pulled.stopped) == (5, "capped")


def test_the_inbox_is_read_no_further_than_it_is_admitted(rig, inside, hand):
    for payload in (b"1", b"2", b"3", LARGE, LARGE, LARGE):
        rig.xadd(input=payload)
    with inside.measure_work() as work:
        assert hand.admit_inbox_once() == 2
    assert work.inbox_entries_read == 4


def test_a_page_of_chunks_is_capped_in_bytes(rig, hand, producer):
    task = rig.queue().submit("x", stream=True)
    (held,) = hand.pull()
    hand.publish_chunks([PlacedChunk(held, 0, seq, LARGE) for seq in range(COUNT)])
    page = producer.first_chunks(task.id.encode())
    assert (page.chunks, page.more) == ([LARGE], True)


@pytest.fixture
def ended(hand, producer):
    """The admission of a task that has ended with a large result."""
    admission = producer.prepare_with_ids([b"id"], [1])
    producer.admit([admission])
    hand.finish(hand.pull(), codec.encode(LARGE))
    return admission


def test_a_task_that_is_sent_again_does_not_read_its_large_result(inside, producer, ended):
    inside.spoil_results()
    assert producer.refusals(ended) == {}
    assert producer.refusals(producer.prepare_with_ids([b"id"], [1])) == {}


def test_a_task_that_is_sent_again_gets_its_large_result_on_a_new_stream(rig, producer, ended):
    producer.admit([ended])
    assert rig.queue().submit(1, id="id", reply_to="me").result(30) == LARGE
    assert len(rig.results(1, "me")) == 1


@pytest.mark.parametrize(
    "fields", [{"inptu": LARGE}, dict.fromkeys(map(str, range(20_000)), "")], ids=["large", "many"]
)
def test_a_malformed_entry_counts_against_the_page_too(rig, hand, fields):
    for _ in range(COUNT):
        rig.xadd(**fields)
    assert hand.admit_inbox_once() == COUNT - 1


def test_an_entry_with_the_last_possible_id_is_admitted(rig, hand):
    rig.redis.xadd("jitney:{q}:tasks", {"input": 7}, f"{2**64 - 1}-{2**64 - 1}")
    hand.admit_inbox()
    assert hand.serve() == [7]


def test_one_id_cannot_gather_reply_names_without_end(rig, hand):
    queue = rig.queue()
    with pytest.raises(TaskRejected, match="65536 bytes of reply_to names"):
        [queue.submit(1, id="x", reply_to=f"{number:0200}") for number in range(400)]
    assert (hand.serve(), queue.task("x").result(30)) == ([1], 1)
