from pathlib import Path

import pytest

from support.rig import command_environment, launcher

MINE = """
def size(value): return len(value)
def halve(numbers: list[int]): return [{"half": 1 / (2 / number)} for number in numbers]
def keyed(values): return [{None: 1}]
def stops(values):
    breakpoint()
    return values
class Broken:
    def __init__(self):
        open("weights")
"""


def jitney_try(*args, stdin=""):
    Path("mine.py").write_text(MINE)
    environment = command_environment() | {"JITNEY_REDIS_URL": "unix:///nowhere"}
    environment.pop("PYTHONBREAKPOINT", None)
    return launcher.run(["try", *args], Path.cwd(), environment, stdin)


def test_it_prints_outputs_in_order_and_failures_apart():
    done = jitney_try("mine:halve", "-4", "0", '"x"', '"8"')
    assert (done.returncode, done.stdout) == (1, '{"half":-2.0}\n{"half":4.0}\n')
    assert "input 2 failed with handler_error: division by zero" in done.stderr
    assert 'mine.py", line 3' in done.stderr
    assert "input 3 failed with invalid_input" in done.stderr


def test_it_takes_files_and_the_settings_of_a_worker():
    Path("jitney.toml").write_text('[queues.q]\nhandler = "mine:halve"\npreprocess = "mine:size"')
    Path("a photo.jpg").write_bytes(b"\xff\xd8\x00\x01")
    done = jitney_try("q", "@a photo.jpg", "--postprocess", "builtins:str")
    assert (done.returncode, done.stdout, done.stderr) == (0, "\"{'half': 2.0}\"\n", "")


def test_a_breakpoint_stops_in_the_handler():
    done = jitney_try("mine:stops", "1", "2", stdin="p values\nvalues.reverse()\nc\n")
    assert "(Pdb) [1, 2]" in done.stdout
    assert done.stdout.endswith("2\n1\n")
    done = jitney_try("mine:stops", "1", "2", stdin="q\n")
    assert (done.returncode, done.stdout.count("(Pdb)"), done.stderr) == (1, 1, "")


@pytest.mark.parametrize(
    ("args", "cause", "lines"),
    [
        (["mine:halve", "hello"], "text needs its own quotes", 1),
        (["mine:halve", "@missing"], "No such file", 1),
        (["mine:keyed", "1"], "cannot be shown as JSON", 1),
        (["mine:halve", "1", "--rate-limit", "5"], "'--rate-limit' is not JSON", 1),
        (["mine:halve", '{"a": 1, "a": 2}'], "the key 'a' twice", 1),
        (["mine:Broken", "1"], "in __init__", 3),
    ],
)
def test_what_cannot_run_says_why(args, cause, lines):
    done = jitney_try(*args)
    assert (done.returncode, len(done.stderr.splitlines()), done.stdout) == (1, lines, "")
    assert cause in done.stderr


def test_several_instances_are_refused():
    done = jitney_try("mine:halve", "1", "--instances", "cpu,cpu")
    assert (done.returncode, "--instances takes one device" in done.stderr) == (2, True)
