"""A step in a fixed shape, for a CUDA graph: so many sequences, with so many tokens among them.

Spare tokens are not stored and have no tile, so whatever they come to reaches no sequence.
"""

from itertools import cycle, islice

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ....scheduler.generation import Piece, Sequence
from ...cuda.graphs import Shape, graph_sizes
from .forward import Forward
from .tiled import Tiled
from .tiles import describe, exact_shape, room_for

# Beyond these, a step keeps a GPU busy for longer than it takes to launch.
_MAX_SEQUENCES, _MAX_TOKENS = 256, 2048
_MIN_PROMPT_TOKENS = 32


class FixedStep:
    """Its samples write to the pool, so they must run before anything is cached.

    No step is larger than `largest`, and no sequence longer than `max_length`.
    """

    def __init__(self, forward: Forward, largest: Shape, max_length: int, text: list[int]) -> None:
        self._forward = forward
        sequences = min(largest.sequences, largest.tokens, _MAX_SEQUENCES)
        tokens = min(largest.tokens, sequences * max_length, _MAX_TOKENS)
        self._decoding = [Shape(size, size) for size in graph_sizes(1, sequences)]
        self._mixed = [
            Shape(min(size - 1, sequences), size)
            for size in graph_sizes(_MIN_PROMPT_TOKENS, tokens)
            if size > 1
        ]
        self.shapes = self._decoding + self._mixed
        blocks = -(-max_length // forward.block_size)
        self.max_inputs = max(sum(room_for(shape)) for shape in self.shapes) + sequences * blocks
        # Every sample is made of pieces of this one text, so they agree on what its blocks hold.
        self._text = list(islice(cycle(text), min(tokens, max_length)))
        forward([self._piece(0, len(self._text))])

    def shape_of(self, work: list[Piece]) -> Shape | None:
        sequences, tokens = exact_shape(work)
        shapes = self._decoding if tokens == sequences else self._mixed
        return next((s for s in shapes if sequences <= s.sequences and tokens <= s.tokens), None)

    def sample(self, shape: Shape) -> list[Piece]:
        kind, length = self._decoding if shape in self._decoding else self._mixed, len(self._text)
        fewest = 1 + max((one.tokens for one in kind if one.tokens < shape.tokens), default=0)
        if kind is self._decoding:
            return [self._piece(row % length, row % length + 1) for row in range(fewest)]
        fewest = max(fewest, 2)
        return [self._piece(0, min(length, left)) for left in range(fewest, 0, -length)]

    def pad(self, work: list[Piece], shape: Shape) -> NDArray[np.int64]:
        return describe(work, shape, self._forward.block_size)

    def run(self, inputs: Tensor, shape: Shape) -> Tensor:
        return self._forward.run(Tiled(inputs, shape, self._forward.block_size))

    def _piece(self, start: int, end: int) -> Piece:
        blocks = list(range(-(-end // self._forward.block_size)))
        return Piece(Sequence(0, self._text[:end], end + 1, blocks=blocks), start, end, end - start)
