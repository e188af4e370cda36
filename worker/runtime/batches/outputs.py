"""What a handler returned or raised, as each task's encoded output or its failure."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from ....base.engine import EngineTask, Failing, Report
from ....base.errors import Retry
from ....base.host import devices
from ....base.records import Failure
from ....base.values import codec
from ....base.values.payloads import encode_output
from ..values.raised import with_exception
from .batch_part import BatchPart


class OutputEncoder(NamedTuple):
    """Turns a handler's outputs into bytes and its errors into failures, on any thread."""

    device: str
    max_bytes: int
    fatal: tuple[type[Exception], ...] = ()
    """Errors that end the run and not just a task, as those of a broken device do."""

    def encode_all(
        self, part: BatchPart, outputs: Sequence[Any], dropped: Container[int], report: Report
    ) -> None:
        kinds = set(map(type, outputs))
        failed = dropped or any(issubclass(kind, BaseException) for kind in kinds)
        if part.codec and not failed:
            all_encoded = codec.encode_all(outputs, part.codec)
            if all_encoded and max(map(len, all_encoded)) <= self.max_bytes:
                report.outputs = dict(zip(part.keys, all_encoded, strict=True))
                return
        for task, output in zip(part.tasks, outputs, strict=True):
            if task.key not in dropped:
                report.add(task.key, self.encode(task, output))

    def encode(self, task: EngineTask, output: object, max_bytes: int = 0) -> bytes | Failure:
        if isinstance(output, BaseException):
            return self.failure(output)
        try:
            return encode_output(task, output, max_bytes or self.max_bytes)
        except Exception as error:
            self.raise_if_fatal(error)
            return Failure.of(error, "invalid_output")

    def failure(self, error: BaseException) -> Failure:
        if isinstance(error, Failing):
            return error.failure
        self.raise_if_fatal(error)
        failure = with_exception(devices.failure_of(error, self.device), error)
        if isinstance(error, Retry):
            delay_s = None if error.delay is None else float(error.delay)
            return replace(failure, code="retries_exhausted", retry=True, delay_s=delay_s)
        return failure

    def raise_if_fatal(self, error: BaseException) -> None:
        if isinstance(error, self.fatal):
            raise error
        devices.raise_if_poisoned(error, self.device)
