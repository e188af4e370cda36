"""The most tokens that a sentence-transformers model reads of one text, found as it loads."""

import sys
from collections.abc import Callable

from sentence_transformers.base.modules import Transformer
from torch import nn

from ..lengths import position_limit
from .calls import Model, Text, count_tokens, truncating_static_tokenizers
from .prompts import Prompt

_TRIED_WORDS = (2**10, 2**14, 2**17)


def correct_limits(model: Model) -> None:
    """Lower each configured limit to what the model has positions for."""
    for module in model.modules():
        if isinstance(module, Transformer) and (positions := _table_limit(module.auto_model)):
            for setting in ("max_seq_length", "query_length", "document_length"):
                if (getattr(module, setting) or 0) > positions:
                    setattr(module, setting, positions)


def find_limit(model: Model, route: Prompt, text_of: Callable[[int], Text]) -> int:
    """The length to which the library cuts a long text. `text_of` makes one of so many words.

    It is observed, since any of several settings may decide it, in any of a router's modules.
    """
    has_transformer = any(isinstance(module, Transformer) for module in model.modules())
    if not (has_transformer or truncating_static_tokenizers(model)):
        return sys.maxsize
    for text in map(text_of, _TRIED_WORDS):
        kept = count_tokens(model, text, route, truncated=True)
        if kept < count_tokens(model, text, route):
            return kept
    return int(min(model.max_seq_length or sys.maxsize, sys.maxsize))


def _table_limit(backbone: nn.Module) -> int | None:
    """A model with no table of positions, such as a rotary one, may be set to read further."""
    has_table = any(
        isinstance(module, nn.Embedding) and ("position" in name or name.endswith("wpe"))
        for name, module in backbone.named_modules()
    )
    return position_limit(backbone) if has_table else None
