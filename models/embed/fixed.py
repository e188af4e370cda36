"""A pack in a fixed shape, for a CUDA graph.

The row is filled up with tokens that lie outside every text's bounds. Attention skips them, and
pooling counts them to a last, spare text, so whatever they come to reaches no real one.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..cuda.graphs import Shape, graph_sizes
from ..cuda.kernels import Bounds
from .calls import Text
from .layouts import Varlen
from .packed import Pack, PackedEncoder
from .prompts import Prompt

_FEWEST_TOKENS = 64
# Beyond these, a pass keeps a GPU busy for longer than it takes to launch.
_MAX_TOKENS = 8192
_MAX_TEXTS = 256


class FixedPack:
    """Pads an encoder's packs to one of a few numbers of tokens, and runs them in that shape.

    It takes only packs whose other inputs are those of `texts`, which are short, under `prompt`.
    """

    def __init__(self, encoder: PackedEncoder, texts: Sequence[Text], prompt: Prompt) -> None:
        self._encoder = encoder
        self._texts = list(texts)
        self._prompt = prompt
        self._like = encoder.in_one_pack(texts, prompt)
        self.shapes = [
            Shape(min(tokens // 2, _MAX_TEXTS) + 1, tokens)
            for tokens in graph_sizes(_FEWEST_TOKENS, min(encoder.pass_tokens, _MAX_TOKENS))
            if tokens > sum(self._like.lengths)
        ]
        self.max_inputs = max(map(self._size, self.shapes), default=0)

    def shape_of(self, work: Pack) -> Shape | None:
        if (work.constants, work.keywords) != (self._like.constants, self._like.keywords):
            return None
        # A spare token too: pooling may read the first token of each empty text.
        shape = next((shape for shape in self.shapes if work.values.shape[1] < shape.tokens), None)
        fits = shape and len(work) < shape.sequences and max(work.lengths) <= self._encoder.longest
        return shape if fits else None

    def sample(self, shape: Shape) -> Pack:
        texts = min(shape.tokens // sum(self._like.lengths), shape.sequences - 1)
        repeats = max(1, texts // len(self._texts))
        return self._encoder.in_one_pack(self._texts * repeats, self._prompt)

    def pad(self, work: Pack, shape: Shape) -> NDArray[np.int64]:
        tokens = work.values.shape[1]
        values = np.zeros((len(work.names), shape.tokens), np.int64)
        values[:, :tokens] = work.values
        values[-1, tokens:] = shape.sequences - 1
        offsets = np.cumsum([0, *work.lengths, *[0] * (shape.sequences - len(work))])
        return np.concatenate((values.ravel(), offsets))

    def run(self, inputs: Tensor, shape: Shape) -> Tensor:
        values, offsets = inputs[: self._size(shape)].tensor_split([-shape.sequences - 1])
        layout = Varlen(Bounds(offsets.int(), min(shape.tokens, self._encoder.longest)))
        return self._encoder.forward(self._like, values.view(-1, shape.tokens), offsets, layout)

    def _size(self, shape: Shape) -> int:
        return len(self._like.names) * shape.tokens + shape.sequences + 1
