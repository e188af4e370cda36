"""The engine for a list-to-list handler that is a plain function or a generator."""

from ....base import devices
from ....base.engine import EngineTask, Report
from .batch_calls import BatchCalls, Stages
from .batch_part import BatchPart
from .invocation import Invocation


class BatchEngine(BatchCalls):
    """Runs one batch at a time. A step ends when the handler returns, raises or yields."""

    slots = None

    def __init__(self, stages: Stages) -> None:
        super().__init__(stages)
        self._invocation: Invocation | None = None

    def prepare(self, tasks: list[EngineTask]) -> BatchPart:
        return self._stages.inputs.prepare(tasks)

    def step(self) -> Report:
        report = self._new_report()
        if self._invocation is None:
            if not (inputs := self._begin_call(report)):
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
