"""Budgets of tokens and of device time, one transition at a time."""

from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pytest

from jitney import TaskRejected, broker
from jitney.base.records import Charge, Ending
from jitney.broker.consumer import steps
from jitney.config import ConfigError, load_worker
from support.hand import Hand
from support.layout import script_clock

BUDGET = {"tenant_device_budgets_s": {"a": 10}}
EPOCH = date(1970, 1, 1)


@pytest.fixture(autouse=True)
def set_day(monkeypatch):
    """The scripts take it to be the 15th of March, 2080, until a test sets another day or time."""
    with script_clock(monkeypatch) as set_to:

        def set_day(text):
            moment = datetime.fromisoformat(text if "T" in text else f"{text}T12:00")
            set_to(moment.replace(tzinfo=UTC))

        set_day("2080-03-15")
        yield set_day


def next_month(day):
    return (day.replace(day=1) + timedelta(32)).replace(day=1)


def spend(hand, seconds, tenant="a"):
    hand.report([steps.charge(Charge(tenant.encode(), 1, seconds))])


def refusal(producer, tenant="a"):
    return producer.refusals(producer.prepare(["x"], tenant=tenant)).get(0)


def change_settings(rig, hand, **settings):
    """Replace the worker by one with other settings."""
    hand.leave()
    return Hand(rig.url, "next", queue=hand.queue, **settings)


def serve_all(hand):
    hand.upkeep()
    return [one for served in iter(hand.serve, []) for one in served]


def test_a_tenant_is_refused_once_its_device_time_is_used(rig, producer):
    hand = Hand(rig.url, **BUDGET)
    spend(hand, 9.999)
    assert not refusal(producer)
    spend(hand, 0.001)
    refused = refusal(producer)
    assert (type(refused), refused.code) == (TaskRejected, "over_budget")
    assert str(refused) == (
        "the tenant has used its budget of 10 s of device time a month on the queue 'q'; "
        "the period ends at 2080-04-01T00:00:00Z"
    )


def test_tokens_of_prompts_and_outputs_both_count(rig, producer):
    hand = Hand(rig.url, tenant_token_budgets={"a": 20}, budget_period="day")
    tokens = {"prompt_tokens": 7, "output_tokens": 3}
    for _ in range(2):
        assert not refusal(producer)
        hand.report(steps.finish(Ending(task, b"\x01", None, tokens) for task in hand.pull()))
    assert str(refusal(producer)).endswith(
        "20 tokens a day on the queue 'q'; the period ends at 2080-03-16T00:00:00Z"
    )


@pytest.mark.parametrize(
    ("budgets", "refused"),
    [({"a": 10}, ["a"]), ({"*": 10, "b": 99}, ["a", ""]), ({"c": 0}, ["c"]), ({}, [])],
)
def test_a_star_stands_for_each_other_tenant(rig, producer, budgets, refused):
    hand = Hand(rig.url, tenant_device_budgets_s=budgets)
    for tenant in ("a", "b", ""):
        spend(hand, 10, tenant)
    assert [tenant for tenant in ("a", "b", "c", "") if refusal(producer, tenant)] == refused


def test_a_budget_is_for_one_queue(rig):
    spend(Hand(rig.url, **BUDGET), 10)
    Hand(rig.url, queue="other", **BUDGET)
    assert rig.queue("other").submit("x", tenant="a").status() == "waiting"


def test_tasks_that_were_admitted_still_run(rig, producer):
    hand = Hand(rig.url, **BUDGET)
    producer.send(range(100), tenant="a")
    spend(hand, 10)
    assert serve_all(hand) == [*range(100)]


def test_a_resend_of_an_admitted_task_is_not_refused(rig):
    hand, queue = Hand(rig.url, **BUDGET), rig.queue()
    queue.submit("x", id="doc", tenant="a")
    spend(hand, 10)
    assert queue.submit("x", id="doc", tenant="a").status() == "waiting"


@pytest.mark.parametrize(
    ("period", "spent_on", "is_counted"),
    [
        ("month", ["2080-03-01", "2080-03-30"], True),
        ("month", ["2080-02-29", "2080-03-30"], False),
        ("day", ["2080-03-31", "2080-03-31"], True),
        ("day", ["2080-03-30", "2080-03-31"], False),
    ],
)
def test_a_new_budget_counts_all_of_its_period(
    rig, producer, set_day, period, spent_on, is_counted
):
    hand = Hand(rig.url)
    for day in spent_on:
        set_day(day)
        spend(hand, 3)
    set_day("2080-03-31")
    hand = change_settings(rig, hand, **BUDGET, budget_period=period)
    assert not refusal(producer)
    spend(hand, 4)
    assert bool(refusal(producer)) == is_counted


