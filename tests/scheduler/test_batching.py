import math

import pytest

from support.clockwork import Clockwork


@pytest.mark.parametrize(
    ("wait_s", "arrivals", "batches"),
    [
        (0.05, [0, 0.01, 0.02, 0.03], [(0.03, 4)]),
        (0.05, [0, 0.01, 0.07], [(0.05, 2), (0.12, 1)]),
        (0, [0, 0.01], [(0, 1), (0.01, 1)]),
    ],
)
def test_a_batch_leaves_when_full_or_when_its_oldest_has_waited(wait_s, arrivals, batches):
    clock = Clockwork(4, wait_s, instant=True)
    for at in arrivals:
        clock.run_until(at)
        clock.sizes_arrive(1)
    clock.run_until(1)
    assert clock.sizes() == [(at, [1] * count) for at, count in batches]


@pytest.mark.parametrize(
    ("sizes", "batches"),
    [
        ([2], [(0, [2])]),
        ([6], [(0, [6])]),
        ([7], [(0, [7])]),
        ([1], [(10, [1])]),
        ([3], [(10, [3])]),
        ([1, 3], [(10, [1, 3])]),
        ([3, 7], [(0, [3]), (0, [7])]),
        ([3, 4], [(0, [3]), (10, [4])]),
        ([1] * 6, [(0, [1] * 6)]),
        ([1] * 3, [(0, [1, 1]), (10, [1])]),
    ],
)
def test_preferred_sizes_leave_at_once(sizes, batches):
    clock = Clockwork(8, 10, (2, 6), instant=True)
    clock.sizes_arrive(*sizes)
    clock.run_until(100)
    assert clock.sizes() == batches


def test_tasks_that_waited_in_redis_wait_no_more_and_ignore_the_mark():
    clock = Clockwork(8, 10, (2, 6), instant=True)
    clock.arrive(*(clock.task(size=size, admitted_at=-10) for size in (3, 4, 1)))
    assert clock.sizes() == [(0, [3, 4, 1])]


@pytest.mark.parametrize(("queued", "lengths"), [(3, [3]), (4, [4]), (5, [4, 1]), (7, [6, 1])])
def test_preferred_sizes_with_no_wait(queued, lengths):
    clock = Clockwork(8, 0, (4, 6), instant=True)
    clock.sizes_arrive(*[1] * queued)
    assert clock.sizes() == [(0, [1] * length) for length in lengths]


def test_an_expired_task_leaves_the_line_on_time():
    clock = Clockwork(32, 10, (4, 8), instant=True)
    clock.arrive(brief := clock.task(ttl=0.1))
    clock.run_until(0.2)
    clock.sizes_arrive(2, 2)
    assert clock.expired == [(0.1, brief)]
    assert clock.sizes() == [(0.2, [2, 2])]


def test_a_high_priority_leaves_first_and_alone_when_a_lower_batch_falls_due():
    clock = Clockwork(32, 10, (4, 8), instant=True)
    for at, name, size, priority in [(0, "a", 2, 2), (0.1, "b", 1, 2), (0.3, "H", 2, 0)]:
        clock.run_until(at)
        clock.arrive(clock.task(name, size=size, priority=priority))
    clock.run_until(100)
    assert clock.sizes() == [(10, [2]), (10, [2, 1])]
    assert clock.names() == [("0", "H"), ("0", "ab")]


def test_priorities_never_share_a_batch():
    clock = Clockwork(4, instant=True)
    clock.arrive(*(clock.task(name, priority="hnl".index(name)) for name in "lhnhhlhh"))
    assert [names for _, names in clock.names()] == ["hhhh", "h", "n", "ll"]


def test_a_small_task_never_jumps_a_large_one():
    clock = Clockwork(8, instant=True)
    clock.sizes_arrive(5, 4, 1, 8, 1)
    assert [sizes for _, sizes in clock.sizes()] == [[5], [4, 1], [8], [1]]


def test_batch_keys_never_mix_and_each_keeps_its_order():
    clock = Clockwork(8, instant=True)
    clock.arrive(*(clock.task(name, batch_key=b"%d" % name.isupper()) for name in "aXbYc"))
    assert clock.names() == [("0", "abc"), ("0", "XY")]


def test_a_full_batch_does_not_wait_behind_another_keys_timeout():
    clock = Clockwork(2, 10, instant=True)
    clock.arrive(clock.task("a"), clock.task("X", batch_key=b"k"), clock.task("Y", batch_key=b"k"))
    clock.run_until(100)
    assert clock.sizes() == [(0, [1, 1]), (10, [1])]


def test_full_batches_of_another_key_do_not_starve_a_due_task():
    clock = Clockwork(2)
    clock.arrive(clock.task("0"))
    clock.arrive(clock.task("a"), clock.task("X", batch_key=b"k"), clock.task("Y", batch_key=b"k"))
    clock.finish("0")
    assert clock.names() == [("0", "0"), ("0", "a")]


def test_a_worker_full_of_different_keys_does_not_wait_for_what_it_cannot_pull():
    clock = Clockwork(2, 10)
    clock.arrive(*(clock.task(name, batch_key=name.encode()) for name in "abcd"))
    assert clock.names() == [("0", "a")]


def test_a_batch_keeps_growing_until_an_instance_can_take_it():
    clock = Clockwork(8, 0.01)
    clock.sizes_arrive(8)
    for at in (1, 2, 3):
        clock.run_until(at)
        clock.sizes_arrive(1)
        assert clock.wake_at == math.inf
    clock.finish("0")
    assert clock.sizes() == [(0, [8]), (3, [1, 1, 1])]


def test_a_suspect_runs_alone():
    clock = Clockwork(8, 10, instant=True)
    clock.arrive(clock.task("a"), clock.task("S", alone=True), clock.task("b"))
    assert clock.names() == [("0", "a"), ("0", "S")]
