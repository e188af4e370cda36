"""`jitney map`: its speed on each format, and whether its memory and Redis's stay flat."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import redis

from jitney import Queue

from .harness import Row, check, compare, interleave, worker

_MAX_GROWTH_MIB = 4
_COLUMN = ("--column", "text")
_NOOP = ("q", "benchmarks.handlers:noop", "--max-batch-size", "256")


def _write_shards(table: pa.Table, folder: Path, rows: int = 10_000) -> None:
    folder.mkdir()
    for at in range(0, len(table), rows):
        pq.write_table(table.slice(at, rows), folder / f"part-{at:09}.parquet")


def _write_json(shape: Callable[[list[object]], str], table: pa.Table, path: Path) -> None:
    path.write_text(shape(table.to_pylist()))


_FORMATS: dict[str, Callable[[pa.Table, Path], object]] = {
    "a.txt": lambda table, path: path.write_text("\n".join(table["text"].to_pylist())),
    "a.jsonl": partial(_write_json, lambda rows: "\n".join(map(json.dumps, rows))),
    "a.json": partial(_write_json, json.dumps),
    "wrapped.json": partial(_write_json, lambda rows: json.dumps({"data": rows})),
    "a.csv": pyarrow.csv.write_csv,
    "a.parquet": pq.write_table,
    "a.arrow": pyarrow.feather.write_feather,
    "shards": _write_shards,
}


def formats(url: str, count: int = 300_000, rounds: int = 3) -> Iterator[Row]:
    """Rows a second, less the time that the command takes for one row, against `Queue.map`."""
    table = _table(0, count)
    texts = table["text"].to_pylist()
    with tempfile.TemporaryDirectory() as folder, worker(url, *_NOOP), Queue("q", url) as queue:
        output = Path(folder, "out.jsonl")

        def run(source: Path) -> None:
            flags = () if source.suffix == ".txt" else _COLUMN
            subprocess.run([*_command(url, source, output), *flags, "--overwrite"], check=True)

        for name, write in _FORMATS.items():
            short, long = Path(folder, f"short-{name}"), Path(folder, name)
            write(table[:1], short)
            write(table, long)
            contenders = {"start": partial(run, short), "command": partial(run, long)}
            seconds = interleave(contenders | {"client": lambda: [*queue.map(texts)]}, rounds)
            with output.open() as file:
                check([json.loads(record)["output"] for record in file] == texts, name)
            start = statistics.median(seconds["start"])
            ours = [whole - start for whole in seconds["command"]]
            what = f"jitney map on {name}, after a start of {start:.2f} s, against Queue.map"
            yield compare(what, count, "rows/s", ours, seconds["client"], 0.8)


def memory(
    url: str, rows: int = 10_000_000, shards: int = 10_000, photos: int = 400
) -> Iterator[Row]:
    """Peak memory while the last quarter is written, against that during the first."""
    with tempfile.TemporaryDirectory() as name, worker(url, *_NOOP):
        folder = Path(name)
        with pq.ParquetWriter(folder / "long.parquet", _table(0, 1).schema) as file:
            for at in range(0, rows, 1_000_000):
                file.write_table(_table(at, min(at + 1_000_000, rows)))
        yield from _flatness(f"{rows:,} rows", rows, url, folder / "long.parquet", *_COLUMN)
        _write_shards(_table(0, 100 * shards), folder / "shards", 100)
        yield from _flatness(f"{shards:,} shards", 100 * shards, url, folder / "shards", *_COLUMN)
    with tempfile.TemporaryDirectory() as name, worker(url, "q", "benchmarks.handlers:sizes"):
        (folder := Path(name, "photos")).mkdir()
        (folder / "0.jpg").write_bytes(os.urandom(5_000_000))
        for at in range(1, photos):
            (folder / f"{at}.jpg").hardlink_to(folder / "0.jpg")
        yield from _flatness(f"{photos:,} files of 5 MB", photos, url, folder)


def _flatness(what: str, count: int, url: str, source: Path, *flags: str) -> Iterator[Row]:
    output = source.with_name(f"{source.name}-out.jsonl")
    samples = list(_watch([*_command(url, source, output), *flags], url, output))
    with output.open() as file:
        check(sum('"output":' in record for record in file) == count, "jitney map")
    size = output.stat().st_size
    for at, whose in ((1, "its own"), (2, "Redis's")):
        early = max(sample[at] for sample in samples if sample[0] <= size / 4) / 2**20
        late = max(sample[at] for sample in samples if sample[0] >= 3 * size / 4) / 2**20

        yield Row(
            f"jitney map over {what}, {whose} peak memory in the last quarter, against the first",
            f"{late:.1f} MiB",
            f"{early:.1f} MiB",
            f"{late / early:.2f}",
            f"{_MAX_GROWTH_MIB} MiB more",
            late - early <= _MAX_GROWTH_MIB,
        )


def _table(start: int, stop: int) -> pa.Table:
    ids = range(start, stop)
    texts = [f"Line {at:07} of a file that is too long to hold in memory at once." for at in ids]
    return pa.table({"id": ids, "text": texts})


def _command(url: str, source: Path, output: Path) -> list[str]:
    command = [sys.executable, "-P", "-m", "jitney.cli", "map", "q", str(source)]
    return [*command, "--output", str(output), "--redis-url", url]


def _watch(command: list[str], url: str, output: Path) -> Iterator[tuple[int, int, int]]:
    """Run the command, and yield the bytes written, its resident memory and Redis's used memory."""
    with redis.Redis.from_url(url) as server, subprocess.Popen(command) as process:
        while process.poll() is None:
            if output.exists():
                resident = psutil.Process(process.pid).memory_info().rss
                yield output.stat().st_size, resident, server.info("memory")["used_memory"]
            time.sleep(0.05)
    check(process.returncode == 0, "jitney map")
