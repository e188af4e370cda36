"""One call of a handler. A generator takes a step for each (index, chunk) that it yields."""

import inspect
import operator
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Sequence
from contextlib import suppress
from typing import Any

from ....base.engine import Metered, Stepping
from ....base.values import codec


class CallResult:
    """What a handler has made of one list of inputs so far, checked for its shape."""

    def __init__(self, handler: Callable[[list[Any]], Any], inputs: list[Any]) -> None:
        self._handler = handler
        self._count = len(inputs)
        self.returned: object = None
        self.outputs: Sequence[Any] | None = None
        """What it returned, as one row for each input."""
        self.usage: list[dict[str, int]] = []
        self.run_s = 0.0

    def _keep(self, returned: object) -> None:
        self.returned, self.outputs = returned, self._rows(returned)
        if isinstance(self._handler, Metered):
            self.usage = self._handler.usage

    def _chunk(self, yielded: object, ending: str) -> tuple[int, object]:
        try:
            index, chunk = yielded if isinstance(yielded, tuple | list) else ()
            if 0 <= operator.index(index) < self._count:
                return index, chunk
        except (TypeError, ValueError):
            pass
        raise self._bad_yield(ending)

    def _bad_yield(self, ending: str) -> TypeError:
        return TypeError(
            f"the handler is a generator, so it must yield (index, chunk) with an index below "
            f"{self._count}, and {ending}"
        )

    def _rows(self, outputs: object) -> Sequence[Any]:
        if (rows := codec.as_rows(outputs)) is None:
            raise TypeError(
                f"the handler returned {type(outputs).__name__}; it must return a list, a tuple, "
                "or an array, tensor or table with one row per input"
            )
        if len(rows) != self._count:
            raise ValueError(f"the handler returned {len(rows)} outputs for {self._count} inputs")
        return rows


class Invocation(CallResult):
    """A handler's work on one list of inputs, which can be advanced until it has the outputs."""

    def __init__(self, handler: Callable[[list[Any]], Any], inputs: list[Any]) -> None:
        super().__init__(handler, inputs)
        self._steps = _steps(handler, inputs)
        self._has_chunks = True
        # A user's subclass is called as a whole, since it may have a `__call__` of its own.
        if isinstance(handler, Stepping) and "steps" in vars(type(handler)):
            self._steps = handler.steps(inputs)
            self._has_chunks = False

    def advance(self) -> tuple[int, object] | None:
        """Take a step, and give its index and chunk if it has one. The handler may raise."""
        began = time.perf_counter()
        try:
            yielded = next(self._steps)
        except StopIteration as stop:
            self._keep(stop.value)
            return None
        finally:
            self.run_s += time.perf_counter() - began
        return self._chunk(yielded, "return the outputs") if self._has_chunks else None

    def close(self) -> None:
        """Let a generator that has not returned clean up. No task is left to hear of an error."""
        with suppress(Exception):
            self._steps.close()


def _steps(handler: Callable[[list[Any]], Any], inputs: list[Any]) -> Generator[Any, None, Any]:
    outputs = handler(inputs)
    if isinstance(outputs, Coroutine | AsyncGenerator):
        if isinstance(outputs, Coroutine):
            outputs.close()
        # Only a call tells this from a plain wrapper that runs an event loop of its own.
        raise TypeError(
            f"the handler returned {type(outputs).__name__}, but is not async def itself; "
            "a decorator or wrapper around an async handler must be async def too"
        )
    return (yield from outputs) if inspect.isgenerator(outputs) else outputs
