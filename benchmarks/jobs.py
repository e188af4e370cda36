"""A job's rate against that of `map`, and what Redis spends on it besides inputs and outputs."""

from collections.abc import Iterable, Iterator

import redis

from jitney import Queue
from jitney.base.values import codec

from .harness import Row, check, compare, interleave, worker

_MAX_BYTES_A_ROW, _SAMPLE_EVERY = 100, 10_000
_LENGTH = len(codec.encode("row 0000000"))
"""That of each encoded input, and so of each output."""


def million_rows(url: str, count: int = 1_000_000, rounds: int = 5) -> Iterator[Row]:
    """A job is timed from its first input to its last output read, as `map` is."""
    used: list[int] = []

    def texts() -> Iterator[str]:
        return (f"row {number:07}" for number in range(count))

    def read(outputs: Iterable[str], what: str, samples: list[int]) -> None:
        for number, (output, text) in enumerate(zip(outputs, texts(), strict=True), 1):
            check(output == text, what)
            if number % _SAMPLE_EVERY == 0 or number == 1:
                samples.append(server.info("memory")["used_memory"])

    def as_job() -> None:
        job = queue.submit_job(texts())
        read(job.results(), "the job", used)
        job.delete()

    with (
        worker(url, "q", "benchmarks.handlers:noop", "--max-batch-size", "64"),
        Queue("q", url) as queue,
        redis.Redis.from_url(url) as server,
    ):
        before = server.info("memory")["used_memory"]
        contenders = {"job": as_job, "map": lambda: read(queue.map(texts()), "map", [])}
        seconds = interleave(contenders, rounds)
    what = f"a job of {count:,} no-op rows, against `map`"
    yield compare(what, count, "rows/s", seconds["job"], seconds["map"], 0.9)
    # A row's input goes as its output comes, so only one of them is allowed for.
    least, most = ((one - before) / count - _LENGTH for one in (min(used), max(used)))
    yield Row(
        "Redis's memory during that job, beyond its inputs and outputs",
        f"{least:.1f} to {most:.1f} bytes a row",
        target=f"under {_MAX_BYTES_A_ROW}",
        met=most < _MAX_BYTES_A_ROW,
    )
