"""What is counted for each tenant, one transition at a time."""

import json
import time

import pytest

from jitney.base.records import ABORTED, Charge, Ending, Failure
from jitney.broker.admin.usage import MAX_TENANTS, Usage
from jitney.broker.consumer import steps
from support.hand import Hand
from support.hand_clients import in_both_ways
from support.usage import usage_of

pytestmark = pytest.mark.usefixtures("within_one_day")

TOKENS = {"prompt_tokens": 7, "cached_tokens": 5, "output_tokens": 3}
DAY_S = 86_400


def ends(tasks, outcome=b"\x01", usage=TOKENS):
    return [*steps.finish(Ending(task, outcome, None, usage) for task in tasks)]


def charges(tenants, seconds=0.25):
    return [steps.charge(Charge(name.encode(), 1, seconds)) for name in tenants]


@in_both_ways
def test_each_tenant_has_its_tasks_failures_time_and_tokens(rig, producer):
    hand = Hand(rig.url)
    producer.send(range(3), tenant="a")
    producer.send(range(2))
    tasks = sorted(hand.pull(), key=lambda task: task.tenant, reverse=True)
    bad = Failure("error", "invalid_input", "no")
    hand.report([*charges("a"), *ends(tasks[:2]), *ends(tasks[2:3], bad, None), *ends(tasks[3:])])
    assert usage_of(rig.url) == {
        "a": Usage(tasks=3, failed=1, device_us=250_000, prompt_tokens=14, output_tokens=6),
        "": Usage(tasks=2, prompt_tokens=14, output_tokens=6),
    }


def test_a_task_counts_once_however_many_attempts_it_takes(rig, producer):
    hand = Hand(rig.url, max_attempts=3)
    producer.send(["a"])
    for _ in range(2):
        hand.crash(*hand.pull())
    assert usage_of(rig.url) == {}
    hand.crash(*hand.pull())
    assert usage_of(rig.url) == {"": Usage(tasks=1, failed=1)}


def test_tasks_that_are_cancelled_expired_or_refused_do_not_count(rig, producer, inside):
    hand = Hand(rig.url, max_input_bytes=10)
    producer.cancel(producer.send(["cancelled"]))
    inside.pass_deadline(*producer.send(["late"], ttl=100))
    rig.xadd(input=json.dumps("far too long an input"))
    rig.queue().submit_job(range(100)).cancel()
    hand.admit_inbox()
    hand.upkeep()
    assert (rig.counts().waiting, usage_of(rig.url)) == (0, {})


def spends(tasks):
    return [steps.spent(Ending(task, ABORTED, None, TOKENS)) for task in tasks]


@pytest.mark.parametrize("tell", [ends, spends])
@pytest.mark.parametrize("is_job", [False, True])
def test_the_tokens_of_cancelled_tasks_count_once(rig, producer, tell, is_job):
    hand = Hand(rig.url)
    sent = (rig.queue().submit_job if is_job else producer.send)(range(2), tenant="a")
    tasks = hand.pull()
    sent.cancel() if is_job else producer.cancel(sent)
    round_trip = [*hand.consumer.report(tell(tasks), round_trip=1)]
    for _ in range(2):
        hand.run(round_trip)
    assert usage_of(rig.url) == {"a": Usage(prompt_tokens=14, output_tokens=6)}


def test_a_cancelled_task_and_its_finished_neighbour_each_add_their_tokens(rig, producer):
    hand = Hand(rig.url)
    sent = producer.send(range(2))
    tasks = hand.pull()
    producer.cancel(sent[:1])
    hand.report(ends(tasks))
    assert usage_of(rig.url) == {"": Usage(tasks=1, prompt_tokens=14, output_tokens=6)}


@pytest.mark.parametrize("tell", [ends, spends])
def test_a_worker_that_is_back_from_the_dead_adds_no_tokens_of_old_tasks(rig, inside, tell):
    stalled, other = Hand(rig.url), Hand(rig.url, "other")
    rig.queue().submit_job(["a"])
    tasks = stalled.pull()
    inside.pass_outage(stalled)
    other.upkeep()
    other.report(ends(other.pull()))
    stalled.beat(tasks)
    stalled.report(tell(tasks))
    assert usage_of(rig.url) == {"": Usage(tasks=1, prompt_tokens=7, output_tokens=3)}


def test_an_error_that_quotes_token_counts_adds_none(rig, producer):
    hand = Hand(rig.url)
    producer.send(["a"])
    quoted = json.dumps(["usage", json.dumps(TOKENS)], separators=(",", ":")) + json.dumps(TOKENS)
    hand.report(ends(hand.pull(), Failure("error", "handler_error", quoted), None))
    assert usage_of(rig.url) == {"": Usage(tasks=1, failed=1)}


