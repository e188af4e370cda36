"""A command that the rig forks cannot be told from one that gets a new Python."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from support.rig import launcher

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the rig forks only on Linux")

HANDLER = """
import atexit, os, sys

atexit.register(print, "the exit hook ran", file=sys.stderr)

def tell(names):
    return [os.environ.get(name) for name in names]
"""


def is_forked(worker):
    return psutil.Process(worker.process.pid).ppid() != os.getpid()


@pytest.mark.parametrize(
    ("args", "stdin"),
    [
        (["status", "--json"], None),
        (["status", "--no-such-flag"], None),
        (["submit", "a queue", "1"], None),
        (["submit", "q", "-"], '{"é": '),
        (["try", "own:tell", '"JITNEY_REDIS_URL"'], None),
    ],
)
def test_a_command_prints_and_ends_alike_either_way(rig, args, stdin):
    def outcome(forks):
        rig.forks = forks
        done = rig.cli(*args, stdin=stdin)
        errors = [line for line in done.stderr.splitlines() if "rror" in line or "hook" in line]
        return done.returncode, done.stdout, errors

    (rig.folder / "own.py").write_text(HANDLER)
    assert outcome(forks=True) == outcome(forks=False)


def test_a_fork_has_the_variables_of_its_own_test(rig):
    (rig.folder / "own.py").write_text(HANDLER)
    args = "try", "own:tell", '"COLUMNS"'
    assert rig.cli(*args, COLUMNS="77").stdout == '"77"\n'
    assert rig.cli(*args, COLUMNS="88").stdout == '"88"\n'


def test_a_usual_worker_is_forked_and_tells_how_it_ended(rig):
    worker = rig.worker()
    assert is_forked(worker)
    with pytest.raises(subprocess.TimeoutExpired):
        worker.process.wait(0)
    worker.kill()
    assert worker.process.poll() == -signal.SIGKILL


def test_a_variable_that_python_may_read_gets_a_new_python(rig):
    assert not is_forked(rig.worker(environment=rig.environment | {"PYTHONHASHSEED": "7"}))


def test_a_rig_that_does_not_fork_gets_a_new_python(rig):
    rig.forks = False
    assert not is_forked(rig.worker())


def test_a_command_that_takes_too_long_fails_its_test(rig):
    with pytest.raises(TimeoutError):
        launcher.run(["status", "--watch"], rig.folder, rig.environment, timeout=0.2)
