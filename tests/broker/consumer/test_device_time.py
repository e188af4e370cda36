"""Who gets the devices' time, with a real Redis and scheduler on a virtual clock."""

import itertools
import random

import pytest

from support.fleet import OVERHEAD_S, Fleet
from support.hand import Hand, inputs

GOOD = 0.001, ""
with_one_worker_and_three = pytest.mark.parametrize("workers", [1, 3])


def random_costs(seed, mean_s, count, run=1):
    """Each run of so many inputs has one cost, so that whole batches differ too."""
    draw = random.Random(seed)
    return [one for _ in range(count // run) for one in [(draw.expovariate(1 / mean_s), "")] * run]


@with_one_worker_and_three
@pytest.mark.parametrize(("three_s", "one_s", "run"), [(0.02, 0.004, 1), (0.004, 0.01, 16)])
def test_weights_share_the_time_whatever_the_inputs_cost(rig, workers, three_s, one_s, run):
    fleet = Fleet(rig, workers, tenant_weights={"three": 3})
    fleet.send(random_costs(1, three_s, int(30 / three_s), run), tenant="three")
    fleet.send(random_costs(2, one_s, int(15 / one_s), run), tenant="one")
    fleet.run_until(30 / workers)
    seconds = fleet.seconds_by("tenant")
    assert seconds[b"three"] / seconds[b"one"] == pytest.approx(3, rel=0.1)


@with_one_worker_and_three
@pytest.mark.parametrize(
    "bad",
    [[(0.1, "")], [GOOD, GOOD, (0.001, "raise")], [*[GOOD] * 99, (0.001, "crash")]],
    ids=["slow", "raises", "crashes"],
)
def test_a_tenant_keeps_its_half_beside_a_bad_neighbour(rig, workers, bad):
    fleet = Fleet(rig, workers, batch=32)
    fleet.send(itertools.islice(itertools.cycle(bad), 6000), tenant="bad")
    fleet.send(random_costs(3, GOOD[0], 20_000), tenant="good")
    fleet.run_until(24 / workers)
    half = 12 / (GOOD[0] + OVERHEAD_S / 32)
    assert fleet.tasks_by("tenant")[b"good"] >= 0.8 * half


@with_one_worker_and_three
@pytest.mark.parametrize("low_s", [0.0002, 0.01])
def test_each_lower_priority_keeps_5_percent_of_the_time(rig, workers, low_s):
    fleet = Fleet(rig, workers)
    fleet.send(random_costs(4, 0.02, 3000), priority="high")
    fleet.send(random_costs(5, 0.005, 2000), priority="normal")
    fleet.send(random_costs(6, low_s, int(5 / low_s)), priority="low")
    fleet.run_until(60 / workers)
    seconds = fleet.seconds_by("priority")
    assert all(0.05 <= seconds[level] / seconds.total() <= 0.08 for level in (1, 2)), seconds


def urgent_beside_a_job(fleet, seconds, seed=0):
    draw, ends_at = random.Random(seed), fleet.now + seconds
    while fleet.now < ends_at:
        fleet.send([GOOD], priority="high")
        fleet.run_until(fleet.now + draw.expovariate(4 * len(fleet.workers)))


@with_one_worker_and_three
def test_an_urgent_task_waits_for_the_running_batch_at_most(rig, workers):
    fleet = Fleet(rig, workers)
    fleet.send([(0.05, "")] * 2000, priority="low")
    fleet.run_until(1)
    urgent_beside_a_job(fleet, 10)
    assert 0.4 < fleet.latencies(0)[-1] <= 16 * 0.05 + 2 * OVERHEAD_S + 16 * GOOD[0]
    assert all(len({task.priority for task in ran.tasks}) == 1 for ran in fleet.ran)


@with_one_worker_and_three
def test_a_latency_target_is_met_while_the_job_keeps_the_device(rig, workers):
    fleet = Fleet(rig, workers, batch=64, target_s=0.15)
    draw = random.Random(7)
    fleet.send([(draw.uniform(0.005, 0.02), "") for _ in range(4000)], priority="low")
    fleet.run_until(2)
    urgent_beside_a_job(fleet, 36 / workers)
    latencies, seconds = fleet.latencies(0, since=5), fleet.seconds_by("priority", since=5)
    assert latencies[int(0.95 * len(latencies))] <= 0.15
    assert seconds[2] >= 0.85 * workers * (fleet.now - 5)
    report = fleet.workers[0].scheduler.latency(fleet.now)
    assert (report.priority, report.obstacle) == (0, "")
    assert 5 <= report.batch_size <= 11


def test_a_job_runs_at_full_size_before_urgent_tasks_come_and_after_they_have_ceased(rig):
    fleet = Fleet(rig, batch=64, target_s=0.15)
    fleet.send([(0.0125, "")] * 4000, priority="low")
    fleet.run_until(3)
    urgent_beside_a_job(fleet, 3)
    fleet.run_until(30)
    sizes = [len(ran.tasks) for ran in fleet.ran if ran.tasks[0].priority == 2]
    assert (sizes[0], sizes[len(sizes) // 2], sizes[-1]) == (64, pytest.approx(10, abs=1), 64)
    assert fleet.workers[0].scheduler.latency(fleet.now).batch_size is None


def test_a_target_that_a_single_row_of_the_job_breaks_is_reported(rig):
    fleet = Fleet(rig, target_s=0.15)
    fleet.send([(0.3, "")] * 200, priority="low")
    urgent_beside_a_job(fleet, 15)
    report = fleet.workers[0].scheduler.latency(fleet.now)
    assert report.obstacle == "a single task of a lower priority takes 304 ms"
    assert report.p95_ms > 150


def test_a_tenant_that_keeps_failing_is_batched_apart_until_it_behaves(rig):
    fleet = Fleet(rig)

    def mates_of(does):
        fleet.send([GOOD], tenant="good")
        fleet.send([(0.001, does)] * 3, tenant="other")
        fleet.run_until(fleet.now + 1)
        return len({task.tenant for task in fleet.ran[-1].tasks}) - 1

    assert [mates_of("raise") for _ in range(3)] == [1, 0, 0]
    tenants = rig.tenants()
    assert (tenants[b"other"].batched_apart, tenants[b"other"].failure_share) == (True, 1)
    assert (tenants[b"good"].batched_apart, tenants[b"good"].failure_share) == (False, 0)
    fleet.send([GOOD] * 200, tenant="other")
    fleet.run_until(fleet.now + 1)
    assert (mates_of(""), rig.tenants()[b"other"].batched_apart) == (1, False)


@pytest.mark.parametrize("pulls_before", [0, 20])
@pytest.mark.parametrize("is_in_pieces", [False, True])
def test_a_newcomer_goes_before_any_number_of_backlogs(rig, producer, pulls_before, is_in_pieces):
    hand, draw = Hand(rig.url, max_batch_size=8), random.Random(8)
    if is_in_pieces:
        producer.send_apart(range(4000), lambda number: {"tenant": number % 400})
    else:
        producer.admit([producer.prepare([0] * 9, rows=True, tenant=n) for n in range(10_000)])
    for _ in range(pulls_before):
        hand.charge(tasks := hand.pull(8), draw.expovariate(5000))
        hand.finish(tasks)
    producer.send(["new"], tenant="newcomer")
    assert inputs(hand.pull(1)) == ["new"]


def test_an_endless_stream_of_newcomers_starves_no_backlog(rig, producer):
    hand, names, served = Hand(rig.url, max_batch_size=8), itertools.count(), []
    producer.send(["old"] * 1000, tenant="old")
    for _ in range(100):
        producer.admit([producer.prepare(["new"], tenant=next(names)) for _ in range(8)])
        served += hand.serve(8)
    # It is one among some dozens of tenants that have tasks at any time.
    assert served[400:].count("old") >= 8


def test_a_tenant_that_drains_and_returns_still_pays_for_what_it_took(rig, producer):
    hand = Hand(rig.url, max_batch_size=8)
    producer.send(["steady"] * 1000, tenant="steady")
    producer.send(["costly"], tenant="eager")
    tasks = hand.pull(9)
    for tenant, seconds in ((b"steady", 0.001), (b"eager", 0.4)):
        hand.charge([task for task in tasks if task.tenant == tenant], seconds)
    hand.finish(tasks)
    producer.send(["again"], tenant="eager")
    served = [name for _ in range(60) for name in hand.serve(8)]
    assert served.index("again") == pytest.approx(400, abs=16)


def test_a_tenant_gets_back_what_it_paid_for_tasks_that_were_handed_back(rig, producer):
    hand = Hand(rig.url, max_batch_size=8)
    for tenant in "ab":
        producer.send([tenant] * 200, tenant=tenant)
    tasks = hand.pull(160)
    hand.finish([task for task in tasks if task.tenant == b"a"])
    hand.hand_back([task for task in tasks if task.tenant == b"b"])
    assert [name for _ in range(10) for name in hand.serve(8)].count("b") >= 72
