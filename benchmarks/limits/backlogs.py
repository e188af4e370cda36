"""What a deep backlog and many tenants cost: speed, Redis's memory, and an operator's time."""

import itertools
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from jitney import Queue
from jitney.base.options import Options
from jitney.base.values import codec
from jitney.broker import entries, producer
from jitney.broker.admin.queue_admin import QueueAdmin
from jitney.broker.admin.unended import UnendedTasks
from jitney.broker.consumer import Consumer
from jitney.broker.keys import Keys
from jitney.broker.payloads import Payloads
from jitney.broker.redis.calls import Call
from jitney.broker.redis.connection import Connection
from jitney.config import QueueSettings, Settings, load_client

from ..figures import Figure, Target, compare_rates
from ..handlers import NOOP
from ..harness import Run, check, redis_server, worker
from .scripts import longest_script, watch_scripts, without_rewrites

_TURN, _DEEP, _TENANTS = 10_000, 1_000_000, 10_000
_INPUT = codec.encode(f"task {0:027}")
_MAX_BYTES, _CALL = 400, 100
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
        self._server = without_rewrites(url)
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
                raise ChildProcessError(
                    f"a worker has ended, with status {self._process.returncode}"
                )
            time.sleep(0.01)
        self._process.send_signal(signal.SIGSTOP)
        return (time.perf_counter() - began) * _TURN / (self._admin.ended_so_far() - before)

    def used_bytes(self) -> int:
        memory = self._server.info("memory")
        return int(memory["used_memory"] - memory["mem_not_counted_for_evict"])


@contextmanager
def _backlog(tenants: int) -> Iterator[_Backlog]:
    flags = ("--lease-s", "3600", "--max-queue-size", str(2 * _DEEP))
    with redis_server() as url, worker(url, "q", *NOOP, *flags) as process:
        process.send_signal(signal.SIGSTOP)
        try:
            yield _Backlog(url, process, tenants)
        finally:
            process.kill()


def deep_and_wide(run: Run) -> Iterator[Figure]:
    """Serving from a deep backlog or from many tenants, against a short backlog of one tenant.

    Each case has a Redis of its own, and is timed over 10,000 waiting no-op tasks in each of 21
    rounds. Tasks come 100 to a submit, but singly on both sides where a tenant has one task. Memory
    is the growth of Redis's `used_memory`, less the inputs.
    """
    # Each case is the tasks that wait, the tenants, and the tasks to a submit.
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
            overheads[name] = (queues[name].used_bytes() - empty) / waiting - len(_INPUT)
        for _ in range(21):
            for name, (waiting, _, together) in cases.items():
                queues[name].fill(waiting, together)
                seconds[name].append(queues[name].serve())

    for name, (_, _, together) in cases.items():
        if name not in ("short", "singly"):
            base = seconds["singly" if together == 1 else "short"]
            yield compare_rates(name, _TURN, "tasks/s", seconds[name], base, 0.8)
            target = Target(most=_MAX_BYTES) if together > 1 else None
            yield Figure(f"memory for each of {name}", [overheads[name]], "bytes", target=target)


def purge(run: Run) -> Iterator[Figure]:
    """The longest script in Redis's slow log while an operator deals with 1,000,000 tasks.

    They are of 10,000 tenants. A tenth are delayed, and a tenth have yet to be admitted.
    """
    server = without_rewrites(run.url)
    last_id = _fill(run.url, server)
    with (
        Queue("q", run.url) as queue,
        closing(QueueAdmin(run.url, "q")) as admin,
        closing(UnendedTasks(load_client(run.url), "q")) as tasks,
    ):
        steps = {
            "estimating": lambda: all(queue.task(last_id).estimate() for _ in range(100)),
            "listing": lambda: sum(1 for _ in tasks.oldest_first()) == _DEEP,
            "purging one tenant": lambda: tasks.cancel_unstarted(b"tenant-7") > 0,
            "purging the rest": lambda: tasks.cancel_unstarted() > 0,
        }
        for what, step in steps.items():
            watch_scripts(server, slower_than_us=100)
            check(step(), what)
            yield longest_script(server, f"the longest script while {what}")
        left = admin.figures()
        check(left.waiting == left.running == left.deferred == left.delayed == 0, "the purge")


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
