"""What large inputs and outputs cost Redis: how long a script blocks it, and its memory."""

import statistics
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import redis

from jitney import Queue
from jitney.broker.admin.queue_admin import QueueAdmin
from jitney.broker.redis.calls import MAX_BYTES

from .harness import Row, check, redis_server, until, worker
from .scale import MAX_STALL_MS, longest_script, watch_scripts

_RESULTS, _RESULT_BYTES, _WINDOW = 100_000, 16_000, 250
_MAX_GROWTH = 4 * 2**20
_SIZES = {"256 KiB": 2**18, "0.9 MiB": 9 * 2**20 // 10, "16 MiB": 2**24 - 100}


def large_stalls(_: str) -> Iterator[Row]:
    """Send large payloads through every transition that copies them."""
    for name, size in _SIZES.items():
        with redis_server() as url:
            server: Any = redis.Redis.from_url(url)
            server.config_set("auto-aof-rewrite-percentage", 0)
            allowed_ms = MAX_STALL_MS + (_copy_ms(server, size) if size > MAX_BYTES else 0)
            watch_scripts(server)
            _move_about(url, bytes(size), count=16 if size > MAX_BYTES else 64)
            longest_ms, script = longest_script(server)
        what, measured = f"the longest script, with items of {name}", f"{longest_ms:.1f} ms"
        target = f"{allowed_ms:.0f} ms"
        yield Row(what, f"{measured} (`{script}`)", target=target, met=longest_ms <= allowed_ms)


def _copy_ms(server: Any, size: int) -> float:
    """The time of a script that only stores one such item."""
    times = []
    for number in range(5):
        watch_scripts(server)
        server.eval("redis.call('SET', KEYS[1], ARGV[1])", 1, f"copy-{number}", bytes(size))
        times.append(max(entry["duration"] for entry in server.slowlog_get(10)) / 1000)
    return statistics.median(times)


def _move_about(url: str, payload: bytes, count: int) -> None:
    flags = ("--max-batch-size", "64", "--lease-s", "2")
    holds = ("benchmarks.handlers:noop", *flags, "--batch-wait-timeout-ms", "600000")
    with Queue("q", url) as queue, closing(QueueAdmin(url, "q")) as admin:
        for options in ({}, {"ttl": 3600}):  # Rows with a ttl are stored as ordinary tasks.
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


def kept_results(url: str) -> Iterator[Row]:
    """Redis's memory early and late in a long run, with each way to free results."""
    server: Any = redis.Redis.from_url(url)
    server.config_set("appendonly", "no")
    with worker(url, "q", "benchmarks.handlers:filler"), Queue("q", url) as queue:
        for name, options in (("`forget()`", {}), ("`result_ttl=1`", {"result_ttl": 1})):
            used = []
            for _ in range(_RESULTS // _WINDOW):
                for task in queue.submit_many([_RESULT_BYTES] * _WINDOW, **options):
                    check(len(task.result()) == _RESULT_BYTES, "the filler")
                    check(bool(options) or task.forget(), "forget")
                used.append(server.info("memory")["used_memory"])
            quarter = len(used) // 4
            first, last = (statistics.median(part) for part in (used[:quarter], used[-quarter:]))
            yield Row(
                f"Redis's memory in the last quarter of {_RESULTS:,} results of 16 KB with {name}, "
                "against the first",
                *(f"{figure / 2**20:.1f} MiB" for figure in (last, first)),
                f"{last / first:.2f}",
                "flat",
                # With a ttl, a second's results stay, so it moves with the machine's speed.
                last <= 1.5 * first + _MAX_GROWTH,
            )
