"""What every benchmark needs: its options, a private Redis, real processes, and rounds."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from jitney.broker.admin.queue_admin import QueueAdmin
from jitney.broker.redis.embedded import embedded_redis, free_url

from .machine import PEERS_ENVIRONMENT, ROOT

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
JITNEY = ("-P", "-m", "jitney.cli")
"""The arguments with which Python runs the command `jitney`."""

Process = subprocess.Popen[bytes]

RELEASE = "bb7ddca74c3964448e622d532eaa0a5955468242"


class Run(NamedTuple):
    """A benchmark's own Redis, and the options that `python -m benchmarks --help` explains."""

    url: str = ""
    contenders: Sequence[str] = ()
    peers_python: Path = PEERS_ENVIRONMENT / "bin/python"
    rounds: int | None = None
    turn_s: float = 2
    seed: int = 0
    model: str = EMBEDDING_MODEL
    device: str | None = None
    texts: int = 512
    batch: int = 32
    tolerance: float = 1e-3
    dtype: str = "float16"
    random: bool = False
    keep: Path | None = None
    tiny: bool = False


class WrongOutputs(Exception):
    """A contender did not do its work, so its speed means nothing."""


def check(correct: bool, what: str) -> None:
    if not correct:
        raise WrongOutputs(f"wrong outputs from {what}")


@contextmanager
def redis_server() -> Iterator[str]:
    """A server with the append-only file on, at everysec."""
    url = free_url()
    with tempfile.TemporaryDirectory() as folder, embedded_redis(url, Path(folder)):
        yield url


@contextmanager
def starting_worker(
    url: str, queue: str, handler: str, *flags: str, **variables: str
) -> Iterator[Process]:
    command = [sys.executable, *JITNEY, "worker", f"{queue}={handler}", *flags]
    environment = os.environ | {"JITNEY_REDIS_URL": url, "JITNEY_LOG_LEVEL": "error"} | variables
    process = subprocess.Popen(command, cwd=ROOT, env=environment)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


@contextmanager
def workers(url: str, *served: Sequence[str], **variables: str) -> Iterator[list[Process]]:
    """Workers that load side by side, and are ready. Each is a queue, a handler and its flags."""
    with ExitStack() as stack:
        processes = [stack.enter_context(starting_worker(url, *one, **variables)) for one in served]
        for (queue, *_), process in zip(served, processes, strict=True):
            _wait_until_ready(url, queue, process)
        yield processes


@contextmanager
def worker(url: str, *served: str, **variables: str) -> Iterator[Process]:
    with workers(url, served, **variables) as (process,):
        yield process


def _wait_until_ready(url: str, queue: str, process: Process) -> None:
    with closing(QueueAdmin(url, queue)) as admin:
        while not any(
            listed.name.endswith(f"-{process.pid}") and listed.is_ready and not listed.loading
            for listed in admin.figures().workers.values()
        ):
            if process.poll() is not None:
                raise ChildProcessError(f"the worker for {queue} did not start")
            time.sleep(0.05)


class Server(NamedTuple):
    pid: int
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


@contextmanager
def listening(*arguments: str) -> Iterator[Server]:
    """A Python program that gives its `url` in a line of JSON. Its log goes to a file."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as sink:
        process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stderr=sink)
        try:
            while not (said := [one for one in log.read_text().split("\n")[:-1] if '"url"' in one]):
                if process.poll() is not None:
                    raise ChildProcessError(f"a server did not start: {log.read_text()}")
                time.sleep(0.05)
            yield Server(process.pid, int(json.loads(said[0])["url"].rpartition(":")[2]))
        finally:
            process.kill()
            process.wait()


@contextmanager
def gateway(url: str) -> Iterator[Server]:
    """A gateway with the default settings, and so with its access log on."""
    with listening(*JITNEY, "gateway", "--port", "0", "--redis-url", url) as server:
        yield server


def interleave(
    contenders: Mapping[str, Callable[[], object]], rounds: int, warm_up: bool = False
) -> dict[str, list[float]]:
    """Each contender's seconds in each round. They take turns, so that noise hits them alike.

    With `warm_up`, an untimed round comes first.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warm_up + rounds):
        for name, run in contenders.items():
            began = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - began)
    return {name: times[warm_up:] for name, times in seconds.items()}


def until(condition: Callable[..., Any], every_s: float = 0.002) -> None:
    while not condition():
        time.sleep(every_s)


@contextmanager
def released_source() -> Iterator[str]:
    """A folder for PYTHONPATH that has the release."""
    archive = subprocess.run(
        ["git", "archive", "--prefix=jitney/", RELEASE], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        raise LookupError(f"this needs a clone that has commit {RELEASE[:7]}")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        yield folder
