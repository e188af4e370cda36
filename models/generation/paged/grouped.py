"""Attention for any device and precision: one padded call for each group of similar pieces.

Each call copies its keys and values out of the pool, which `Tiled` avoids on a GPU. Padding repeats
a sequence's own tokens, so a masked cell never holds memory that was not written, or anything of
another tenant's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ....scheduler.generation import Piece
from ...cuda.transfer import upload
from .grouping import by_shape, families, first_key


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


class Grouped:
    """A step's layout, with its pieces end to end. `batched` suits a GPU, but runs anywhere."""

    def __init__(
        self, pieces: Sequence[Piece], block_size: int, device: torch.device, batched: bool = False
    ) -> None:
        self._pieces = pieces
        self._device = device
        self._block_size = block_size
        self._batched = batched
        self._plans: dict[int | None, tuple[list[Group], Tensor | None]] = {}
        ends = list(accumulate(piece.end - piece.start for piece in pieces))
        self._places = dict(zip(pieces, map(np.arange, [0, *ends], ends), strict=True))
        within = np.arange(block_size)
        self._slots = {
            p: (np.array(p.sequence.blocks)[:, None] * block_size + within).ravel()[: p.end]
            for p in pieces
        }

        self.tokens = self._join([p.sequence.tokens[p.start : p.end] for p in pieces])
        self.positions = self._join([np.arange(p.start, p.end) for p in pieces])
        self.ends = self._join([[end - 1 for end in ends]])
        self._written = self._join([self._slots[p][p.start :] for p in pieces])

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        layer.index_copy_(0, self._written, torch.cat((k, v), dim=2))
        if window not in self._plans:
            self._plans[window] = self._plan(window, q.dtype)
        groups, rows = self._plans[window]
        if rows is None:
            return attend_group(groups[0], q, layer, scale, self._batched)
        outputs = [
            attend_group(group, q.index_select(0, group.queries), layer, scale, self._batched)
            for group in groups
        ]
        return torch.cat(outputs).index_select(0, rows)

    def _plan(self, window: int | None, dtype: torch.dtype) -> tuple[list[Group], Tensor | None]:
        """The calls for a layer, and for each token the row of their outputs that is its own.

        There are no rows where one call takes the packed row just as it is.
        """
        calls = []
        if not self._batched and window is None:
            for family in families(self._pieces, self._block_size):
                calls.append((family, self._shared(family, dtype)))
        placed = {piece for family, _ in calls for piece in family}
        others = [piece for piece in self._pieces if piece not in placed]
        for members in by_shape(others, window, self._batched):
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
        mask = _additive(upload(hidden, self._device)[None, None], dtype)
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
            device = self._device
            mask = _causal_mask(upload(asking, device), upload(asked, device), window, dtype)
        return Group(len(members), self._join(queries), self._join(slots), mask)

    def _join(self, parts: Sequence[NDArray[np.int64] | list[int]]) -> Tensor:
        return upload(np.concatenate(parts).astype(np.int64), self._device)


def attend_group(
    group: Group, q: Tensor, layer: Tensor, scale: float | None, batched: bool
) -> Tensor:
    tokens, heads, dim = q.shape
    _, key_heads, both = layer.shape
    kv = layer.index_select(0, group.slots).view(group.size, -1, key_heads, both).transpose(1, 2)
    if tokens == group.size:
        # One token each: the heads that share a key can stand in for tokens, with no copy of it.
        q = q.view(group.size, key_heads, -1, dim)
        k, v = kv.split_with_sizes((dim, both - dim), dim=3)
        output = scaled_dot_product_attention(q, k, v, group.mask, scale=scale)
        return output.reshape(group.size, heads, -1)
    if heads > key_heads and batched:  # CUDA's kernel for masks takes no shared keys.
        kv = kv.repeat_interleave(heads // key_heads, dim=1)
    q = q.view(group.size, -1, heads, dim).transpose(1, 2)
    k, v = kv.split_with_sizes((dim, both - dim), dim=3)
    output = scaled_dot_product_attention(
        q, k, v, group.mask, is_causal=group.mask is None, scale=scale, enable_gqa=not batched
    )
    return output.transpose(1, 2).flatten(0, 1)


def _causal_mask(queries: Tensor, keys: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """A group's mask, from the positions of its queries and of its keys: a row for each member."""
    query, key = queries[:, None, :, None], keys[:, None, None, :]
    hidden = key > query
    if window is not None:
        hidden |= key <= query - window
    return _additive(hidden, dtype)


def _additive(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """Attention would otherwise convert a boolean mask again in every layer."""
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
