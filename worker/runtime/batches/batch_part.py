"""Tasks that go into one call, and what the engine needs to know of them together.

The device idles between two calls, so the loops over a whole batch run in C, and for a staged
batch they run ahead.
"""

from concurrent.futures import Future
from operator import attrgetter
from typing import Any

from ....base.engine import EngineTask
from ....base.values import codec

_KEY, _INPUT, _CODEC, _SIZE, _DEADLINE, _STREAMS = map(
    attrgetter, ("key", "input", "codec", "size", "deadline", "stream")
)


class BatchPart:
    """A batch, or the part of one that is to go through the handler together."""

    def __init__(self, tasks: list[EngineTask]) -> None:
        self.tasks = tasks
        self.keys: list[int] = list(map(_KEY, tasks))
        self.size: int = sum(map(_SIZE, tasks))
        self.deadline: float = min(map(_DEADLINE, tasks), default=0.0)
        self.streaming: list[int] = list(map(_KEY, filter(_STREAMS, tasks)))
        codecs = set(map(_CODEC, tasks))
        self.codec: str | None = codecs.pop() if len(codecs) == 1 else None
        """The one that all its tasks have, if any."""
        self.preprocessed: dict[int, Future[list[Any]]] = {}
        """By key: what `preprocess` made of the input, and any unused copies of that."""
        self.tokenised: Future[Any] | None = None
        """What a handler that is `Preparing` made of the inputs ahead."""
        self._inputs: list[Any] | None = None

    def only(self, tasks: list[EngineTask]) -> "BatchPart":
        """Some of these tasks, which keep what was done for each of them."""
        part = BatchPart(tasks)
        if self.preprocessed:
            part.preprocessed = {key: self.preprocessed[key] for key in part.keys}
        return part

    def decode_ahead(self) -> None:
        self._inputs = self.take_inputs()

    def take_inputs(self) -> list[Any] | None:
        """Values that no one else has had, or None if they must be decoded one by one."""
        inputs, self._inputs = self._inputs, None
        if inputs is None and self.codec:
            return codec.decode_all(list(map(_INPUT, self.tasks)), self.codec)
        return inputs
