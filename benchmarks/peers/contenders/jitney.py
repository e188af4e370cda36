"""jitney as it comes: only the batch size and a model's precision are set."""

import asyncio
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from jitney import AsyncQueue, Queue

from ...harness import worker
from ..clients.base import AsyncClient, Client
from ..job import WINDOW, Job

QUEUE = "peers"


class _Client(AsyncClient):
    """Concurrent single submits go through AsyncQueue, and the rest through Queue."""

    def __init__(self, runner: asyncio.Runner, queue: Queue, twin: AsyncQueue) -> None:
        async def call(value: Any) -> Any:
            return await (await twin.submit(value)).result()

        super().__init__(runner, call)
        self._queue = queue

    def call(self, value: Any) -> Any:
        return self._queue.submit(value).result()

    def map(self, inputs: list[Any]) -> list[Any]:
        return list(self._queue.map(inputs, WINDOW))


def serving(job: Job) -> AbstractContextManager[object]:
    served = [f"benchmarks.handlers:{job.handler}"]
    if job.model:
        served = [job.handler, "--model", job.model, "--dtype", job.dtype]
    flags = ("--max-batch-size", str(job.batch), "--instances", job.device)
    if job.handler == "embed":  # As the peers do, if the model's limit is low.
        served += ["--option", "long_text=truncate"]
    return worker(job.redis_url, QUEUE, *served, *flags)


@contextmanager
def start(job: Job) -> Iterator[Client]:
    with serving(job), Queue(QUEUE, job.redis_url) as queue, asyncio.Runner() as runner:
        twin = AsyncQueue(QUEUE, job.redis_url)
        try:
            yield _Client(runner, queue, twin)
        finally:
            runner.run(twin.close())
