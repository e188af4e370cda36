"""What the queue itself costs, on a handler that does nothing."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from urllib.request import urlopen

import redis

from jitney import Queue
from jitney.broker.redis.embedded import free_port

from ..figures import Figure, Target, compare_rates
from ..handlers import NOOP
from ..harness import Run, check, interleave, workers
from ..peers.bare_loop import bare_loop
from ..sending import as_chains, as_job, as_rows, as_tasks, numbered


def against_a_bare_loop(run: Run) -> Iterator[Figure]:
    """No-op tasks by each of the Python client's ways for many, against a bare loop.

    Each sends 40,000 texts of 32 bytes, which run in batches of 64, in 5 rounds. The bare loop is a
    pipelined redis-py producer and consumer group with the same batch and window, and with no ids,
    fairness or recovery. Redis's time is the CPU time that it reports.
    """
    inputs = numbered(40_000)
    with (
        workers(run.url, ("noop", *NOOP), ("next", *NOOP)),
        bare_loop(run.url, batch=64, window=1024) as bare,
        Queue("noop", run.url) as queue,
        redis.Redis.from_url(run.url) as server,
    ):
        spent_us = []

        def mapped() -> None:
            before = _cpu_s(server)
            as_rows(queue, inputs)
            spent_us.append(1e6 * (_cpu_s(server) - before) / len(inputs))

        ways: dict[str, tuple[float, Callable[[], None]]] = {
            "`map`": (3, mapped),
            "a job": (3, partial(as_job, queue, inputs)),
            "`submit_many`": (1.5, partial(as_tasks, queue, inputs)),
            "a chain of two queues": (1, partial(as_chains, queue, inputs, "next")),
        }
        contenders = {name: way for name, (_, way) in ways.items()}
        contenders["bare"] = lambda: check(bare(inputs) == inputs, "the bare loop")
        seconds = interleave(contenders, rounds=5, warm_up=True)
    for name, (least, _) in ways.items():
        what = f"no-op tasks through {name}"
        yield compare_rates(what, len(inputs), "tasks/s", seconds[name], seconds["bare"], least)
    yield Figure("Redis's time for a task of `map`", spent_us[1:], "µs", target=Target(most=2))


def _cpu_s(server: Any) -> float:
    used = server.info("cpu")
    return float(used["used_cpu_user"] + used["used_cpu_sys"])


def overheads(run: Run) -> Iterator[Figure]:
    """What metrics, rate limits and Flower's events cost, against a worker without them.

    Each worker gets 15,000 no-op tasks through `submit_many`, in 11 rounds. The metrics are scraped
    in each round, and the rate limits are far above what the queue can do. Events that are still
    unsent when a turn ends are not timed.
    """
    inputs, port = numbered(15_000), free_port()
    flags = {
        "plain": (),
        "metrics": ("--metrics-port", str(port)),
        "limits": ("--rate-limit", "1e8", "--tenant-rate-limits", "*=1e8"),
        "bridged": ("--celery", "--no-celery-task-events"),
        "events": ("--celery",),
    }
    with ExitStack() as stack:
        stack.enter_context(workers(run.url, *((name, *NOOP, *flags[name]) for name in flags)))
        queues = {name: stack.enter_context(Queue(name, run.url)) for name in flags}

        def send(name: str) -> None:
            as_tasks(queues[name], inputs)
            if name == "metrics":
                urlopen(f"http://127.0.0.1:{port}/metrics").read()

        # Events have rounds of their own, since their late sending would slow another's turn.
        seconds: dict[str, list[float]] = {}
        for names in ("plain", "metrics", "limits"), ("bridged", "events"):
            seconds |= interleave({name: partial(send, name) for name in names}, 11, warm_up=True)
    for what, ours, theirs, least in (
        ("metrics", "metrics", "plain", 0.95),
        ("idle rate limits", "limits", "plain", 0.95),
        ("Flower's events", "events", "bridged", None),
    ):
        rounds = seconds[ours], seconds[theirs]
        yield compare_rates(f"no-op tasks with {what}", len(inputs), "tasks/s", *rounds, least)
