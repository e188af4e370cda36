"""The run's hold on one contender, which has a Redis of its own and no output that goes unchecked.

A peer is stopped between its turns, since several of them poll while idle.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from jitney.broker.redis.embedded import free_port

from ..harness import check, redis_server
from ..machine import ROOT
from .contenders import CONTENDERS
from .job import Job

Judge = Callable[[list[Any], list[Any]], bool]

_PATIENCE_S = 600
# Long enough for the timers that came due while a peer was stopped.
_SETTLE_S = 0.05


class Runner:
    def __init__(self, name: str, group: int, pipe: Connection, log: Path) -> None:
        self.name = name
        self._group = group
        self._pipe = pipe
        self._log = log

    def ask(self, way: str, inputs: list[Any], *more: Any) -> tuple[list[Any], Any]:
        """Have the driver send the inputs in one of a Client's ways."""
        with suppress(EOFError, ConnectionError):
            self._pipe.send((way, inputs, *more))
            if self._pipe.poll(_PATIENCE_S):
                return self._pipe.recv()
        last_words = self._log.read_text(errors="replace")[-4000:]
        raise ChildProcessError(f"{self.name} gave no answer; its log ends:\n{last_words}")

    def time(self, judge: Judge, way: str, inputs: list[Any], *more: Any) -> Any:
        """The timing of `ask`, if the outputs are right."""
        outputs, timing = self.ask(way, inputs, *more)
        check(judge(inputs, outputs), self.name)
        return timing

    @contextmanager
    def turn(self) -> Iterator[None]:
        os.killpg(self._group, signal.SIGCONT)
        time.sleep(_SETTLE_S)
        yield
        # jitney stays awake, since a worker that is stopped for a lease counts as dead.
        if CONTENDERS[self.name].peer:
            os.killpg(self._group, signal.SIGSTOP)


@contextmanager
def running(name: str, job: Job, peers_python: Path) -> Iterator[Runner]:
    """Start a contender. It loads in the background, and its first answer waits for that."""
    python = peers_python if CONTENDERS[name].peer else sys.executable
    ours, theirs = multiprocessing.Pipe()
    with redis_server() as url, tempfile.TemporaryDirectory() as folder:
        port, dtype = free_port(), CONTENDERS[name].dtype
        job = job._replace(contender=name, dtype=dtype, redis_url=url, port=port)
        private = {"TMPDIR": folder, "HF_HUB_DISABLE_TELEMETRY": "1"}
        log = Path(folder, "log")
        with theirs, log.open("wb") as output:
            driver = subprocess.Popen(
                [python, "-m", "benchmarks.peers.driver", str(theirs.fileno())],
                cwd=ROOT,
                env=os.environ | private | job.environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        try:
            yield Runner(name, driver.pid, ours, log)
        finally:
            ours.close()
            with suppress(ProcessLookupError):
                os.killpg(driver.pid, signal.SIGCONT)
            try:
                driver.wait(5)
            except subprocess.TimeoutExpired:
                os.killpg(driver.pid, signal.SIGKILL)
                driver.wait()
