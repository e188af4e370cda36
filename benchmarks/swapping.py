"""How often, and how soon, queues take turns on a device that has room for one model."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families

from jitney import Queue
from jitney.broker.redis.embedded import free_port

from .harness import Row, check, worker

_TASKS, _MAX_LOADS, _MAX_WAIT_S = 300, 4, 10
_SLOW = "benchmarks.handlers:SlowToLoad", "text"
_EMBED, _GENERATE = ("embed", "text"), ("generate", {"prompt": "The bus", "max_tokens": 4})

Served = Mapping[str, tuple[str, Any]]
"""For each queue, its handler and an input."""


def simulated(url: str) -> Iterator[Row]:
    what = "models that load in 1 s"
    yield _in_turn(url, f"three {what}", dict.fromkeys("abc", _SLOW))
    yield _behind_a_flood(url, what, dict.fromkeys("xy", _SLOW))


def real(url: str) -> Iterator[Row]:
    what = "`embed` and `generate`"
    yield _in_turn(url, f"three queues of {what}", {"a": _EMBED, "b": _GENERATE, "c": _EMBED})
    yield _behind_a_flood(url, what, {"x": _GENERATE, "y": _EMBED})


@contextmanager
def _serving(url: str, served: Served, *flags: str) -> Iterator[tuple[dict[str, Queue], int]]:
    (first, (handler, _)), *others = served.items()
    port, named = free_port(), [f"{name}={handler}" for name, (handler, _) in others]
    with ExitStack() as stack:
        own = ("--max-loaded", "1", "--instances", "cpu", "--metrics-port", str(port))
        stack.enter_context(worker(url, first, handler, *named, *own, *flags))
        yield {name: stack.enter_context(Queue(name, url)) for name in served}, port


def _in_turn(url: str, what: str, served: Served) -> Row:
    with _serving(url, served) as (queues, port):
        names = list(served) * (_TASKS // len(served))
        tasks = [queues[name].submit(served[name][1]) for name in names]
        check(all(task.result() is not None for task in tasks), "queues that take turns")
        loads = _total(port, "jitney_loads_total")
    what = f"{what}, room for one, {_TASKS} tasks in turn"
    return Row(what, f"{loads:.0f} loads", target=f"{_MAX_LOADS} loads", met=loads <= _MAX_LOADS)


def _behind_a_flood(url: str, what: str, served: Served) -> Row:
    """The bound takes the longest batch that the flood had, and the other queue's own load."""
    (flooded, (_, heavy)), (other, (_, light)) = served.items()
    with _serving(url, served, "--max-swap-wait-s", str(_MAX_WAIT_S)) as (queues, port):
        queues[flooded].submit(heavy).result()
        flood = queues[flooded].submit_many([heavy] * 20_000)
        time.sleep(_total(port, "jitney_load_seconds_sum"))  # It has now served for its load.
        task = queues[other].submit(light)
        task.result()
        load_s = _total(port, "jitney_load_seconds_sum", other)
        check(flood[-1].status() == "waiting", "a flood that should still be waiting")
        batch_s = max(one.details.get("run_ms", 0) for one in flood) / 1000
    waited_s, bound_s = task.details["queued_ms"] / 1000, _MAX_WAIT_S + batch_s + load_s
    bound = f"{_MAX_WAIT_S} s, a batch of {batch_s:.2f} s and a load of {load_s:.2f} s"
    what = f"{what}: a task's wait behind another queue's flood"
    ratio = waited_s / bound_s
    return Row(what, f"{waited_s:.2f} s", bound, f"{ratio:.3f}", "1 at most", ratio <= 1)


def _total(port: int, name: str, queue: str = "") -> float:
    families = text_string_to_metric_families(
        urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    )
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == name and queue in ("", sample.labels["queue"])
    )
