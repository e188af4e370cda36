"""The bare loop. Whatever can be sent at the same moment shares a pipeline."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..bare_loop import BareProducer, bare_loop
from ..clients import poisson
from ..clients.base import Client
from ..job import WINDOW, Job


class _Client(Client):
    def __init__(self, producer: BareProducer) -> None:
        self._producer = producer

    def call(self, value: Any) -> Any:
        outputs = self._producer.exchange([value])
        while not outputs:
            outputs = self._producer.exchange()
        return outputs[0]

    def saturate(self, inputs: list[Any]) -> list[Any]:
        return self._producer(inputs)

    def pace(self, inputs: list[Any], offsets: list[float]) -> poisson.Answers:
        arrived: deque[Any] = deque()

        def send(values: Sequence[Any]) -> Sequence[Any]:
            self._producer.send(values)
            return values

        def wait(_: Any) -> Any:
            while not arrived:
                arrived.extend(self._producer.exchange())
            return arrived.popleft()

        return poisson.drive(offsets, inputs, send, wait)


@contextmanager
def start(job: Job) -> Iterator[Client]:
    overlapped = job.contender == "bare-overlapped"
    with bare_loop(job.redis_url, job.batch, WINDOW, job.load(), overlapped) as producer:
        yield _Client(producer)