def test_a_month_of_daily_use_adds_up_exactly(rig, producer, set_day):
    hand, tokens = Hand(rig.url, tenant_token_budgets={"a": 58}), {"output_tokens": 2}
    for day in [*range(1, 12), *range(13, 31)]:
        set_day(f"2080-03-{day:02}")
        producer.send(["x"], tenant="a")
        hand.report(steps.finish(Ending(task, b"\x01", None, tokens) for task in hand.pull()))
    assert refusal(producer)


def test_a_tenant_stays_refused_to_the_last_minute_of_the_period(rig, producer, set_day):
    spend(Hand(rig.url, **BUDGET), 10)
    for moment in ("2080-03-16", "2080-03-31T23:59:00"):
        set_day(moment)
        assert refusal(producer)
        assert refusal(producer)  # This time, the sum of the earlier days is known.
    set_day("2080-04-01T00:00:01")
    assert not refusal(producer)


def test_a_check_costs_two_commands_however_many_days_have_passed(rig, producer, inside, set_day):
    def commands():
        with inside.measure_work() as work:
            refusal(producer)
        return work.commands

    hand = Hand(rig.url, tenant_device_budgets_s={"a": 10**6})
    for day in range(16, 22):
        set_day(f"2080-03-{day}")
        spend(hand, 1)
    commands()
    with_budget = commands()
    change_settings(rig, hand)
    assert with_budget - commands() == 2


def test_names_that_are_refused_and_have_used_nothing_leave_nothing(rig, producer, inside):
    Hand(rig.url, tenant_device_budgets_s={"*": 0})
    assert all(refusal(producer, str(name)) for name in range(20))
    assert not inside.usage_expiries_s()


@pytest.mark.parametrize(
    "send",
    [
        lambda queue: queue.submit("x", tenant="a"),
        lambda queue: queue.submit_many(["x", "y"], tenant="a"),
        lambda queue: list(queue.map(["x"], tenant="a")),
        lambda queue: queue.submit_job(["x"], tenant="a"),
    ],
    ids=["submit", "submit_many", "map", "submit_job"],
)
def test_each_call_of_the_client_raises(rig, send):
    spend(Hand(rig.url, **BUDGET), 10)
    with pytest.raises(TaskRejected, match="the period ends at") as raised:
        send(rig.queue())
    assert (raised.value.code, rig.counts().waiting) == ("over_budget", 0)


def test_a_task_from_the_inbox_gets_the_refusal_as_its_result(rig, set_day):
    set_day(datetime.now(UTC).isoformat())  # The ids of a stream's entries are of the real time.
    hand = Hand(rig.url, **BUDGET)
    spend(hand, 10)
    rig.xadd(input="1", tenant="a")
    hand.admit_inbox()
    (result,) = rig.results(1)
    assert (result["status"], result["code"]) == ("rejected", "over_budget")
    assert result["error"].endswith("-01T00:00:00Z")


def test_a_dead_letter_stays_until_its_tenant_has_a_budget_again(rig, producer, set_day):
    set_day(datetime.now(UTC).isoformat())  # The command runs in another process.
    hand = Hand(rig.url, max_attempts=1)
    producer.send(["x"], tenant="a")
    hand.crash(*hand.pull())
    change_settings(rig, hand, tenant_device_budgets_s={"a": 0})
    assert "has used its budget" in rig.cli("dead", "retry", "q").stderr
    assert rig.figures().dead == 1


def test_a_chain_ends_at_a_stage_whose_budget_is_used(rig, forward):
    hand = Hand(rig.url)
    spend(Hand(rig.url, queue="costly", **BUDGET), 10)
    task = rig.queue().submit("x", tenant="a", then=["costly"])
    hand.serve()
    forward("q", "costly")
    with pytest.raises(TaskRejected, match="on the queue 'costly'") as raised:
        task.result(60)
    assert raised.value.code == "over_budget"


def test_a_jobs_rows_wait_for_the_budget_of_a_later_stage(rig, forward, set_day):
    first, second = Hand(rig.url), Hand(rig.url, queue="second")
    costly = Hand(rig.url, queue="costly", **BUDGET)
    spend(costly, 10)
    job = rig.queue().submit_job(range(100), tenant="a", then=["second", "costly"])
    for hand in (first, second):
        serve_all(hand)
        forward(hand.queue)
    assert (costly.serve(), rig.figures("second").held) == ([], 100)
    set_day("2080-04-01")
    forward("second")
    serve_all(costly)
    forward("costly")
    assert list(job.results()) == [*range(100)]


def test_a_notice_waits_for_its_budget_and_holds_up_no_other_tenant(
    rig, producer, forward, set_day
):
    hand, notices = Hand(rig.url), Hand(rig.url, queue="notices", **BUDGET)
    spend(notices, 10)
    for tenant in "ab":
        producer.send(["x"], tenant=tenant, notify="notices")
    hand.serve()
    forward("q")
    assert [notice["tenant"] for notice in notices.serve()] == ["b"]
    set_day("2080-04-01")
    forward("q")
    assert [notice["tenant"] for notice in notices.serve()] == ["a"]


