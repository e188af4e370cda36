import pytest

from jitney import BrokerUnavailable, TaskCancelled, TaskFailed, TaskNotFound
from jitney.base.values import codec
from jitney.broker.consumer import PlacedChunk
from support.hand import Hand, inputs
from support.layout import CURRENT_LAYOUT
from support.waiting import until


def outlive(survivor, inside, held=()):
    """Keep one worker's lease fresh until it has reclpinned from all others."""

    def alone():
        survivor.beat(held)
        survivor.upkeep()
        return len(inside.workers_with_leases()) == 1

    until(alone)


def test_only_its_worker_can_finish_and_only_once(rig):
    hand, other = Hand(rig.url), Hand(rig.url, "other")
    task = rig.queue().submit("x", reply_to="me")
    held = hand.pull()
    assert other.finish(held, codec.encode("forged")) == 1
    assert [hand.finish(held), hand.finish(held)] == [0, 1]
    assert task.result(30) == "x"
    assert len(rig.results(1, "me")) == 1


def test_a_reply_key_of_the_wrong_type_stops_nothing(rig):
    hand, queue = Hand(rig.url), rig.queue()
    rig.redis.set("jitney:{q}:results:taken", "mine")
    tasks = [queue.submit(1, reply_to="taken"), queue.submit(2)]
    hand.serve()
    assert [task.result(30) for task in tasks] == [1, 2]
    assert rig.redis.ttl("jitney:{q}:results:taken") == -1


def test_a_heartbeat_returns_what_the_worker_never_received_and_tells_what_it_lost(rig):
    hand, queue = Hand(rig.url), rig.queue()
    tasks = queue.submit_many(range(5))
    held = hand.pull(4)
    hand.start(held[:1])
    tasks[0].cancel()
    assert hand.lost_among(held[:2]) == held[:1]
    assert hand.serve() == [2, 3, 4]
    with pytest.raises(TaskCancelled):
        tasks[0].result(30)


def test_orphans_are_found_among_5000_healthy_tasks_even_if_their_rescuer_dies(rig, inside):
    healthy, dead = Hand(rig.url, "healthy"), Hand(rig.url, "dead", lease_s=0.2)
    inside.end_grace_period()
    rig.queue().submit_many(range(5011))
    held = [task for _ in range(20) for task in healthy.pull(250)]
    dead.start(dead.pull(10))
    until(lambda: rig.counts().running == 0, what="a dead worker's tasks to count as waiting")
    assert rig.counts().waiting == 5011
    outlive(healthy, inside, held)
    assert len(Hand(rig.url, "rescuer", lease_s=0.2).pull(32 * 10)) == 10
    outlive(healthy, inside, held)
    recovered = [number for _ in range(10) for number in inputs(healthy.pull(may_try=True))]
    assert recovered == list(range(5000, 5010))
    assert inside.workers_that_hold_tasks() == {"healthy"}


def test_only_deaths_on_trial_cost_attempts(rig, inside):
    survivor = Hand(rig.url, lease_s=0.2, max_attempts=2)
    task, seen = rig.queue().submit("poison"), []
    for _ in range(4):
        victim = Hand(rig.url, "victim", lease_s=0.2, max_attempts=2)
        (held,) = victim.pull(may_try=True)
        seen.append((held.alone, held.on_trial, held.attempts))
        outlive(survivor, inside)
    assert seen == [(False, False, 0), (True, False, 0), (True, True, 0), (True, True, 1)]
    with pytest.raises(TaskFailed, match="whole worker died"):
        task.result(30)
    assert rig.figures().dead == 1


def test_after_a_silence_live_workers_get_time_to_renew(rig, inside):
    slow, quick = Hand(rig.url, "slow"), Hand(rig.url, "quick")
    rig.queue().submit("x")
    held = slow.pull()
    inside.pass_outage(slow, quick)
    quick.beat()
    quick.upkeep()
    assert slow.finish(held) == 0


def test_results_ids_chunks_and_reply_streams_go_after_their_time_with_no_reader(rig, inside):
    hand, queue = Hand(rig.url, result_ttl_s=0.3), rig.queue()
    queue.submit("first", id="doc", reply_to="unread", stream=True)
    hand.serve()
    until(lambda: not inside.stored_for_tasks() and not inside.stored_for_readers())
    with pytest.raises(TaskNotFound):
        queue.task("doc").status()
    queue.submit("another input", id="doc")
    assert hand.serve() == ["another input"]


def test_a_busy_reply_stream_is_trimmed_by_age_only(rig):
    hand, key = Hand(rig.url, result_ttl_s=100), "jitney:{q}:results:me"
    rig.redis.xadd(key, {"id": "old"}, f"{rig.redis.time()[0] * 1000 - 101_000}-0")
    rig.queue().submit_many(range(3000), reply_to="me")
    while hand.serve(1000):
        pass
    assert rig.redis.xlen(key) == 3000


