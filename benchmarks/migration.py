"""What the migration of a deep queue from the last release costs a Redis that is full."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import redis

from jitney import Queue
from jitney.broker.admin.queue_admin import QueueAdmin

from .harness import Row, check, worker
from .release import NO_RELEASE, released_source
from .scale import MAX_STALL_MS, longest_script, watch_scripts

_DEEP, _TENANTS, _CALL = 1_000_000, 100, 1000

# The release runs this. It prints the id and the input of the last task of each submit.
_SUBMIT = f"""
import json, sys
from jitney import Queue
with Queue("q", sys.argv[1]) as queue:
    for call in range({_DEEP // _CALL}):
        texts = [f"task {{call * {_CALL} + number:027}}" for number in range({_CALL})]
        last = queue.submit_many(texts, tenant=f"tenant-{{call % {_TENANTS}}}")[-1]
        print(json.dumps([last.id, texts[-1]]))
"""


def million_tasks(url: str) -> Iterator[Row]:
    server: Any = redis.Redis.from_url(url)
    server.config_set("auto-aof-rewrite-percentage", 0)  # Its fork would take a core.
    with released_source() as folder:
        if not folder:
            yield Row("a migration", NO_RELEASE)
            return
        samples = _python("-c", _SUBMIT, url, PYTHONPATH=folder).splitlines()

    before, (maxmemory,) = _megabytes(server), server.config_get("maxmemory").values()
    server.config_set("maxmemory", 1)
    server.config_resetstat()
    watch_scripts(server)
    began = time.perf_counter()
    _python("-m", "jitney.cli", "migrate", "--redis-url", url)
    seconds, after = time.perf_counter() - began, _megabytes(server)
    longest_ms, name = longest_script(server)
    scripts = server.info("commandstats")["cmdstat_evalsha"]
    server.config_set("maxmemory", maxmemory)

    with closing(QueueAdmin(url, "q")) as admin:
        check(admin.figures().waiting == _DEEP, "the migration")
    with worker(url, "q", "benchmarks.handlers:noop"), Queue("q", url) as queue:
        for task_id, text in map(json.loads, samples):
            check(queue.task(task_id).result() == text, "the migrated tasks")

    yield Row(f"the migration of {_DEEP:,} waiting tasks", f"{seconds:.0f} s")
    measured = f"{longest_ms:.1f} ms (`{name}`); the mean is {scripts['usec_per_call'] / 1000:.1f}"
    met = longest_ms <= MAX_STALL_MS
    yield Row("its longest script", measured, target=f"{MAX_STALL_MS} ms", met=met)
    sizes = f"{after:.0f} MB", f"{before:.0f} MB", f"{after / before:.2f}"
    yield Row("Redis's memory after it, against before", *sizes, "1 at most", after <= before)


def _python(*args: str, **variables: str) -> str:
    command = [sys.executable, "-P", *args]
    return subprocess.check_output(command, env=os.environ | variables, text=True)


def _megabytes(server: Any) -> float:
    return int(server.info("memory")["used_memory"]) / 1e6
