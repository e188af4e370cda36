"""Embeds texts as sentence-transformers does, in padded sub-batches of similar length.

A forward pass holds at most `pass_tokens` tokens, padding included, or one text that is longer.
The vectors come back in arrival order.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cuda.transfer import upload
from .calls import Model, Text, count_tokens, forward, preprocess
from .prompts import Prompt


class SubBatch(NamedTuple):
    """The texts of one pass, tokenised and padded to the longest."""

    places: list[int]
    """The index of each of its texts in the batch."""
    features: dict[str, Any]
    prompt: Prompt


class PaddedEncoder:
    """Embeds texts in padded passes, which works for every model of sentence-transformers."""

    def __init__(self, model: Model, pass_tokens: int) -> None:
        self._model = model
        self._pass_tokens = pass_tokens

    def tokenise(self, texts: Sequence[Text], prompt: Prompt) -> tuple[list[SubBatch], list[int]]:
        """The passes, and how many tokens the model will read of each text."""
        lengths, pads = self._lengths(texts, prompt)
        passes = [
            SubBatch(places, preprocess(self._model, [texts[n] for n in places], prompt), prompt)
            for places in _split_by_length(lengths if pads else [1] * len(texts), self._pass_tokens)
        ]
        return passes, lengths

    def encode(self, passes: list[SubBatch]) -> Tensor:
        vectors: dict[int, Tensor] = {}
        device = self._model.device
        for places, features, prompt in passes:
            on_device = {
                name: upload(value, device) if isinstance(value, Tensor) else value
                for name, value in features.items()
            }
            rows = forward(self._model, on_device, prompt.keywords)
            vectors.update(zip(places, rows, strict=True))
        return torch.stack([vectors[place] for place in range(len(vectors))])

    def _lengths(self, texts: Sequence[Text], prompt: Prompt) -> tuple[list[int], bool]:
        """Each text's tokens, and whether the model pads them."""
        # Tokenising twice costs less than the padding that sorting by characters leaves.
        features = preprocess(self._model, texts, prompt)
        if (mask := features.get("attention_mask")) is not None:
            return mask.sum(dim=1).tolist(), True
        if (offsets := features.get("offsets")) is not None:  # static embeddings, end to end
            edges = [*offsets.tolist(), len(features["input_ids"])]
            return [end - start for start, end in pairwise(edges)], False
        return [count_tokens(self._model, text, prompt, truncated=True) for text in texts], False


def _split_by_length(lengths: Sequence[int], pass_tokens: int) -> Iterator[list[int]]:
    """Group the indices, longest first, so that each group pads to at most `pass_tokens`."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    start = 0
    while start < len(order):
        count = max(1, pass_tokens // max(1, lengths[order[start]]))
        yield order[start : start + count]
        start += count