def test_chunks_are_fenced_published_once_and_replayed_to_a_new_stream(rig):
    hand, other = Hand(rig.url), Hand(rig.url, "other")
    rig.xadd(input="1", id="s", stream="1")
    hand.admit_inbox()
    (task,) = hand.pull()
    pieces = [
        PlacedChunk(task, 0, 0, b'"void"'),
        PlacedChunk(task, 1, -1),
        PlacedChunk(task, 1, 0, b'"a"', b"secret"),
    ]
    for sender in (other, hand, hand):
        sender.publish_chunks(pieces)
    rig.xadd(input="1", id="s", stream="1", reply_to="late")
    hand.admit_inbox()
    hand.publish_chunks([PlacedChunk(task, 1, 5, b'"after a gap"')])
    (again,) = other.pull()
    assert (again.progress.epoch, again.progress.seq, again.progress.resume) == (1, 1, [b"secret"])
    other.finish([again])

    def heard(count, name=None):
        return [(r["status"], r.get("seq"), r.get("output")) for r in rig.results(count, name)]

    rest = [("chunk", "0", '"a"'), ("ok", None, "1")]
    assert heard(4) == [("chunk", "0", '"void"'), ("restart", None, None), *rest]
    assert heard(2, "late") == rest
    rig.assert_drained()


def test_the_first_task_stamps_the_layout(rig, inside):
    rig.queue().submit("x")
    assert inside.layout() == CURRENT_LAYOUT


@pytest.fixture
def newer_queue(rig, inside):
    """A snapshot of a queue that has one task, and the stamp of the next layout."""
    with rig.queue() as queue:
        queue.submit("x", id="x")
    inside.stamp_layout(CURRENT_LAYOUT + 1)
    return inside.snapshot()


def test_a_client_refuses_a_newer_layout_and_writes_nothing(rig, inside, newer_queue):
    cause = f"key layout {CURRENT_LAYOUT + 1}, and this jitney reads up to {CURRENT_LAYOUT}"
    with pytest.raises(BrokerUnavailable, match=cause):
        rig.queue().submit("y")
    assert inside.snapshot() == newer_queue


@pytest.mark.parametrize("args", [["worker", "q=support.handlers:echo"], ["status"]], ids=str)
def test_a_command_refuses_a_newer_layout_and_writes_nothing(rig, inside, newer_queue, args):
    done = rig.cli(*args)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].endswith("upgrade jitney")
    assert inside.snapshot() == newer_queue


def test_a_long_upload_of_results_renews_the_lease(rig, inside):
    hand = Hand(rig.url)
    rig.queue().submit_many(range(3))
    held = hand.pull()
    inside.expire_leases(hand)
    assert not rig.figures().workers
    hand.finish(held, bytes(5 * 2**20))
    assert [worker.name for worker in rig.figures().workers.values()] == ["w"]


def test_the_oldest_wait_is_that_of_a_task_which_is_not_running(rig):
    hand, now_ms = Hand(rig.url), rig.redis.time()[0] * 1000
    for age_s in (4000, 3000, 2000, 1000):
        rig.redis.xadd("jitney:{q}:tasks", {"input": 1}, f"{now_ms - age_s * 1000}-0")
    hand.admit_inbox()
    held, ages = hand.pull(), []
    for index in (0, 2, 1, 3):
        hand.start([held[index]])
        ages.append(round(rig.figures().oldest_wait_s, -3))
    assert ages == [3000, 3000, 1000, 0]


def test_finishing_a_run_of_tasks_removes_no_other(rig, operator):
    hand, queue = Hand(rig.url), rig.queue()
    tasks = queue.submit_many(range(100)) + queue.submit_many(range(100, 200))
    held, left = hand.pull(200), set(range(200))
    for numbers in (range(20, 40), [*range(20), *range(60, 110)], range(40, 60), range(111, 200)):
        assert hand.finish([held[number] for number in numbers]) == 0
        left -= set(numbers)
        assert inputs(operator.oldest_first(with_inputs=True)) == sorted(left)
    hand.finish([held[110]])
    assert [task.result(30) for task in tasks] == list(range(200))


@pytest.mark.parametrize("length", [1, 29, 30, 31, 255, 70_000])
def test_an_output_of_any_length_can_be_looked_up(rig, length):
    task = rig.queue().submit(bytes(length))
    Hand(rig.url).serve()
    assert rig.queue().task(task.id).result(0) == bytes(length)


def test_more_than_a_page_of_unknown_tasks_returns_oldest_first(rig, producer):
    hand, served = Hand(rig.url), []
    producer.send_apart(range(250))
    hand.pull(250)
    for _ in range(3):
        hand.beat()
        served += hand.serve(250)
    assert served == list(range(250))
