"""Embeds texts in arrival order with no padding.

A forward pass holds at most `pass_tokens` tokens, or one text that is longer. Tokenising, pooling
and every later module are sentence-transformers' own.
"""

import sys
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer
from torch import Tensor

from . import attention

_AS_LISTS = {
    "text": {"padding": False, "return_attention_mask": False},
    "common": {"return_tensors": None},
}


class PackedEncoder:
    """Takes over the model's attention: `model.encode` works again only after `release`."""

    def __init__(self, model: SentenceTransformer, prompt: str | None, pass_tokens: int) -> None:
        first = model[0]
        if not isinstance(first, Transformer) or first.modalities not in (
            ["text"],
            ["text", "message"],
        ):
            raise NotImplementedError("the model does not begin with a text-only transformer")
        self._model = model
        self._prompt = prompt
        self._pass_tokens = pass_tokens
        self._device = model.device
        self._backbone = first.auto_model
        self._position_origin = _position_origin(self._backbone)
        self._own_attention = self._backbone.config._attn_implementation
        if not self._backbone.is_backend_compatible():
            raise NotImplementedError(
                f"{type(self._backbone).__name__} does not let its attention be replaced"
            )
        self._backbone.set_attn_implementation(attention.IMPLEMENTATION)

    def release(self) -> None:
        self._backbone.set_attn_implementation(self._own_attention)

    def __call__(self, texts: list[str]) -> tuple[Tensor, list[int]]:
        """The vectors, and how many tokens the model read for each."""
        return self._encode(texts, self._pass_tokens)

    def in_one_pass(self, texts: list[str]) -> Tensor:
        """For probing: a small `pass_tokens` would keep the texts apart, and prove nothing."""
        return self._encode(texts, sys.maxsize)[0]

    def _encode(self, texts: list[str], pass_tokens: int) -> tuple[Tensor, list[int]]:
        features = self._model.preprocess(texts, prompt=self._prompt, processing_kwargs=_AS_LISTS)
        lengths = [len(ids) for ids in features["input_ids"]]
        vectors = [
            self._model(self._pack(features, span, lengths[span]))["sentence_embedding"]
            for span in split_in_order(lengths, pass_tokens)
        ]
        return torch.cat(vectors)[:, : self._model.truncate_dim], lengths

    def _pack(self, features: dict[str, Any], span: slice, lengths: list[int]) -> dict[str, Any]:
        pack = {
            name: self._row(value[span]) if isinstance(value, list) else value
            for name, value in features.items()
        }
        pack["position_ids"] = self._row([self._positions(x) for x in features["input_ids"][span]])
        pack["pack_layout"] = attention.layout_for(lengths, self._device)
        # These two make sentence-transformers pool each sequence of the row apart.
        pack["cu_seq_lens_q"] = self._row([[0, *accumulate(lengths)]])[0]
        pack["seq_idx"] = self._row([[index] * length for index, length in enumerate(lengths)])
        return pack

    def _row(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        flat = np.fromiter(chain.from_iterable(sequences), dtype=np.int64)
        return torch.from_numpy(flat)[None].to(self._device)

    def _positions(self, ids: list[int]) -> Sequence[int]:
        pad = self._position_origin
        if pad is None:
            return range(len(ids))
        # A text may spell out the padding token, which these models do not count.
        counts = accumulate(token != pad for token in ids)
        return [pad if token == pad else pad + n for token, n in zip(ids, counts, strict=True)]


def split_in_order(lengths: Sequence[int], pass_tokens: int) -> Iterator[slice]:
    """Cut the sequences into consecutive runs of at most `pass_tokens`; a longer one runs alone."""
    start = tokens = 0
    for index, length in enumerate(lengths):
        if index > start and tokens + length > pass_tokens:
            yield slice(start, index)
            start, tokens = index, 0
        tokens += length
    yield slice(start, len(lengths))


def _position_origin(backbone: torch.nn.Module) -> int | None:
    """The padding id, if the model counts positions from it, as RoBERTa and its kin do."""
    table = getattr(getattr(backbone, "embeddings", None), "position_embeddings", None)
    return table.padding_idx if isinstance(table, torch.nn.Embedding) else None
