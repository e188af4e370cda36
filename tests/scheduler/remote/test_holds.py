"""Who is charged for a server's refusals, and what it gets meanwhile, on a virtual clock."""

import random

import pytest

from support.simulated_server import BAD_REQUEST, OK, Simulation, refusal

KINDS = ["unavailable", "denied", "limited"]


def outage(kind, begin=0, end=30, retry_after=None):
    return lambda _, now: refusal(kind, retry_after) if begin <= now < end else OK


def picky(kind, retry_after=None):
    return lambda value, _: refusal(kind, retry_after) if value.startswith("bad") else OK


def times_of(run, value):
    return [at for at, sent, _ in run.requests if sent == value]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("end", [30, 1800])
def test_an_outage_costs_no_attempt(kind, end):
    run = Simulation(outage(kind, 0.1, end)).submit(range(300)).run(end + 60)
    assert (len(run.ended), run.attempts_spent) == (300, 0)


def test_an_outage_of_plain_failures_costs_only_the_attempt_that_came_before_the_proof():
    run = Simulation(outage("failed", 0.1)).submit(range(300)).run()
    assert (run.failed, run.attempts_spent) == ([], 1)


@pytest.mark.parametrize("kind", [*KINDS, "failed"])
def test_only_a_few_requests_probe(kind):
    run = Simulation(outage(kind)).submit(range(300)).run(29)
    assert len(run.requests) <= 33 + 15


@pytest.mark.parametrize("kind", [*KINDS, "failed"])
def test_work_resumes_within_seconds(kind):
    run = Simulation(outage(kind)).submit(range(300)).run()
    assert min(at for at, _, answer in run.requests if answer == OK) < 30 + 5.1


def test_tasks_keep_their_places():
    run = Simulation(outage("unavailable"), slots=1).submit(range(100)).run()
    probe, *others = run.ended
    assert others == [number for number in range(100) if number != probe]


def test_a_worker_holds_no_task_between_probes():
    run = Simulation(outage("unavailable")).submit(range(100)).run(20)
    assert not list(run.workers[0].held())


def test_probes_rotate_past_a_long_run_of_bad_inputs():
    run = Simulation(picky("failed"), slots=4).submit([f"bad {n}" for n in range(40)] + ["good"])
    assert run.run().failed == list(range(40))


def test_a_lone_plain_failure_spends_its_attempts():
    run = Simulation(picky("failed")).submit(["bad"]).run()
    assert (run.failed, len(run.requests)) == ([0], 3)


def test_one_bad_input_that_is_sent_twice_does_not_hold_the_queue():
    assert Simulation(picky("failed")).submit(["bad", "bad"]).run().failed == [0, 1]


def test_one_task_that_is_refused_in_two_ways_does_not_count_as_two():
    run = Simulation(lambda _, now: refusal("failed" if now else "limited")).submit(["bad"])
    assert run.run().failed == [0]


