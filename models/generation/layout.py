"""Where the tokens of one step lie, in the packed row and in the pool, and who attends to whom.

Padding repeats a sequence's own tokens, so a masked cell never holds memory that was not written,
or anything of another tenant's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...scheduler.generation import Piece
from .grouping import by_shape, families, first_key

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Group:
    """One attention call, over a batch of `size`."""

    size: int
    queries: Tensor
    """[size * width]: places in the packed row."""
    slots: Tensor
    """[size * keys]: places in the pool."""
    mask: Tensor | None
    """[size, 1, width, keys], to add to the scores. None where plain causal attention is right."""


class Layout:
    """Built once a step, and used by every layer. `batched` suits a GPU, but runs anywhere."""

    def __init__(
        self, pieces: Sequence[Piece], block_size: int, device: torch.device, batched: bool
    ) -> None:
        self.batched = batched
        self._pieces = pieces
        self._block_size = block_size
        self._device = device
        ends = list(accumulate(piece.end - piece.start for piece in pieces))
        self._places = dict(zip(pieces, map(np.arange, [0, *ends], ends), strict=True))
        within = np.arange(block_size)
        self._slots = {
            p: (np.array(p.sequence.blocks)[:, None] * block_size + within).ravel()[: p.end]
            for p in pieces
        }
        self._groups: dict[int | None, tuple[list[Group], Tensor | None]] = {}

        self.tokens = self._join([p.sequence.tokens[p.start : p.end] for p in pieces])
        self.positions = self._join([np.arange(p.start, p.end) for p in pieces])
        self.written = self._join([self._slots[p][p.start :] for p in pieces])
        self.sampled = self._join([[self._places[p][-1] for p in pieces if p.samples]])

    def groups(self, window: int | None, dtype: torch.dtype) -> tuple[list[Group], Tensor | None]:
        """The calls for a layer, and for each token the row of their outputs that is its own.

        There are no rows where one call takes the packed row just as it is.
        """
        if window not in self._groups:
            self._groups[window] = self._plan(window, dtype)
        return self._groups[window]

    def _plan(self, window: int | None, dtype: torch.dtype) -> tuple[list[Group], Tensor | None]:
        calls = []
        if not self.batched and window is None:
            for family in families(self._pieces, self._block_size):
                calls.append((family, self._shared(family, dtype)))
        placed = {piece for family, _ in calls for piece in family}
        others = [piece for piece in self._pieces if piece not in placed]
        for members in by_shape(others, window, self.batched):
            members.sort(key=lambda piece: self._places[piece][0])
            calls.append((members, self._padded(members, window, dtype)))

        rows, first_row = np.empty(len(self.tokens), np.int64), 0
        for members, group in calls:
            for piece in members:
                rows[self._places[piece]] = first_row + np.arange(piece.end - piece.start)
                first_row += len(group.queries) // len(members)
        as_it_is = len(calls) == 1 and first_row == len(rows)
        return [group for _, group in calls], None if as_it_is else self._join([rows])

    def _shared(self, family: list[Piece], dtype: torch.dtype) -> Group:
        """One row of queries over every slot that any of them reads."""
        slots = np.unique(np.concatenate([self._slots[piece] for piece in family]))
        hidden = np.ones((len(family), len(slots)), bool)
        for row, piece in zip(hidden, family, strict=True):
            row[slots.searchsorted(self._slots[piece])] = False
        mask = _additive(torch.from_numpy(hidden).to(self._device)[None, None], dtype)
        return Group(1, self._join([self._places[p] for p in family]), self._join([slots]), mask)

    def _padded(self, members: list[Piece], window: int | None, dtype: torch.dtype) -> Group:
        bounds = np.array([(p.start, first_key(p, window), p.end) for p in members])
        starts, firsts, ends = bounds.T[..., None]
        asking = np.minimum(starts + np.arange((ends - starts).max()), ends - 1)
        asked = firsts + np.arange((ends - firsts).max())
        queries = [self._places[p][at] for p, at in zip(members, asking - starts, strict=True)]
        slots = [self._slots[p].take(at, mode="clip") for p, at in zip(members, asked, strict=True)]
        mask = None
        if starts.any() or (window is not None and ends.max() > window):
            query = torch.from_numpy(asking).to(self._device)[:, None, :, None]
            key = torch.from_numpy(asked).to(self._device)[:, None, None, :]
            hidden = key > query
            if window is not None:
                hidden |= key <= query - window
            mask = _additive(hidden, dtype)
        return Group(len(members), self._join(queries), self._join(slots), mask)

    def _join(self, parts: Sequence[Indices | list[int]]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts).astype(np.int64)).to(self._device)


def _additive(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """Attention would otherwise convert a boolean mask again in every layer."""
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
