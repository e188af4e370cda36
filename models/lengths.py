"""How many tokens a model can read at once, and what happens to a text that has more."""

from typing import Any, Literal

from torch import nn

LongText = Literal["refuse", "truncate", "split"]


class TextTooLong(ValueError):
    """A text has more tokens than the model reads. The gateway knows this error by its name."""


def position_limit(model: Any) -> int | None:
    """The most tokens that a transformers model has positions for, or None if it names no limit.

    A tokeniser may know no limit, or a higher one. RoBERTa and its kin number their positions from
    after the padding token's id, so their table has room for fewer tokens than it has rows.
    """
    limits = [getattr(model.config.get_text_config(), "max_position_embeddings", None)]
    for name, module in model.named_modules():
        is_table = name.endswith("position_embeddings") and isinstance(module, nn.Embedding)
        if is_table and module.padding_idx is not None:
            limits.append(module.num_embeddings - module.padding_idx - 1)
    return min((limit for limit in limits if limit and limit > 0), default=None)
