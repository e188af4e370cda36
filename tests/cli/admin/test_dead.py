"""`jitney dead` sums up, lists, retries and purges the letters that its filters choose."""

import json

import pytest

from support.terminal import answering
from support.waiting import until


@pytest.fixture
def letters(rig):
    worker = rig.worker(max_attempts=1)
    tasks = rig.queue().submit_many(["retry:a", "retry:b\u2028c"])
    until(lambda: rig.figures().dead == 2)
    worker.kill()
    return [task.id for task in tasks]


def test_any_reader_of_lines_gets_whole_letters(rig, letters):
    lines = rig.cli("dead", "list", "q").stdout.splitlines()
    assert sorted(json.loads(line)["input"] for line in lines) == ["retry:a", "retry:b\u2028c"]


def test_with_no_terminal_it_needs_yes(rig, letters):
    refused = rig.cli("dead", "purge", "q", stdin="y\n")
    assert (refused.returncode, rig.figures().dead) == (1, 2)
    assert refused.stderr.endswith("add --yes\n")
    assert rig.cli("dead", "purge", "q", "--yes").stdout == "Purged 2.\n"


def test_on_a_terminal_it_asks(rig, letters):
    assert (answering(rig, b"\n", "dead", "purge", "q").returncode, rig.figures().dead) == (1, 2)
    assert answering(rig, b"y\n", "dead", "purge", "q").stdout.endswith("[y/N]: Purged 2.\n")


def test_letters_that_are_named_go_without_a_question(rig, letters):
    assert rig.cli("dead", "purge", "q", letters[0], stdin="").stdout == "Purged 1.\n"


@pytest.fixture
def failures(rig):
    """Two kinds of error of one tenant, and an error and a crash of another."""
    worker, queue = rig.worker(max_attempts=1), rig.queue()
    queue.submit_many(["raise:1", "fine", "raise:2", "refuse"], tenant="acme")
    until(lambda: rig.figures().dead == 3)
    queue.submit_many(["raise:\x1b[2J[bold]", "exit"], tenant="[red]\x1b")
    until(lambda: rig.figures().dead == 5)
    worker.stop()


def dead(rig, *args):
    done = rig.cli("dead", args[0], "q", *args[1:])
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_the_summary_groups_them_with_the_most_first(rig, failures):
    first, *others = dead(rig, "summary", "--json")
    one, two = dead(rig, "list", "--tenant", "acme", "--error-type", "ValueError")
    assert first == {
        **{"tenant": "acme", "code": "handler_error", "error_type": "ValueError", "count": 2},
        **{"first_at": one["died_at"], "last_at": two["died_at"], "example_id": two["id"]},
        "error": two["error"],
    }
    assert sorted((one["code"], one["error_type"]) for one in others) == [
        ("crashed", ""),
        ("handler_error", "KeyError"),
        ("handler_error", "ValueError"),
    ]


def test_the_summary_shows_what_users_wrote_as_text(rig, failures):
    shown = rig.cli("dead", "summary", "q").stdout
    assert "\x1b" not in shown
    assert "[red]\\x1b" in shown
    assert "cannot serve raise:\\x1b[2J[bold]" in shown


def test_the_filters_choose_what_is_listed_retried_and_purged(rig, failures):
    assert [one["input"] for one in dead(rig, "list", "--error-type", "crashed")] == ["exit"]
    assert [len(dead(rig, "list", "--since", age)) for age in ("1h", "0s", "99999d")] == [5, 0, 5]
    assert dead(rig, "list", "--tenant", "") == []
    assert len(dead(rig, "retry", "--tenant", "acme", "--error-type", "ValueError")) == 2
    assert sorted(rig.inside().waiting_inputs()) == ["raise:1", "raise:2"]
    asked = rig.cli("dead", "purge", "q", "--tenant", "acme", stdin="")
    assert "would delete 1 dead letters" in asked.stderr
    assert rig.cli("dead", "purge", "q", "--tenant", "acme", "--yes").stdout == "Purged 1.\n"
    assert {one["tenant"] for one in dead(rig, "list")} == {"[red]\x1b"}


def test_a_wrong_age_or_queue_is_named(rig):
    assert "such as 90s" in rig.cli("dead", "purge", "q", "--since", "2", "--yes").stderr
    assert "no queue named 'typo'" in rig.cli("dead", "summary", "typo").stderr


def test_the_status_and_the_summary_tell_of_failures_and_of_those_dropped(rig):
    rig.worker(max_dead_bytes=10_000)
    rig.queue().submit_many(["raise"] * 20)

    def state():
        return json.loads(rig.cli("status", "--json").stdout)["queues"]["q"]

    until(lambda: rig.is_idle() and state()["failed_per_s"])
    dropped = 20 - state()["dead"]
    assert 0 < state()["dead_dropped"] == dropped < 20
    assert "`jitney dead summary q`" in rig.cli("status").stdout
    assert f"leaves out {dropped} that" in rig.cli("dead", "summary", "q").stderr


def test_a_row_of_a_job_runs_as_a_task_of_its_own_and_job_retry_is_named(rig):
    rig.worker(max_attempts=1)
    job = rig.queue().submit_job(["a", "flaky:1"])
    job.wait(60)
    (letter,) = dead(rig, "list")
    assert (letter["job"], letter["row"]) == (job.id, 1)
    assert f"`jitney job retry q {job.id}`" in rig.cli("dead", "retry", "q").stderr
    assert rig.cli("job", "retry", "q", job.id).stdout == "Retrying 1 of 1 failed rows.\n"
    assert list(job.results()) == ["A", "FLAKY:1"]
