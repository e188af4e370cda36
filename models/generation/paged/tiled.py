"""Attention for a GPU: its kernels read the pool where it lies, and copy none of it."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from ....scheduler.generation import Piece
from ...cuda.graphs import Shape
from ...cuda.transfer import upload
from .tiles import Tile, describe, exact_shape, room_for


class Tiled:
    """A step's layout, as views of what `describe` made. `shape` may be larger than the step."""

    def __init__(self, inputs: Tensor, shape: Shape, block_size: int) -> None:
        room = room_for(shape)
        *parts, self.blocks = inputs.split_with_sizes([*room, len(inputs) - sum(room)])
        self.tokens, self.positions, self.written, self.ends = parts[:4]
        self.decodes, self.prompts = (part.view(-1, len(Tile._fields)) for part in parts[4:])
        self.block_size = block_size

    @classmethod
    def of(cls, pieces: Sequence[Piece], block_size: int, device: torch.device) -> Self:
        shape = exact_shape(pieces)
        return cls(upload(describe(pieces, shape, block_size), device), shape, block_size)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        from . import kernels  # It needs Triton, which only torch's builds for GPUs bring.

        kernels.store(k, v, layer, self.written)
        return kernels.attend(
            q, layer, self.decodes, self.prompts, self.blocks, self.block_size, scale, window
        )