def test_bad_inputs_that_fail_together_before_their_mates_succeed_still_end():
    run = Simulation(picky("failed")).submit(["bad 0", "bad 1", "good 0", "good 1"]).run()
    assert (len(run.ended), run.failed) == (4, [0, 1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("canaries", [False, True])
def test_an_input_that_is_refused_while_others_succeed_ends(kind, canaries):
    run = Simulation(picky(kind), canaries=canaries).submit(["bad"])
    for second in range(60):
        run.submit([second], at=second)
    assert (run.run(60).failed, len(run.ended)) == ([0], 61)


@pytest.mark.parametrize("kind", KINDS)
def test_bad_requests_during_an_outage_do_not_turn_it_against_sound_ones(kind):
    run = Simulation(
        lambda value, now: BAD_REQUEST if value == "odd" else outage(kind, 0, 200)(0, now)
    )
    run.submit(range(10))
    for second in range(200):
        run.submit(["odd"], at=second)
    assert min(run.run().failed) == 10


@pytest.mark.parametrize("kind", [*KINDS, "failed"])
def test_hundreds_of_bad_inputs_do_not_keep_a_sound_one_waiting_for_long(kind):
    run = Simulation(picky(kind)).submit([*(f"bad {n}" for n in range(300)), "good"])
    assert 300 in run.run(300 if kind == "limited" else 30).ended


@pytest.mark.parametrize("kind", ["failed", "unavailable", "denied"])
def test_with_no_canary_more_bad_inputs_than_a_worker_holds_do_not_block_a_sound_one(kind):
    run = Simulation(picky(kind), canaries=False)
    assert 270 in run.submit([*(f"bad {n}" for n in range(270)), "good"]).run(1500).ended


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("retry_after", [20, 7200])
def test_inputs_that_alone_are_told_to_wait_do_not_close_the_queue(kind, retry_after):
    run = Simulation(picky(kind, retry_after)).submit(["bad 0", "bad 1"]).submit(["good"], at=2)
    assert times_of(run.run(10), "good") == [2]


def test_probes_go_on_through_a_wait_of_many_hours():
    run = Simulation(outage("limited", 0, 5 * 3600, retry_after=86400)).submit(range(400))
    assert len(run.run(5 * 3600 + 200).ended) == 400


def test_requests_that_hang_do_not_make_a_sound_one_wait_for_their_next_timeout():
    run = Simulation(picky("failed"), refusal_s=540, canaries=False).submit(["bad 0", "bad 1"])
    assert times_of(run.submit(["good"], at=600).run(700), "good") == [600]


@pytest.mark.parametrize("kind", KINDS)
def test_with_no_canary_an_input_that_is_refused_with_no_success_beside_it_waits(kind):
    assert not Simulation(picky(kind), canaries=False).submit(["bad"]).run(3600).ended


@pytest.mark.parametrize("kind", [*KINDS, "failed"])
@pytest.mark.parametrize("count", [1, 2, 10])
def test_bad_inputs_at_the_end_of_a_job_end(kind, count):
    run = Simulation(picky(kind), slots=1).submit(["good", *(f"bad {n}" for n in range(count))])
    assert run.run().failed == list(range(1, count + 1))


def test_a_refused_input_does_not_delay_the_next():
    run = Simulation(picky("unavailable"), canaries=False).submit(["bad"])
    run.submit(["good"], at=100).run(101)
    assert times_of(run, "good") == [100]


def test_a_task_is_not_sent_before_its_retry_after():
    run = Simulation(outage("limited", 0, 7000, retry_after=7200)).submit(["a"]).run(8000)
    assert times_of(run, "a") == [0, pytest.approx(7200, abs=0.1)]


def test_a_task_that_has_rested_returns_to_redis_so_that_a_rate_limit_binds_it():
    (worker,) = Simulation(outage("limited", retry_after=10)).submit(["a"]).run(5).workers
    plan = worker.plan(11)
    assert ([task.input for task in plan.returned], plan.started) == ([b"a"], [])


def test_a_long_retry_after_leaves_one_probe_a_minute():
    run = Simulation(outage("limited", 0, 7200, retry_after=7200)).submit(range(300)).run(630)
    assert sum(at > 1 for at, _, _ in run.requests) == 10


def test_probes_speed_up_before_the_first_long_answer_has_come():
    run = Simulation(outage("unavailable"), answer_s=120).submit(range(32)).run()
    assert run.now < 30 + 20 + 120


def test_a_worker_whose_server_refuses_leaves_the_tasks_to_one_whose_server_works():
    run = Simulation(outage("denied", 0, 1e9), lambda *_: OK).submit(range(100))
    assert (len(run.submit(["late"], at=5).run(10).ended), run.attempts_spent) == (101, 0)


def test_a_hold_is_reported_with_its_cause_and_the_servers_wait():
    run = Simulation(outage("limited", 0, 7200, retry_after=7200)).submit(range(10)).run(2)
    hold = run.workers[0].throttle.hold(run.now)
    assert (hold.kind, hold.is_certain, round(hold.until)) == ("limited", True, 7200)


def test_every_caller_whose_request_was_in_flight_can_learn_of_its_wait():
    run = Simulation(picky("unavailable", 7200)).submit(f"bad {n}" for n in range(32)).run(1)
    assert len(run.workers[0].throttle.task_holds(run.now)) == 32


def test_a_passing_refusal_is_not_reported():
    run = Simulation(outage("unavailable", 0, 0.1)).submit(range(10))
    assert [run.run(tenth / 10).workers[0].throttle.hold(run.now) for tenth in range(20)] == [
        None
    ] * 20


@pytest.mark.parametrize("seed", range(10))
def test_no_sound_input_fails_whatever_the_server_does(seed):
    dice = random.Random(seed)
    moods = [(dice.choice([*KINDS, None]), dice.choice([0.3, 1])) for _ in range(40)]
    seconds = dice.choice([0.3, 2, 20])

    def server(_, now):
        kind, share = moods[int(now / seconds) % len(moods)]
        return refusal(kind, dice.choice([None, 1, 3])) if kind and dice.random() < share else OK

    run = Simulation(*[server] * dice.randint(1, 3), slots=dice.choice([1, 8, 32]))
    for number in range(300):
        run.submit([number], at=dice.uniform(0, 60))
    assert (len(run.run().ended), run.failed) == (300, [])
