"""Keeps a GPU busy: the next step is launched before this step's tokens have reached the host.

A token that is still on the device stands in its sequence as a negative number, which the next pass
looks up there. The host then decodes text and reports it while that pass runs. Tokens are picked
only once all earlier ones are known, so penalties and grammars see what they would see otherwise.
A sequence that turns out to have ended has had one token computed in vain.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ....base.host.devices import raise_if_poisoned
from ....scheduler.generation import BlockCache, Piece, Sequence, StepPolicy
from ..checkpoint import Checkpoint
from ..completion import Completion
from ..sampling.picking import Picks
from .runner import PagedRunner


class _Launched(NamedTuple):
    """A step that the device has been given, and that nothing has recorded yet."""

    pieces: list[Piece]
    logits: Tensor


class _Sequence(Sequence):
    def digest(self, index: int, block_size: int) -> bytes:
        """A block has no name while its last token is still on the device."""
        is_known = self.tokens[(index + 1) * block_size - 1] >= 0
        return super().digest(index, block_size) if is_known else b""


class AheadRunner(PagedRunner):
    """`picked` is where `forward` looks up a negative token, as an index from the end.

    Blocks are offered to other sequences before it is known whether their logits are finite. So
    the attention must let an overflow reach only the later tokens of its own sequence.
    """

    _sequence_type = _Sequence

    def __init__(
        self,
        checkpoint: Checkpoint,
        forward: Callable[[list[Piece]], Tensor],
        cache: BlockCache,
        policy: StepPolicy,
        picked: Tensor,
    ) -> None:
        super().__init__(checkpoint, forward, cache, policy)
        self._picked = picked
        self._launched: _Launched | None = None

    @torch.inference_mode()
    def step(self) -> dict[Completion, int]:
        launched, self._launched = self._launched, None
        if not (launched and self._wanted(launched.pieces)):
            launched = self._launch()
        if not (launched and (picks := self._pick(launched))):
            return super().step()  # It plans the step again, and finds out whose fault it is.
        self._budget.fitted()

        pieces = self._wanted(launched.pieces)
        sampled = [piece.sequence for piece in pieces if piece.samples]
        self._picked[: len(sampled)] = picks.tokens
        stand_ins = iter(range(-len(self._picked), 0))
        for piece in pieces:
            self._record(piece, next(stand_ins) if piece.samples else None)
        self._launched = self._launch()
        for sequence, token in zip(sampled, picks.push(), strict=True):
            sequence.tokens[-1] = token
        return self._took_part(pieces)

    def _wanted(self, pieces: list[Piece]) -> list[Piece]:
        """Those whose tasks have not ended since they were launched."""
        return [piece for piece in pieces if piece.sequence in self._completions]

    def _launch(self) -> _Launched | None:
        pieces = self._scheduler.schedule(self._budget.size)
        try:
            return _Launched(pieces, self._forward(pieces)) if pieces else None
        except Exception as error:
            raise_if_poisoned(error, self._device)
            return None

    def _pick(self, launched: _Launched) -> Picks | None:
        try:
            return Picks(*self._penalised(*launched))
        except Exception as error:
            raise_if_poisoned(error, self._device)
            return None
