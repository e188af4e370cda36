"""Which failures are kept, for how long, and which are dropped when there is no room."""

import pytest

from jitney import QueueFull, TaskFailed
from jitney.base.records import Ending, Failure
from jitney.base.values import codec
from jitney.broker.admin.dead_letters import Selection
from jitney.broker.consumer import steps
from support.hand import Hand
from support.waiting import until

WRONG = Failure("error", "handler_error", "wrong", "ValueError", "a traceback")
LARGE = 98_000
"""The bytes of an input beside which all else in a letter is small."""


def fail(rig, hand, values, failure=WRONG, **options):
    tasks = rig.queue().submit_many(values, **options)
    while pulled := hand.pull(256):
        hand.end([(task, failure) for task in pulled])
    return tasks


def crash(rig, hand, value, **options):
    rig.queue().submit(value, **options)
    hand.crash(*hand.pull())


def large(*names):
    return [name.ljust(LARGE) for name in names]


def kept(rig, queue="q"):
    rig.inside(queue).assert_consistent()
    return [codec.decode(one.input).strip() for one in rig.admin(queue).dead_letters()]


@pytest.mark.parametrize(
    ("failure", "is_kept"),
    [
        (WRONG, True),
        (Failure("error", "invalid_output", "too large"), True),
        (Failure("error", "out_of_memory", "too large"), True),
        (Failure("error", "invalid_input", "not a text"), False),
        (Failure("rejected", "invalid_task", "no such codec"), False),
        (Failure("expired", "expired", "too late"), False),
    ],
)
def test_every_error_but_invalid_input_is_kept_with_its_input(rig, failure, is_kept):
    tasks = fail(rig, Hand(rig.url), ["a", "b"], failure)
    assert kept(rig) == ["a", "b"] * is_kept
    assert [one.id for one in rig.admin().dead.heads()] == [one.id for one in tasks] * is_kept
    rig.assert_drained()


def test_a_report_that_is_repeated_makes_one_letter(rig):
    hand, _ = Hand(rig.url), rig.queue().submit("a")
    report = [*steps.finish([Ending(*hand.pull(), WRONG)])]
    hand.report(report)
    hand.report(report)
    assert kept(rig) == ["a"]


def test_the_oldest_of_the_tenant_that_has_most_go_first_and_are_counted(rig):
    hand = Hand(rig.url, max_dead_bytes=int(5.5 * LARGE))
    fail(rig, hand, large("quiet"), tenant="quiet")
    fail(rig, hand, large(*"abcdefg"), tenant="noisy")
    assert kept(rig) == ["quiet", *"defg"]
    fail(rig, hand, large("late"), tenant="late")
    assert (kept(rig), rig.figures().dead_letters.dropped) == (["quiet", *"efg", "late"], 4)


def test_ordinary_errors_go_before_crashes(rig):
    hand = Hand(rig.url, max_dead_bytes=int(3.5 * LARGE), max_attempts=1)
    crash(rig, hand, *large("crash 1"))
    fail(rig, hand, large(*"abcd"))
    assert kept(rig) == ["crash 1", "c", "d"]
    assert rig.figures().dead_letters.ordinary == 2
    for number in (2, 3, 4):
        crash(rig, hand, *large(f"crash {number}"))
    assert kept(rig) == ["crash 2", "crash 3", "crash 4"]


