import random

from jitney.scheduler import BatchPolicy, BatchScheduler
from support.clockwork import Clockwork, waiting_size


def all_busy(instances):
    """Instances that have each been on a batch for a while."""
    clock = Clockwork(1, instances=instances)
    clock.arrive(*(clock.task() for _ in instances))
    clock.started.clear()
    clock.run_until(1)
    return clock


def test_a_deferred_task_keeps_its_place_before_newer_ones():
    clock = Clockwork(1)
    clock.arrive(*map(clock.task, (1, 2, 0)))
    clock.finish("0")
    for newcomer in range(5, 19, 2):
        clock.finish("0", then=[clock.task(newcomer)])
    clock.finish("0")
    assert [int(name) for _, name in clock.names()] == [1, 2, 0, 5, 7, 9, 11, 13, 15, 17]


def test_the_oldest_task_that_can_use_the_instance_goes_first():
    clock = all_busy("01")
    clock.arrive(clock.task("A"), clock.task("B", instance="1"), clock.task("C"))
    for instance in "001":
        clock.finish(instance)
    assert clock.names() == [("0", "A"), ("0", "C"), ("1", "B")]


def test_a_task_pinned_elsewhere_stays_first_in_the_queue():
    clock = all_busy("01")
    clock.arrive(clock.task("X", instance="1"), clock.task("Y"))
    clock.finish("0", then=[clock.task("Z")])
    clock.finish("1")
    assert clock.names() == [("0", "Y"), ("1", "X")]


def test_two_instances_that_free_together_take_the_two_oldest():
    clock = all_busy("01")
    clock.arrive(*map(clock.task, "ABC"))
    clock.finish("0", "1")
    assert clock.names() == [("0", "A"), ("1", "B")]


def test_a_task_that_returns_goes_before_newer_ones_of_its_tenant():
    clock = Clockwork(4)
    clock.arrive(clock.task("-"))
    old = clock.task("a")
    clock.arrive(clock.task("T", tenant=b"other"), clock.task("b"))
    clock.arrive(old)
    clock.finish("0")
    assert clock.names()[-1] == ("0", "Tab")


def test_consumer_counts():
    clock = Clockwork(2, instances="AB")
    assert clock.counts("A", "B") == (2, 1, 1)
    clock.arrive(clock.task())
    assert clock.counts("A", "B") == (1, 0, 1)
    clock.arrive(clock.task(instance="A"), clock.task(instance="A"))
    assert clock.counts("A", "B") == (1, -1, 1)
    clock.arrive(clock.task())
    assert clock.counts("A", "B") == (0, -1, 0)
    clock.finish("A", "A")
    assert clock.counts("A", "B") == (1, 1, 0)


def test_the_counts_decide_how_much_is_pulled():
    clock = Clockwork(4, instances="AB")
    rooms = [clock.scheduler.demand().room]
    for arriving in (4, 4, 3, 1, 4):
        clock.sizes_arrive(*[1] * arriving)
        rooms.append(clock.scheduler.demand().room)
    assert rooms == [16, 12, 8, 5, 4, 0]


def test_work_pinned_to_a_busy_instance_takes_no_room_from_an_idle_one():
    clock = Clockwork(1, instances="AB")
    clock.arrive(*(clock.task(instance="A") for _ in range(5)))
    demand = clock.scheduler.demand()
    assert (demand.room, demand.pinned_room, demand.idle) == (2, {"A": 0, "B": 2}, True)


def test_only_a_full_batch_is_staged():
    clock = Clockwork(2)
    clock.arrive(clock.task())
    clock.arrive(clock.task())
    assert clock.counts("0") == (0, 0)
    clock.arrive(clock.task())
    assert clock.counts("0") == (0, -1)


