"""The decoder layer of Llama and its kin, computing the same in under half as many operations.

A step of decoding is so small that the number of operations, not their size, sets much of its time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ... import int8
from ...linears import ProductMaker, in_bfloat16, merged, on_cpu_in_float32, packed
from .forward import PagedPass

_LAYERS = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}
_MAKERS: dict[str | None, tuple[ProductMaker, ProductMaker]] = {
    None: (packed, packed),
    "bfloat16": (in_bfloat16, in_bfloat16),
    "int8": (int8.for_decoders, partial(int8.for_decoders, has_outliers=False)),
}
"""The second is for what attention gives, which has no outliers."""


def fuse(model: Any, still_right: Callable[[], bool], narrow: str | None) -> bool:
    """Replace the layers of a paged model, if they are of a known kind. Says whether it did.

    With `narrow`, the products are in bfloat16 or int8, and all else is computed in float32.
    """
    layers = getattr(model.base_model, "layers", None)
    if not layers or not all(map(_is_known, layers)):
        return False
    # One layer on trial shows whether this version of transformers computes what we do,
    # without holding two copies of the model.
    original = layers[0]
    try:
        layers[0] = FusedLayer(original, packed, packed)
    except AttributeError:
        return False
    right, layers[0] = still_right(), original
    if not right:
        return False
    make, make_out = _MAKERS[narrow]
    if narrow:
        _widen_rows(model)
    for index in range(len(layers)):
        layers[index] = FusedLayer(layers[index], make, make_out)
    head, model.lm_head = model.lm_head, nn.Module()
    model.lm_head.forward = merged(make, head)
    if narrow:  # A copy, since a view would keep the whole checkpoint's file mapped.
        table = model.get_input_embeddings().weight
        table.data = table.to(torch.bfloat16, copy=True)
    return True


def _widen_rows(model: Any) -> None:
    model.get_input_embeddings().register_forward_hook(lambda _, __, rows: rows.float())
    for name, module in model.named_modules():
        if name.endswith("norm"):
            module.float()


def _is_known(layer: Any) -> bool:
    # Quantised layers and adapters are not plain matrices.
    projections = [module for name, module in layer.named_modules() if name.endswith("_proj")]
    return (
        type(layer).__name__ in _LAYERS
        and layer.self_attn.config.hidden_act == "silu"
        and all(type(module) is nn.Linear for module in projections)
    )


class FusedLayer(nn.Module):
    """A decoder layer with the weights of `layer`, whose projections of one input are merged."""

    def __init__(self, layer: Any, make: ProductMaker, make_out: ProductMaker) -> None:
        super().__init__()
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        # Plain functions, since calling a module costs as much as a small operation.
        self._qkv = merged(make, attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = merged(make_out, attention.o_proj)
        self._gate_up = merged(make, mlp.gate_proj, mlp.up_proj)
        self._down = merged(make, mlp.down_proj)
        self._epsilon = config.rms_norm_eps
        self._attention_norm = _rms_norm(layer.input_layernorm.weight.data, self._epsilon)
        self._mlp_norm = _rms_norm(layer.post_attention_layernorm.weight.data, self._epsilon)
        self._heads = (config.num_attention_heads, config.num_key_value_heads)
        self._head_dim = attention.head_dim
        self._scale = attention.scaling
        self._window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
        self._head_norms = None
        if hasattr(attention, "q_norm"):
            norms = zip((attention.q_norm, attention.k_norm), self._heads, strict=True)
            self._head_norms = torch.cat([norm.weight.expand(heads, -1) for norm, heads in norms])

    def forward(
        self,
        hidden: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        pack: PagedPass,
        **_: Any,
    ) -> Tensor:
        tokens = hidden.shape[1]
        qkv = self._qkv(self._attention_norm(hidden))
        qk, v = qkv.view(tokens, -1, self._head_dim).split_with_sizes(
            (sum(self._heads), self._heads[1]), dim=1
        )
        if self._head_norms is not None:
            qk = torch.rms_norm(qk, (self._head_dim,), None, self._epsilon) * self._head_norms
        if pack.rotation is None:
            pack.rotation = _rotation(*position_embeddings)
        cos, sin = pack.rotation
        rotated = qk.roll(self._head_dim // 2, dims=2).mul_(sin).addcmul_(qk, cos)
        q, k = rotated.split_with_sizes(self._heads, dim=1)
        attended = pack.attend(q, k, v, self._scale, self._window, causal=True)
        hidden = self._out(attended.reshape(1, tokens, -1)).add_(hidden)

        gate, up = self._gate_up(self._mlp_norm(hidden)).chunk(2, dim=2)
        return self._down(nn.functional.silu(gate).mul_(up)).add_(hidden)


def _rms_norm(weight: Tensor, epsilon: float) -> Callable[[Tensor], Tensor]:
    """On a CPU, torch's own takes eight operations, and this four. Half precision needs torch's."""
    width = len(weight)
    if not on_cpu_in_float32(weight):
        return partial(torch.rms_norm, normalized_shape=(width,), weight=weight, eps=epsilon)
    scale: Tensor = weight * width**0.5
    least = torch.tensor((epsilon * width) ** 0.5)

    def norm(rows: Tensor) -> Tensor:
        return (rows * scale).div_(torch.linalg.vector_norm(rows, 2, -1, True).hypot_(least))

    return norm


def _rotation(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """As `[tokens, 1, dim]`, with the sign that turns a roll by half into a rotation."""
    first, second = sin.chunk(2, dim=2)
    return cos.transpose(0, 1), torch.cat((-first, second), dim=2).transpose(0, 1)
