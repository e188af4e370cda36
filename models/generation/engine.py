"""The generation engine: tasks join and leave at every step, and each is reported exactly once.

A fault in one task's input, text or output fails that task alone.
"""

import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from typing import Protocol

from llguidance import LLMatcher

from ...base.engine import SAMPLED, EngineTask, Prepared, Report, Resumes
from ...base.records import ABORTED, EXPIRED, Failure
from ...base.values.payloads import encode_output, read_input
from .checkpoint import Checkpoint
from .completion import Completion
from .request import Request, RequestReader, invalid_input
from .structured.grammars import Grammars

_IDLE_WAIT_S = 0.02
"""The longest that a step with nothing to run waits for a grammar, and so delays a newcomer."""


class Runner(Protocol):
    """A way to run the model."""

    def add(self, completion: Completion) -> None: ...

    def remove(self, completion: Completion) -> None: ...

    def step(self) -> dict[Completion, int]:
        """Do a bounded piece of work, and return the tokens that it computed of each completion."""

    def record_time(self, seconds: float) -> None:
        """The last step has taken so long."""

    def gauges(self) -> dict[str, int]: ...


class GenerationEngine(Resumes):
    """Turns tasks into completions, advances them with a runner, and reports their chunks."""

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
        self._arrived: dict[int, tuple[EngineTask, Request | None]] = {}
        self._grammars = checkpoint.token_bytes and Grammars(checkpoint.token_bytes)
        self._compiling: dict[int, tuple[EngineTask, Request, Future[LLMatcher]]] = {}
        """Tasks that sit out the steps until their grammars are ready."""
        self._live: dict[int, Completion] = {}
        self._aborted: dict[int, dict[str, int]] = {}
        """With what each has used."""

    @property
    def busy(self) -> bool:
        return bool(self._arrived or self._compiling or self._live or self._aborted)

    def prepare(self, tasks: list[EngineTask]) -> dict[int, Request]:
        """Tokenise prompts while a step runs. One that is refused is left for `step` to report."""
        requests = {}
        for task in tasks:
            with suppress(ValueError):
                requests[task.key] = self._read(read_input(task))
        return requests

    def add(self, tasks: list[EngineTask]) -> None:
        requests = tasks.work if isinstance(tasks, Prepared) else {}
        self._arrived |= {task.key: (task, requests.get(task.key)) for task in tasks}

    def abort(self, key: int) -> None:
        if completion := self._live.pop(key, None):
            self._aborted[key] = completion.usage if completion.output else {}
            self.runner.remove(completion)
        elif self._arrived.pop(key, None) or self._compiling.pop(key, None):
            self._aborted[key] = {}

    def step(self) -> Report:
        report = Report(failures=dict.fromkeys(self._aborted, ABORTED), usage=self._aborted)
        arrived, self._arrived, self._aborted = self._arrived, {}, {}
        for task, request in arrived.values():
            with _charged_to(task, report):
                self._admit(task, request, report)
        self._admit_compiled(report)
        self._expire(report)
        if self._live:
            self._run(report)
        report.gauges, report.run_s = self.runner.gauges(), sum(report.costs.values())
        return report

    def _run(self, report: Report) -> None:
        """Take a step. Its completions split its time by the tokens that it computed of each."""
        began = time.perf_counter()
        ran = self.runner.step()
        for completion in ran:
            self._report(completion, report)
            if completion.ended:
                self.runner.remove(self._live.pop(completion.task.key))
        seconds, total = time.perf_counter() - began, sum(ran.values())
        self.runner.record_time(seconds)
        for completion, tokens in ran.items():
            _charge(completion.task, seconds * tokens / total, report)
        report.batch_size = len(ran)

    def _admit(self, task: EngineTask, request: Request | None, report: Report) -> None:
        value = None if request else read_input(task)
        if isinstance(value, Failure):
            report.failures[task.key] = value
            return
        try:
            request = request or self._read(value)
        except Exception as error:
            report.failures[task.key] = _refusal(error)
            return
        if request.grammar and self._grammars:
            self._compiling[task.key] = task, request, self._grammars.compile(request.grammar)
        else:
            self._start(task, request, None, report)

    def _admit_compiled(self, report: Report) -> None:
        if self._compiling and not self._live:
            wait({one for *_, one in self._compiling.values()}, _IDLE_WAIT_S, FIRST_COMPLETED)
        for key, (task, request, grammar) in list(self._compiling.items()):
            if grammar.done():
                del self._compiling[key]
                # Raised again for each task, a kept error would gather all their frames.
                if error := grammar.exception():
                    report.failures[key] = _refusal(error)
                else:
                    with _charged_to(task, report):
                        self._start(task, request, grammar.result(), report)

    def _start(
        self, task: EngineTask, request: Request, grammar: LLMatcher | None, report: Report
    ) -> None:
        try:
            completion = self._begin(task, request, grammar, report)
        except Exception as error:
            report.failures[task.key] = _refusal(error)
            return
        if completion.ended:  # An earlier attempt published its last chunk.
            self._report(completion, report)
        else:
            self.runner.add(completion)
            self._live[task.key] = completion

    def _begin(
        self, task: EngineTask, request: Request, grammar: LLMatcher | None, report: Report
    ) -> Completion:
        parts = task, request, self._checkpoint, self.model_version, grammar
        if task.resume:
            completion = Completion(*parts)
            if completion.resume():
                return completion
            report.restarts.append(task.key)
        return Completion(*parts)

    def _expire(self, report: Report) -> None:
        now = time.monotonic()
        for key, completion in list(self._live.items()):
            if not completion.started and completion.task.deadline <= now:
                self.runner.remove(self._live.pop(key))
                report.failures[key] = EXPIRED

    def _report(self, completion: Completion, report: Report) -> None:
        task = completion.task
        if completion.failure is None:
            try:
                self._publish(completion, report)
            except Exception as error:
                completion.failure = Failure.of(error, "invalid_output")
        if completion.failure is not None:
            report.failures[task.key] = completion.failure
        if completion.ended:
            sampled = {SAMPLED: 1} if completion.request.is_sampled else {}
            report.usage[task.key] = completion.usage | sampled

    def _publish(self, completion: Completion, report: Report) -> None:
        task, maximum = completion.task, self._max_output_bytes
        # A text that is already too long fails here, before more of it is made or streamed.
        if completion.ended or completion.characters > maximum:
            report.outputs[task.key] = encode_output(task, completion.result(), maximum)
        if task.stream and (chunk := completion.take_chunk()):
            report.chunks.append(chunk)


def _charge(task: EngineTask, seconds: float, report: Report) -> None:
    report.costs[task.key] = report.costs.get(task.key, 0) + seconds


@contextmanager
def _charged_to(task: EngineTask, report: Report) -> Iterator[None]:
    began = time.perf_counter()
    yield
    _charge(task, time.perf_counter() - began, report)


def _refusal(error: BaseException) -> Failure:
    return invalid_input(error) if isinstance(error, ValueError) else Failure.of(error)
