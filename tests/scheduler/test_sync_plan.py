"""The plan of a round trip, on a virtual clock."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitney.base.records import Demand, InstanceCount, ModelState, WorkerCounts
from jitney.scheduler.sync_plan import (
    BRIEF_S,
    QUIET_S,
    RETRY_S,
    Offer,
    SyncState,
    WorkerState,
    plan_round_trip,
)

PARTS = ("reports", "heartbeat", "upkeep", "inbox", "pull", "leave")


def worker(room=4, idle=True, instances=None, has_reports=False):
    offer = Offer(Demand(room, room * idle, {}, idle, 1), WorkerCounts("w", []), False)
    return WorkerState(offer, {"w/0": True} if instances is None else instances, has_reports)


def parts(plan):
    return " ".join(part for part in PARTS if getattr(plan, part))


def settled(state, lease_s=10):
    """The state after a first round trip, at time 0."""
    sync = SyncState(lease_s)
    sync.succeeded(plan_round_trip(sync, state, 0), state, 0)
    return sync


def test_the_first_round_trip_has_a_heartbeat_even_with_no_instance():
    assert parts(plan_round_trip(SyncState(10), worker(instances={}), 0)) == "heartbeat upkeep pull"


@pytest.mark.parametrize(("lease_s", "wake_at"), [(10, 1), (2, 0.5)])
def test_a_quiet_worker_sleeps_until_its_next_heartbeat(lease_s, wake_at):
    sync = settled(worker(), lease_s)
    plan = plan_round_trip(sync, worker(), 0.1)
    assert (parts(plan), plan.wake_at) == ("", wake_at)
    assert parts(plan_round_trip(sync, worker(), wake_at)) == "heartbeat upkeep pull"


@pytest.mark.parametrize(
    ("event", "now", "due"),
    [
        (lambda sync: sync.signalled(set()), worker(), ""),
        (lambda sync: sync.signalled({"work"}), worker(), "pull"),
        (lambda sync: sync.signalled({"idle"}), worker(), "pull"),
        (lambda sync: sync.signalled({"inbox"}), worker(), "inbox pull"),
        (lambda sync: sync.signalled({"upkeep"}), worker(), "upkeep pull"),
        (lambda sync: sync.signalled({"heartbeat"}), worker(), "heartbeat upkeep pull"),
        (lambda sync: sync.read_inbox(False, 0), worker(), ""),
        (lambda sync: sync.read_inbox(True, 0), worker(), "inbox pull"),
        (lambda sync: sync.schedule_upkeep(0.1), worker(), "upkeep pull"),
        (lambda sync: sync.schedule_upkeep(math.inf), worker(), ""),
        (lambda sync: sync.pulled([0], capped=False, now=0), worker(), ""),
        (lambda sync: sync.pulled([0], capped=True, now=0), worker(), "pull"),
        (lambda sync: sync.pulled([1], capped=False, now=0), worker(), "pull"),
        (lambda sync: None, worker(has_reports=True), "reports pull"),
        (lambda sync: None, worker(room=3), "pull"),
        (lambda sync: None, worker(instances={"w/0": False}), "heartbeat upkeep pull"),
    ],
)
def test_what_each_event_makes_due_and_that_one_round_trip_settles_it(event, now, due):
    sync = settled(worker())
    event(sync)
    plan = plan_round_trip(sync, now, 0.1)
    assert parts(plan) == due
    sync.succeeded(plan, now, 0.1)
    sync.read_inbox(False, 0.1)
    assert not plan_round_trip(sync, now._replace(has_reports=False), 0.1).is_due


def test_a_worker_that_becomes_ready_sends_a_heartbeat_which_brings_its_limits():
    sync, counts = settled(worker()), WorkerCounts("w", [InstanceCount("w/0", "cpu", 1)])
    ready = worker()._replace(offer=worker().offer._replace(counts=counts))
    assert parts(plan_round_trip(sync, ready, 0.1)) == "heartbeat upkeep pull"


def test_a_busy_worker_that_got_tasks_does_not_pull_again_for_that():
    sync = settled(worker(idle=False))
    sync.pulled([4], capped=False, now=0)
    assert not plan_round_trip(sync, worker(idle=False), 0.1).is_due


def test_upkeep_that_falls_due_before_the_heartbeat_sets_the_wake_up():
    sync = settled(worker())
    sync.schedule_upkeep(0.3)
    assert plan_round_trip(sync, worker(), 0.1).wake_at == 0.3


def test_after_a_failure_nothing_goes_until_the_retry_which_has_a_heartbeat():
    sync, state = settled(worker()), worker(has_reports=True)
    sync.failed(0.1)
    sync.signalled({"work"})
    plan = plan_round_trip(sync, state, 0.11)
    assert (parts(plan), plan.wake_at) == ("", 0.1 + RETRY_S)
    assert (
        parts(plan_round_trip(sync, state, plan.wake_at)) == "reports heartbeat upkeep inbox pull"
    )


def test_a_backlog_in_the_inbox_is_admitted_with_every_round_trip_until_it_is_gone():
    sync = settled(worker())
    sync.signalled({"inbox"})
    for has_entries in (True, True, False):
        plan = plan_round_trip(sync, worker(), 0.1)
        assert parts(plan) == "inbox pull"
        sync.succeeded(plan, worker(), 0.1)
        sync.read_inbox(has_entries, 0.1)
    assert not plan_round_trip(sync, worker(), 0.1).is_due


def test_in_another_workers_turn_the_inbox_is_read_again_soon_but_not_at_once():
    sync = settled(worker())
    sync.read_inbox(None, 0.1)
    wake_at = plan_round_trip(sync, worker(), 0.1).wake_at
    assert 0.1 < wake_at < 0.2
    assert parts(plan_round_trip(sync, worker(), wake_at)) == "inbox pull"


def test_a_leaving_worker_delivers_its_results_and_never_pulls():
    sync = settled(worker())
    sync.leaving = True
    sync.signalled({"work", "inbox", "upkeep"})
    assert parts(plan_round_trip(sync, worker(has_reports=True), 0.1)) == "reports heartbeat leave"


events = st.one_of(
    st.tuples(st.just("signal"), st.sampled_from(["work", "idle", "inbox", "upkeep", "heartbeat"])),
    st.tuples(st.just("room"), st.integers(0, 3)),
    st.tuples(st.just("instance"), st.booleans()),
    st.tuples(st.just("result"), st.none()),
    st.tuples(st.just("redis is up"), st.booleans()),
    st.tuples(st.just("wait"), st.sampled_from([0.001, 0.15, 0.7, 3])),
)


@settings(max_examples=300)
@given(st.lists(events, max_size=40), st.sampled_from([0.2, 2, 10]))
def test_redis_is_kept_in_step_with_no_spinning_whatever_happens(history, lease_s):
    sync, state, now, is_up = SyncState(lease_s), worker(), 0.0, True
    asked, told, heartbeat_at, failed_at = set(), None, None, None

    def make_due_round_trips():
        nonlocal state, told, heartbeat_at, failed_at
        if not (plan := plan_round_trip(sync, state, now)).is_due:
            return plan
        if failed_at is not None:
            assert plan.heartbeat
            assert now >= failed_at + RETRY_S
        if is_up:
            assert plan.reports == state.has_reports
            sync.succeeded(plan, state, now)
            if plan.inbox:
                sync.read_inbox(False, now)
            state = told = state._replace(has_reports=False)
            heartbeat_at, failed_at = now if plan.heartbeat else heartbeat_at, None
            asked.difference_update(parts(plan).split())
        else:
            sync.failed(failed_at := now)
        plan = plan_round_trip(sync, state, now)
        assert not plan.is_due
        return plan

    for kind, value in history:
        until = now + (value if kind == "wait" else 0)
        if kind == "signal":
            sync.signalled({value})
            asked.add({"work": "pull", "idle": "pull"}.get(value, value))
        elif kind == "room":
            state = state._replace(offer=worker(room=value).offer)
        elif kind == "instance":
            state = state._replace(instances={"w/0": value})
        elif kind == "result":
            state = state._replace(has_reports=True)
        elif kind == "redis is up":
            is_up = value
        while (wake_at := make_due_round_trips().wake_at) <= until:
            assert wake_at > now
            now = wake_at
        now = until
        if failed_at is None:
            assert (told, asked) == (state, set())
            assert now - heartbeat_at <= min(1, lease_s / 4) + 1e-9


def test_a_large_batch_is_pulled_in_one_round_trip_of_several_calls():
    def calls(room):
        return plan_round_trip(sync, worker(room), 0.1).pull

    sync = settled(worker())
    assert [calls(32), calls(1024), calls(10**6)] == [1, 4, 16]
    sync.pulled([100, 100, 100, 100], capped=True, now=0)  # Large inputs fill a call sooner.
    assert calls(1024) == 11
    sync.pulled([1024], capped=False, now=0)  # Full entries fill it later.
    assert calls(1024) == 1


def running_a_lone_task():
    """A worker that has pulled one task at time 0.1, and its state while that runs."""
    sync = settled(worker())
    sync.pulled([1], False, 0.1)
    return sync, worker(room=2, idle=False, has_reports=True)


def test_a_start_alone_waits_while_its_batch_may_be_brief():
    sync, state = running_a_lone_task()
    plan = plan_round_trip(sync, state, 0.1)
    assert (parts(plan), plan.wake_at) == ("", 0.1 + BRIEF_S)
    assert parts(plan_round_trip(sync, state, plan.wake_at)) == "reports pull"


def test_a_result_or_a_chunk_does_not_wait():
    sync, state = running_a_lone_task()
    assert plan_round_trip(sync, state._replace(has_urgent_reports=True), 0.1).reports


def test_new_room_is_filled_at_once_behind_a_brief_batch():
    sync, _ = running_a_lone_task()
    assert plan_round_trip(sync, worker(room=4, idle=False), 0.1).pull


def test_a_signal_is_followed_at_once_behind_a_brief_batch():
    sync, state = running_a_lone_task()
    sync.signalled({"work"})
    assert plan_round_trip(sync, state, 0.1).pull


def test_redis_hears_again_of_an_instance_that_is_still_idle_after_a_pull():
    sync, _ = running_a_lone_task()
    assert plan_round_trip(sync, worker(), 0.1 + BRIEF_S).pull


IDLE = worker()._replace(is_idle=True)


def run_until_rest(sync, state=IDLE, now=0.0, scheduled_in_s=10, round_trip_s=0):
    """Returns the time at which it rests, or None if it has not within a minute."""
    while now < 60:
        plan = plan_round_trip(sync, state, now)
        if plan.rest:
            return now
        if plan.is_due:
            sync.succeeded(plan, state, now)
            now += round_trip_s
            sync.schedule_upkeep(now + scheduled_in_s)
            sync.read_inbox(False, now)
        else:
            now = plan.wake_at
    return None


def test_an_idle_queue_rests_after_its_first_round_trip():
    assert run_until_rest(SyncState(10)) == 0


def test_an_idle_queue_rests_even_if_a_heartbeat_takes_longer_than_its_interval():
    assert run_until_rest(SyncState(10), round_trip_s=2) == 2


def test_a_queue_with_tasks_never_rests():
    assert run_until_rest(SyncState(10), worker()) is None


def test_a_queue_does_not_rest_while_upkeep_will_soon_have_work():
    assert run_until_rest(SyncState(10), scheduled_in_s=4) is None


def test_after_a_signal_a_queue_keeps_up_its_heartbeats_for_a_while():
    sync = SyncState(10)
    run_until_rest(sync)
    sync.signalled({"work"})
    assert run_until_rest(sync, now=20) == 20 + QUIET_S


@pytest.mark.parametrize(
    ("event", "state"),
    [
        (SyncState.woken, IDLE),
        (lambda sync: sync.failed(-1), IDLE),
        (lambda sync: None, IDLE._replace(instances={})),
        (lambda sync: None, IDLE._replace(model=ModelState(version="2"))),
    ],
    ids=["woken", "failed", "instances", "model"],
)
def test_a_queue_that_rests_sends_a_heartbeat_if_it_must_and_rests_again(event, state):
    sync = SyncState(10)
    run_until_rest(sync)
    event(sync)
    assert plan_round_trip(sync, state, 0.1).heartbeat
    assert run_until_rest(sync, state, 0.1) == 0.1
