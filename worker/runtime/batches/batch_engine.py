"""The engine for a list-to-list handler that is a plain function or a generator."""

from typing import Any

from ....base.engine import EngineTask, Pausing, Report
from ....base.host import devices
from .batch_calls import BatchCalls, Stages
from .batch_part import BatchPart
from .invocation import Invocation


class BatchEngine(BatchCalls):
    """Runs one batch at a time. A step ends when the handler returns, raises or yields."""

    slots = None

    def __init__(self, stages: Stages) -> None:
        super().__init__(stages)
        self._invocation: Invocation | None = None

    @property
    def may_pause(self) -> bool:
        """Whether another engine may call the handler before this one's call goes on."""
        return self._invocation is not None and isinstance(self._stages.handler, Pausing)

    def another(self) -> "BatchEngine":
        """An idle engine for the same handler."""
        return BatchEngine(self._stages)

    def prepare(self, tasks: list[EngineTask]) -> BatchPart:
        return self._stages.inputs.prepare(tasks)

    def step(self) -> Report:
        report = self._new_report()
        if self._invocation is None:
            if not (inputs := self._begin_call(report)) or self._split_by_length(inputs):
                return report
            self._invocation = Invocation(self._stages.handler, inputs)

        invocation, raised = self._invocation, False
        try:
            if self._is_wanted():
                yielded = invocation.advance()
                if invocation.outputs is None and (not yielded or self._emit(*yielded, report)):
                    return report
        except Exception as error:
            raised = True
            self._isolate(error, report)
        if invocation.outputs is None:
            invocation.close()
        self._invocation = None
        self._end_call(invocation, report)
        if raised:
            # Only now is the traceback gone, and with it the tensors that its frames held.
            devices.free_cached_memory()
        return report

    def _split_by_length(self, inputs: list[Any]) -> bool:
        """Keep short inputs from waiting for long ones. Returns whether the call was split."""
        handler = self._stages.handler
        if len(inputs) == 1 or not isinstance(handler, Pausing):
            return False
        groups: dict[int, list[EngineTask]] = {}
        for task, value in zip(self._running.tasks, inputs, strict=True):
            groups.setdefault(handler.length_class(value), []).append(task)
        if len(groups) > 1:
            self._run_apart([groups[length] for length in sorted(groups)])
        return len(groups) > 1
