"""The calls of a list-to-list handler that one batch takes. A failing input fails alone.

When a call raises, its tasks are split in two and each half gets a call of its own. Each call has
fresh inputs, and its outputs are encoded or copied at once, so a handler may change or reuse both.
"""

import sys
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ....base.engine import Chunk, EngineTask, Prepared, Report
from ....base.host import devices
from ....base.records import ABORTED, EXPIRED, Failure
from ....scheduler.batch.memory import MemoryLimit
from .batch_part import BatchPart
from .hooks import Postprocessor, Returned, SendLater
from .invocation import CallResult
from .look_ahead import InputStage
from .outputs import OutputEncoder

_NONE = BatchPart([])
MAX_CHUNKS = 1_000_000


class ChunkLimit:
    """Counts each task's chunks and their bytes. A chunk that is not sent counts as one byte."""

    def __init__(self, max_output_bytes: int) -> None:
        self._max_bytes = max_output_bytes
        self._chunks: Counter[int] = Counter()
        self._bytes: Counter[int] = Counter()

    def count(self, key: int, size: int) -> Failure | None:
        """The task's failure, if this chunk takes it past a limit."""
        self._chunks[key] += 1
        self._bytes[key] += max(1, size)
        if self._bytes[key] > self._max_bytes:
            message = (
                f"the task's {self._chunks[key]} chunks count as {self._bytes[key]} bytes; "
                f"max_output_bytes is {self._max_bytes}: yield less, or raise it"
            )
        elif self._chunks[key] > MAX_CHUNKS:
            message = f"the task has more than {MAX_CHUNKS} chunks; yield fewer and larger ones"
        else:
            return None
        return Failure("error", "invalid_output", message, "ValueError")


@dataclass(frozen=True)
class Stages:
    """What an item passes through in an instance, in order. All its batches share them."""

    inputs: InputStage
    memory: MemoryLimit
    handler: Callable[[list[Any]], Any]
    postprocessor: Postprocessor | None
    outputs: OutputEncoder


class BatchCalls:
    """Chooses the tasks of each call, and reports what came of it. A subclass makes the calls."""

    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        self._parts: deque[BatchPart] = deque()
        self._ended: dict[int, Failure] = {}
        self._running = _NONE
        self._chunk_limit: ChunkLimit | None = None
        self._dropped: dict[int, Failure] = {}
        """Tasks in the call whose outputs are no longer wanted."""
        self._returned: Returned | None = None

    @property
    def busy(self) -> bool:
        return bool(self._parts or self._ended or self._running.tasks)

    def add(self, tasks: list[EngineTask]) -> None:
        part = tasks.work if isinstance(tasks, Prepared) else self._stages.inputs.begin(tasks)
        if part.deadline <= (now := time.monotonic()):
            self._ended |= {task.key: EXPIRED for task in tasks if task.deadline <= now}
            part = part.only([task for task in tasks if task.deadline > now])
        if part.tasks:
            self._parts.append(part)
        self._stages.memory.begin()

    def abort(self, key: int) -> None:
        if key in self._running.keys:
            self._dropped[key] = ABORTED
        for at, part in enumerate(self._parts):
            if key in part.keys:
                self._ended[key] = ABORTED
                self._parts[at] = part.only([task for task in part.tasks if task.key != key])
                self._parts = deque(part for part in self._parts if part.tasks)
                return

    def postprocess(self, send: SendLater) -> None:
        """Start on the outputs of the last step. Its own report must have been sent before."""
        returned, self._returned = self._returned, None
        if returned and self._stages.postprocessor:
            self._stages.postprocessor.start(returned).add_done_callback(send)

    def _new_report(self) -> Report:
        ended, self._ended = self._ended, {}
        return Report(failures=ended)

    def _begin_call(self, report: Report) -> list[Any]:
        """The inputs of the next call. With none, there is no call."""
        self._running, inputs = self._stages.inputs.take(self._next_part(), report.failures)
        report.restarts = self._running.streaming
        return inputs

    def _is_wanted(self) -> bool:
        return len(self._dropped) < len(self._running.tasks)

    def _emit(self, index: int, chunk: object, report: Report) -> bool:
        """Returns whether the call may go on. The limits on chunks bind a dropped task too."""
        task, outputs = self._running.tasks[index], self._stages.outputs
        encoded = outputs.encode(task, chunk, sys.maxsize) if task.stream else b""
        if isinstance(encoded, Failure):
            self._dropped.setdefault(task.key, encoded)
            encoded = b""
        self._chunk_limit = self._chunk_limit or ChunkLimit(outputs.max_bytes)
        if failure := self._chunk_limit.count(task.key, len(encoded)):
            self._dropped.setdefault(task.key, failure)
            # It may never get to the other tasks, so they start over without this one.
            self._run_next(self._survivors())
        elif encoded and task.key not in self._dropped:
            report.chunks.append(Chunk(task.key, encoded))
        return not failure

    def _isolate(self, error: Exception, report: Report) -> None:
        self._stages.outputs.raise_if_fatal(error)
        out_of_memory = devices.is_out_of_memory(error)
        # Dropped tasks were in the call too, so a lone survivor is not yet known to be the cause.
        if len(self._running.tasks) == 1:
            report.failures[self._running.keys[0]] = self._stages.outputs.failure(error)
            if out_of_memory:
                self._stages.memory.blame_one()
            return
        if out_of_memory:
            self._stages.memory.ran_out(self._running.size)
        tasks = self._survivors()
        half = (len(tasks) + 1) // 2
        self._run_next(tasks[half:])
        self._run_next(tasks[:half])

    def _end_call(self, call: CallResult, report: Report) -> None:
        part, stages = self._running, self._stages
        if call.outputs is not None:
            stages.memory.fitted()
            usage = dict(zip(part.keys, call.usage, strict=True)) if call.usage else {}
            if stages.postprocessor:
                self._returned = Returned.of(part, call, self._dropped, usage)
                report.usage = {key: usage.pop(key) for key in usage.keys() & self._dropped}
            else:
                report.usage = usage
                stages.outputs.encode_all(part, call.outputs, self._dropped, report)
        report.batch_size, report.run_s = part.size, call.run_s
        report.failures |= self._dropped
        self._running, self._dropped, self._chunk_limit = _NONE, {}, None

    def _run_apart(self, groups: list[list[EngineTask]]) -> None:
        """Replace the call that was about to begin with one for each group, in this order."""
        for tasks in reversed(groups):
            self._run_next(tasks)
        self._running = _NONE

    def _survivors(self) -> list[EngineTask]:
        return [task for task in self._running.tasks if task.key not in self._dropped]

    def _run_next(self, tasks: list[EngineTask]) -> None:
        if tasks:
            self._parts.appendleft(self._running.only(tasks))

    def _next_part(self) -> BatchPart:
        """The next tasks to run together: as many of the first part as memory allows."""
        part, limit = self._parts.popleft() if self._parts else _NONE, self._stages.memory.size
        if part.size <= limit:
            return part
        total = 0
        for count, task in enumerate(part.tasks):
            total += task.size
            if count and total > limit:
                self._parts.appendleft(part.only(part.tasks[count:]))
                return part.only(part.tasks[:count])
        return part
