"""The ways to send many inputs."""

from collections.abc import Callable
from typing import Any

from jitney import Queue

from .harness import check

Way = Callable[[Queue, list[Any]], None]
"""It sends the inputs to a handler that returns them, waits for the outputs, and checks them."""


def numbered(count: int) -> list[str]:
    """Texts of 32 bytes, no two alike."""
    return [f"task {number:027}" for number in range(count)]


def as_rows(queue: Queue, inputs: list[Any], window: int = 1024) -> None:
    check(list(queue.map(inputs, window)) == inputs, "map")


def as_tasks(queue: Queue, inputs: list[Any], result_ttl: float | None = None) -> None:
    tasks = queue.submit_many(inputs, result_ttl=result_ttl)
    check([task.result() for task in tasks] == inputs, "submit_many")


def as_job(queue: Queue, inputs: list[Any]) -> None:
    job = queue.submit_job(inputs)
    check(list(job.results()) == inputs, "a job")
    job.delete()


def as_chains(queue: Queue, inputs: list[Any], then: str) -> None:
    check(list(queue.map(inputs, then=[then])) == inputs, "a chain")
