"""What it costs a worker to tell Flower of every task."""

from collections.abc import Iterator

from jitney import Queue

from .harness import Row, check, compare, interleave, worker


def task_events(url: str) -> Iterator[Row]:
    inputs = [f"task {number:027}" for number in range(12_000)]
    noop = "benchmarks.handlers:noop", "--max-batch-size", "64", "--celery"
    with (
        worker(url, "told", *noop),
        worker(url, "untold", *noop, "--no-celery-task-events"),
        Queue("told", url) as told,
        Queue("untold", url) as untold,
    ):
        check(list(told.map(inputs)) == inputs == list(untold.map(inputs)), "the no-op handler")
        contenders = {"on": lambda: list(told.map(inputs)), "off": lambda: list(untold.map(inputs))}
        seconds = interleave(contenders, rounds=5)
    what = "no-op with task events, against without"
    yield compare(what, len(inputs), "tasks/s", *seconds.values(), None)
