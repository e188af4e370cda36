"""Where the tokens of one step lie, in the packed row and in the pool.

A layout is built once a step, and used by every layer. Its kinds differ only in how they attend.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ....scheduler.generation import Piece


class Layout(Protocol):
    """Where a step's tokens lie in the packed row and in the pool, and how they attend."""

    tokens: Tensor
    positions: Tensor
    ends: Tensor
    """The place of each piece's last token in the row."""

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        """Write `k` and `v` to the pool's `layer`, and attend. They are `[tokens, heads, dim]`."""


LayoutKind = Callable[[Sequence[Piece], int, torch.device], Layout]
