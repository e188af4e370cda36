"""What usage and budgets cost Redis under a flood of tenants."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import redis

from jitney.base.options import Options
from jitney.base.records import Charge
from jitney.broker.consumer import Consumer, steps
from jitney.broker.keys import Keys
from jitney.broker.redis.connection import Connection
from jitney.config import QueueSettings, Settings

from .harness import Row, check
from .scale import MAX_STALL_MS, longest_script, submit_call, watch_scripts

_TENANTS, _SUBMITS, _ROUNDS = 100_000, 1000, 9
_MAX_BYTES = 1.5 * 2**20


def many_tenants(url: str) -> Iterator[Row]:
    """100,000 tenants are charged in one day, and then one submits under a budget and without."""
    server: Any = redis.Redis.from_url(url)
    server.config_set("auto-aof-rewrite-percentage", 0)  # Its fork would take a core.
    with closing(Connection(url, "q")) as connection:
        consumer = _serve(connection, QueueSettings())
        watch_scripts(server, slower_than_us=100)
        charges = (steps.charge(Charge(b"tenant-%d" % n, 1, 0.01)) for n in range(_TENANTS))
        for call in consumer.report(charges):
            connection.call(call)
        longest_ms, _ = longest_script(server)
        days = server.scan_iter(Keys("q").prefix + "usage:*", count=10_000)
        size = max(server.memory_usage(day, samples=0) for day in days)
        what = f"{_TENANTS:,} tenants in one day"
        yield Row(
            f"{what}: that day's usage in Redis",
            f"{size / 2**20:.2f} MiB",
            target=f"{_MAX_BYTES / 2**20} MiB",
            met=size <= _MAX_BYTES,
        )
        yield Row(
            f"{what}: the longest report",
            f"{longest_ms:.1f} ms",
            target=f"{MAX_STALL_MS} ms",
            met=longest_ms <= MAX_STALL_MS,
        )

        budgets = [{"*": 1000.0}, {}]
        seconds = [0.0, 0.0]
        for _, side in itertools.product(range(_ROUNDS), (0, 1)):
            connection.call(consumer.leave())
            consumer = _serve(connection, QueueSettings(tenant_device_budgets_s=budgets[side]))
            seconds[side] += _cpu_s_of_submits(server, connection)
    with_budget, without = (1e6 * one / _ROUNDS / _SUBMITS for one in seconds)
    yield Row(
        "Redis's CPU time for a lone submit, under a budget and with none",
        f"{with_budget:.0f} µs",
        f"{without:.0f} µs",
        f"{with_budget / without:.2f}",
    )


def _serve(connection: Connection, settings: QueueSettings) -> Consumer:
    consumer = Consumer("q", Settings(lease_s=1000), settings)
    connection.call(consumer.heartbeat([], {}, True))
    return consumer


def _cpu_s_of_submits(server: Any, connection: Connection) -> float:
    def cpu_s() -> float:
        used = server.info("cpu")
        return float(used["used_cpu_sys"] + used["used_cpu_user"])

    submits = [submit_call(1, Options(tenant="tenant-0"))[0] for _ in range(_SUBMITS)]
    before = cpu_s()
    check(not any(connection.pipeline(submits)), "admission")
    return cpu_s() - before
