"""Embeds texts, or scores pairs, in arrival order with no padding.

A forward pass holds at most `pass_tokens` tokens, or one text that is longer. Tokenising, and
every module after pooling, are sentence-transformers' own.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sentence_transformers.base.modules import Router, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import Tensor

from ..attention import CannotPack
from ..cuda.transfer import upload
from .calls import Model, Text, forward, preprocess, reads_only_text
from .layouts import Layout
from .pooling import PackPooling, keep_scored_tokens
from .prompts import Prompt

_AS_LISTS = {
    "text": {"padding": False, "return_attention_mask": False},
    "common": {"return_tensors": None},
}


@dataclass(frozen=True)
class Pack:
    """The texts of one pass, end to end. Nothing of it is on the device yet."""

    lengths: list[int]
    names: list[str]
    """The names of the inputs that have a value for each token. The last is the text's number."""
    values: NDArray[np.int64]
    """[names, tokens]"""
    constants: dict[str, Any]
    """The model's other inputs, which are the same for every pack with one prompt."""
    keywords: dict[str, Any]
    """What chooses the model's route."""

    def __len__(self) -> int:
        return len(self.lengths)


class PackedEncoder:
    """Embeds texts in packs. It runs only once the attention of its `backbone` is replaced."""

    def __init__(
        self,
        model: Model,
        pass_tokens: int,
        layout: Callable[[Sequence[int], torch.device], Layout],
    ) -> None:
        first = model[0]
        if not isinstance(first, Transformer) or not reads_only_text(model):
            raise CannotPack("the model does not begin with a text-only transformer")
        self.pass_tokens = pass_tokens
        self.longest = model.max_seq_length or sys.maxsize
        self.layout = layout
        self.run: Callable[[Pack], Tensor] = self._run_eagerly
        self._model = model
        self._device = model.device
        self.backbone = first.auto_model
        self._position_origin = _position_origin(self.backbone.base_model)
        # Prompts that differ only in their tokens make the same kind of pack, and share graphs.
        self._routes = any(isinstance(module, Router) for module in model)
        self._skips_prompt = not all(getattr(m, "include_prompt", True) for m in model.modules())
        if first.transformer_task in ("sequence-classification", "text-generation"):
            keep_scored_tokens(self.backbone, last=first.transformer_task == "text-generation")
        for index, module in enumerate(model):
            if isinstance(module, Pooling) and type(module) is Pooling:  # Not a subclass.
                model[index] = PackPooling(module)

    def tokenise(self, texts: Sequence[Text], prompt: Prompt) -> tuple[list[Pack], list[int]]:
        """The passes, and how many tokens the model will read of each text."""
        packs = self._packs(texts, prompt, self.pass_tokens)
        return packs, [length for pack in packs for length in pack.lengths]

    def in_one_pack(self, texts: Sequence[Text], prompt: Prompt) -> Pack:
        """All the texts in one pack, whatever `pass_tokens` is: a self-test needs neighbours."""
        return self._packs(texts, prompt, sys.maxsize)[0]

    def encode(self, passes: list[Pack]) -> Tensor:
        return torch.cat([self.run(pack) for pack in passes])

    def forward(self, like: Pack, values: Tensor, offsets: Tensor, layout: Layout) -> Tensor:
        """The vectors, from the values and offsets of a pack that are already on the device."""
        features = like.constants | dict(zip(like.names, values[:, None], strict=True))
        # With seq_idx, the offsets make pooling keep the texts of the row apart.
        features |= {"cu_seq_lens_q": offsets, "pack": layout}
        return forward(self._model, features, like.keywords)

    def _run_eagerly(self, pack: Pack) -> Tensor:
        values = upload(pack.values, self._device)
        offsets = upload(np.cumsum([0, *pack.lengths]), self._device)
        return self.forward(pack, values, offsets, self.layout(pack.lengths, self._device))

    def _packs(self, texts: Sequence[Text], prompt: Prompt, pass_tokens: int) -> list[Pack]:
        features = preprocess(self._model, texts, prompt, processing_kwargs=_AS_LISTS)
        if not self._skips_prompt:
            features.pop("prompt_length", None)
        keywords = prompt.keywords if self._routes else {}
        lengths = [len(ids) for ids in features["input_ids"]]
        by_text: dict[str, list[Sequence[int]]] = {
            name: value for name, value in features.items() if isinstance(value, list)
        }
        constants = {name: value for name, value in features.items() if name not in by_text}
        by_text["position_ids"] = list(map(self._positions, features["input_ids"]))
        packs = []
        for span in _split_in_order(lengths, pass_tokens):
            rows = [np.fromiter(chain(*value[span]), np.int64) for value in by_text.values()]
            rows.append(np.repeat(np.arange(len(lengths[span])), lengths[span]))
            names = [*by_text, "seq_idx"]
            packs.append(Pack(lengths[span], names, np.stack(rows), constants, keywords))
        return packs

    def _positions(self, ids: Sequence[int]) -> Sequence[int]:
        pad = self._position_origin
        if pad is None:
            return range(len(ids))
        # A text may spell out the padding token, which these models do not count.
        counts = accumulate(token != pad for token in ids)
        return [pad if token == pad else pad + n for token, n in zip(ids, counts, strict=True)]


def _split_in_order(lengths: Sequence[int], limit: int) -> Iterator[slice]:
    """Cut sequences into consecutive runs of at most `limit` tokens; a longer one runs alone."""
    start = tokens = 0
    for index, length in enumerate(lengths):
        if index > start and tokens + length > limit:
            yield slice(start, index)
            start, tokens = index, 0
        tokens += length
    yield slice(start, len(lengths))


def _position_origin(backbone: torch.nn.Module) -> int | None:
    """The padding id, if the model counts positions from it, as RoBERTa and its kin do."""
    table = getattr(getattr(backbone, "embeddings", None), "position_embeddings", None)
    return table.padding_idx if isinstance(table, torch.nn.Embedding) else None
