"""Instances that hold several batches at once: an async handler's, or those in hooks."""

from hypothesis import given, settings
from hypothesis import strategies as st

from support.clockwork import Clockwork


def started(clock):
    return [names for _, names in clock.names()]


def test_each_slot_gets_a_batch_one_more_is_staged_and_any_ending_starts_it():
    clock = Clockwork(2, concurrency=3)
    assert (clock.scheduler.consumers("0"), clock.scheduler.demand().room) == (3, 8)
    clock.arrive(clock.task("a"))
    assert (clock.scheduler.consumers("0"), clock.scheduler.demand().idle_room) == (2, 4)
    clock.arrive(*map(clock.task, "bcdefgh"))
    assert (started(clock), clock.scheduler.consumers("0")) == (["a", "bc", "de"], -1)
    clock.end("b")
    assert (started(clock)[3:], clock.scheduler.consumers("0")) == (["fg"], 0)
    clock.end("f")
    assert started(clock)[4:] == ["h"]


def test_batches_spread_over_instances_before_any_fills_up():
    clock = Clockwork(1, instances="AB", concurrency=3)
    clock.arrive(*map(clock.task, "abc"))
    clock.arrive(clock.task("d"))
    assert clock.names() == [("A", "a"), ("B", "b"), ("A", "c"), ("B", "d")]


def test_unbatched_tasks_go_one_by_one_whatever_their_size_and_never_wait():
    clock = Clockwork(4, wait_s=10, concurrency=4, unbatched=True)
    assert clock.scheduler.demand().room == 5
    clock.sizes_arrive(1, 3, 1)
    assert clock.sizes() == [(0, [1]), (0, [3]), (0, [1])]


def test_a_task_on_trial_waits_for_the_whole_instance_and_keeps_it():
    clock = Clockwork(2, concurrency=3)
    clock.arrive(clock.task("a", alone=True), clock.task("b", alone=True))
    assert not clock.scheduler.could_start_alone()
    clock.arrive(clock.task("T", alone=True, on_trial=True), clock.task("c"), clock.task("d"))
    clock.end("a")
    assert started(clock) == ["a", "b"]
    clock.end("b")
    assert (started(clock)[2:], clock.scheduler.consumers("0")) == (["T"], 0)
    clock.end("T")
    assert started(clock)[3:] == ["cd"]


def test_a_batch_in_postprocess_frees_its_slot_until_three_have_piled_up():
    clock = Clockwork(1, overlaps=True)
    clock.arrive(*map(clock.task, "abcde"))
    for name in "abc":
        clock.release(name)
    assert (started(clock), clock.scheduler.consumers("0")) == (["a", "b", "c"], 0)
    clock.end("b")
    assert started(clock)[3:] == ["d"]


def test_only_a_higher_priority_passes_three_paused_batches():
    clock = Clockwork(1, overlaps=True)
    clock.arrive(*(clock.task(name, priority=2) for name in "abcd"))
    for name in "abc":
        clock.release(name, paused=True)
    clock.arrive(clock.task("U"), clock.task("V"))
    clock.end("U")
    clock.release("V", paused=True)
    clock.arrive(clock.task("W"))
    assert started(clock) == list("abcUV")


def test_an_idle_instance_goes_before_one_with_a_paused_batch():
    clock = Clockwork(1, instances="01", overlaps=True)
    clock.arrive(clock.task("a"))
    clock.release("a", paused=True)
    clock.arrive(clock.task("b"))
    assert clock.names() == [("0", "a"), ("1", "b")]


def test_with_hooks_a_suspect_is_neither_staged_nor_followed_by_a_staged_batch():
    clock = Clockwork(1, overlaps=True)
    clock.arrive(clock.task("a"), clock.task("S", alone=True), clock.task("b"))
    for name in "aS":
        clock.release(name)
        assert list(clock.scheduler.batches()) == [clock.batch_of(name)]
        clock.end(name)
    assert started(clock) == ["a", "S", "b"]


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from("+++!re."), st.integers(0, 9)), max_size=60),
    st.integers(1, 3),
    st.sampled_from(["0", "01"]),
)
def test_slots_are_never_overfilled_and_every_task_runs_once(events, concurrency, ids):
    clock, sent = Clockwork(2, instances=ids, concurrency=concurrency, overlaps=True), []

    def begun():
        return [batch for batch in clock.scheduler.batches() if batch.started_at is not None]

    def name_in(batch):
        return next(iter(batch.tasks.values())).id.decode()

    for kind, choice in events:
        if kind in "+!":
            sent.append(clock.task(len(sent), alone=kind == "!", on_trial=kind == "!"))
            clock.arrive(sent[-1])
        elif kind == ".":
            clock.run_until(clock.now + choice / 50)
        elif batches := begun():
            (clock.release if kind == "r" else clock.end)(name_in(batches[choice % len(batches)]))
        for instance in ids:
            own = [batch for batch in clock.scheduler.batches() if batch.instance == instance]
            assert sum(batch in begun() and not batch.released for batch in own) <= concurrency
            assert len(own) <= 2 * concurrency + 1
            assert len(own) == 1 or not any(t.on_trial for b in own for t in b.tasks.values())
    while begun():
        clock.end(name_in(begun()[0]))
    ran = [task for _, _, tasks in clock.started for task in tasks]
    assert sorted(ran, key=lambda task: task.key) == sent
