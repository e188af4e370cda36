"""The stage before the handler: decoding, validating, and `preprocess` or tokenising.

For a staged batch it starts on the thread that receives the batch, while another one runs. That
changes no outcome: the batch is not claimed, the work travels with its tasks and is dropped with
them, and whatever goes wrong is reported only if the batch starts.
"""

from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any

from ....base.engine import EngineTask, LooksAhead, Prepared, Preparing
from ....base.records import Failure
from ....base.values.converters import Converter
from ....base.values.payloads import read_input
from ..values.copies import copy_of
from .batch_part import BatchPart
from .hooks import Preprocessor

# A huge input can take minutes, or all memory, and the batch that is running would be blamed.
_MAX_BYTES = 2**20


def look_ahead(
    engine: LooksAhead, tasks: list[EngineTask], any_size: bool = False
) -> list[EngineTask]:
    """`any_size` suits a queue whose staged batches share the blame for a crash."""
    if not any_size and sum(len(task.input) for task in tasks) > _MAX_BYTES:
        return tasks
    try:
        return Prepared(tasks, engine.prepare(tasks))
    except BaseException:  # A panic in a tokeniser is not an Exception.
        return tasks


class InputStage:
    """Turns tasks into the inputs of a call, and does ahead as much of that as is safe."""

    def __init__(
        self,
        convert: Converter | None,
        preprocessor: Preprocessor | None = None,
        preparing: Preparing | None = None,
    ) -> None:
        self._convert = convert
        self._preprocessor = preprocessor
        self._preparing = preparing

    def begin(self, tasks: list[EngineTask]) -> BatchPart:
        """Start what happens once for each task, however its batch is split."""
        part = BatchPart(tasks)
        if hook := self._preprocessor:
            part.preprocessed = {
                task.key: hook.pool.submit(partial(self._preprocess, hook, task)) for task in tasks
            }
        return part

    def prepare(self, tasks: list[EngineTask]) -> BatchPart:
        """As `begin`, on the thread that receives a batch."""
        part = self.begin(tasks)
        if self._preparing and self._preprocessor:
            tokenise = partial(_tokenise, self._preparing, part.preprocessed.values())
            part.tokenised = self._preprocessor.pool.submit(tokenise)
        elif self._preparing:  # It is built in, so its input check suits any thread.
            values = list(map(self._read, tasks))
            if not any(isinstance(value, Failure) for value in values):
                part.tokenised = Future()
                part.tokenised.set_result(self._preparing.prepare(values))
        elif not (self._convert or self._preprocessor):
            part.decode_ahead()  # A user's validators may expect the handler's own thread.
        return part

    def take(self, part: BatchPart, failures: dict[int, Failure]) -> tuple[BatchPart, list[Any]]:
        """The tasks that are fit to run, and inputs for them that no other call has had."""
        if self._preparing:
            tokenised, part.tokenised = part.tokenised, None
            is_there = tokenised and not tokenised.exception()
            self._preparing.prepared = tokenised.result() if tokenised and is_there else None
        if self._preprocessor:
            values = [_unused_copy(part.preprocessed[key].result()) for key in part.keys]
        elif not self._convert and (decoded := part.take_inputs()) is not None:
            return part, decoded
        else:
            values = list(map(self._read, part.tasks))
        pairs = zip(part.keys, values, strict=True)
        if failed := {key: value for key, value in pairs if isinstance(value, Failure)}:
            failures |= failed
            part = part.only([task for task in part.tasks if task.key not in failed])
            values = [value for value in values if not isinstance(value, Failure)]
        return part, values

    def _read(self, task: EngineTask) -> Any:
        """The decoded and validated input, or the task's Failure."""
        value = read_input(task)
        if isinstance(value, Failure) or not self._convert:
            return value
        try:
            return self._convert(value)
        except Exception as error:
            return Failure.of(error, "invalid_input")

    def _preprocess(self, hook: Preprocessor, task: EngineTask) -> list[Any]:
        value = self._read(task)
        return [value] if isinstance(value, Failure) else hook.run(value)


def _unused_copy(copies: list[Any]) -> Any:
    return copies.pop() if len(copies) > 1 else copy_of(copies[0])


def _tokenise(handler: Preparing, items: Iterable[Future[list[Any]]]) -> Any:
    values = [item.result()[0] for item in items]
    return handler.prepare([value for value in values if not isinstance(value, Failure)])
