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

from ..figures import Figure, Target, compare_rates
from ..harness import JITNEY, Run, check, interleave, worker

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


def formats(run: Run) -> Iterator[Figure]:
    """`jitney map` on each format of file, against `Queue.map` on the same texts.

    A file has 300,000 rows for the no-op handler, and there are 3 rounds. The command's start is
    left out, by taking away its time for a file of one row.
    """
    table = _table(0, 300_000)
    texts = table["text"].to_pylist()
    with (
        tempfile.TemporaryDirectory() as folder,
        worker(run.url, *_NOOP),
        Queue("q", run.url) as queue,
    ):

        def command(source: Path) -> None:
            flags = () if source.suffix == ".txt" else _COLUMN
            subprocess.run([*_command(run.url, source), *flags, "--overwrite"], check=True)

        contenders: dict[str, Callable[[], object]] = {}
        # Each two formats share the turn of the baseline that comes between them.
        baselines = {name: f"client {number // 2}" for number, name in enumerate(_FORMATS)}
        for name, write in _FORMATS.items():
            for file, rows in (f"short-{name}", table[:1]), (name, table):
                write(rows, Path(folder, file))
                contenders[file] = partial(command, Path(folder, file))
            contenders.setdefault(baselines[name], lambda: [*queue.map(texts)])
        seconds = interleave(contenders, rounds=3)
        for name in _FORMATS:
            with _output(Path(folder, name)).open() as records:
                check([json.loads(record)["output"] for record in records] == texts, name)
    for name in _FORMATS:
        start = statistics.median(seconds[f"short-{name}"])
        ours = [whole - start for whole in seconds[name]]
        what = f"`jitney map` on {name}"
        yield compare_rates(what, len(texts), "rows/s", ours, seconds[baselines[name]], 0.8)


def memory(run: Run) -> Iterator[Figure]:
    """Whether the memory of `jitney map`, and Redis's, stays flat over a long input.

    The growth is from the peak while the first quarter is written to the peak during the last. The
    inputs are 10,000,000 rows of Parquet, 10,000 shards of 100 rows, and 400 files of 5 MB.
    """
    url, rows, shards, photos = run.url, 10_000_000, 10_000, 400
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


def _flatness(what: str, count: int, url: str, source: Path, *flags: str) -> Iterator[Figure]:
    output = _output(source)
    samples = list(_watch([*_command(url, source), *flags], url, output))
    with output.open() as file:
        check(sum('"output":' in record for record in file) == count, "jitney map")
    size = output.stat().st_size
    for at, whose in ((1, "the command's"), (2, "Redis's")):
        early = max(sample[at] for sample in samples if sample[0] <= size / 4) / 2**20
        late = max(sample[at] for sample in samples if sample[0] >= 3 * size / 4) / 2**20
        yield Figure(
            f"the growth of {whose} memory over {what}",
            [late - early],
            "MiB",
            target=Target(most=_MAX_GROWTH_MIB),
            note=f"from {early:.1f} MiB",
        )


def _table(start: int, stop: int) -> pa.Table:
    ids = range(start, stop)
    texts = [f"Line {at:07} of a file that is too long to hold in memory at once." for at in ids]
    return pa.table({"id": ids, "text": texts})


def _output(source: Path) -> Path:
    return source.with_name(f"{source.name}-out.jsonl")


def _command(url: str, source: Path) -> list[str]:
    command = [sys.executable, *JITNEY, "map", "q", str(source)]
    return [*command, "--output", str(_output(source)), "--redis-url", url]


def _watch(command: list[str], url: str, output: Path) -> Iterator[tuple[int, int, int]]:
    """Run the command, and yield the bytes written, its resident memory and Redis's used memory."""
    with redis.Redis.from_url(url) as server, subprocess.Popen(command) as process:
        while process.poll() is None:
            if output.exists():
                resident = psutil.Process(process.pid).memory_info().rss
                yield output.stat().st_size, resident, server.info("memory")["used_memory"]
            time.sleep(0.05)
    check(process.returncode == 0, "jitney map")
