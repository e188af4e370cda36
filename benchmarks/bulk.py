"""Whether `jitney map` keeps its own memory and Redis's flat over a long file."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import redis

from .harness import Row, check, worker

_MAX_GROWTH_MIB = 4


def million_lines(url: str, count: int = 1_000_000) -> Iterator[Row]:
    """Peak memory while the last quarter is written, against that during the first."""
    with (
        tempfile.TemporaryDirectory() as folder,
        worker(url, "q", "benchmarks.handlers:noop", "--max-batch-size", "256"),
    ):
        source, output = Path(folder, "in.txt"), Path(folder, "out.jsonl")
        with source.open("w") as file:
            file.writelines(_text(number) + "\n" for number in range(1, count + 1))
        began = time.perf_counter()
        samples = list(_watch(url, source, output))
        seconds = time.perf_counter() - began
        with output.open() as file:
            right = sum(
                json.loads(record) == {"line": number, "output": _text(number)}
                for number, record in enumerate(file, 1)
            )
            check(right == count, "jitney map")
        size = output.stat().st_size

    yield Row(f"jitney map, {count:,} lines", f"{count / seconds:,.0f} rows/s")
    for at, whose in ((1, "its own"), (2, "Redis's")):
        early = max(sample[at] for sample in samples if sample[0] <= size / 4) / 2**20
        late = max(sample[at] for sample in samples if sample[0] >= 3 * size / 4) / 2**20
        yield Row(
            f"jitney map, {whose} peak memory in the last quarter, against the first",
            f"{late:.1f} MiB",
            f"{early:.1f} MiB",
            f"{late / early:.2f}",
            f"{_MAX_GROWTH_MIB} MiB more",
            late - early <= _MAX_GROWTH_MIB,
        )


def _text(number: int) -> str:
    return f"Line {number:07} of a file that is too long to hold in memory at once."


def _watch(url: str, source: Path, output: Path) -> Iterator[tuple[int, int, int]]:
    """Run the command, and yield the bytes written, its resident memory and Redis's used memory."""
    command = [sys.executable, "-P", "-m", "jitney.cli", "map", "q", str(source)]
    with (
        redis.Redis.from_url(url) as server,
        subprocess.Popen([*command, "--output", str(output), "--redis-url", url]) as process,
    ):
        while process.poll() is None:
            if output.exists():
                resident = psutil.Process(process.pid).memory_info().rss
                yield output.stat().st_size, resident, server.info("memory")["used_memory"]
            time.sleep(0.05)
    check(process.returncode == 0, "jitney map")
