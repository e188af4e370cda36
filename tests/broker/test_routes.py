"""Chains and notices, one transition at a time."""

import functools
import json
import math

import pytest

from jitney import QueueFull, TaskCancelled, TaskRejected
from jitney.base.records import Failure
from jitney.base.values import codec
from support.collector import TRACEPARENT
from support.hand import Hand, inputs


def hands(rig, names, **settings):
    return [Hand(rig.url, queue=name, **settings) for name in names]


def test_a_chain_carries_tenant_priority_and_trace_on_and_leaves_nothing_behind(rig, forward):
    q, b, c = hands(rig, "qbc")
    options = {"tenant": "a b", "priority": "high", "traceparent": TRACEPARENT, "batch_key": "k"}
    task = rig.queue().submit(0, then=["b", "c", "b"], reply_to="me", size=2, **options)
    seen = []
    for number, hand in enumerate((q, b, c, b), 1):
        assert task.status() == "waiting"
        (held,) = hand.pull()
        seen.append((*inputs([held]), held.tenant, held.priority, held.traceparent, held.size))
        hand.start([held])
        assert task.status() == "running"
        hand.finish([held], codec.encode(number))
        forward(hand.queue)
    assert seen == [(n, b"a b", 0, TRACEPARENT, 1 if n else 2) for n in range(4)]
    assert (task.result(60), task.details["queue"], len(rig.results(1, "me"))) == (4, "b", 1)
    for queue in "qbc":
        rig.assert_drained(queue)
    for stage in "bc":
        assert not rig.inside(stage).stored_for_tasks()


def test_an_output_that_no_worker_has_come_for_counts_as_waiting(rig, inside, forward):
    q = Hand(rig.url)
    rig.queue().submit(0, then=["b"])
    q.serve()
    q.leave()
    inside.pass_time_for_deliveries(10)
    assert rig.figures().waiting == 1
    forward("q")
    assert rig.figures().waiting == 0


def test_a_page_that_comes_again_after_its_tasks_have_ended_admits_nothing(rig, forward):
    q, b, n = hands(rig, "qbn")
    tasks = rig.queue().submit_many(range(3), then=["b"], notify="n")
    q.serve()
    late = []
    for source, hand in (("q", b), ("b", None), ("q", n)):
        late.append(forward.collect_and_die(source))
        assert late[-1]() == 3
        assert forward.deliver(source) > 900  # The dead one's lease.
        assert not hand or len(hand.serve()) == 3
        forward(source)
    assert [task.result(60) for task in tasks] == [0, 1, 2]
    rig.inside("n").pass_result_ttl()
    assert [send() for send in late] == [3, 3, 3]
    forward(*"qbn")
    assert (b.pull(), n.pull()) == ([], [])
    rig.assert_drained()


def test_a_full_queue_holds_up_its_own_chains_and_then_their_producer(rig, inside, forward):
    q, b = Hand(rig.url, max_queue_size=8), Hand(rig.url, queue="b", max_queue_size=2)
    queue, other = rig.queue(), Hand(rig.url, queue="c")
    tasks = queue.submit_many(range(7), then=["b"])
    tasks.append(queue.submit(7, then=["c"]))
    q.serve()
    forward("q")
    assert (rig.figures("b").waiting, other.serve()) == (2, [7])
    with pytest.raises(QueueFull, match="chains that are at later stages"):
        queue.submit(8, then=["b"])
    assert (queue.submit(8).status(), tasks[6].status()) == ("waiting", "waiting")
    assert inside.held_results_expiry_s() == math.inf
    served = []
    for _ in range(4):
        served += b.serve()
        forward(*"qbc")
    assert (served, [task.result(60) for task in tasks]) == ([*range(7)], [*range(8)])


def test_a_tenant_at_its_share_of_the_next_queue_holds_up_no_other(rig, forward):
    q, b = Hand(rig.url), Hand(rig.url, queue="b", max_queue_size=4, max_tenant_share=0.5)
    for tenant, texts in (("greedy", "abcde"), ("modest", "z")):
        rig.queue().submit_many(list(texts), then=["b"], tenant=tenant)
        q.serve()
    forward("q")
    assert sorted(b.serve()) == ["a", "b", "z"]


def test_chains_through_their_own_full_queue_do_not_wait_for_each_other(rig, forward):
    q = Hand(rig.url, max_queue_size=2)
    tasks = rig.queue().submit_many(["a", "b"], then=["q", "q"])
    for _ in range(3):
        assert q.serve() == ["a", "b"]
        forward("q")
    assert [task.result(60) for task in tasks] == ["a", "b"]


