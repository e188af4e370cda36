"""What an operator's commands cost Redis, and how good a task's estimate is."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import redis

from jitney import JitneyError, Queue, Task
from jitney.base.options import Options
from jitney.base.values import codec
from jitney.broker.admin.queue_admin import QueueAdmin
from jitney.broker.admin.unended import UnendedTasks
from jitney.broker.consumer import Consumer
from jitney.broker.keys import Keys
from jitney.broker.redis.connection import Connection
from jitney.config import QueueSettings, Settings, load_client

from .harness import Row, check, worker
from .scale import MAX_STALL_MS, longest_script, submit_call, watch_scripts

_DEEP, _TENANTS, _CALL = 1_000_000, 10_000, 100
_INPUT = codec.encode(f"task {0:027}")
_SERVED = ("benchmarks.handlers:ten_ms", "--max-batch-size", "4")
_STEADY_S, _MAX_ERROR = 5, 0.3


def purge_stalls(url: str) -> Iterator[Row]:
    """List, estimate and purge 1,000,000 tasks of 10,000 tenants, which wait in every place."""
    server: Any = redis.Redis.from_url(url)
    server.config_set("auto-aof-rewrite-percentage", 0)  # Its fork would take a core.
    last_id = _fill(url, server)
    with (
        Queue("q", url) as queue,
        closing(QueueAdmin(url, "q")) as admin,
        closing(UnendedTasks(load_client(url), "q")) as tasks,
    ):
        steps = {
            "100 estimates": lambda: all(queue.task(last_id).estimate() for _ in range(100)),
            "listing them": lambda: sum(1 for _ in tasks.oldest_first()) == _DEEP,
            "purging one tenant": lambda: tasks.cancel_unstarted(b"tenant-7") > 0,
            "purging the rest": lambda: (
                tasks.cancel_unstarted() > 0 and admin.figures()[:4] == (0, 0, 0, 0)
            ),
        }
        for what, step in steps.items():
            watch_scripts(server, slower_than_us=100)
            began = time.perf_counter()
            check(step(), what)
            seconds, (longest_ms, _) = time.perf_counter() - began, longest_script(server)
            yield Row(
                f"{_DEEP:,} tasks wait, {what}: the longest script",
                f"{longest_ms:.1f} ms, of {seconds:.1f} s in all",
                target=f"{MAX_STALL_MS} ms",
                met=longest_ms <= MAX_STALL_MS,
            )


def _fill(url: str, server: Any) -> str:
    """Of ten calls, eight send tasks, one delayed tasks, and one goes to the inbox."""
    keys = Keys("q")
    consumer = Consumer("q", Settings(lease_s=0.5), QueueSettings(max_queue_size=2 * _DEEP))
    with closing(Connection(url, "q")) as connection:
        connection.call(consumer.heartbeat([], {}, True))
        for call in range(_DEEP // _CALL):
            kind, tenant = call % 10, f"tenant-{call % _TENANTS}"
            if kind == 0:
                with server.pipeline(transaction=False) as pipeline:
                    for _ in range(_CALL):
                        fields = {"input": _INPUT, "codec": "msgpack", "tenant": tenant}
                        pipeline.xadd(keys.inbox, fields)
                    pipeline.execute()
            else:
                submit, last_id = submit_call(
                    _CALL, Options(tenant=tenant, delay=3600 * (kind == 1))
                )
                connection.call(submit)
    return last_id.decode()


def estimates(url: str) -> Iterator[Row]:
    """After 5 s of each load, compare the estimates of three tasks with their real waits."""
    for number, (what, load, flags) in enumerate(
        [
            ("behind another tenant's flood", _behind_flood, ()),
            ("with weights and priorities", _mixed, ("--tenant-weights", '{"own": 2}')),
            ("while other tenants' tasks keep coming", _with_arrivals, ()),
            ("under a tenant's rate limit", _behind_flood, ("--tenant-rate-limits", '{"own": 90}')),
        ]
    ):
        name, stop = f"q{number}", threading.Event()
        with worker(url, name, *_SERVED, *flags), Queue(name, url) as queue:
            own = load(queue, stop)
            time.sleep(_STEADY_S)
            first = next(at for at in range(0, len(own), 20) if own[at].status() == "waiting")
            probes = [own[first + depth] for depth in (100, 300, 600)]
            asked = [(task, time.monotonic(), task.estimate()) for task in probes]
            expected, waited = [], []
            for task, asked_at, estimate in asked:
                task.result()
                waited.append(time.monotonic() - asked_at - task.details["run_ms"] / 1000)
                expected.append((estimate and estimate["wait_s"]) or 0)
            stop.set()
        yield estimate_row(what, expected, waited)


def _behind_flood(queue: Queue, _: threading.Event) -> list[Task]:
    queue.submit_many(range(5000), tenant="flood")
    return queue.submit_many(range(2000), tenant="own")


def _mixed(queue: Queue, _: threading.Event) -> list[Task]:
    queue.submit_many(range(5000), tenant="flood")
    queue.submit_many(range(600), tenant="ends soon")
    queue.submit_many(range(5000), tenant="bulk", priority="low")
    return queue.submit_many(range(2000), tenant="own")


def _with_arrivals(queue: Queue, stop: threading.Event) -> list[Task]:
    """About half of what is served never has a backlog."""

    def arrive() -> None:
        tenants = itertools.cycle(f"small-{number}" for number in range(10))
        with suppress(JitneyError):  # The queue may be closed amid a submit.
            while not stop.wait(0.02):
                queue.submit_many(range(4), tenant=next(tenants))

    own = queue.submit_many(range(3000), tenant="own")
    threading.Thread(target=arrive).start()
    return own


def estimate_row(what: str, expected: list[float], waited: list[float]) -> Row:
    ratios = [guess / real for guess, real in zip(expected, waited, strict=True)]
    return Row(
        f"the expected wait against the real one, {what}",
        ", ".join(f"{seconds:.1f} s" for seconds in expected),
        ", ".join(f"{seconds:.1f} s" for seconds in waited),
        ", ".join(f"{ratio:.2f}" for ratio in ratios),
        target=f"{1 - _MAX_ERROR:.1f} to {1 + _MAX_ERROR:.1f}",
        met=all(abs(ratio - 1) <= _MAX_ERROR for ratio in ratios),
    )
