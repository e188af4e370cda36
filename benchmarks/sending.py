"""The ways to send many inputs to a handler that returns them. Each checks the outputs."""

import itertools
from typing import Any

from jitney import Queue

from .harness import check

_serial = itertools.count()


def numbered(count: int, size: int = 32) -> list[str]:
    """Texts of so many bytes. None ever repeats, so a stale output cannot pass for a new one."""
    return [f"task {number:027}".rjust(size, "a") for number in itertools.islice(_serial, count)]


def as_rows(queue: Queue, inputs: list[Any], window: int = 1024) -> None:
    check(list(queue.map(inputs, window)) == inputs, "map")


def as_tasks(queue: Queue, inputs: list[Any]) -> None:
    check([task.result() for task in queue.submit_many(inputs)] == inputs, "submit_many")


def as_job(queue: Queue, inputs: list[Any]) -> None:
    job = queue.submit_job(inputs)
    check(list(job.results()) == inputs, "a job")
    job.delete()


def as_chains(queue: Queue, inputs: list[Any], then: str) -> None:
    check(list(queue.map(inputs, then=[then])) == inputs, "a chain")