@pytest.mark.parametrize(("room", "left"), [(LARGE // 2, ["small"]), (0, [])])
def test_a_letter_that_can_never_fit_drops_no_other(rig, room, left):
    fail(rig, Hand(rig.url, max_dead_bytes=room), ["small", *large("large")])
    assert (kept(rig), rig.figures().dead_letters.dropped) == (left, 2 - len(left))


def test_a_large_letter_takes_the_place_of_many_small_ones_a_page_at_a_time(rig):
    hand = Hand(rig.url, max_dead_bytes=20 * LARGE)
    fail(rig, hand, ["small"] * 2000, tenant="noisy")
    before = rig.figures().dead
    fail(rig, hand, ["large".ljust(9 * LARGE)], tenant="quiet")
    assert before - 256 < rig.figures().dead < before
    hand.upkeep()
    assert kept(rig)[-1] == "large"
    assert 19 * LARGE < rig.figures().dead_letters.bytes <= 20 * LARGE


def test_the_bound_holds_in_redis_memory_when_each_failure_has_a_tenant_of_its_own(rig, producer):
    hand, room = Hand(rig.url, max_dead_bytes=500_000), 500_000
    producer.pipeline([producer.prepare(["x" * 100], tenant=f"t{n}").call for n in range(1500)])
    while pulled := hand.pull(256):
        hand.end([(task, WRONG) for task in pulled])
    figures = rig.figures().dead_letters
    assert (figures.kept + figures.dropped, len(kept(rig))) == (1500, figures.kept)
    assert room / 2 < rig.inside().memory_of_dead_letters() <= room


def test_a_burst_is_reported_in_small_pages(rig):
    hand, _ = Hand(rig.url), rig.queue().submit_many(range(1024))
    endings = [Ending(task, WRONG) for task in hand.pull(1024)]
    pages = hand.run(hand.consumer.report(steps.finish(endings)))
    assert (sum(map(len, pages)), max(map(len, pages))) == (1024, 64)


def test_they_take_at_most_a_quarter_of_maxmemory(rig):
    rig.redis.config_set("maxmemory", 400 * LARGE)
    hand, queue = Hand(rig.url), rig.queue()  # Each further client would take a buffer in Redis.
    for _ in range(60):  # More than Redis could hold.
        queue.submit_many(large(*"0123456789"))
        hand.end([(task, WRONG) for task in hand.pull()])
    assert 95 * LARGE < rig.figures().dead_letters.bytes <= 100 * LARGE


def test_on_a_full_redis_they_stop_growing_and_can_be_listed_and_purged(rig):
    hand = Hand(rig.url)
    fail(rig, hand, large(*"abc"), tenant="noisy")
    tasks = rig.queue().submit_many(large(*"de"), tenant="quiet")
    rig.redis.set("ballast", bytes(40 * LARGE))
    rig.redis.config_set("maxmemory", 40 * LARGE)
    hand.end([(task, WRONG) for task in hand.pull(1)])
    assert tasks[0].status() == "error"
    assert kept(rig) == [*"bcd"]
    dead = rig.admin().dead
    with pytest.raises(QueueFull):
        dead.revive(next(rig.admin().dead_letters()))
    assert dead.delete(head.serial for head in dead.heads()) == 3
    assert not rig.inside().stored_for_dead_letters()


def test_only_an_ordinary_letter_honours_result_ttl_and_it_needs_no_worker_for_that(rig):
    hand = Hand(rig.url, max_attempts=1)
    crash(rig, hand, "crash", result_ttl=0.2)
    fail(rig, hand, ["brief"], result_ttl=0.2)
    fail(rig, hand, ["lasting"])
    until(lambda: rig.figures().dead == 2)
    assert kept(rig) == ["crash", "lasting"]
    hand.upkeep()
    assert (kept(rig), rig.figures().dead_letters.dropped) == (["crash", "lasting"], 0)


def test_expired_letters_make_room_before_any_is_dropped(rig):
    hand = Hand(rig.url, max_dead_bytes=int(2.5 * LARGE))
    fail(rig, hand, large("a"))
    fail(rig, hand, large("brief"), result_ttl=0.1)
    until(lambda: rig.figures().dead == 1)
    fail(rig, hand, large("b"))
    assert (kept(rig), rig.figures().dead_letters.dropped) == (["a", "b"], 0)


@pytest.mark.parametrize("submit", ["submit_many", "submit_job"])
def test_a_later_stage_keeps_the_letter_and_honours_result_ttl(rig, forward, submit):
    first, later = Hand(rig.url), Hand(rig.url, queue="b")
    getattr(rig.queue(), submit)(["x"], then=["b"], result_ttl=1)
    first.serve()
    forward("q")
    later.end([(task, WRONG) for task in later.pull()])
    (letter,) = rig.admin("b").dead_letters()
    forward("b")
    assert (letter.source.first_queue, rig.figures().dead) == ("q", 0)
    assert letter.source.row == (0 if submit == "submit_job" else None)
    until(lambda: not rig.figures("b").dead)


def test_a_retry_has_a_new_id_and_its_result_names_the_first(rig):
    hand, admin = Hand(rig.url), rig.admin()
    first = rig.queue().submit("x", id="order-17", reply_to="shop")
    for _ in range(2):
        hand.end([(task, WRONG) for task in hand.pull()])
        again = rig.queue().task(admin.dead.revive(*admin.dead_letters()))
    hand.serve()
    assert (again.result(60), again.details["retry_of"]) == ("x", "order-17")
    heard = [(one["status"], one.get("retry_of")) for one in rig.results(3, "shop")]
    assert heard == [("error", None), ("error", "order-17"), ("ok", "order-17")]
    with pytest.raises(TaskFailed):
        rig.queue().task(first.id).result(60)
    assert not rig.inside().stored_for_dead_letters()


def test_a_tenant_of_any_bytes_is_found(rig):
    hand = Hand(rig.url)
    rig.xadd(input="1", tenant=b"\xff [a]")
    hand.admit_inbox()
    fail(rig, hand, [2])
    found = rig.admin().dead.heads(Selection(tenant="\udcff [a]"))
    assert [head.tenant for head in found] == [b"\xff [a]"]


def test_the_rate_of_failures_counts_every_error(rig, inside):
    hand = Hand(rig.url)
    fail(rig, hand, range(30))
    fail(rig, hand, range(30), Failure("error", "invalid_input", "not a text"))
    rig.queue().submit_many(range(30))
    hand.serve()
    inside.pass_a_second_for_figures()
    figures = rig.figures()
    assert figures.failed_per_s / figures.done_per_s == pytest.approx(60 / 90)
