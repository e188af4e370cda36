"""What `embed` and `rerank` do alike: a call's pieces are tokenised ahead, and run in steps."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
import structlog
from numpy.typing import NDArray

from ...base.engine import Failing, Metered, Preparing, Stepping
from .runner import Piece, Runner, Tokenised

log = structlog.get_logger()


@dataclass
class Batch:
    """A call's inputs, and the failures among them by their places."""

    inputs: list[Any]
    refused: dict[int, Failing] = field(default_factory=dict)


Kind = TypeVar("Kind", bound=Batch)


class Encoding(Metered, Preparing, Stepping, Generic[Kind]):
    """A handler whose `runner` gives a row for each piece of an input."""

    def __init__(self, runner: Runner, event: str, model: str, device: str) -> None:
        """`event` is the name under which the log says how the model will run."""
        self._runner = runner
        self.path: str = runner.chosen["path"]
        log.info(event, model=model, device=device, **runner.chosen)

    @abstractmethod
    def prepare(self, inputs: list[Any]) -> tuple[Kind, Iterator[Tokenised]]: ...

    def _encode(
        self, inputs: list[Any], keep: Callable[[Piece, NDArray[np.float32]], None]
    ) -> Generator[None, None, Kind]:
        """Run a slice in each step, and give `keep` each piece with its row.

        It counts each input's tokens, and refuses an input that has a row with NaN or infinity.
        """
        ahead: tuple[Kind, Iterator[Tokenised]] | None = self.prepared
        self.prepared = None
        batch, slices = ahead if ahead and ahead[0].inputs == inputs else self.prepare(inputs)
        self.usage = [{"prompt_tokens": 0} for _ in inputs]
        for step, tokenised in enumerate(slices):
            if step:
                yield
            rows = self._runner.run(tokenised)
            for piece, row, length in zip(tokenised.pieces, rows, tokenised.lengths, strict=True):
                keep(piece, row)
                self.usage[piece.place]["prompt_tokens"] += length
            for index in np.flatnonzero(~np.isfinite(rows).all(axis=1)):
                batch.refused[tokenised.pieces[index].place] = self._runner.overflow()
        return batch
