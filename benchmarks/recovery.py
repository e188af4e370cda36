"""How soon tasks leave a worker that is busy, or dead. Leases are at their default."""

import statistics
import time
from collections.abc import Iterator
from contextlib import closing

from jitney import Queue
from jitney.broker.admin.queue_admin import QueueAdmin

from .harness import Row, until, worker

_SLEEPER = ("benchmarks.handlers:sleeper", "--max-batch-size", "1")


def hand_back(url: str) -> Iterator[Row]:
    delays_ms = []
    with (
        worker(url, "q", *_SLEEPER) as busy,
        worker(url, "q", *_SLEEPER),
        Queue("q", url) as queue,
        closing(QueueAdmin(url, "q")) as admin,
    ):
        ids = [one.instances[0].id for one in admin.figures().workers.values()]
        (held_by,) = [id_ for id_ in ids if id_.endswith(f"-{busy.pid}/0")]
        (other,) = set(ids) - {held_by}
        queue.submit(600, instance=held_by)
        for _ in range(30):
            # Both of the other worker's places are taken, so only the busy one can pull the task.
            *_, last = queue.submit_many([0.1, 0.01], instance=other)
            until(lambda: admin.figures()[1:3] == (2, 1))
            task = queue.submit(0)
            until(lambda last=last: admin.figures().deferred == 2 or last.status() == "ok")
            last.result()
            idle_at = time.perf_counter()
            task.result()
            delays_ms.append(1000 * (time.perf_counter() - idle_at))
        busy.kill()
    measured = f"{statistics.median(delays_ms):.0f} ms, at most {max(delays_ms):.0f} ms"
    what = "a busy worker's task, run by one that falls idle"
    yield Row(what, measured, target="250 ms", met=max(delays_ms) <= 250)


def after_kill(url: str) -> Iterator[Row]:
    with worker(url, "q", *_SLEEPER) as victim, Queue("q", url) as queue:
        queue.submit(0).result()
        with worker(url, "q", *_SLEEPER), closing(QueueAdmin(url, "q")) as admin:
            ids = [one.instances[0].id for one in admin.figures().workers.values()]
            (instance,) = [id_ for id_ in ids if id_.endswith(f"-{victim.pid}/0")]
            task = queue.submit(0.5, instance=instance)
            until(lambda: task.status() == "running")
            victim.kill()
            killed_at = time.perf_counter()
            task.result()
            seconds = time.perf_counter() - killed_at - 0.5
    what = "a running task, started again after SIGKILL"
    yield Row(what, f"{seconds:.1f} s", target="15 s", met=seconds <= 15)
