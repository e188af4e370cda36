import math

import pytest

from jitney import QueueFull, TaskRejected
from jitney.base.values import codec
from support.clockwork import Clockwork, waiting_size
from support.hand import Hand, inputs
from support.rig import Counts


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": None}, "input is missing"),
        ({"colour": "red"}, "unknown field 'colour'"),
        ({"input": '"' + "x" * 100 + '"'}, "102 bytes; max_input_bytes is 64"),
        ({"codec": "pickle"}, "codec must be json or msgpack"),
        ({"priority": "urgent"}, "priority must be"),
        ({"size": "9"}, "size 9 is over max_batch_size 8"),
        *(({"size": size}, "size must be") for size in ("0", "-1", "1.5", "0x2", "9" * 400)),
        *(({"ttl": ttl}, "ttl must be") for ttl in ("-1", "nan", "inf", "1e99", "soon")),
        ({"delay": "1,5"}, "delay must be"),
        ({"stream": "yes"}, "stream must be"),
        ({"streaming": "2"}, "streaming must be"),
        ({"instance": "nobody/0"}, "instance 'nobody/0' does not serve"),
        ({"tenant": "t" * 2000}, "tenant is 2000 bytes long"),
        *(({"reply_to": name}, "reply_to must") for name in ("a b", "{py}x", "a}", "a\n")),
    ],
)
def test_a_bad_entry_is_refused_by_name_and_its_neighbours_are_served(rig, fields, cause):
    hand = Hand(rig.url, max_input_bytes=64, max_batch_size=8)
    rig.xadd(input="1")
    entry = {name: value for name, value in ({"input": "2"} | fields).items() if value}
    rig.xadd(id="bad", **entry)
    rig.xadd(input="3")
    hand.admit_inbox()
    (refusal,) = rig.results(1)
    assert (refusal["id"], refusal["status"], refusal["code"]) == (
        "bad",
        "rejected",
        "invalid_task",
    )
    assert cause in refusal["error"]
    assert hand.serve() == [1, 3]
    rig.assert_drained()


def test_a_field_given_twice_is_refused(rig):
    rig.redis.execute_command("XADD", "jitney:{q}:tasks", "*", "input", "1", "input", "2")
    Hand(rig.url).admit_inbox()
    assert "input is given twice" in rig.results(1)[0]["error"]


@pytest.mark.parametrize("blank", ["", "null", "None"])
def test_blank_options_take_their_defaults_but_free_text_stays_text(rig, blank):
    hand = Hand(rig.url)
    options = ("codec", "priority", "size", "instance", "ttl", "delay", "stream", "streaming")
    entry_id = rig.xadd(input="1", **dict.fromkeys([*options, "id", "tenant", "batch_key"], blank))
    hand.admit_inbox()
    (task,) = hand.pull()
    assert (task.codec, task.priority, task.size, task.deadline) == ("json", 1, 1, math.inf)
    assert task.progress is None
    assert (task.id.decode(), task.tenant, task.batch_key) == (
        blank or entry_id,
        *[blank.encode()] * 2,
    )


@pytest.mark.parametrize("fields", [{"stream": "TRUE"}, {"stream": "1"}, {"streaming": "True"}])
def test_both_spellings_of_stream_work(rig, fields):
    hand = Hand(rig.url)
    rig.xadd(input="1", **fields)
    hand.admit_inbox()
    assert hand.pull()[0].progress


def test_users_text_stays_text(rig, inside):
    hand, odd = Hand(rig.url), b"\xff\x00 {x}\n\"\\%s:'" + "é".encode() * 200
    rig.xadd(input="1", id=odd, tenant=odd, batch_key=odd)
    hand.admit_inbox()
    (task,) = hand.pull()
    assert (task.id, task.tenant, task.batch_key) == (odd, odd, odd)
    hand.hand_back([task])
    hand.start(tasks := hand.pull())
    hand.finish(tasks)
    assert rig.redis.xrange("jitney:{q}:results")[0][1][b"id"] == odd
    inside.assert_at_rest()


def refuse_some(queue):
    for _ in range(7):
        with pytest.raises(QueueFull, match="max_queue_size is 2"):
            queue.submit("refused")


def test_refusals_wake_no_worker(rig, inside):
    Hand(rig.url, max_queue_size=2)
    queue = rig.queue()
    queue.submit_many(["a", "b"])
    before = inside.wake_ups()
    refuse_some(queue)
    assert inside.wake_ups() == before != []


def test_refusals_change_no_total(rig):
    hand, queue = Hand(rig.url, max_queue_size=2, max_batch_size=8), rig.queue()
    queue.submit("a", size=8)
    queue.submit("b", size=1)
    refuse_some(queue)

    def pull():
        tasks = hand.pull(16)
        for task in tasks:
            task.admitted_at = 0
        clock.scheduler.add(tasks)

    clock = Clockwork(8, 10, (8,), instant=True)
    pull()
    assert waiting_size(clock.scheduler) == 9
    clock.plan()
    hand.start(clock.started[0][2])
    assert waiting_size(clock.scheduler) == 1
    queue.submit("c")
    pull()
    clock.plan()
    assert (waiting_size(clock.scheduler), rig.figures().waiting) == (2, 2)
    assert (clock.sizes(), clock.wake_at) == ([(0, [8])], 10)


