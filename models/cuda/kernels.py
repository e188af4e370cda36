"""The attention kernels that run on a GPU: FlashAttention for a pack, and never cuDNN's.

torch prefers cuDNN on some cards. It builds a plan for each new shape, and nearly every batch of
ours has a new shape.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .transfer import upload


def forbid_cudnn_attention() -> None:
    """Turn cuDNN's attention off in the whole process, and so in a model's own attention too.

    `scaled_dot_product_attention` heeds this, and from torch 2.15 so does `varlen_attn`.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


@dataclass(frozen=True)
class Bounds:
    """Where the sequences of a pack lie, in the form that FlashAttention takes."""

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
    bounds: Bounds,
    scale: float | None,
    causal: bool,
    window: int | None = None,
) -> Tensor:
    """A whole pack in one call of FlashAttention. Every tensor is `[tokens, heads, dim]`.

    It raises without half precision, or on a GPU from before Ampere's generation.
    """
    places = (bounds.offsets, bounds.offsets, bounds.longest, bounds.longest)
    behind = -1 if window is None else window - 1  # For the kernel, -1 is no limit.
    reach = (behind, 0 if causal else behind)
    output: Tensor = _varlen_attn()(q, k, v, *places, scale=scale, window_size=reach)
    return output


@cache
def _varlen_attn() -> Callable[..., Any]:
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11 has no such keyword.
    if "enable_gqa" not in inspect.signature(varlen_attn).parameters:
        return varlen_attn
    # No heads are grouped here, but torch 2.14 ignores the ban on cuDNN, and heeds this.
    return partial(varlen_attn, enable_gqa=True)
