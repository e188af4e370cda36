"""python -m benchmarks.peers.driver FD: one contender's client, which does as the pipe says.

It leads a process group that holds the contender's server too, and ends that group as it leaves.
All timing happens here, so that the pipe is never part of a figure.
"""

import importlib
import os
import resource
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from .clients.base import Client
from .clients.poisson import Answers
from .contenders import CONTENDERS
from .job import WINDOW, Job


def _perform(client: Client, way: str, inputs: list[Any], *more: Any) -> tuple[list[Any], Any]:
    """The outputs, with each task's seconds for `call` and `pace`, and else those of the whole."""
    if way == "pace":
        return client.pace(inputs, *more)
    if way == "call":
        answers = Answers([], [])
        for value in inputs:
            began = time.perf_counter()
            answers.outputs.append(client.call(value))
            answers.latencies.append(time.perf_counter() - began)
        return answers
    began = time.perf_counter()
    return getattr(client, way)(inputs), time.perf_counter() - began


def _obey(pipe: Connection) -> None:
    # The usual limit on open files is below a window of connections.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * WINDOW), hard))
    job = Job.inherited()
    module = importlib.import_module(f".contenders.{CONTENDERS[job.contender].module}", __package__)
    with module.start(job) as client:
        while True:
            try:
                order = pipe.recv()
            except EOFError:
                return
            pipe.send(_perform(client, *order))


if __name__ == "__main__":
    try:
        _obey(Connection(int(sys.argv[1])))
    except Exception:
        traceback.print_exc()
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)