def test_submit_many_tells_exactly_which_tasks_were_admitted(rig):
    hand, queue = Hand(rig.url, max_queue_size=8), rig.queue()
    with pytest.raises(
        QueueFull, match="2 of 10 inputs were refused, the first at index 8"
    ) as caught:
        queue.submit_many(iter(range(10)))
    assert list(caught.value.refused) == [8, 9]
    assert hand.serve() == list(range(8))
    assert {at: task.result(30) for at, task in caught.value.admitted.items()} == {
        n: n for n in range(8)
    }


def test_held_and_delayed_tasks_count_against_the_limit_and_running_ones_do_not(rig):
    hand, queue = Hand(rig.url, max_queue_size=2), rig.queue()
    queue.submit("a")
    queue.submit("later", delay=1000)
    held = hand.pull()
    rig.xadd(input="1")
    hand.admit_inbox()
    assert rig.results(1)[0]["code"] == "queue_full"
    hand.start(held)
    queue.submit("b")
    assert rig.counts() == Counts(waiting=1, running=1, delayed=1)


def test_one_tenant_cannot_fill_more_than_its_share(rig):
    hand, queue = Hand(rig.url, max_queue_size=10, max_tenant_share=0.3), rig.queue()
    with pytest.raises(QueueFull, match="tenant 'a' has filled its share") as caught:
        queue.submit_many(range(5), tenant="a")
    assert len(caught.value.admitted) == 3
    queue.submit("fine", tenant="b")
    caught.value.admitted[0].cancel()
    queue.submit("room again", tenant="a")
    assert len(hand.serve()) == 4
    rig.assert_drained()


def test_an_id_that_is_sent_again_runs_once_and_answers_each_stream_once(rig, inside):
    hand = Hand(rig.url, max_queue_size=1)

    def send(*names):
        for name in names:
            rig.xadd(input='"x"', id="doc", reply_to=name)
        hand.admit_inbox()

    send("queued", "queued")
    hand.start(tasks := hand.pull())
    send("running", "queued")
    hand.finish(tasks)
    send("finished", "finished", "running", "queued")
    assert len(tasks) == 1
    assert hand.pull() == []
    for name in ("queued", "running", "finished"):
        assert [(one["status"], one["output"]) for one in rig.results(1, name)] == [("ok", '"x"')]
    assert 0 < inside.task_expiry_s(b"doc") < math.inf


def test_the_same_id_with_another_input_is_refused_and_the_first_goes_on(rig):
    hand, queue = Hand(rig.url), rig.queue()
    first = queue.submit("one", id="doc")
    with pytest.raises(TaskRejected) as caught:
        queue.submit("two", id="doc")
    assert caught.value.code == "id_conflict"
    rig.xadd(input=b"\xa3one", codec="msgpack", id="doc", reply_to="same")
    hand.admit_inbox()
    assert hand.serve() == ["one"]
    assert first.result(30) == queue.submit("one", id="doc").result(30) == "one"
    assert rig.results(1, "same")[0]["status"] == "ok"


def test_before_any_worker_the_default_limit_on_inputs_holds(rig):
    with pytest.raises(TaskRejected, match="max_input_bytes is 16777216"):
        rig.queue().submit(bytes(2**24))


def test_the_limits_are_those_of_the_worker_that_started_last(rig):
    queue = rig.queue()
    queue.submit("judged when pulled", size=1000)
    first = Hand(rig.url, max_batch_size=4)
    Hand(rig.url, max_batch_size=6)
    first.beat()
    queue.submit("fits", size=6)
    assert inputs(first.pull(2000)) == ["judged when pulled", "fits"]


def test_an_admitted_task_is_not_refused_when_it_is_sent_again_after_a_change(rig):
    Hand(rig.url, instances=["w/0"])
    queue, options = rig.queue(), {"id": "doc", "instance": "w/0", "size": 8}
    queue.submit("a long input", **options)
    for limits in ({"max_batch_size": 4}, {"max_input_bytes": 4}):
        hand = Hand(rig.url, instances=["w/0"], **limits)
        task = queue.submit("a long input", **options)
    hand.instances = {}
    hand.beat()
    rig.xadd(input=codec.encode("a long input"), codec="msgpack", **options)
    hand.admit_inbox()
    hand.upkeep()
    assert hand.serve() == ["a long input"]
    assert (task.result(30), [one["status"] for one in rig.results(1)]) == ("a long input", ["ok"])


def test_two_readers_of_one_page_of_the_inbox_answer_each_entry_once(rig):
    hand = Hand(rig.url)
    for number in range(100):
        rig.xadd(id=number, input="1", colour="red")
    page = hand.read_inbox()
    hand.admit_from(page, page.sent[70:80])  # As a purge of one tenant does.
    hand.admit_from(page, page.sent)
    hand.admit_inbox()
    assert sorted(int(one["id"]) for one in rig.results(100)) == [*range(100)]


def test_one_call_admits_only_a_few_large_entries(rig):
    hand = Hand(rig.url)
    for size in [1] * 31 + [2**21] * 8:
        rig.xadd(input="1" * size)
    assert hand.admit_inbox_once() == 7
