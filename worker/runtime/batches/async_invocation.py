"""One call of an async handler. A generator yields tuples (index, chunk), and last its outputs."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Any

from .invocation import CallResult

_ENDING = "last the list of outputs"
_END = object()


class AsyncInvocation(CallResult):
    """An async handler's work on one list of inputs. It can be cancelled while it waits."""

    def __init__(self, handler: Callable[[list[Any]], Any], inputs: list[Any]) -> None:
        super().__init__(handler, inputs)
        self._inputs = inputs
        self._generator: AsyncGenerator[Any, Any] | None = None
        self._waiting: asyncio.Task[Any] | None = None
        """The asyncio task that is inside the handler now."""
        self._cancelled = self.has_hung = False

    async def advance(self) -> tuple[int, object] | None:
        """The next index and chunk, or None once the call has ended. The handler may raise."""
        task = self._waiting = asyncio.current_task()
        assert task
        began = time.perf_counter()
        try:
            return await self._next()
        except BaseException as error:
            self.outputs = None
            is_from_outside = task.cancelling() > self._cancelled
            if is_from_outside or not isinstance(error, asyncio.CancelledError):
                raise
            if not self._cancelled:
                raise RuntimeError("something that the handler awaited was cancelled") from error
            return None
        finally:
            self.run_s += time.perf_counter() - began
            self._waiting = None
            if self._cancelled:
                task.uncancel()

    def cancel(self) -> None:
        """Raise CancelledError in the handler, if it is waiting. The call then has no outputs."""
        if self._waiting and not self._cancelled:
            self._cancelled = True
            self._waiting.cancel()

    def time_out(self) -> None:
        self.has_hung = True
        self.cancel()

    async def close(self) -> None:
        """Let a generator that has not ended clean up. No task is left to hear of an error."""
        if self._generator:
            with suppress(Exception):
                await self._generator.aclose()

    async def _next(self) -> tuple[int, object] | None:
        if self._generator is None:
            called = self._handler(self._inputs)
            if not isinstance(called, AsyncGenerator):
                self._keep(await called)
                return None
            self._generator = called
            yielded = await anext(called, _END)
        else:
            yielded = await _resume(self._generator)
        if isinstance(yielded, tuple):
            return self._chunk(yielded, _ENDING)
        if yielded is _END or isinstance(yielded, str | bytes | dict):
            raise self._bad_yield(_ENDING)
        self._keep(yielded)
        if await anext(self._generator, _END) is not _END:
            raise self._bad_yield(_ENDING)
        return None


async def _resume(generator: AsyncGenerator[Any]) -> Any:
    """Other batches get a turn first, since a generator may yield without ever waiting."""
    try:
        await asyncio.sleep(0)
    except asyncio.CancelledError as error:  # It may come from a timeout around the yield.
        with suppress(StopAsyncIteration):
            return await generator.athrow(error)
    return await anext(generator, _END)
