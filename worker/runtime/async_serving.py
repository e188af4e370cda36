"""The main loop of an instance whose handler is async: an asyncio task for each batch."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Protocol

from ...base.engine import Remote
from ..messages import Abort, Add
from .batches.async_engine import AsyncBatch, AsyncEngine
from .serving import Reporter, Source


class AsyncSource(Source, Protocol):
    """A source that an event loop can wait for."""

    on_abort: Callable[[], object] | None
    """Is called on another thread, when `aborted` has something new."""

    async def claim_async(self) -> Add | None:
        """As `claim`. Batches come in the order of their numbers."""


def serve_async(
    engine: AsyncEngine, source: AsyncSource, ready: Callable[[str], None] = lambda _: None
) -> None:
    """`ready` is told at the start, and at each change, why the handler is unavailable, or ""."""

    async def serve() -> None:
        async with AsyncExitStack() as stack:
            if isinstance(handler := engine.stages.handler, Remote):
                await stack.enter_async_context(handler.connect(ready))
            else:
                ready("")
            await _Server(engine, source).run()

    try:
        engine.runner.run(serve())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


class _Server:
    """Claims a batch whenever fewer than `concurrency` are running, and passes aborts on."""

    def __init__(self, engine: AsyncEngine, source: AsyncSource) -> None:
        self._engine = engine
        self._source = source
        self._slots = asyncio.Semaphore(engine.concurrency)
        self._running: dict[int, AsyncBatch] = {}
        self._last_claimed = 0
        self._early: list[Abort] = []
        """Aborts for batches that have not been claimed yet."""

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._source.on_abort = partial(loop.call_soon_threadsafe, self._abort)
        async with asyncio.TaskGroup() as batches:
            while await self._slots.acquire() and (claimed := await self._source.claim_async()):
                self._last_claimed = number = claimed.number
                self._running[number] = AsyncBatch(self._engine)
                self._running[number].add(claimed.tasks)
                self._abort()
                batches.create_task(self._run_batch(number))

    async def _run_batch(self, number: int) -> None:
        batch, reporter = self._running[number], Reporter(self._source, number)
        while batch.busy:
            reporter.send(await batch.step(), released=not batch.busy)
            batch.postprocess(reporter.send_later)
        del self._running[number]
        self._slots.release()

    def _abort(self) -> None:
        aborts, self._early = self._early + self._source.aborted(), []
        for abort in aborts:
            if batch := self._running.get(abort.batch):
                for key in abort.keys:
                    batch.abort(key)
            elif abort.batch > self._last_claimed:
                self._early.append(abort)
