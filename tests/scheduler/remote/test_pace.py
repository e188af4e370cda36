"""The pace that a worker finds under a server's rate limit, on a virtual clock."""

import math
import random

import pytest

from support.simulated_server import (
    OK,
    Simulation,
    fixed_window,
    refusal,
    sliding_window,
    token_bucket,
)

LIMITS = {
    "bucket": lambda retry_after: token_bucket(20, 20, retry_after),
    "small bucket": lambda retry_after: token_bucket(20, 3, retry_after),
    "fixed window": lambda retry_after: fixed_window(20, 1, retry_after),
    "sliding window": lambda retry_after: sliding_window(20, 1, retry_after),
}


@pytest.mark.parametrize("retry_after", [None, 1])
@pytest.mark.parametrize("limit", LIMITS)
def test_it_comes_close_to_the_limit_with_few_refusals(limit, retry_after):
    run = Simulation(LIMITS[limit](retry_after)).submit(range(1000)).run()
    assert (len(run.ended), run.attempts_spent) == (1000, 0)
    assert 1000 / run.now > 0.9 * 20
    assert run.refused_share < 0.15


def test_three_workers_share_the_limit():
    server = token_bucket(20, 20, 1)
    run = Simulation(server, server, server).submit(range(1000)).run()
    assert (1000 / run.now > 0.9 * 20, run.refused_share < 0.2) == (True, True)


def test_answers_that_take_long_do_not_slow_it():
    run = Simulation(token_bucket(20, 20, 1), slots=256, answer_s=8, refusal_s=0.1)
    assert 1000 / (run.submit(range(1000)).run().now - 8) > 0.9 * 20


def test_first_refusals_that_are_slow_to_come_do_not_keep_it_low():
    run = Simulation(fixed_window(20, 1, 1), answer_s=1.5, refusal_s=1.5)
    run.submit(range(1000)).run(0.001)
    run.answer_s = run.refusal_s = 0.01
    assert 1000 / run.run().now > 0.9 * 20


@pytest.mark.parametrize("retry_after", [None, "exact"])
def test_a_limit_by_the_minute_is_used_up_each_minute(retry_after):
    run = Simulation(fixed_window(200, 60, retry_after)).submit(range(1000)).run()
    assert (run.now < 5 * 60, run.refused_share < 0.2, run.attempts_spent) == (True, True, 0)


def test_no_task_is_blamed_under_a_limit_that_refuses_most_tries():
    run = Simulation(token_bucket(3 / 60, 3)).submit(range(100)).run()
    assert (len(run.ended), run.attempts_spent) == (100, 0)


def test_refusals_that_come_at_any_rate_do_not_slow_it_without_end():
    dice = random.Random(0)
    run = Simulation(lambda *_: refusal("limited") if dice.random() < 0.2 else OK)
    assert 1000 / run.submit(range(1000)).run().now > 10


def test_the_pace_ends_when_the_limit_does():
    limited = token_bucket(20, 20)
    run = Simulation(lambda value, now: limited(value, now) if now < 10 else OK)
    run.submit(range(2000)).run()
    assert (run.workers[0].throttle.rate, run.now < 20) == (math.inf, True)


def test_the_pace_ends_some_minutes_after_the_last_refusal():
    run = Simulation(lambda _, now: OK if now else refusal("limited")).submit(["a"])
    assert run.submit(["b"], at=600).run().workers[0].throttle.rate == math.inf


@pytest.mark.parametrize("tells_the_wait", [False, True])
def test_a_limit_on_tokens_fails_no_large_row(tells_the_wait):
    tokens, last, rate, dice = 200_000, 0, 200_000 / 60, random.Random(1)

    def server(value, now):
        nonlocal tokens, last
        cost = 20 if value == "canary" else float(value)
        tokens, last = min(200_000, tokens + (now - last) * rate), now
        if tokens < cost:
            return refusal("limited", (cost - tokens) / rate if tells_the_wait else None)
        tokens -= cost
        return OK

    rows = [min(20_000, dice.lognormvariate(6.5, 1)) for _ in range(1000)]
    run = Simulation(server, answer_s=2, refusal_s=0.1).submit(rows).run()
    assert (len(run.ended), run.attempts_spent) == (1000, 0)


def test_a_spent_daily_quota_that_lets_canaries_pass_fails_no_row():
    run = Simulation(
        lambda value, now: OK if value == "canary" or now > 7200 else refusal("limited", 7200)
    )
    assert (len(run.submit(range(100)).run(20_000).ended), run.attempts_spent) == (100, 0)
