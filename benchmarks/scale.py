"""What a deep backlog and many tenants cost: speed, Redis's memory, and its longest stall."""

import itertools
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import redis

from jitney import Queue
from jitney.base.options import Options
from jitney.base.values import codec
from jitney.broker import entries, producer
from jitney.broker.admin.queue_admin import QueueAdmin
from jitney.broker.keys import Keys
from jitney.broker.payloads import Payloads
from jitney.broker.redis.calls import Call
from jitney.broker.redis.connection import Connection

from .harness import Row, check, compare, redis_server, until, worker

_TURN, _DEEP, _TENANTS = 10_000, 1_000_000, 10_000
_INPUT = codec.encode(f"task {0:027}")
_MAX_BYTES, MAX_STALL_MS = 400, 20
_REPLY, _NAMES = producer.private_reply_name(), entries.new_names()


def submit_call(count: int, options: Options) -> tuple[Call[producer.Refusals], bytes]:
    """The call with which `submit_many` sends so many tasks to the queue q, and the last id."""
    sent = [
        entries.NewEntry(
            next(_NAMES), options, Payloads.of(inputs), _REPLY.encode(), entries.digests_of(inputs)
        )
        for inputs in entries.split([_INPUT] * count)
    ]
    return producer.admit(Keys("q"), sent, _REPLY, retry_s=20), sent[-1].task_ids()[-1]


class _Backlog:
    """A Redis of its own, whose worker is frozen between turns."""

    def __init__(self, url: str, process: subprocess.Popen[bytes], tenants: int) -> None:
        self.server: Any = redis.Redis.from_url(url)
        self._process = process
        self._connection, self._admin = Connection(url, "q"), QueueAdmin(url, "q")
        self._tenants = itertools.cycle([f"tenant-{number}" for number in range(tenants)])

    def fill(self, waiting: int, together: int) -> None:
        """Submit tasks, so many to a call and each call as the next tenant, until so many wait."""
        missing = waiting - self._admin.figures().waiting
        calls = (
            submit_call(together, Options(tenant=next(self._tenants)))[0]
            for _ in range(0, missing, together)
        )
        while some := list(itertools.islice(calls, 50)):
            check(not any(self._connection.pipeline(some)), "admission")

    def serve(self) -> float:
        """The seconds that a turn's tasks take. The last twentieth is left, to keep it busy."""
        before, began = self._admin.ended_so_far(), time.perf_counter()
        self._process.send_signal(signal.SIGCONT)
        while self._admin.ended_so_far() - before < 0.95 * _TURN:
            if self._process.poll() is not None:
                raise SystemExit(f"a worker has ended, with status {self._process.returncode}")
            time.sleep(0.01)
        self._process.send_signal(signal.SIGSTOP)
        return (time.perf_counter() - began) * _TURN / (self._admin.ended_so_far() - before)

    def used_bytes(self) -> int:
        memory = self.server.info("memory")
        return int(memory["used_memory"] - memory["mem_not_counted_for_evict"])

    def settle(self) -> None:
        """Wait out a rewrite of the append-only file, which would take a core from some turns."""
        self.server.config_set("auto-aof-rewrite-percentage", 0)
        until(lambda: not self.server.info("persistence")["aof_rewrite_in_progress"])


@contextmanager
def _backlog(tenants: int) -> Iterator[_Backlog]:
    flags = ("--max-batch-size", "64", "--lease-s", "3600", "--max-queue-size", str(2 * _DEEP))
    with redis_server() as url, worker(url, "q", "benchmarks.handlers:noop", *flags) as process:
        process.send_signal(signal.SIGSTOP)
        try:
            yield _Backlog(url, process, tenants)
        finally:
            process.kill()


def backlogs(_: str) -> Iterator[Row]:
    """Each case is tasks waiting, tenants, and tasks to a submit."""
    cases = {
        "short": (_TURN, 1, 100),
        f"{_DEEP:,} tasks waiting": (_DEEP, 1, 100),
        f"{_DEEP:,} tasks of {_TENANTS:,} tenants": (_DEEP, _TENANTS, 100),
        "singly": (_TURN, 1, 1),
        f"{_TENANTS:,} tenants with one task each": (_TURN, _TENANTS, 1),
    }
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    overheads = {}
    with ExitStack() as stack:
        queues = {name: stack.enter_context(_backlog(case[1])) for name, case in cases.items()}
        for name, (waiting, _, together) in cases.items():
            empty = queues[name].used_bytes()
            queues[name].fill(waiting, together)
            queues[name].settle()
            overheads[name] = (queues[name].used_bytes() - empty) / waiting - len(_INPUT)
        for _ in range(21):
            for name, (waiting, _, together) in cases.items():
                queues[name].fill(waiting, together)
                seconds[name].append(queues[name].serve())

    for name, (_, _, together) in cases.items():
        if name not in ("short", "singly"):
            base = seconds["singly" if together == 1 else "short"]
            what = f"{name}, against {_TURN:,} tasks of one"
            yield compare(what, _TURN, "tasks/s", seconds[name], base, 0.8)
            yield Row(
                "the same: Redis's memory for each, beyond its input",
                f"{overheads[name]:.0f} bytes",
                target=f"{_MAX_BYTES} bytes" if together > 1 else "",
                met=overheads[name] < _MAX_BYTES or together == 1,
            )


def stalls(url: str) -> Iterator[Row]:
    """Send full pages through every bulk transition, and ask Redis for its slowest script."""
    server: Any = redis.Redis.from_url(url)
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
            until(lambda: admin.figures()[:2] == (0, 0), every_s=0.1)

    longest_ms, name = longest_script(server)
    measured, met = f"{longest_ms:.1f} ms (`{name}`)", longest_ms <= MAX_STALL_MS
    yield Row("the longest script", measured, target=f"{MAX_STALL_MS} ms", met=met)


def watch_scripts(server: Any, slower_than_us: int = 1000) -> None:
    server.config_set("slowlog-log-slower-than", slower_than_us)
    server.config_set("slowlog-max-len", 100_000)
    server.slowlog_reset()


def longest_script(server: Any) -> tuple[float, str]:
    """Its milliseconds and its name, since `watch_scripts`."""
    runs = [(one["duration"], one["command"].split()) for one in server.slowlog_get(100_000)]
    return max((us / 1000, words[5].decode()) for us, words in runs if words[0] == b"EVALSHA")


def _send_plainly(server: Any, seconds: float, options: dict[str, int]) -> None:
    """A task for each tenant, through the inbox."""
    with server.pipeline(transaction=False) as pipeline:
        for tenant in range(_TENANTS):
            pipeline.xadd(Keys("q").inbox, {"input": seconds, "tenant": tenant, **options})
        pipeline.execute()
