"""The generation engine: jobs join and leave at every step, and each is reported exactly once.

A fault in one job's input, text or output fails that job alone.
"""

import time
from contextlib import suppress
from typing import Protocol

from ...base.engine import Job, Prepared, Report
from ...base.jobs import encode_output, read_input
from ...base.records import ABORTED, EXPIRED, Failure
from .checkpoint import Checkpoint
from .completion import Completion
from .request import Request, RequestReader


class Runner(Protocol):
    """A way to run the model."""

    def add(self, completion: Completion) -> None: ...

    def remove(self, completion: Completion) -> None: ...

    def step(self) -> list[Completion]:
        """Do a bounded piece of work, and return the completions that took part."""

    def gauges(self) -> dict[str, int]: ...


class GenerationEngine:
    def __init__(
        self,
        checkpoint: Checkpoint,
        runner: Runner,
        read: RequestReader,
        slots: int,
        max_output_bytes: int,
    ) -> None:
        self.slots = slots
        self.runner = runner
        self._checkpoint = checkpoint
        self._read = read
        self._max_output_bytes = max_output_bytes
        self._arrived: dict[int, tuple[Job, Request | None]] = {}
        self._live: dict[int, Completion] = {}
        self._aborted: list[int] = []

    @property
    def busy(self) -> bool:
        return bool(self._arrived or self._live or self._aborted)

    def prepare(self, jobs: list[Job]) -> dict[int, Request]:
        """Tokenise prompts while a step runs. One that is refused is left for `step` to report."""
        requests = {}
        for job in jobs:
            with suppress(ValueError):
                requests[job.key] = self._read(read_input(job))
        return requests

    def add(self, jobs: list[Job]) -> None:
        requests = jobs.work if isinstance(jobs, Prepared) else {}
        self._arrived |= {job.key: (job, requests.get(job.key)) for job in jobs}

    def abort(self, key: int) -> None:
        if key in self._live:
            self.runner.remove(self._live.pop(key))
        elif self._arrived.pop(key, None) is None:
            return
        self._aborted.append(key)

    def step(self) -> Report:
        began = time.perf_counter()
        report = Report(failures=dict.fromkeys(self._aborted, ABORTED))
        arrived, self._arrived, self._aborted = self._arrived, {}, []
        for job, request in arrived.values():
            self._admit(job, request, report)
        self._expire(report)
        ran = self.runner.step() if self._live else []
        for completion in ran:
            self._report(completion, report)
            if completion.ended:
                self.runner.remove(self._live.pop(completion.job.key))
        report.batch_size, report.gauges = len(ran), self.runner.gauges()
        report.run_s = time.perf_counter() - began
        return report

    def _admit(self, job: Job, request: Request | None, report: Report) -> None:
        value = None if request else read_input(job)
        if isinstance(value, Failure):
            report.failures[job.key] = value
            return
        try:
            completion = self._begin(job, request or self._read(value), report)
        except ValueError as error:
            report.failures[job.key] = Failure("error", "invalid_input", str(error), "ValueError")
        except Exception as error:
            report.failures[job.key] = Failure.of(error)
        else:
            if completion.ended:  # An earlier attempt published its last chunk.
                self._report(completion, report)
            else:
                self.runner.add(completion)
                self._live[job.key] = completion

    def _begin(self, job: Job, request: Request, report: Report) -> Completion:
        parts = (job, request, self._checkpoint.tokenizer, self._checkpoint.ends)
        if job.resume:
            completion = Completion(*parts)
            if completion.resume(self._checkpoint.vocabulary):
                return completion
            report.restarts.append(job.key)
        return Completion(*parts)

    def _expire(self, report: Report) -> None:
        now = time.monotonic()
        for key, completion in list(self._live.items()):
            if not completion.started and completion.job.deadline <= now:
                self.runner.remove(self._live.pop(key))
                report.failures[key] = EXPIRED

    def _report(self, completion: Completion, report: Report) -> None:
        job = completion.job
        if completion.failure is None:
            try:
                self._publish(completion, report)
            except Exception as error:
                completion.failure = Failure.of(error, "invalid_output")
        if completion.failure is not None:
            report.failures[job.key] = completion.failure
        if completion.ended:
            report.usage[job.key] = completion.usage

    def _publish(self, completion: Completion, report: Report) -> None:
        job, text = completion.job, completion.text
        # A text that is already too long fails here, before more of it is made or streamed.
        if completion.ended or len(text) > self._max_output_bytes:
            output = {"text": text, "finish_reason": completion.finish_reason, **completion.usage}
            report.outputs[job.key] = encode_output(job, output, self._max_output_bytes)
        if job.stream and (chunk := completion.take_chunk()):
            report.chunks.append(chunk)
