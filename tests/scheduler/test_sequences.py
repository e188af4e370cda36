import itertools
import random
from collections import Counter

import pytest

from jitney.base.records import HeldTask
from jitney.base.values import codec
from jitney.scheduler import BatchPolicy, SequenceScheduler
from jitney.scheduler.charges import Ledger

HIGH, NORMAL, LOW = range(3)
keys = itertools.count()
PREFIX = " ".join(f"rule {number} of the house applies" for number in range(30))


def task(prompt="", **options):
    key = next(keys)
    return HeldTask(key, key, input=codec.encode(prompt), **options)


def make(slots, instances="A", wait_s=0, aware=True):
    scheduler = SequenceScheduler(BatchPolicy(slots, wait_s), aware)
    for instance in instances:
        scheduler.open(instance)
    return scheduler


def place(scheduler, *tasks, now=0):
    scheduler.add(list(tasks))
    return {t: batch.instance for batch in scheduler.plan(now).send for t in batch.tasks.values()}


def test_the_consumer_count_is_the_free_slots_and_only_that_is_pulled():
    scheduler, first, second, third = make(2), task(), task(), task()
    assert (scheduler.consumers("A"), scheduler.demand().room) == (2, 2)
    assert list(place(scheduler, first, second, third)) == [first, second]
    assert (scheduler.consumers("A"), scheduler.demand().room) == (0, 0)
    assert scheduler.finish("A", [second.key], 1) == [second]
    assert list(place(scheduler)) == [third]


def test_the_wait_timeout_holds_only_an_empty_instance():
    scheduler, first, second = make(4, wait_s=1), task(), task(admitted_at=2)
    assert place(scheduler, first) == {}
    assert scheduler.plan(0).wake_at == 1
    assert list(place(scheduler, now=1)) == [first]
    assert list(place(scheduler, second, now=2)) == [second]


@pytest.mark.parametrize(("aware", "instance"), [(True, "A"), (False, "B")])
def test_a_free_instance_that_has_the_prefix_is_preferred(aware, instance):
    scheduler = make(4, "AB", aware=aware)
    place(scheduler, task(PREFIX + " why?"))
    assert list(place(scheduler, task(PREFIX + " and a far longer question" * 9)).values()) == [
        instance
    ]


def test_the_prefix_is_never_waited_for_nor_matched_across_tenants():
    scheduler = make(2, "AB")
    tasks = [task(PREFIX), task(PREFIX, tenant=b"other"), task(PREFIX), task(PREFIX)]
    placed = place(scheduler, *tasks)
    assert [placed[one] for one in tasks] == ["A", "B", "A", "B"]


def test_another_batch_key_waits_for_the_instance_to_drain_and_is_not_passed():
    scheduler, first, other, later = make(4), task(), task(batch_key=b"k"), task()
    assert list(place(scheduler, first, other, later)) == [first]
    scheduler.finish("A", [first.key], 1)
    assert list(place(scheduler)) == [other]


def test_only_a_task_on_trial_runs_alone():
    scheduler = make(4)
    suspects = [task(alone=True), task(alone=True)]
    assert list(place(scheduler, *suspects, task(alone=True, on_trial=True))) == suspects


def test_a_worker_does_not_ask_again_for_what_it_has_just_given_up():
    scheduler, running, other = make(4), task(), task(batch_key=b"k")
    place(scheduler, running, other)
    assert scheduler.surplus(0) == [other]
    assert (scheduler.demand().idle, scheduler.demand().idle_room) == (False, 0)
    scheduler.finish("A", [running.key], 1)
    assert scheduler.demand().idle


def of(priority, count, **options):
    return [task(priority=priority, **options) for _ in range(count)]


def test_a_higher_priority_is_pulled_into_the_slots_of_lower_ones():
    scheduler = make(4)
    place(scheduler, *of(LOW, 3), *of(NORMAL, 1))
    assert (scheduler.demand().room, scheduler.demand().spare) == (0, (4, 3, 0))
    highs = of(HIGH, 5)
    assert list(place(scheduler, *highs)) == highs[:4]
    assert (scheduler.consumers("A"), scheduler.demand().spare) == (0, (0, 0, 0))


def test_a_pinned_task_of_a_higher_priority_has_that_room_too():
    scheduler, pinned = make(2, "AB"), task(priority=HIGH, instance="B")
    place(scheduler, *of(LOW, 4))
    assert scheduler.demand().pinned_room == {"A": 2, "B": 2}
    assert place(scheduler, pinned) == {pinned: "B"}


def test_a_free_slot_is_used_before_any_is_taken_even_for_the_prefix():
    scheduler, high = make(1, "AB"), task(PREFIX, priority=HIGH)
    place(scheduler, task(PREFIX, priority=LOW))
    assert place(scheduler, high) == {high: "B"}


def test_higher_priorities_spread_over_full_instances():
    scheduler = make(2, "AB")
    place(scheduler, *of(LOW, 4))
    assert sorted(place(scheduler, *of(HIGH, 2)).values()) == ["A", "B"]


def test_a_lower_priority_has_a_few_sequences_for_its_share_where_higher_ones_have_every_slot():
    scheduler, lows = make(8), of(LOW, 3)
    place(scheduler, *of(HIGH, 9))
    assert scheduler.demand().spare == (0, 2, 2)
    assert list(place(scheduler, *lows)) == lows[:2]
    assert scheduler.surplus(0)[-1] is lows[2]


def test_a_worker_with_more_sequences_than_slots_is_not_idle():
    scheduler, lows = make(2), of(LOW, 2)
    place(scheduler, *lows)
    place(scheduler, task(priority=HIGH))
    scheduler.finish("A", [lows[0].key], 1)
    assert (scheduler.demand().idle, scheduler.demand().room) == (False, 0)


@pytest.mark.parametrize("apart", [{"batch_key": b"k"}, {"on_trial": True}], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_a_lower_priority_that_cannot_join_a_higher_one_keeps_its_share(apart, seed):
    scheduler, rng, left, used_s = make(4), random.Random(seed), {}, Counter()
    for _ in range(4000):
        held = Counter(one.priority for one in scheduler.held())
        new = of(HIGH, 6 - held[HIGH]) + of(LOW, 1 - held[LOW], **apart)
        left |= {one: rng.randint(1, 20) for one in place(scheduler, *new)}
        assert len({one.priority for one in left}) == 1
        cost_s = rng.uniform(0.01, 0.05) / len(left)
        scheduler.record_costs("A", {one.key: cost_s for one in left})
        left = {one: steps - 1 for one, steps in left.items()}
        for ended in scheduler.finish("A", [one.key for one in left if not left[one]], 0):
            used_s[ended.priority] += ended.device_s
            del left[ended]
    assert 0.05 <= used_s[LOW] / used_s.total() <= 0.08


def charged(ledger):
    seconds = Counter()
    for charge in ledger.take():
        seconds[charge.tenant, charge.priority] += charge.seconds
    return dict(seconds)


def test_after_a_crash_each_pays_for_its_steps_and_the_culprit_for_the_crashes():
    ledger, good = Ledger(), task(tenant=b"good", device_s=3)
    bad = task(tenant=b"bad", priority=LOW, device_s=1)
    ledger.cut_short([good, bad])
    ledger.sequences_crashed("A", [good, bad], step_began=100)
    ledger.reloaded("A", 120)
    assert charged(ledger) == {(b"good", NORMAL): 3, (b"bad", LOW): 1}
    ledger.sequences_crashed("A", [bad], step_began=200)
    ledger.reloaded("A", 210)
    assert charged(ledger) == {(b"bad", LOW): 30}
