"""Whether dead letters and usage stay within their bounds under 100,000 tenants."""

from collections.abc import Iterator
from contextlib import closing

import redis

from jitney.base.records import Charge
from jitney.broker.admin.queue_admin import QueueAdmin
from jitney.broker.consumer import Consumer, steps
from jitney.broker.keys import Keys
from jitney.broker.redis.connection import Connection
from jitney.config import QueueSettings, Settings

from ..figures import Figure, Target
from ..harness import Run, check, until, worker
from .scripts import longest_script, watch_scripts, without_rewrites

_TENANTS, _MIB = 100_000, 2**20
_DEAD_MIB, _USAGE_MIB = 32, 1.5


def failures(run: Run) -> Iterator[Figure]:
    """Redis's memory for the dead letters of 100,000 tenants, against `max_dead_bytes`.

    Each tenant sends one task with XADD, and it fails. Most of the letters find no room. Their
    memory is what purging them frees, and the longest script is from Redis's slow log.
    """
    flags = "--max-batch-size", "64", "--max-dead-bytes", str(_DEAD_MIB * _MIB)
    with (
        worker(run.url, "q", "benchmarks.handlers:failing", *flags),
        redis.Redis.from_url(run.url) as server,
        closing(QueueAdmin(run.url, "q")) as admin,
    ):
        watch_scripts(server)
        for first in range(0, _TENANTS, 1000):
            sending = server.pipeline(transaction=False)
            for number in range(first, first + 1000):
                sending.xadd("jitney:{q}:tasks", {"input": number, "tenant": f"t{number}"})
            sending.execute()
        until(lambda: admin.ended_so_far() == _TENANTS, 0.1)
        letters = admin.figures().dead_letters
        check(letters.kept + letters.dropped == _TENANTS, "the count of dead letters")
        admin.pause(True)
        full = server.info("memory")["used_memory"]
        serials = [head.serial for head in admin.dead.heads()]
        yield longest_script(server, "the longest script while 100,000 tenants fail")
        check(admin.dead.delete(serials) == letters.kept, "the purge")
        taken = (full - server.info("memory")["used_memory"]) / _MIB
    what, kept = "the dead letters of 100,000 tenants", f"{letters.kept:,} are kept"
    yield Figure(what, [taken], "MiB", [_DEAD_MIB], Target(most=1), note=kept)


def usage(run: Run) -> Iterator[Figure]:
    """Redis's memory for one day's usage, once 100,000 tenants have each been charged."""
    server = without_rewrites(run.url)
    consumer = Consumer("q", Settings(lease_s=1000), QueueSettings())
    with closing(Connection(run.url, "q")) as connection:
        connection.call(consumer.heartbeat([], {}, True))
        watch_scripts(server, slower_than_us=100)
        charges = (steps.charge(Charge(b"tenant-%d" % n, 1, 0.01)) for n in range(_TENANTS))
        for call in consumer.report(charges):
            connection.call(call)
    yield longest_script(server, "the longest script while 100,000 tenants are charged")
    days = server.scan_iter(Keys("q").prefix + "usage:*", count=10_000)
    size = max(server.memory_usage(day, samples=0) for day in days) / _MIB
    yield Figure("a day's usage of 100,000 tenants", [size], "MiB", target=Target(most=_USAGE_MIB))
