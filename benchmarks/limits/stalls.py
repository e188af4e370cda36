"""The longest that a script blocks Redis, with many tasks and with large ones."""

import statistics
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import redis

from jitney import Queue
from jitney.broker.admin.queue_admin import QueueAdmin
from jitney.broker.keys import Keys
from jitney.broker.redis.calls import MAX_BYTES

from ..figures import Figure
from ..harness import Run, check, redis_server, until, worker
from .scripts import MAX_STALL_MS, longest_script, watch_scripts, without_rewrites

_TENANTS = 10_000
_SIZES = {"256 KiB": 2**18, "0.9 MiB": 9 * 2**20 // 10, "16 MiB": 2**24 - 100}


def many_tasks(run: Run) -> Iterator[Figure]:
    """The longest script in Redis's slow log while many tasks go through every change of state.

    The tasks of 10,000 tenants are admitted, delayed, expired, cancelled, handed back and
    reclaimed, in batches of 512.
    """
    url, server = run.url, redis.Redis.from_url(run.url)
    watch_scripts(server)
    sleeper = ("benchmarks.handlers:sleeper", "--max-batch-size", "512", "--lease-s", "2")
    with Queue("q", url) as queue, closing(QueueAdmin(url, "q")) as admin:
        with worker(url, "q", *sleeper):
            for options in ({}, {"delay": 1}, {"delay": 100, "ttl": 1}):
                _send_plainly(server, 0, options)
            until(lambda: admin.ended_so_far() == 3 * _TENANTS)
            for options in ({}, {"ttl": 3600}):
                inputs = [0, 1, *[0] * 5000]
                unwanted = queue.map(inputs, len(inputs), tenant="leaves early", **options)
                next(unwanted)
                unwanted.close()
            _send_plainly(server, 1, {})
            until(lambda: admin.figures().deferred >= 512)
        with worker(url, "q", *sleeper) as victim:
            until(lambda: admin.figures().deferred >= 512)
            victim.kill()
        with worker(url, "q", "benchmarks.handlers:noop", *sleeper[1:]):
            until(lambda: (now := admin.figures()).waiting == now.running == 0, every_s=0.1)
    yield longest_script(server, "the longest script among 10,000 tenants")


def _send_plainly(server: Any, seconds: float, options: dict[str, int]) -> None:
    """A task for each tenant, through the inbox."""
    with server.pipeline(transaction=False) as pipeline:
        for tenant in range(_TENANTS):
            pipeline.xadd(Keys("q").inbox, {"input": seconds, "tenant": tenant, **options})
        pipeline.execute()


def large_items(_: Run) -> Iterator[Figure]:
    """The longest script in Redis's slow log while large inputs go through all that copies them.

    They are admitted, cancelled, delayed, handed back, reclaimed and returned. An item too large to
    share a script is also allowed the time of a script that only stores it.
    """
    for name, size in _SIZES.items():
        with redis_server() as url:
            server = without_rewrites(url)
            allowed_ms = MAX_STALL_MS + (_copy_ms(server, size) if size > MAX_BYTES else 0)
            watch_scripts(server)
            _move_about(url, bytes(size), count=16 if size > MAX_BYTES else 64)
            yield longest_script(server, f"the longest script with items of {name}", allowed_ms)


def _copy_ms(server: Any, size: int) -> float:
    """The time of a script that only stores one such item."""
    times = []
    for number in range(5):
        watch_scripts(server)
        server.eval("redis.call('SET', KEYS[1], ARGV[1])", 1, f"copy-{number}", bytes(size))
        times.append(max(entry["duration"] for entry in server.slowlog_get(10)) / 1000)
    return float(statistics.median(times))


def _move_about(url: str, payload: bytes, count: int) -> None:
    flags = ("--max-batch-size", "64", "--lease-s", "2")
    holds = ("benchmarks.handlers:noop", *flags, "--batch-wait-timeout-ms", "600000")
    with Queue("q", url) as queue, closing(QueueAdmin(url, "q")) as admin:
        for options in ({}, {"ttl": 3600}):
            unwanted = queue.map([object(), *[payload] * count], return_exceptions=True, **options)
            next(unwanted)
            unwanted.close()
        tasks = queue.submit_many([payload] * (count - 1), delay=0.1)
        for ends in ("terminate", "kill"):
            with worker(url, "q", *holds) as holding_worker:
                until(lambda: admin.figures().deferred == count - 1, every_s=0.2)
                getattr(holding_worker, ends)()
        with worker(url, "q", "benchmarks.handlers:noop", *flags):
            check(all(task.result() == payload for task in tasks), "large tasks")
        with Queue("q", url) as other:
            check(other.task(tasks[0].id).result() == payload, "a look-up")