@pytest.mark.parametrize("is_taken_for_dead", [False, True])
def test_a_round_trip_that_is_repeated_counts_once(rig, producer, inside, is_taken_for_dead):
    hand, other = Hand(rig.url), Hand(rig.url, "other")
    producer.send(range(2), tenant="a")
    round_trip = [*hand.consumer.report([*charges("a"), *ends(hand.pull())], round_trip=1)]
    hand.run(round_trip)
    if is_taken_for_dead:
        inside.pass_outage(hand)
        other.upkeep()
    hand.run(round_trip)
    assert usage_of(rig.url) == {"a": Usage(2, 0, 0, 250_000, 14, 6)}


def test_a_task_that_two_workers_have_run_counts_once(rig, producer, inside):
    stalled, other = Hand(rig.url), Hand(rig.url, "other")
    producer.send(["a"])
    tasks = stalled.pull()
    inside.pass_outage(stalled)
    other.upkeep()
    other.report(ends(other.pull()))
    stalled.report(ends(tasks))
    assert usage_of(rig.url) == {"": Usage(tasks=1, prompt_tokens=7, output_tokens=3)}


def test_each_stage_and_notice_counts_in_its_own_queue(rig, producer, forward):
    hands = {name: Hand(rig.url, queue=name) for name in ("q", "second", "notices")}
    producer.send(range(2), tenant="a", then=["second"], notify="notices")
    hands["q"].report(ends(hands["q"].pull()))
    forward("q")
    good, bad = hands["second"].pull()
    hands["second"].report([*ends([good]), *ends([bad], Failure("error", "handler_error", ""), {})])
    forward("second", "q")
    hands["notices"].serve()
    assert {name: usage_of(rig.url, name) for name in hands} == {
        "q": {"a": Usage(tasks=2, prompt_tokens=14, output_tokens=6)},
        "second": {"a": Usage(tasks=2, failed=1, prompt_tokens=7, output_tokens=3)},
        "notices": {"a": Usage(tasks=2)},
    }


def test_rows_of_a_job_and_tasks_from_the_inbox_count_like_any(rig):
    hand = Hand(rig.url)
    rig.queue().submit_job(range(100), tenant="job")
    rig.xadd(input="1", tenant="inbox")
    hand.admit_inbox()
    while hand.serve():
        pass
    assert usage_of(rig.url) == {"job": Usage(tasks=100), "inbox": Usage(tasks=1)}


def test_a_day_is_kept_for_usage_ttl_s_after_its_end(rig, inside):
    Hand(rig.url, usage_ttl_s=1000).report(charges("a"))
    (expiry_s,) = inside.usage_expiries_s()
    assert (time.time() + expiry_s) % DAY_S == pytest.approx(1000, abs=30)


def test_a_lone_task_costs_one_read_and_one_write_of_its_record(rig, producer, inside):
    hand = Hand(rig.url)

    def commands(outcome, seconds):
        producer.send(["a"], tenant="a")
        report = [*charges("a", seconds), *ends(hand.pull(), outcome)]
        with inside.measure_work():
            hand.report(report)
        calls = rig.redis.info("commandstats")
        return sum(calls.get(f"cmdstat_{n}", {"calls": 0})["calls"] for n in ("hmget", "hset"))

    commands(b"\x01", 0.1)
    uncounted = commands(Failure("expired", "expired", ""), 0)
    assert commands(b"\x01", 0.1) - uncounted == 2


def test_past_10000_tenants_those_without_a_budget_are_summed(rig, inside):
    hand = Hand(rig.url, tenant_device_budgets_s={"paying": 100})
    hand.report(charges(map(str, range(MAX_TENANTS + 1))))
    size = inside.usage_bytes()
    hand.report(charges(map(str, range(MAX_TENANTS + 1, 100_000))))
    hand.report(charges(["0", "paying"]))
    used = usage_of(rig.url)
    assert (len(used), used["0"].device_us, used["paying"].device_us) == (10_002, 500_000, 250_000)
    assert used[None].device_us == 250_000 * (100_000 - MAX_TENANTS)
    assert inside.usage_bytes() < size + 1000


def test_usage_is_counted_and_read_on_a_full_redis(rig, producer):
    hand = Hand(rig.url)
    producer.send(["a"], tenant="a")
    rig.redis.config_set("maxmemory", 1)
    hand.report([*charges("a"), *ends(hand.pull())])
    assert usage_of(rig.url) == {"a": Usage(1, 0, 0, 250_000, 7, 3)}


def test_deleting_the_queue_deletes_its_usage(rig, inside):
    hand = Hand(rig.url)
    hand.report(charges("a"))
    hand.leave()
    assert rig.cli("queue", "delete", "q", "--yes").returncode == 0
    assert not inside.key_names()
