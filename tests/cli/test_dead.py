"""`jitney dead` lists each letter on one line, and asks before it deletes them all."""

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
