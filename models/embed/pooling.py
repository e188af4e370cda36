"""From the tokens of a pack to one row for each of its texts.

sentence-transformers 6.0 does not pool a pack well enough. It reads lengths back from the device,
which a CUDA graph cannot do. It also adds up a pack in half precision, and takes the prompt's first
token for a text's own. A cross-encoder's head knows nothing of packs at all.
"""

from typing import Any

import torch
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import Tensor, nn

from ..attention import CannotPack


class PackPooling(nn.Module):
    """Takes the place of a model's `Pooling`, which still pools every batch that is not a pack."""

    def __init__(self, own: Pooling) -> None:
        super().__init__()
        self._own = own

    def forward(self, features: dict[str, Any]) -> dict[str, Any]:
        if "pack" not in features:
            return self._own.forward(features)
        dtype = features["token_embeddings"].dtype
        return features | {"sentence_embedding": self._pool(features).to(dtype)}

    def _pool(self, features: dict[str, Any]) -> Tensor:
        tokens: Tensor = features["token_embeddings"][0].float()
        offsets: Tensor = features["cu_seq_lens_q"]
        lengths = offsets[1:] - offsets[:-1]
        left_out = 0 if self._own.include_prompt else features.get("prompt_length", 0)
        if self._own.pooling_mode == "mean" and not left_out:
            return _means(tokens, features)
        if self._own.pooling_mode == "cls" and left_out:
            return tokens[offsets[:-1] + torch.where(lengths > left_out, left_out, 0)]
        in_float32 = features | {"token_embeddings": tokens[None]}
        pooled: Tensor = self._own.forward(in_float32)["sentence_embedding"]
        return pooled


def keep_scored_tokens(backbone: nn.Module, last: bool) -> None:
    """Make the final layer turn a pack into a batch, of only the first or last token of each text.

    The head then reads those as it reads any batch. In BERT and its kin, what follows that layer's
    attention treats each token alone, so the other tokens are spared its feed-forward part too.
    A ModernBERT head may read the mean of a text's tokens, and is then given that as the one token.
    """
    if getattr(backbone.config, "classifier_pooling", None) == "mean":
        backbone.get_submodule("model").register_forward_hook(_average_texts, with_kwargs=True)
        return
    stacks = [module for module in backbone.modules() if isinstance(module, nn.ModuleList)]
    if not any(stacks):
        raise CannotPack("the model has no list of layers")
    layer = max(stacks, key=len)[-1]

    def keep(_: nn.Module, __: Any, keywords: dict[str, Any], output: Any) -> Any:
        if "pack" not in keywords:
            return output
        offsets = keywords["cu_seq_lens_q"]
        places = offsets[1:] - 1 if last else offsets[:-1]
        if isinstance(output, Tensor):
            return output[0, places, None]
        return output[0][0, places, None], *output[1:]

    is_like_bert = hasattr(layer, "feed_forward_chunk") and hasattr(layer, "attention")
    point = layer.get_submodule("attention") if is_like_bert else layer
    point.register_forward_hook(keep, with_kwargs=True)


def _average_texts(_: nn.Module, __: Any, keywords: dict[str, Any], output: Any) -> None:
    if "pack" in keywords:
        tokens = output.last_hidden_state[0]
        output.last_hidden_state = _means(tokens.float(), keywords).to(tokens.dtype)[:, None]


def _means(tokens: Tensor, features: dict[str, Any]) -> Tensor:
    """The mean of each text's rows of `tokens`."""
    lengths: Tensor = features["cu_seq_lens_q"].diff()
    sums = tokens.new_zeros(len(lengths), tokens.shape[1])
    sums.index_add_(0, features["seq_idx"][0], tokens)
    return sums / lengths.clamp(min=1)[:, None]
