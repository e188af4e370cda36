"""What every benchmark needs: a private Redis, real workers, and interleaved rounds."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from jitney.broker.admin.queue_admin import QueueAdmin
from jitney.broker.redis.embedded import embedded_redis, free_url

ROOT = Path(__file__).parent.parent


class Row(NamedTuple):
    what: str
    measured: str
    baseline: str = ""
    ratio: str = ""
    target: str = ""
    met: bool = True


@contextmanager
def redis_server() -> Iterator[str]:
    """A server with the append-only file on, at everysec."""
    url = free_url()
    with tempfile.TemporaryDirectory() as folder, embedded_redis(url, Path(folder)):
        yield url


@contextmanager
def starting_worker(
    url: str, queue: str, handler: str, *flags: str, **variables: str
) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-P", "-m", "jitney.cli", "worker", f"{queue}={handler}", *flags]
    environment = os.environ | {"JITNEY_REDIS_URL": url, "JITNEY_LOG_LEVEL": "error"} | variables
    process = subprocess.Popen(command, cwd=ROOT, env=environment)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


@contextmanager
def worker(
    url: str, queue: str, handler: str, *flags: str, **variables: str
) -> Iterator[subprocess.Popen[bytes]]:
    """A worker that is ready."""
    with starting_worker(url, queue, handler, *flags, **variables) as process:
        with closing(QueueAdmin(url, queue)) as admin:
            while not any(
                listed.name.endswith(f"-{process.pid}") and listed.is_ready and not listed.loading
                for listed in admin.figures().workers.values()
            ):
                if process.poll() is not None:
                    raise SystemExit(f"the worker for {handler} did not start")
                time.sleep(0.1)
        yield process


def interleave(
    contenders: Mapping[str, Callable[[], object]], rounds: int
) -> dict[str, list[float]]:
    """Each contender's seconds in each round. They take turns, so that noise hits them alike."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            began = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - began)
    return seconds


def compare(
    what: str, count: int, unit: str, ours: list[float], theirs: list[float], target: float | None
) -> Row:
    """The median of the rounds' ratios, with their range."""
    ratios = [base / own for own, base in zip(ours, theirs, strict=True)]
    ratio = statistics.median(ratios)
    return Row(
        what,
        f"{count / statistics.median(ours):,.0f} {unit}",
        f"{count / statistics.median(theirs):,.0f} {unit}",
        spread(ratios),
        f"{target:.2f}" if target else "",
        ratio >= (target or 0),
    )


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def until(condition: Callable[..., bool], every_s: float = 0.002) -> None:
    while not condition():
        time.sleep(every_s)


def check(correct: bool, what: str) -> None:
    if not correct:
        raise SystemExit(f"wrong outputs from {what}")
