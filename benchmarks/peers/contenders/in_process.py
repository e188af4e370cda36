"""The handler called directly, with no queue and no server."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..clients.base import BlockingClient, Client
from ..job import Job


class _Client(BlockingClient):
    def __init__(self, job: Job) -> None:
        self._job = job
        self._handler = job.load()
        super().__init__(lambda value: self._handler([value]), lambda outputs: outputs[0])

    def map(self, inputs: list[Any]) -> list[Any]:
        # encode makes its own batches, and pads less if it can sort all the texts by length.
        size = len(inputs) if self._job.handler == "embed" else self._job.batch
        batches = (inputs[first : first + size] for first in range(0, len(inputs), size))
        return [output for batch in batches for output in self._handler(batch)]


@contextmanager
def start(job: Job) -> Iterator[Client]:
    yield _Client(job)
