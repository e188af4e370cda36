"""A step of decoding in a fixed shape, for a CUDA graph: so many sequences, of so many keys each.

Spare rows repeat the first sequence, and spare keys a sequence's last. So padding reads only what
its sequence has written, and writes only what that sequence is writing anyway.
"""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....scheduler.generation import Piece, Sequence
from ...cuda.graphs import Shape, doubling
from .forward import Forward, PagedPass
from .grouped import Group, attend_group, causal_mask
from .grouping import CALL_KEYS
from .pool import Pool

_FEWEST_KEYS = 128
_MAX_SEQUENCES = 256


class FixedDecode:
    """Its samples write to the pool, so they must run before anything is cached."""

    def __init__(self, forward: Forward, largest: Shape, text: list[int]) -> None:
        self._forward = forward
        self._text = text
        self._known = Pool(len(text))
        whole = Piece(Sequence(0, text, len(text) + 1, blocks=[0]), 0, len(text), 0)
        replace(forward, pool=self._known, block_size=len(text))([whole])
        self._max_length = largest.tokens
        blocks = len(forward.pool.layers[0]) // forward.block_size
        self._heights = doubling(1, min(largest.sequences, _MAX_SEQUENCES))
        self._widths = doubling(_FEWEST_KEYS, largest.tokens)
        self.shapes = [
            Shape(height, width)
            for height in self._heights
            for width in self._widths
            if height * width <= CALL_KEYS and _fewest_sequences(height) < blocks
        ]

    def shape_of(self, work: list[Piece]) -> Shape | None:
        if not all(piece.samples and piece.end - piece.start == 1 for piece in work):
            return None
        longest = max(piece.end for piece in work)
        height = next((height for height in self._heights if height >= len(work)), None)
        width = next((width for width in self._widths if width >= longest), None)
        return Shape(height, width) if height and width else None

    def sample(self, shape: Shape) -> list[Piece]:
        """One long sequence and many short ones. Each ends in a block of its own."""
        size, count = self._forward.block_size, _fewest_sequences(shape.sequences)
        # Every block starts with the text's keys. Random ones would magnify rounding many times.
        for layer, known in zip(self._forward.pool.layers, self._known.layers, strict=True):
            rows = torch.arange((count + 1) * size, device=layer.device) % size % len(known)
            layer[: len(rows)] = known[rows]
        longest = min(shape.tokens // 2 + 1, self._max_length)
        pieces = []
        for row in range(count):
            length = 1 + row % min(longest, size + 2) if row else longest
            blocks = [0] * ((length - 1) // size) + [1 + row]
            token = self._text[(length - 1) % size % len(self._text)]
            sequence = Sequence(row, [token] * length, length + 1, blocks=blocks)
            pieces.append(Piece(sequence, length - 1, length, 1))
        return pieces

    def pad(self, work: list[Piece], shape: Shape) -> NDArray[np.int64]:
        """A row for each sequence: its token, its position, and its blocks."""
        blocks = -(-shape.tokens // self._forward.block_size)
        inputs = np.zeros((shape.sequences, 2 + blocks), np.int64)
        for row, piece in zip(inputs, work, strict=False):
            values = [piece.sequence.tokens[piece.start], piece.start]
            values += piece.sequence.blocks[:blocks]
            row[: len(values)] = values
        inputs[len(work) :] = inputs[0]
        return inputs

    def run(self, inputs: Tensor, shape: Shape) -> Tensor:
        layout = _FixedLayout(inputs, shape.tokens, self._forward.block_size)
        return PagedPass(layout, self._forward.pool).run(self._forward.model)


class _FixedLayout:
    """Worked out on the device, so that a graph does it again for each step's inputs."""

    def __init__(self, inputs: Tensor, width: int, block_size: int) -> None:
        self.tokens, self.positions = inputs[:, 0].contiguous(), inputs[:, 1].contiguous()
        self.sampled = torch.arange(len(inputs), device=inputs.device)
        self._keys = torch.arange(width, device=inputs.device)
        read = torch.minimum(self._keys, self.positions[:, None])
        self._slots = inputs[:, 2:].gather(1, read // block_size) * block_size + read % block_size
        self.written = self._slots[:, -1].contiguous()
        self._groups: dict[int | None, Group] = {}

    def attend(self, q: Tensor, layer: Tensor, scale: float | None, window: int | None) -> Tensor:
        if window not in self._groups:
            mask = causal_mask(self.positions[:, None], self._keys[None], window, q.dtype)
            self._groups[window] = Group(len(q), self.sampled, self._slots.flatten(), mask)
        return attend_group(self._groups[window], q, layer, scale, batched=True)


def _fewest_sequences(height: int) -> int:
    return height // 2 + 1
