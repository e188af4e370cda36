"""The ways to attend over a pack of whole texts, so that a token sees only its own text."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..cuda.kernels import Bounds, varlen_attention
from ..cuda.transfer import upload

MAX_WINDOW = 1024
"""The widest sliding window that the check at load can afford to try on a longer text."""
_BLOCK_TOKENS = 128
"""Under a sliding window, so many tokens attend in one call."""


class Layout(ABC):
    """Where the texts of one pack lie. It is built once, and is the attention of every layer."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None, causal: bool
    ) -> Tensor:
        """With a `window`, a token sees only the tokens that are fewer than so many places away."""
        if window is not None and window > MAX_WINDOW:
            raise NotImplementedError(
                f"the model's sliding window of {window} tokens is too wide to check at load"
            )
        if (repeats := q.shape[1] // k.shape[1]) > 1:
            k, v = (x.repeat_interleave(repeats, dim=1) for x in (k, v))
        return self._attend(q, k, v, scale, window, causal)

    @abstractmethod
    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None, causal: bool
    ) -> Tensor:
        """Every tensor is `[tokens, heads, dim]`, with the same number of heads."""


class PerSequence(Layout):
    """One call for each sequence, with no gather and no mask. For CPUs, where calls are cheap."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._lengths = list(lengths)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None, causal: bool
    ) -> Tensor:
        qs, ks, vs = (x.transpose(0, 1)[None].split_with_sizes(self._lengths, 2) for x in (q, k, v))
        outputs = [
            _attend_rows(q, k, v, None, scale, window, causal)
            for q, k, v in zip(qs, ks, vs, strict=True)
        ]
        return torch.cat(outputs, dim=1)[0]


@dataclass(frozen=True)
class _Bucket:
    """Sequences of similar length, padded to one width for a call of attention."""

    tokens: Tensor  # [sequences, width]: the place in the pack that fills each cell
    real: Tensor  # [sequences, 1, 1, width]: false where the cell is padding


class Bucketed(Layout):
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

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None, causal: bool
    ) -> Tensor:
        cells = []
        for bucket in self._buckets:
            qs, ks, vs = (x[bucket.tokens].transpose(1, 2) for x in (q, k, v))
            # Padding is on the right, where a causal token never looks.
            mask = None if causal else bucket.real
            cells.append(_attend_rows(qs, ks, vs, mask, scale, window, causal).flatten(0, 1))
        return torch.cat(cells).index_select(0, self._cell_of_token)


@dataclass(frozen=True)
class Varlen(Layout):
    """One call for the whole pack, with no padding. For the GPUs and precisions that have it."""

    bounds: Bounds

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> Self:
        return cls(Bounds.of(lengths, device))

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None, causal: bool
    ) -> Tensor:
        return varlen_attention(q, k, v, self.bounds, scale, causal, window)


def _attend_rows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    real: Tensor | None,
    scale: float | None,
    window: int | None,
    causal: bool,
) -> Tensor:
    """Take `[rows, heads, tokens, dim]` and return `[rows, tokens, heads, dim]`.

    `real` is false for padding. Under a window, each block of tokens reads only the keys near it,
    so the time grows with the length of a text, and not with its square.
    """
    length = q.shape[2]
    if window is None or length <= window:
        output = scaled_dot_product_attention(q, k, v, real, is_causal=causal, scale=scale)
        return output.transpose(1, 2)
    band, reach = _band(window, causal, q.device), window - 1
    blocks = []
    for start in range(0, length, _BLOCK_TOKENS):
        end = min(start + _BLOCK_TOKENS, length)
        near = slice(max(start - reach, 0), end if causal else min(end + reach, length))
        mask = band[: end - start, near.start - start + reach : near.stop - start + reach]
        if real is not None:
            mask = mask & real[..., near]
        inputs = q[:, :, start:end], k[:, :, near], v[:, :, near]
        blocks.append(scaled_dot_product_attention(*inputs, mask, scale=scale).transpose(1, 2))
    return torch.cat(blocks, dim=1)


@cache
def _band(window: int, causal: bool, device: torch.device) -> Tensor:
    """Which keys each token of a block sees, from `window - 1` places before the block on."""
    reach = window - 1
    cells = torch.ones(_BLOCK_TOKENS, _BLOCK_TOKENS + 2 * reach, dtype=torch.bool, device=device)
    return cells.triu().tril(reach if causal else 2 * reach)
