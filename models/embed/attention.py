"""Attention over a pack: one row that holds many sequences end to end, with no padding.

A token sees only the tokens of its own sequence. The boundaries travel as a keyword of the
model's call, so there is no global state.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ..packing import Bounds, refuse_unsupported, varlen_attention
from ..transfer import upload

IMPLEMENTATION = "jitney_packed"


class Layout(Protocol):
    """Where the sequences of one pack lie. Built once, and used by every layer."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Take `[1, heads, tokens, dim]` and return `[1, tokens, heads, dim]`."""


class PerSequence:
    """One call for each sequence, with no gather and no mask. For CPUs, where calls are cheap."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._lengths = list(lengths)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        qs, ks, vs = (x.split_with_sizes(self._lengths, dim=2) for x in (q, k, v))
        outputs = [
            scaled_dot_product_attention(*qkv, **options).transpose(1, 2)
            for qkv in zip(qs, ks, vs, strict=True)
        ]
        return torch.cat(outputs, dim=1)


@dataclass(frozen=True)
class _Bucket:
    tokens: Tensor  # [sequences, width]: the place in the pack that fills each cell
    real: Tensor  # [sequences, 1, 1, width]: false where the cell is padding


class Bucketed:
    """One call for each power of two of length. For GPUs, where every call is a kernel launch.

    Only attention sees padding, and a bucket is less than twice the size of its tokens.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        spans: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for end, length in zip(accumulate(lengths), lengths, strict=True):
            if length:
                spans[(length - 1).bit_length()].append((end - length, length))

        self._buckets: list[_Bucket] = []
        cell_of_token = torch.empty(sum(lengths), dtype=torch.long)
        first_cell = 0
        for members in spans.values():
            starts, sizes = torch.tensor(members).T[..., None]
            columns = torch.arange(int(sizes.max()))
            real = columns < sizes
            # Padding repeats the sequence's own first token, so that a NaN in one sequence
            # cannot reach another through a masked cell.
            tokens = starts + columns * real
            cell_of_token[tokens[real]] = first_cell + real.flatten().nonzero().flatten()
            first_cell += tokens.numel()
            self._buckets.append(
                _Bucket(upload(tokens, device), upload(real[:, None, None], device))
            )
        self._cell_of_token = upload(cell_of_token, device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        by_token = [x[0].transpose(0, 1) for x in (q, k, v)]
        cells = []
        for bucket in self._buckets:
            qs, ks, vs = (x[bucket.tokens].transpose(1, 2) for x in by_token)
            # Padding is on the right, where a causal token never looks.
            mask = None if options["is_causal"] else bucket.real
            output = scaled_dot_product_attention(qs, ks, vs, mask, **options)
            cells.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(cells).index_select(0, self._cell_of_token)[None]


@dataclass(frozen=True)
class Varlen:
    """One call for the whole pack, with no padding. For the GPUs and precisions that have it."""

    bounds: Bounds

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> Self:
        return cls(Bounds.of(lengths, device))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        scale, causal = options["scale"], options["is_causal"]
        return varlen_attention(q, k, v, self.bounds, self.bounds, scale, causal)[None]


def _packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    pack_layout: Layout,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    refuse_unsupported(attention_mask, keywords)
    if is_causal is None:
        is_causal = bool(getattr(module, "is_causal", False))
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = (x.repeat_interleave(repeats, dim=1) for x in (key, value))
    return pack_layout.attend(query, key, value, scale=scaling, is_causal=is_causal), None


AttentionInterface.register(IMPLEMENTATION, _packed_attention)
