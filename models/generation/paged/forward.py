"""One forward pass over a packed row, whose attention writes to the pool and reads from it.

A token sees only the earlier tokens of its own sequence.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ....scheduler.generation import Piece
from .layout import Layout, LayoutKind
from .pool import Pool


@dataclass
class PagedPass:
    """One run of the model over a step's pack. It is the attention of every layer in turn."""

    layout: Layout
    pool: Pool
    windows: list[int | None] = field(default_factory=list)
    """The sliding window of each layer that has attended so far."""
    rotation: tuple[Tensor, Tensor] | None = None
    """What the first fused layer makes of the position embeddings, kept for the others."""

    def run(self, model: Any) -> Tensor:
        """The logits after each piece's last token, in order."""
        output = model(
            input_ids=self.layout.tokens[None],
            position_ids=self.layout.positions[None],
            use_cache=False,
            logits_to_keep=self.layout.ends,
            pack=self,
        )
        logits: Tensor = output.logits[0]
        return logits

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None, causal: bool
    ) -> Tensor:
        """The next layer's attention, which is causal whatever the layer says of itself."""
        layer = self.pool.layer(len(self.windows), k, v)
        self.windows.append(window)
        return self.layout.attend(q, k, v, layer, scale, window)


@dataclass(frozen=True)
class Forward:
    """Computes the pieces of a step, and returns the logits after each."""

    model: Any
    pool: Pool
    block_size: int
    layout: LayoutKind
    picked: Tensor | None = None
    """Tokens that only the device knows yet. A negative token of a piece is an index into them."""

    def __call__(self, pieces: list[Piece]) -> Tensor:
        return self.run(self.layout(pieces, self.block_size, self.model.device))

    def run(self, layout: Layout) -> Tensor:
        if self.picked is not None:
            tokens = layout.tokens
            layout.tokens = torch.where(tokens < 0, self.picked[tokens.clamp(max=0)], tokens)
        return PagedPass(layout, self.pool).run(self.model)
