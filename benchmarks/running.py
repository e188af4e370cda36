"""Runs a benchmark in a process of its own.

So none inherits another's libraries, heap or leftover workers, and one that fails or hangs costs
only its own remaining figures.
"""

import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from .catalogue import Benchmark
from .figures import Figure
from .harness import Run, redis_server
from .report.results import Result


def measure(benchmark: Benchmark, run: Run, limit_s: float, machine: str) -> Result:
    result, began = Result(machine), time.monotonic()
    ours, theirs = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as scratch, ours:
        process = multiprocessing.get_context("spawn").Process(
            target=_measure, args=(benchmark, run, scratch, theirs)
        )
        with theirs:
            process.start()
        assert process.pid
        try:
            _collect(ours, result, began + limit_s)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()  # It may not have made its group yet.
            process.join()
    result.seconds = time.monotonic() - began
    return result


def _collect(pipe: Connection, result: Result, deadline: float) -> None:
    try:
        while pipe.poll(max(0, deadline - time.monotonic())):
            match pipe.recv():
                case Figure() as figure:
                    result.figures.append(figure)
                case "method", method:
                    result.method = method
                case "ended", failure:
                    result.failure = failure
                    return
        result.failure = "it ran out of time; see --limit-s"
    except EOFError:
        result.failure = "its process died"


def _measure(benchmark: Benchmark, run: Run, scratch: str, pipe: Connection) -> None:
    os.setsid()
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    try:
        pipe.send(("method", benchmark.method()))
        with redis_server() as url:
            for figure in benchmark.load()(run._replace(url=url)):
                pipe.send(figure)
    except Exception as error:
        traceback.print_exc()
        pipe.send(("ended", f"{type(error).__name__}: {error}"))
    else:
        pipe.send(("ended", ""))
