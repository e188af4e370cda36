"""What both handlers need to run a pack: one row that holds many sequences end to end.

In a pack, a token sees only the tokens of its own sequence.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from .transfer import upload

# These may take effect only on texts longer than any probe, so they are refused outright.
_UNSUPPORTED = ("sliding_window", "softcap", "position_bias", "s_aux")


def refuse_unsupported(attention_mask: Tensor | None, keywords: Mapping[str, Any]) -> None:
    """`keywords` are those of a model's attention call that the caller does not apply itself."""
    if attention_mask is not None:
        raise NotImplementedError("the model builds its own attention mask")
    for name in _UNSUPPORTED:
        if keywords.get(name) is not None:
            raise NotImplementedError(f"the model's attention uses {name}")


def split_in_order(lengths: Sequence[int], most: int) -> Iterator[slice]:
    """Cut sequences into consecutive runs of at most `most` tokens; a longer one runs alone."""
    start = tokens = 0
    for index, length in enumerate(lengths):
        if index > start and tokens + length > most:
            yield slice(start, index)
            start, tokens = index, 0
        tokens += length
    yield slice(start, len(lengths))


@dataclass(frozen=True)
class Bounds:
    offsets: Tensor
    """[sequences + 1], int32: where each sequence starts, and where the last one ends."""
    longest: int
    """No sequence is longer."""

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> Self:
        return cls(upload(np.array([0, *accumulate(lengths)], np.int32), device), max(lengths))


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Bounds,
    keys: Bounds,
    scale: float | None,
    causal: bool,
    window: int | None = None,
) -> Tensor:
    """A whole pack in one call of FlashAttention. Every tensor is `[tokens, heads, dim]`.

    A sequence's queries are its last tokens, and a causal one sees at most `window` keys.
    It raises without a recent torch, half precision, and a GPU of Ampere's generation or later.
    """
    from torch.nn.attention.varlen import varlen_attn

    reach = (-1 if window is None else window - 1, 0) if causal else (-1, -1)
    bounds = (queries.offsets, keys.offsets, queries.longest, keys.longest)
    shared_keys = q.shape[1] > k.shape[1]
    return cast(
        Tensor,
        varlen_attn(q, k, v, *bounds, scale=scale, window_size=reach, enable_gqa=shared_keys),
    )
