"""`jitney usage` sums the days of a period, as a table or as JSON Lines."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from jitney.base.records import Charge
from jitney.broker.admin.usage import MAX_TENANTS
from jitney.broker.consumer import steps
from support.hand import Hand
from support.waiting import until

pytestmark = pytest.mark.usefixtures("within_one_day")

NOTHING = {"tasks": 0, "failed": 0, "cached": 0, "prompt_tokens": 0, "output_tokens": 0}


def ago(days):
    return str(datetime.now(UTC).date() - timedelta(days))


def spend(hand, seconds, *tenants):
    hand.report(steps.charge(Charge(name.encode(), 1, seconds)) for name in tenants)


def rows(rig, *args):
    done = rig.cli("usage", "--json", *args)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def seconds(rig, *args):
    return [(row["queue"], row["tenant"], row["device_s"]) for row in rows(rig, *args)]


@pytest.fixture
def used(rig):
    """The tenant a has used 1 s 80 days ago, 2 s 40 days ago, and 4 s today."""
    hand = Hand(rig.url)
    for amount in (1, 2):
        spend(hand, amount, "a")
        rig.inside().move_usage_back(40)
    spend(hand, 4, "a", "")
    spend(Hand(rig.url, queue="other"), 1234.5, "b")


def test_the_default_is_this_month_on_every_queue(rig, used):
    assert rows(rig)[0] == {"queue": "other", "tenant": "b", "device_s": 1234.5, **NOTHING}
    assert seconds(rig)[1:] == [("q", "", 4), ("q", "a", 4)]


@pytest.mark.parametrize(
    ("since", "until", "total"), [(80, 0, 7), (79, 0, 6), (80, 40, 3), (80, 41, 1), (None, 40, 2)]
)
def test_a_period_has_both_its_ends(rig, used, since, until, total):
    period = ["--until", ago(until), *(["--since", ago(since)] if since else [])]
    assert seconds(rig, "q", "--tenant", "a", *period) == [("q", "a", total)]


def test_daily_has_a_line_for_each_day(rig, used):
    found = rows(rig, "q", "--tenant", "a", "--daily", "--since", "0001-01-01")
    assert [(row["day"], row["device_s"]) for row in found] == [
        (ago(80), 1),
        (ago(40), 2),
        (ago(0), 4),
    ]


def test_the_table_has_whole_figures_and_obeys_no_name(rig, used):
    spend(Hand(rig.url), 1, "\x1b[2J[red]")
    assert rig.cli("usage").stdout.splitlines() == [
        "queue  tenant        tasks  failed  cached   device_s  prompt_tokens  output_tokens",
        "other  b                 0       0       0  1,234.500              0              0",
        "q      (none)            0       0       0      4.000              0              0",
        "q      \\x1b[2J[red]      0       0       0      1.000              0              0",
        "q      a                 0       0       0      4.000              0              0",
    ]


def test_a_period_with_no_usage_says_so(rig, used):
    assert rig.cli("usage", "--until", "2001-01-01").stdout == "Nothing was used in that period.\n"


@pytest.mark.parametrize(
    ("args", "told"),
    [
        (["missing"], "no queue named 'missing'"),
        (["--since", "2026-02-01", "--until", "2026-01-01"], "is after --until"),
        (["--since", "last week"], "--since"),
    ],
)
def test_a_wrong_command_says_why(rig, args, told):
    done = rig.cli("usage", *args)
    assert (bool(done.returncode), done.stdout, told in done.stderr) == (True, "", True)


def test_tenants_that_were_summed_are_shown_as_such_and_never_as_idle(rig):
    hand = Hand(rig.url)
    spend(hand, 1, *map(str, range(MAX_TENANTS)))
    spend(hand, 1, "late", "later")
    assert seconds(rig)[-1] == ("q", None, 2)
    assert "not known apart" in rig.cli("usage", "--tenant", "late").stderr


def test_a_real_workers_time_goes_to_the_tenant_that_has_used_it(rig):
    rig.worker()
    queue = rig.queue()
    queue.submit("sleep:0.3", tenant="slow").result(60)
    list(queue.map(["a", "raise:b"], tenant="quick", return_exceptions=True))
    quick, slow = until(lambda: (found := rows(rig)) and found[0]["device_s"] and found)
    assert [(row["tasks"], row["failed"]) for row in (quick, slow)] == [(2, 1), (1, 0)]
    assert slow["device_s"] >= 0.3


def test_status_shows_the_budgets_in_force(rig):
    Hand(rig.url, tenant_token_budgets={"a": 5 * 10**11}, tenant_device_budgets_s={"*": 0.5})
    limits = json.loads(rig.cli("status", "q", "--json").stdout)["queues"]["q"]["limits"]
    shown = [limits[name] for name in ("tenant_token_budgets", "tenant_device_budgets_s")]
    assert (shown, limits["budget_period"]) == ([{"a": 5 * 10**11}, {"*": 0.5}], "month")


def test_map_records_the_refusal_of_each_row(rig):
    rig.worker(tenant_device_budgets_s="a=0")
    rig.await_heartbeat()
    done = rig.cli("map", "q", "-", "--tenant", "a", stdin="1\n2\n")
    assert [json.loads(line)["code"] for line in done.stdout.splitlines()] == ["over_budget"] * 2


def test_a_real_job_pauses_and_ends_under_a_worker_with_a_higher_budget(rig):
    worker = rig.worker(option="batch_s=0.02", tenant_device_budgets_s="a=0.05")
    rig.await_heartbeat()
    texts = [f"row {number}" for number in range(1500)]
    job = rig.queue().submit_job(texts, tenant="a")
    until(lambda: "paused_until" in job.status() and rig.is_idle())
    worker.stop()
    rig.worker(tenant_device_budgets_s="a=1000")
    assert list(job.results()) == [text.upper() for text in texts]
    assert rig.seen() == texts