def test_an_idle_instance_takes_over_a_staged_batch():
    clock = Clockwork(1, instances="AB")
    clock.arrive(*map(clock.task, "abc"))
    staged_on = min("AB", key=clock.scheduler.consumers)
    other = "AB".replace(staged_on, "")
    clock.finish(other)
    assert clock.names()[-1] == (other, "c")
    assert clock.counts("A", "B") == (0, 0, 0)


def test_a_slow_instance_does_not_keep_a_staged_batch_from_a_fast_one():
    clock = Clockwork(1, instances="AB")
    clock.arrive(*map(clock.task, "abcd"))
    for step in range(1, 20):
        clock.run_until(step * 0.02)
        clock.finish("B", then=[clock.task("n")])
    assert {"c", "d"} <= {name for _, name in clock.names()[:8]}


def test_a_batch_that_the_instance_claimed_first_counts_as_started():
    clock = Clockwork(1)
    clock.scheduler = BatchScheduler(BatchPolicy(1), revoke=lambda batch: False)
    clock.scheduler.open("0")
    clock.arrive(*map(clock.task, "ab"))
    assert clock.scheduler.withdraw(lambda task: True, 0) == []
    clock.finish("0")
    assert clock.names() == [("0", "a"), ("0", "b")]


def test_withdrawing_one_staged_task_keeps_its_mates_at_the_front():
    clock = Clockwork(3)
    clock.arrive(clock.task("-"))
    clock.arrive(*map(clock.task, "abcd"))
    assert [task.id for task in clock.scheduler.withdraw(lambda t: t.id == b"b", 0)] == [b"b"]
    clock.finish("0")
    assert clock.names()[-1] == ("0", "acd")


def test_closing_an_instance_shares_its_line_by_ticket_and_lets_its_batch_finish():
    clock = all_busy("01")
    pins = {"a": "1", "b": "", "c": "1"}
    clock.arrive(*(clock.task(name, instance=pin) for name, pin in pins.items()))
    clock.scheduler.close("1", clock.now)
    for instance in "1000":
        clock.finish(instance)
    assert clock.names() == [("0", "a"), ("0", "b"), ("0", "c")]
    assert clock.scheduler.remove("1") == []


def test_a_busy_worker_gives_up_only_what_others_could_run():
    clock = Clockwork(2)
    clock.arrive(clock.task("-"))
    clock.arrive(clock.task("a"), clock.task("M", instance="0"), clock.task("b"))
    assert [task.id for task in clock.scheduler.surplus(0)] == [b"a", b"b"]
    assert waiting_size(clock.scheduler) == 1


def test_instances_come_and_go_2000_times_while_tasks_flow():
    rng, clock, sent = random.Random(0), Clockwork(3, instances="0"), 0

    def flow(instances):
        nonlocal sent
        arrivals = [
            clock.task(instance=rng.choice(["", *instances])) for _ in range(rng.randrange(6))
        ]
        sent += len(arrivals)
        clock.arrive(*arrivals)
        for instance in instances:
            assert -1 <= clock.scheduler.consumers(instance) <= 1
            if clock.scheduler.is_busy(instance) and rng.random() < 0.8:
                clock.finish(instance)

    for _ in range(2000):
        for instance in "12":
            clock.scheduler.open(instance)
        flow("012")
        for instance in "12":
            clock.scheduler.close(instance, clock.now)
            if clock.scheduler.is_busy(instance):
                clock.finish(instance)
            assert clock.scheduler.remove(instance) == []
        flow("0")
    while clock.scheduler.is_busy("0"):
        clock.finish("0")
    assert sorted(task.key for _, _, tasks in clock.started for task in tasks) == list(range(sent))
    assert clock.counts("0") == (1, 1)


def test_a_worker_holds_two_of_the_batches_that_really_leave():
    clock = Clockwork(32, preferred=(4,))
    assert clock.scheduler.demand().room == 8
    clock.sizes_arrive(*[1] * 8)
    assert (clock.counts("0"), clock.scheduler.demand().room) == ((0, -1), 0)