@pytest.mark.parametrize("when", ["before its handover", "amid its handover", "at the stage"])
def test_a_cancel_stops_the_chain_wherever_it_is(rig, forward, when):
    q, b, n = hands(rig, "qbn")
    task = rig.queue().submit("x", then=["b", "c"], notify="n")
    q.serve()
    late = [forward.collect_and_die("q")] if when == "amid its handover" else []
    if when == "at the stage":
        forward("q")
        assert task.estimate()["ahead"] == 0
    assert task.cancel()
    forward("q", "b")
    for send in late:
        send()
    with pytest.raises(TaskCancelled):
        task.result(60)
    assert (b.pull(), task.details["queue"]) == ([], "b")
    assert [notice["status"] for notice in n.serve()] == ["cancelled"]
    for queue in "qb":
        rig.assert_drained(queue)


def test_a_stale_stage_cannot_end_a_later_task_of_the_same_id(rig, forward):
    q, b = hands(rig, "qb")
    old = rig.queue().submit("old", id="x", then=["b"])
    q.serve()
    forward("q")
    b.serve()
    assert (old.cancel(), old.forget()) == (True, True)
    new = rig.queue().submit("new", id="x", then=["b"])
    q.serve()
    forward("b", "q")
    assert (new.status(), b.serve()) == ("waiting", ["new"])
    forward("b")
    assert new.result(60) == "new"


def test_an_output_too_large_for_the_next_queue_ends_the_chain_there(rig, forward):
    q, _ = Hand(rig.url), Hand(rig.url, queue="b", max_input_bytes=10)
    task = rig.queue().submit("x" * 20, then=["b", "c"])
    q.serve()
    forward("q")
    assert forward.survey("q") == ["q", "b"]
    forward("b")
    with pytest.raises(TaskRejected, match="max_input_bytes is 10"):
        task.result(60)
    assert task.details == {"queue": "b"}


def test_each_way_of_ending_gives_one_notice(rig, forward):
    q, n = Hand(rig.url, max_attempts=1), Hand(rig.url, queue="n", max_input_bytes=200)
    queue = rig.queue()
    for name, value in {"ok": b"\0", "large": "x" * 200, "error": 1, "dead": 1}.items():
        queue.submit(value, id=name, notify="n", tenant="t" * (name == "ok"))
    held = {task.id.decode(): task for task in q.pull()}
    q.finish([held["ok"], held["large"]])
    q.end([(held["error"], Failure("error", "handler_error", "broken"))])
    q.crash(held["dead"])
    queue.submit(1, id="cancelled", notify="n").cancel()
    queue.submit(1, id="expired", notify="n", ttl=0)
    q.upkeep()
    rig.xadd(id="rejected", input="1", notify="n", priority="urgent")
    rig.xadd(id="ok", input="2", notify="n")  # A conflict ends no task.
    q.admit_inbox()
    forward("q")  # A purge drops the notices that are held.
    rig.xadd(id="purged", input="1", notify="n")
    assert rig.cli("queue", "purge", "q", "--yes").returncode == 0
    forward("q")

    notices = n.serve()
    by_id = {notice.pop("id"): notice for notice in notices}
    assert {notice.pop("queue") for notice in notices} == {"q"}
    assert by_id.pop("ok") == {"status": "ok", "tenant": "t", "output": b"\0"}
    assert by_id.pop("large") == {"status": "ok"}
    assert by_id.pop("error") == {"status": "error", "error": "broken", "code": "handler_error"}
    assert {name: (one["status"], one["code"]) for name, one in by_id.items()} == {
        "dead": ("error", "crashed"),
        "cancelled": ("cancelled", "cancelled"),
        "expired": ("expired", "expired"),
        "rejected": ("rejected", "invalid_task"),
        "purged": ("cancelled", "cancelled"),
    }
    assert len(notices) == 8
    rig.assert_drained()


def test_a_notice_that_cannot_fit_becomes_a_dead_letter(rig, forward):
    q, _ = Hand(rig.url), Hand(rig.url, queue="n", max_input_bytes=5)
    rig.queue().submit(1, id="x", notify="n")
    q.serve()
    forward("q")
    (letter,) = rig.admin("n").dead_letters()
    assert codec.decode(letter.input) == {"queue": "q", "id": "x", "status": "ok"}


def test_a_notice_goes_without_an_output_that_would_nest_it_too_deep(rig, forward):
    q, n = hands(rig, "qn")
    deepest = functools.reduce(lambda inner, _: [inner], range(codec.MAX_DEPTH), 0)
    rig.queue().submit(deepest, id="x", notify="n")
    q.serve()
    forward("q")
    assert n.serve() == [{"queue": "q", "id": "x", "status": "ok"}]


def test_a_stages_dead_letter_goes_on_through_the_rest_of_its_chain(rig, forward):
    q, b, c = hands(rig, "qbc", max_attempts=1)
    task = rig.queue().submit("x", then=["b", "c"])
    q.serve()
    forward("q")
    b.crash(*b.pull())
    forward("b")
    assert (task.status(), task.details["queue"]) == ("error", "b")
    revived = rig.queue("b").task(rig.admin("b").dead.revive(*rig.admin("b").dead_letters()))
    for hand in (b, c):
        assert hand.serve() == ["x"]
        forward(*"bc")
    assert revived.result(60) == "x"


