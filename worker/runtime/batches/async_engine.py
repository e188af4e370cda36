"""The engine for an `async def` handler: several batches at once, on one event loop."""

import asyncio
from typing import NamedTuple

from ....base.engine import EngineTask, Report, current_task, usage_so_far, wants_chunks
from ....base.host import devices
from .async_invocation import AsyncInvocation
from .batch_calls import BatchCalls, Stages
from .batch_part import BatchPart
from .call_timeouts import CallTimeouts


class AsyncEngine(NamedTuple):
    """What the batches of an async handler share. Each is run by an `AsyncBatch` of its own."""

    stages: Stages
    concurrency: int
    timeouts: CallTimeouts
    runner: asyncio.Runner
    """It has the event loop on which the handler was built."""

    def prepare(self, tasks: list[EngineTask]) -> BatchPart:
        return self.stages.inputs.prepare(tasks)


class AsyncBatch(BatchCalls):
    """One batch. One asyncio task must take all its steps, as a generator's timeouts expect."""

    def __init__(self, engine: AsyncEngine) -> None:
        super().__init__(engine.stages)
        self._timeouts = engine.timeouts
        self._invocation: AsyncInvocation | None = None
        self._follows_split = False
        """Whether the last call has hung with several tasks, which now run one by one."""

    def abort(self, key: int) -> None:
        super().abort(key)
        if self._invocation and not self._is_wanted():
            self._invocation.cancel()

    async def step(self) -> Report:
        if self._invocation is None and self._parts:
            for item in self._parts[0].preprocessed.values():
                if not item.done():
                    await asyncio.wrap_future(item)
        report = self._new_report()
        if self._invocation is None:
            if not (inputs := self._begin_call(report)):
                return report
            wants_chunks.set(bool(self._running.streaming))
            current_task.set(self._running.tasks[0])
            usage_so_far.set(dict)
            self._invocation = AsyncInvocation(self._stages.handler, inputs)

        invocation, raised = self._invocation, False
        is_alone = len(self._running.tasks) == 1
        timer = self._timeouts.start(invocation.time_out, is_alone, self._follows_split)
        try:
            yielded = self._is_wanted() and await invocation.advance()
            if yielded and not invocation.has_hung and self._emit(*yielded, report):
                return report
        except Exception as error:
            raised = True
            if not invocation.has_hung:
                self._isolate(error, report)
        finally:
            timer.cancel()
        if invocation.outputs is not None:
            self._timeouts.returned()
        elif invocation.has_hung:
            self._isolate_hang(report)
        elif not self._is_wanted() and (usage := usage_so_far.get()()):
            report.usage[self._running.keys[0]] = usage
        self._invocation, self._follows_split = None, invocation.has_hung and not is_alone
        self._end_call(invocation, report)
        await invocation.close()
        if raised:
            devices.free_cached_memory()
        return report

    def _isolate_hang(self, report: Report) -> None:
        """Each task runs again by itself, since every halving would take the whole timeout."""
        if len(self._running.tasks) == 1:
            report.failures[self._running.keys[0]] = self._timeouts.failure
        else:
            for task in reversed(self._survivors()):
                self._run_next([task])
