"""What the migration of a deep queue from the last release costs a Redis that is full."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from jitney import Queue
from jitney.broker.admin.queue_admin import QueueAdmin

from ..figures import Figure, Target
from ..handlers import NOOP
from ..harness import JITNEY, Run, check, released_source, worker
from .scripts import longest_script, watch_scripts, without_rewrites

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


def million_tasks(run: Run) -> Iterator[Figure]:
    """`jitney migrate` on 1,000,000 waiting tasks, on a Redis that is over its `maxmemory`.

    Version 0.2.0 has submitted them, 1,000 at a time for 100 tenants, and a worker ends them
    afterwards. The longest script is from Redis's slow log.
    """
    url, server = run.url, without_rewrites(run.url)
    with released_source() as folder:
        samples = _python("-P", "-c", _SUBMIT, url, PYTHONPATH=folder).splitlines()

    before, (maxmemory,) = _megabytes(server), server.config_get("maxmemory").values()
    server.config_set("maxmemory", 1)
    watch_scripts(server)
    began = time.perf_counter()
    _python(*JITNEY, "migrate", "--redis-url", url)
    seconds, after = time.perf_counter() - began, _megabytes(server)
    longest = longest_script(server, "the longest script of that migration")
    server.config_set("maxmemory", maxmemory)

    with closing(QueueAdmin(url, "q")) as admin:
        check(admin.figures().waiting == _DEEP, "the migration")
    with worker(url, "q", *NOOP), Queue("q", url) as queue:
        for task_id, text in map(json.loads, samples):
            check(queue.task(task_id).result() == text, "the migrated tasks")

    yield Figure(f"the migration of {_DEEP:,} waiting tasks", [seconds], "s")
    yield longest
    yield Figure("Redis's memory after it, against before", [after], "MB", [before], Target(most=1))


def _python(*args: str, **variables: str) -> str:
    return subprocess.check_output([sys.executable, *args], env=os.environ | variables, text=True)


def _megabytes(server: Any) -> float:
    return int(server.info("memory")["used_memory"]) / 1e6
