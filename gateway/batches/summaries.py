"""Summing up the batches that have ended, in the background."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
import structlog
from fastapi import FastAPI

from ...base.errors import TaskNotFound
from ..errors import explain
from .batch import Batch, Tally
from .steps import in_steps, in_turns

log = structlog.get_logger()


class Summaries:
    """The passes over batches' results that this gateway is making, at most one for each batch.

    A pass can take many seconds, and goes on when the request that began it has left. Gateways do
    not divide the work: each that is asked makes its own pass, and the first to finish stores the
    summary. So none ever waits for another, which may have been killed.
    """

    def __init__(self) -> None:
        self._passes: dict[str, asyncio.Task[None]] = {}
        self._turns = asyncio.Semaphore(1)
        """The passes take a step each in turn, so a small batch does not wait for a large one."""

    async def wait(self, batch: Batch, timeout: float | None) -> None:
        """Begin the batch's pass unless it is under way. Raises its error, if it fails in time."""
        if (summing := self._passes.get(batch.id)) is None:
            summing = self._passes[batch.id] = asyncio.create_task(self._sum_up(batch))
            summing.add_done_callback(lambda _: self._forget(batch.id))
        await asyncio.wait([summing], timeout=timeout)
        if summing.done():
            summing.result()

    async def close(self) -> None:
        passes = [*self._passes.values()]
        for summing in passes:
            summing.cancel()
        await asyncio.gather(*passes, return_exceptions=True)

    async def _sum_up(self, batch: Batch) -> None:
        tally = Tally()
        async for _ in in_turns(map(tally.add, in_steps(batch.lines())), self._turns):
            pass
        await batch.annotate(msgspec.structs.replace(batch.notes, summary=tally.summary()))

    def _forget(self, batch_id: str) -> None:
        """After a pass has failed, the next look at its batch begins another."""
        summing = self._passes.pop(batch_id)
        error = None if summing.cancelled() else summing.exception()
        if isinstance(error, Exception) and not isinstance(error, TaskNotFound):
            log.warning("batch_summary_failed", batch=batch_id, code=explain(error).code)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.summaries = summaries = Summaries()
    try:
        yield
    finally:
        await summaries.close()
