"""Embeds texts with sentence-transformers' own `encode`, in sub-batches of similar length.

A forward pass holds at most `pass_tokens` tokens, padding included, or one text that is longer.
The vectors come back in arrival order.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor


class PaddedEncoder:
    """Works for every model that sentence-transformers can run."""

    def __init__(self, model: SentenceTransformer, prompt: str | None, pass_tokens: int) -> None:
        self._model = model
        self._prompt = prompt
        self._pass_tokens = pass_tokens

    def __call__(self, texts: list[str]) -> tuple[Tensor, list[int]]:
        """The vectors, and how many tokens the model read for each."""
        vectors: dict[int, Tensor] = {}
        lengths, pads = self._lengths(texts)
        for group in split_by_length(lengths if pads else [1] * len(texts), self._pass_tokens):
            rows = self._model.encode(
                [texts[index] for index in group],
                prompt=self._prompt,
                batch_size=len(group),
                convert_to_tensor=True,
                show_progress_bar=False,
            )
            vectors.update(zip(group, rows, strict=True))
        return torch.stack([vectors[index] for index in range(len(texts))]), lengths

    def _lengths(self, texts: list[str]) -> tuple[list[int], bool]:
        """Each text's tokens, and whether the model pads them."""
        # Tokenising twice costs less than the padding that sorting by characters leaves.
        features = self._model.preprocess(texts, prompt=self._prompt)
        if (mask := features.get("attention_mask")) is not None:
            return mask.sum(dim=1).tolist(), True
        if (offsets := features.get("offsets")) is not None:  # static embeddings, end to end
            edges = [*offsets.tolist(), len(features["input_ids"])]
            return [end - start for start, end in pairwise(edges)], False
        return [0] * len(texts), False


def split_by_length(lengths: Sequence[int], pass_tokens: int) -> Iterator[list[int]]:
    """Group the indices, longest first, so that each group pads to at most `pass_tokens`."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    start = 0
    while start < len(order):
        count = max(1, pass_tokens // max(1, lengths[order[start]]))
        yield order[start : start + count]
        start += count
