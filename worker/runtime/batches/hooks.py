"""A queue's `preprocess` and `postprocess`, run for each item. An error fails that task alone."""

import threading
from collections.abc import Callable, Container
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, Self

from ....base.engine import EngineTask, Report
from ....base.records import Failure
from ....base.values.converters import Converter
from ..values.copies import copy_of, is_tensor
from ..values.raised import with_exception
from .batch_part import BatchPart
from .hook_pool import HookPool
from .invocation import CallResult
from .outputs import OutputEncoder

Hook = Callable[[Any], Any]
SendLater = Callable[[Future[Report]], None]
"""Is given a report, or a fatal error, on the thread that has made it."""


class Preprocessor(NamedTuple):
    """The `preprocess` hook, with where it runs and what judges its errors."""

    hook: Hook
    pool: HookPool
    outputs: OutputEncoder
    check: Converter | None
    """A built-in handler's own check, which what the hook returns must pass too."""

    def run(self, value: Any) -> list[Any]:
        """What the handler is to get, and a copy for its first call; or the task's Failure."""
        try:
            value = self.hook(value)
            if isinstance(value, BaseException):
                return [self.outputs.failure(value)]
            try:
                value = self.check(value) if self.check else value
            except Exception as error:
                return [with_exception(Failure.of(error, "invalid_input"), error)]
            return [value, copy_of(value)]
        except Exception as error:
            return [self.outputs.failure(error)]


class Returned(NamedTuple):
    """A call's outputs, copied so that the handler may reuse its buffers in the next call."""

    outputs: list[tuple[EngineTask, Any]]
    report: Report

    @classmethod
    def of(
        cls,
        part: BatchPart,
        call: CallResult,
        dropped: Container[int],
        usage: dict[int, dict[str, int]],
    ) -> Self | None:
        rows = call.returned if is_tensor(call.returned) else call.outputs
        pairs = zip(part.tasks, copy_of(rows, "cpu"), strict=True)
        wanted = [(task, output) for task, output in pairs if task.key not in dropped]
        return cls(wanted, Report(batch_size=part.size, usage=usage)) if wanted else None


class Postprocessor:
    """Runs the `postprocess` hook on a call's outputs and encodes them, ahead of any preprocess."""

    def __init__(self, hook: Hook, pool: HookPool, outputs: OutputEncoder) -> None:
        self._hook = hook
        self._pool = pool
        self._outputs = outputs
        self._unfinished: set[Future[bytes | Failure]] = set()
        """The pool skips what nobody holds."""

    def start(self, returned: Returned) -> Future[Report]:
        """The future is done when the last output is."""
        done: Future[Report] = Future()
        items = {
            task.key: self._pool.submit(partial(self._run, task, output), urgent=True)
            for task, output in returned.outputs
        }
        report, left, counting = returned.report, set(items.values()), threading.Lock()

        def count(item: Future[bytes | Failure]) -> None:
            self._unfinished.remove(item)
            with counting:
                left.remove(item)
                if left:
                    return
            try:
                while items:
                    key, item = items.popitem()
                    report.add(key, item.result())
            except BaseException as error:
                done.set_exception(error)
            else:
                done.set_result(report)

        self._unfinished.update(left)
        for item in list(left):
            item.add_done_callback(count)
        return done

    def _run(self, task: EngineTask, output: Any) -> bytes | Failure:
        try:
            output = output if isinstance(output, BaseException) else self._hook(output)
        except Exception as error:
            return self._outputs.failure(error)
        return self._outputs.encode(task, output)