@pytest.fixture
def paused(rig):
    """A worker, a job of 1,000 rows that has paused, and the rows that have run."""
    hand = Hand(rig.url, **BUDGET)
    job = rig.queue().submit_job(range(1000), tenant="a")
    served = hand.serve()
    spend(hand, 10)
    served += serve_all(hand)
    yield hand, job, served
    rig.inside().assert_consistent()


def test_a_running_job_pauses_and_says_until_when(rig, paused):
    _, job, served = paused
    until = {"eta_s": None, "paused_until": "2080-04-01T00:00:00Z"}
    counts = {"total": 1000, "ok": 64, "failed": 0}
    assert job.status() == {"id": job.id, "state": "running", **counts, **until}
    assert served == [*range(64)]


def test_a_paused_jobs_rows_count_as_delayed_until_the_period_ends(rig, paused, set_day):
    assert (rig.counts().waiting, rig.counts().delayed) == (0, 936)
    set_day("2080-04-01")
    assert (rig.counts().waiting, rig.counts().delayed) == (936, 0)


def test_a_paused_job_keeps_no_worker_busy(paused):
    hand, _, _ = paused
    assert (hand.has_backlog(), hand.upkeep_once() > 1) == (False, True)


@pytest.mark.parametrize("how", ["period ends", "raised", "removed", "daily"])
def test_a_paused_job_goes_on_and_has_lost_nothing(rig, paused, set_day, how):
    hand, job, served = paused
    if how == "period ends":
        set_day("2080-04-01")
    elif how == "daily":
        set_day("2080-03-16")
        hand = change_settings(rig, hand, **BUDGET, budget_period="day")
    else:
        budgets = {"a": 11} if how == "raised" else {}
        hand = change_settings(rig, hand, tenant_device_budgets_s=budgets)
    assert served + serve_all(hand) == list(job.results()) == [*range(1000)]
    assert "paused_until" not in job.status()


def test_a_job_stays_paused_if_a_change_leaves_its_budget_used(rig, paused):
    hand, job, _ = paused
    hand = change_settings(rig, hand, tenant_device_budgets_s={"a": 5})
    assert (serve_all(hand), "paused_until" in job.status()) == ([], True)


def test_a_job_that_is_retried_over_a_budget_pauses(rig, set_day):
    hand = Hand(rig.url, max_attempts=1, **BUDGET)
    job = rig.queue().submit_job(["x"], tenant="a")
    hand.crash(*hand.pull())
    spend(hand, 10)
    assert (job.retry(), serve_all(hand), "paused_until" in job.status()) == (1, [], True)
    set_day("2080-04-01")
    assert serve_all(hand) == list(job.results()) == ["x"]


def test_a_paused_job_that_is_deleted_leaves_nothing(rig, paused):
    paused[1].delete()
    rig.assert_drained()


def test_the_calendar_agrees_with_pythons(rig):
    source = (Path(broker.__file__).parent / "lua/lib/usage/calendar.lua").read_text()
    ask = """
    local answers = {}
    for index, day in ipairs(ARGV) do
      local first, after = calendar.month_of(tonumber(day))
      answers[index] = { first, after, calendar.start_of(tonumber(day)) }
    end
    return answers
    """
    starts = date(2026, 12, 1), date(2099, 12, 1)
    days = [start + timedelta(n) for start in starts for n in range(800)]
    numbers = [(day - EPOCH).days for day in days]
    assert rig.redis.eval(source.replace("return calendar\n", ask), 0, *numbers) == [
        [(day.replace(day=1) - EPOCH).days, (next_month(day) - EPOCH).days, b"%sT00:00:00Z" % text]
        for day, text in ((day, str(day).encode()) for day in days)
    ]


@pytest.mark.parametrize(
    ("handler", "flags", "told"),
    [
        ("m:f", {"tenant_token_budgets": "a=5"}, "which count tokens"),
        ("embed", {"tenant_token_budgets": "a=-1"}, "tenant_token_budgets"),
        ("embed", {"tenant_token_budgets": "a=5", "usage_ttl_s": 86400}, "usage_ttl_s must be"),
        ("m:f", {"budget_period": "week"}, "'month' or 'day'"),
    ],
)
def test_a_budget_that_could_not_hold_is_refused(handler, flags, told):
    with pytest.raises(ConfigError, match=told):
        load_worker([handler], flags)


def test_a_budget_may_be_written_as_a_power_of_ten():
    config = load_worker(["embed"], {"tenant_token_budgets": "a=5e10,*=0"})
    assert config.queues["embed"].tenant_token_budgets == {"a": 50_000_000_000, "*": 0}
