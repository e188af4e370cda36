"""Which tenants share a batch, and how a higher priority passes a lower one."""

import pytest

from jitney.base.records import Standing
from support.clockwork import Clockwork


def tasks_of(clock, names, **fields):
    return [clock.task(name, tenant=name.encode(), **fields) for name in names]


def batches(clock):
    return [names for _, names in clock.names()]


def test_a_tenant_with_a_full_batch_gets_its_own_and_the_others_share():
    clock = Clockwork(4, instant=True)
    clock.arrive(*tasks_of(clock, "afbffcf"))
    assert batches(clock) == ["abc", "ffff"]


def test_a_failing_tenant_shares_no_batch_however_little_it_has():
    clock = Clockwork(4, instant=True)
    failing = tasks_of(clock, "x", standing=Standing(is_failing=True))
    clock.arrive(*tasks_of(clock, "a"), *failing, *tasks_of(clock, "b"))
    assert batches(clock) == ["ab", "x"]


@pytest.mark.parametrize(("cost_s", "expected"), [(0.001, ["afff", "f"]), (1, ["a", "ffff"])])
def test_a_shared_batch_is_filled_up_only_if_that_slows_it_little(cost_s, expected):
    clock = Clockwork(4)
    clock.arrive(*tasks_of(clock, "a"))
    clock.scheduler.record_run(clock.batch_of("a"), 0.01, 0.01)
    flood = tasks_of(clock, "ffff", standing=Standing(cost_s, is_measured=True))
    clock.finish("0", then=[*tasks_of(clock, "a"), *flood])
    clock.finish("0")
    assert batches(clock)[1:] == expected


def test_a_higher_priority_passes_a_staged_batch_which_keeps_its_order():
    clock = Clockwork(2)
    clock.arrive(*(clock.task(name, priority=2) for name in "abcdef"))
    assert clock.scheduler.demand().room == 0 < clock.scheduler.demand().spare[0]
    clock.arrive(clock.task("H", priority=0))
    for _ in range(3):
        clock.finish("0")
    assert batches(clock) == ["ab", "H", "cd", "ef"]


def test_a_held_batch_does_not_start_while_a_higher_priority_is_left_in_redis():
    clock = Clockwork(2)
    clock.scheduler.note_left(0)
    clock.arrive(clock.task("l", priority=2))
    assert batches(clock) == []
    clock.scheduler.note_left(None)
    clock.plan()
    assert batches(clock) == ["l"]


def test_a_low_priority_that_a_worker_holds_runs_once_it_has_earned_its_time():
    clock = Clockwork(1)
    clock.arrive(
        clock.task("l", priority=2, standing=Standing(1)), *tasks_of(clock, "hh", priority=0)
    )
    while "l" not in batches(clock):
        clock.now += 1
        clock.scheduler.record_run(next(clock.scheduler.batches()), 1, clock.now)
        clock.finish("0", then=[clock.task("h", priority=0)])
        assert clock.now <= 20
    assert clock.now >= 16


def test_a_target_that_the_urgent_batches_break_by_themselves_is_reported():
    clock = Clockwork(4, latency_target_s=0.15)
    clock.arrive(clock.task("h", priority=0))
    clock.scheduler.record_run(clock.batch_of("h"), 0.2, 0.2)
    report = clock.scheduler.latency(0.2)
    assert (report.priority, report.p95_ms) == (0, 200)
    assert report.obstacle == "a batch of this priority takes 200 ms by itself"


SAVING_AND_STAGED = 16 + 1
"""Sixteen batches of 1 s save up a second, and the next has been staged by then."""


def steps_until_it_runs(clock, name, refill=lambda: []):
    """Keep a backlog of high tasks of 1 s each, and whatever `refill` gives, for 400 batches."""
    for step in range(400):
        if any(name in names for names in batches(clock)):
            return step
        batch = next(clock.scheduler.batches())
        seconds = batch.estimate_s if batch.priority else 1
        clock.now += seconds
        clock.scheduler.record_run(batch, seconds, clock.now)
        high = [] if batch.priority else tasks_of(clock, "hhhh", priority=0)
        clock.finish("0", then=[*high, *(refill() if batch.priority else [])])
    return None


def test_cheap_batches_do_not_spend_what_the_first_of_their_priority_saves_up():
    clock = Clockwork(4)

    def cheap():
        return tasks_of(clock, "c", priority=2, standing=Standing(0.1, True))

    first = tasks_of(clock, "x", priority=2, batch_key=b"x", standing=Standing(1, True))
    clock.arrive(*tasks_of(clock, "h" * 12, priority=0), *first, *cheap())
    assert steps_until_it_runs(clock, "x", cheap) == SAVING_AND_STAGED


def test_a_lower_priority_saves_up_for_a_batch_whose_first_task_is_its_cheapest():
    clock = Clockwork(4)
    cheap = tasks_of(clock, "c", priority=2, standing=Standing(0.001, True))
    dear = tasks_of(clock, "x", priority=2, standing=Standing(1, True))
    clock.arrive(*tasks_of(clock, "h" * 12, priority=0), *cheap, *dear)
    assert steps_until_it_runs(clock, "x") == SAVING_AND_STAGED


def test_a_latency_target_shortens_each_tenants_batches_by_its_own_cost():
    clock = Clockwork(4, instant=True, latency_target_s=0.15)
    clock.scheduler.note_priorities([0])
    cheap = tasks_of(clock, "cccc", priority=2, standing=Standing(0.001, True))
    dear = tasks_of(clock, "xx", priority=2, standing=Standing(0.1, True))
    clock.arrive(*cheap, *dear)
    assert batches(clock) == ["cccc", "x", "x"]
