"""Runs the model over the paged pool. A step is: schedule, run, record.

Only what has been computed is recorded, so a pass that raises leaves the cache as it was.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ....base.host.devices import failure_of
from ....base.records import Failure
from ....scheduler import MemoryLimit
from ....scheduler.generation import (
    BlockCache,
    Piece,
    Sequence,
    StepPolicy,
    StepScheduler,
    scope_of,
)
from ...cuda.transfer import take_rows
from ..checkpoint import Checkpoint
from ..completion import Completion
from ..sampling.penalties import penalise
from ..sampling.picking import OVERFLOW, Picks


class PagedRunner:
    """Advances completions a step at a time, keeping their keys and values in the cache."""

    _sequence_type = Sequence

    def __init__(
        self,
        checkpoint: Checkpoint,
        forward: Callable[[list[Piece]], Tensor],
        cache: BlockCache,
        policy: StepPolicy,
    ) -> None:
        self.cache = cache
        self._checkpoint = checkpoint
        self._device = checkpoint.model.device
        self._forward = forward
        self._scheduler = StepScheduler(policy, cache)
        self._budget = MemoryLimit(policy.max_num_tokens)
        self._sequences: dict[Completion, Sequence] = {}
        self._completions: dict[Sequence, Completion] = {}
        self._last: list[Piece] = []

    def add(self, completion: Completion) -> None:
        task, request = completion.task, completion.request
        sequence = self._sequence_type(
            task.key,
            request.prompt + completion.output,
            len(request.prompt) + request.max_tokens,
            scope_of(self._checkpoint.name, task.tenant, request.cache_salt),
            request.open_ended,
            task.priority,
        )
        self._scheduler.add(sequence)
        self._sequences[completion], self._completions[sequence] = sequence, completion

    def remove(self, completion: Completion) -> None:
        sequence = self._sequences.pop(completion)
        del self._completions[sequence]
        if not _is_full(sequence):
            self._scheduler.remove(sequence)

    def gauges(self) -> dict[str, int]:
        total = self.cache.total
        return {"cache_blocks": total, "cache_blocks_used": total - self.cache.available}

    def record_time(self, seconds: float) -> None:
        self._scheduler.record_time(self._last, seconds)

    def step(self) -> dict[Completion, int]:
        pieces = self._scheduler.schedule(self._budget.size)
        tokens = sum(piece.length for piece in pieces)
        failure = self._run(pieces)
        if failure is None:
            self._budget.fitted()
        elif failure.code == "out_of_memory" and tokens > 1:
            self._budget.ran_out(tokens)
        elif len(pieces) == 1:
            self._completions[pieces[0].sequence].failure = failure
        else:
            for piece in pieces:
                if failure := self._run([piece]):
                    self._completions[piece.sequence].failure = failure
        return self._took_part(pieces)

    def _took_part(self, pieces: list[Piece]) -> dict[Completion, int]:
        self._last = pieces
        return {self._completions[piece.sequence]: piece.length for piece in pieces}

    @torch.inference_mode()
    def _run(self, pieces: list[Piece]) -> Failure | None:
        try:
            sampling, logits = self._penalised(pieces, self._forward(pieces))
            # NaN passes through a mask, so only a pass of its own shows whose it is.
            if len(pieces) > 1 and logits.amax(dim=1).isnan().any():
                raise FloatingPointError(OVERFLOW)
            picks = Picks(sampling, logits)
        except Exception as error:
            return failure_of(error, self._device)
        picks.push()
        for piece in pieces:
            completion = self._completions[piece.sequence]
            # Blocks that led to a failure, such as logits that are not finite, are not kept.
            if completion.failure is None:
                self._record(piece, completion.output[-1] if piece.samples else None)
        return None

    def _penalised(self, pieces: list[Piece], logits: Tensor) -> tuple[list[Completion], Tensor]:
        """The completions that get a token from these pieces, and the logits to pick it from."""
        rows = [
            row
            for row, piece in enumerate(pieces)
            if piece.samples and piece.sequence in self._completions
        ]
        sampling = [self._completions[pieces[row].sequence] for row in rows]
        return sampling, penalise(sampling, take_rows(logits, rows))

    def _record(self, piece: Piece, token: int | None) -> None:
        sequence, completion = piece.sequence, self._completions[piece.sequence]
        completion.started = True
        completion.cached_tokens = min(sequence.cached or 0, len(completion.request.prompt))
        self._scheduler.record(piece, token)
        if _is_full(sequence):  # Its last token is never computed, and has no block.
            self._scheduler.remove(sequence)


def _is_full(sequence: Sequence) -> bool:
    return len(sequence.tokens) == sequence.max_length