def test_the_wire_takes_then_as_json_and_keeps_the_codec(rig, forward):
    q, b, n = hands(rig, "qbn")
    rig.xadd(id="w", input='{"a": 1}', then=json.dumps(["b"]), notify="n")
    q.admit_inbox()
    for hand in (q, b):
        hand.serve()
        forward(*"qbq")
    (result,) = rig.results(1)
    assert (result["output"], result["codec"], result["queue"]) == ('{"a": 1}', "json", "b")
    assert n.serve() == [{"queue": "q", "id": "w", "status": "ok", "output": {"a": 1}}]


@pytest.mark.parametrize(
    "route", [{"then": b'["\xff\\u00a0"]'}, {"then": '["\\ud800"]'}, {"notify": b"\xfe"}], ids=str
)
def test_a_name_that_no_queue_can_have_is_refused_and_holds_up_nothing(rig, route):
    q = Hand(rig.url)
    rig.xadd(input="1", **route)
    rig.xadd(input="2")
    q.admit_inbox()
    assert ([one["code"] for one in rig.results(1)], q.serve()) == (["invalid_task"], [2])
    rig.assert_drained()


def test_results_that_end_in_one_step_each_give_their_own_notice(rig, producer, forward):
    q, n = hands(rig, "qn")
    ids = producer.send([0], notify="n") + producer.send([1, 2, 3], notify="n")
    lone, first, *rest = q.pull()
    q.finish([lone, *rest])
    q.finish([first])
    forward("q")
    assert sorted((one["output"], one["id"].encode()) for one in n.serve()) == [*enumerate(ids)]


def test_the_notices_of_neighbours_keep_their_own_codecs(rig, forward):
    q, n = hands(rig, "qn")
    with rig.redis.pipeline() as both:
        for name in "ab":
            both.xadd("jitney:{q}:tasks", {"id": name, "input": "1", "notify": "n"})
        both.execute()
    q.admit_inbox()
    first, second = q.pull()
    q.end([(first, b"1"), (second, Failure("error", "handler_error", "broken"))])
    forward("q")
    assert [(one["id"], one["status"]) for one in n.serve()] == [("a", "ok"), ("b", "error")]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"then": "b"}, "then must be a list of queues"),
        ({"then": '{"a": "b"}'}, "then must be a list of queues"),
        ({"then": ["b"] * 9}, "9 queues; the limit is 8"),
        ({"then": ["b", "c d"]}, "no braces, spaces"),
        ({"then": ["b", None]}, "each item of then"),
        ({"then": [""]}, "each item of then"),
        ({"notify": "{n}"}, "notify must be a queue's name"),
        ({"notify": ["n"]}, "notify must be the name of one queue"),
    ],
)
def test_a_bad_route_is_refused_with_its_cause(rig, options, cause):
    with pytest.raises(TaskRejected, match=cause):
        rig.queue().submit(1, **options)


def test_with_no_worker_a_cancel_delivers_its_notice_by_itself(rig):
    task = rig.queue().submit(1, notify="n")
    assert (task.cancel(), rig.figures("n").waiting) == (True, 1)


def test_deleting_a_stage_that_has_no_worker_ends_the_chains_that_wait_there(rig, forward):
    q = Hand(rig.url)
    task = rig.queue().submit(1, then=["typo"])
    q.serve()
    forward("q")
    with pytest.raises(TimeoutError, match="no worker serves the queue 'typo'"):
        task.result(0)
    assert rig.cli("queue", "delete", "typo", "--yes").returncode == 0
    assert (task.status(), task.details) == ("cancelled", {"queue": "typo"})


def test_deleting_a_queue_counts_and_cancels_its_chains_under_way(rig, forward):
    q, b = Hand(rig.url), Hand(rig.url, queue="b", max_queue_size=2)
    rig.queue().submit_many(range(5), then=["b", "c"])
    q.serve()
    q.leave()
    forward("q")
    b.start(running := b.pull(1))
    assert "5 chains" in rig.cli("queue", "delete", "q", "--yes").stdout
    assert (b.finish(running), b.pull()) == (1, [])
    forward("b")
    rig.assert_drained("b")
    assert rig.key_names("q") == rig.key_names("c") == set()


def test_a_jobs_rows_at_later_stages_make_no_room_in_their_queue(rig, forward):
    q = Hand(rig.url, max_queue_size=1)
    job = rig.queue().submit_job(range(5), then=["b"])
    assert len(q.serve()) == 5
    rig.queue().submit(1)
    with pytest.raises(QueueFull):
        rig.queue().submit(2)
    forward("q")
    job.cancel()
    forward("q", "b")
    rig.assert_drained("b")
