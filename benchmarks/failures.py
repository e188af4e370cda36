"""What a burst of failures costs Redis, in time and in memory."""

import time
from collections.abc import Iterator
from contextlib import closing

import redis

from jitney.broker.admin.queue_admin import QueueAdmin

from .harness import Row, check, until, worker

_ROOM, _MAX_STALL_MS = 32 * 2**20, 20


def burst(url: str, count: int = 100_000) -> Iterator[Row]:
    """Each task has a tenant of its own, and fails. Most of their letters find no room."""
    flags = "--max-batch-size", "64", "--max-dead-bytes", str(_ROOM)
    with (
        worker(url, "q", "benchmarks.handlers:failing", *flags),
        redis.Redis.from_url(url) as server,
        closing(QueueAdmin(url, "q")) as admin,
    ):
        server.config_set("slowlog-log-slower-than", 1000)
        server.config_set("slowlog-max-len", 10**6)
        began, sending = time.perf_counter(), server.pipeline(transaction=False)
        for number in range(count):
            sending.xadd("jitney:{q}:tasks", {"input": number, "tenant": f"t{number}"})
            if number % 1000 == 999:
                sending.execute()
        sending.execute()
        until(lambda: admin.ended_so_far() == count, 0.1)
        seconds, letters = time.perf_counter() - began, admin.figures().dead_letters
        check(letters.kept + letters.dropped == count, "the count of dead letters")
        admin.pause(True)
        full = server.info("memory")["used_memory"]
        serials = [head.serial for head in admin.dead.heads()]
        stalls_ms = sorted(one["duration"] / 1000 for one in server.slowlog_get(10**6)) or [1.0]
        check(admin.dead.delete(serials) == letters.kept, "the purge")
        taken = full - server.info("memory")["used_memory"]
    what = f"{count:,} tasks of as many tenants that all fail"
    yield Row(what, f"{count / seconds:,.0f} tasks/s")
    yield Row(
        "Redis's memory for their dead letters, against `max_dead_bytes`",
        f"{taken / 2**20:.1f} MiB for {letters.kept:,}",
        f"{_ROOM / 2**20:.0f} MiB",
        f"{taken / _ROOM:.2f}",
        "at most 1",
        taken <= _ROOM,
    )
    yield Row(
        "the longest script meanwhile",
        f"{stalls_ms[-1]:.1f} ms",
        target=f"under {_MAX_STALL_MS} ms",
        met=stalls_ms[-1] < _MAX_STALL_MS,
    )
