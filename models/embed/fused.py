"""The layer of BERT and its kin for a pack, computing the same with fewer passes over memory.

The query, key and value come from one product, so their input is rounded once. The activation and
the sums work in place.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..attention import PackAttention
from ..linears import ProductMaker, merged

_LAYERS = {"BertLayer", "RobertaLayer", "XLMRobertaLayer", "CamembertLayer", "ElectraLayer"}


def fuse_layers(model: nn.Module, make: ProductMaker) -> set[nn.Module]:
    """Change each layer of a known kind, and return the modules that it no longer calls."""
    layers = [module for module in model.modules() if _is_known(module)]
    for layer in layers:
        _fuse(layer, make)
    return {module for layer in layers for module in layer.modules()}


def _is_known(layer: Any) -> bool:
    # A model's own code may reuse these names, and adapters are not plain matrices.
    return (
        type(layer).__name__ in _LAYERS
        and type(layer).__module__.startswith("transformers.models.")
        and not layer.is_decoder
        and layer.attention.self.config.hidden_act == "gelu"
        and sum(type(module) is nn.Linear for module in layer.modules()) == 6
    )


def _fuse(layer: Any, make: ProductMaker) -> None:
    """Its two halves stay separate calls, since a hook between them may keep only some tokens."""
    own, first, second = layer.attention.self, layer.attention.output, layer.output
    qkv, out = merged(make, own.query, own.key, own.value), merged(make, first.dense)
    up, down = merged(make, layer.intermediate.dense), merged(make, second.dense)

    def attention(hidden: Tensor, *_: Any, pack: PackAttention, **__: Any) -> tuple[Tensor, None]:
        q, k, v = qkv(hidden).view(hidden.shape[1], 3, own.num_attention_heads, -1).unbind(1)
        attended = pack.attend(q, k, v, own.scaling, None, causal=False)
        return first.LayerNorm(out(attended.reshape(hidden.shape)).add_(hidden)), None

    def feed_forward(hidden: Tensor) -> Any:
        return second.LayerNorm(down(torch.ops.aten.gelu_(up(hidden))).add_(hidden))

    layer.attention.forward, layer.feed_forward_chunk = attention, feed_forward
