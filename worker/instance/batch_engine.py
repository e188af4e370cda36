"""The engine for a list-to-list handler. A failing input fails alone.

When a call raises, its tasks are split in two and each half gets a call of its own. Inputs are
decoded afresh for each call, and outputs encoded at once, so a handler may change or reuse both.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from ...base import codec, devices
from ...base.engine import Chunk, Job, Metered, Report
from ...base.errors import Retry
from ...base.jobs import encode_output, read_input
from ...base.records import ABORTED, EXPIRED, Failure
from ...scheduler.memory import MemoryLimit
from .call import Call
from .inputs import Converter

# The device idles between two calls, so the loops over a whole batch run in C.
_KEY, _INPUT, _CODEC, _SIZE, _DEADLINE, _STREAMS = map(
    attrgetter, ("key", "input", "codec", "size", "deadline", "stream")
)


class BatchEngine:
    slots = None

    def __init__(
        self,
        handler: Callable[[list[Any]], Any],
        convert: Converter | None,
        device: str,
        max_batch_size: int,
        max_output_bytes: int,
    ) -> None:
        self._handler = handler
        self._convert = convert
        self._device = device
        self._max_output_bytes = max_output_bytes
        self._memory = MemoryLimit(max_batch_size)
        self._groups: deque[list[Job]] = deque()
        self._ended: dict[int, Failure] = {}
        self._call: Call | None = None
        self._jobs: list[Job] = []
        """Those in the call."""
        self._doomed: dict[int, Failure] = {}
        """Jobs in the call whose outputs are no longer wanted."""

    @property
    def busy(self) -> bool:
        return bool(self._groups or self._ended or self._call)

    def add(self, jobs: list[Job]) -> None:
        now = time.monotonic()
        if min(map(_DEADLINE, jobs)) <= now:
            self._ended |= {job.key: EXPIRED for job in jobs if job.deadline <= now}
            jobs = [job for job in jobs if job.deadline > now]
        if jobs:
            self._groups.append(jobs)
        self._memory.begin()

    def abort(self, key: int) -> None:
        if any(job.key == key for job in self._jobs):
            self._doomed[key] = ABORTED
        for group in self._groups:
            for job in group:
                if job.key == key:
                    group.remove(job)
                    self._groups = deque(filter(None, self._groups))
                    self._ended[key] = ABORTED
                    return

    def step(self) -> Report:
        report = Report(failures=self._ended)
        self._ended = {}
        if self._call is None:
            self._jobs, inputs = self._decode(self._next_group(), report)
            if not self._jobs:
                return report
            self._call = Call(self._handler, inputs)
            report.restarts = list(map(_KEY, filter(_STREAMS, self._jobs)))

        call, raised = self._call, False
        report.batch_size = sum(map(_SIZE, self._jobs))
        try:
            if len(self._doomed) < len(self._jobs) and (yielded := call.advance()):
                self._emit(self._jobs[yielded[0]], yielded[1], report)
                return report
        except Exception as error:
            raised = True
            self._isolate(error, report)
        if call.outputs is not None:
            self._memory.fitted()
            if isinstance(self._handler, Metered):
                keys = [job.key for job in self._jobs]
                report.usage = dict(zip(keys, self._handler.usage, strict=True))
            self._encode(self._survivors(self._jobs), self._survivors(call.outputs), report)
        report.run_s = call.run_s
        report.failures |= self._doomed
        self._call, self._jobs, self._doomed = None, [], {}
        if raised:
            # Only now is the traceback gone, and with it the tensors that its frames held.
            devices.free_cached_memory()
        return report

    def _survivors(self, items: Sequence[Any]) -> Sequence[Any]:
        """Those of the items, one for each job of the call, whose jobs are not doomed."""
        if not self._doomed:
            return items
        pairs = zip(self._jobs, items, strict=True)
        return [item for job, item in pairs if job.key not in self._doomed]

    def _emit(self, job: Job, chunk: object, report: Report) -> None:
        if job.stream and job.key not in self._doomed:
            encoded = self._encode_one(job, chunk)
            if isinstance(encoded, bytes):
                report.chunks.append(Chunk(job.key, encoded))
            else:
                self._doomed[job.key] = encoded

    def _next_group(self) -> list[Job]:
        """The next jobs to run together: as many of the first group as memory allows."""
        group = self._groups.popleft() if self._groups else []
        if sum(map(_SIZE, group)) <= self._memory.size:
            return group
        total = 0
        for count, job in enumerate(group):
            total += job.size
            if count and total > self._memory.size:
                self._groups.appendleft(group[count:])
                return group[:count]
        return group

    def _decode(self, group: list[Job], report: Report) -> tuple[list[Job], list[Any]]:
        shared = _shared_codec(group)
        if shared and not self._convert:
            values = codec.decode_all(list(map(_INPUT, group)), shared)
            if values is not None:
                return group, values
        jobs, inputs = [], []
        for job in group:
            value = read_input(job)
            if isinstance(value, Failure):
                report.failures[job.key] = value
                continue
            try:
                inputs.append(self._convert(value) if self._convert else value)
            except Exception as error:
                report.failures[job.key] = Failure.of(error, "invalid_input")
                continue
            jobs.append(job)
        return jobs, inputs

    def _encode(self, jobs: Sequence[Job], outputs: Sequence[Any], report: Report) -> None:
        shared = _shared_codec(jobs)
        kinds = set(map(type, outputs))
        if shared and not any(issubclass(kind, BaseException) for kind in kinds):
            all_encoded = codec.encode_all(outputs, shared)
            if all_encoded and max(map(len, all_encoded)) <= self._max_output_bytes:
                report.outputs = dict(zip(map(_KEY, jobs), all_encoded, strict=True))
                return
        for job, output in zip(jobs, outputs, strict=True):
            encoded = self._encode_one(job, output)
            if isinstance(encoded, bytes):
                report.outputs[job.key] = encoded
            else:
                report.failures[job.key] = encoded

    def _encode_one(self, job: Job, output: object) -> bytes | Failure:
        if isinstance(output, BaseException):
            return self._failure(output)
        try:
            return encode_output(job, output, self._max_output_bytes)
        except Exception as error:
            devices.raise_if_poisoned(error, self._device)
            return Failure.of(error, "invalid_output")

    def _isolate(self, error: Exception, report: Report) -> None:
        devices.raise_if_poisoned(error, self._device)
        out_of_memory = devices.is_out_of_memory(error)
        # Doomed jobs were in the call too, so a lone survivor is not yet known to be the cause.
        if len(self._jobs) == 1:
            report.failures[self._jobs[0].key] = self._failure(error)
            if out_of_memory:
                self._memory.blame_one()
            return
        if out_of_memory:
            self._memory.ran_out(report.batch_size)
        jobs = list(self._survivors(self._jobs))
        half = (len(jobs) + 1) // 2
        self._groups.extendleft(filter(None, (jobs[half:], jobs[:half])))

    def _failure(self, error: BaseException) -> Failure:
        failure = devices.failure_of(error, self._device)
        if isinstance(error, Retry):
            delay_s = None if error.delay is None else float(error.delay)
            return replace(failure, code="retries_exhausted", retry=True, delay_s=delay_s)
        return failure


def _shared_codec(jobs: Sequence[Job]) -> str | None:
    """The device idles while we convert, so a batch of one codec is converted in one go."""
    codecs = set(map(_CODEC, jobs))
    return codecs.pop() if len(codecs) == 1 else None
