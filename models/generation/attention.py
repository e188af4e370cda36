"""One forward pass over a packed row, whose attention writes to the pool and reads from it.

A token sees only the earlier tokens of its own sequence. The step travels as a keyword of the
model's call, so there is no global state.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from .layout import Group, Layout
from .pool import Pool

IMPLEMENTATION = "jitney_paged"

# A probe may not show what these do, so they are refused outright.
_UNSUPPORTED = ("softcap", "position_bias", "s_aux")


@dataclass
class PagedPass:
    layout: Layout
    pool: Pool
    windows: list[int | None] = field(default_factory=list)
    """The sliding window of each layer that has attended so far."""
    rotation: tuple[Tensor, Tensor] | None = None
    """What the first fused layer makes of the position embeddings, kept for the others."""

    def run(self, model: Any) -> Tensor:
        """The logits of each piece that samples, in order."""
        output = model(
            input_ids=self.layout.tokens[None],
            position_ids=self.layout.positions[None],
            use_cache=False,
            logits_to_keep=self.layout.sampled,
            paged_pass=self,
        )
        logits: Tensor = output.logits[0]
        return logits

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """The next layer's attention. Every tensor is `[tokens, heads, dim]`."""
        layer = self.pool.write(len(self.windows), self.layout.written, torch.cat((k, v), dim=2))
        self.windows.append(window)
        groups, rows = self.layout.groups(window, q.dtype)
        if rows is None:
            return _attend(groups[0], q, layer, scale, self.layout.batched)
        outputs = [
            _attend(group, q.index_select(0, group.queries), layer, scale, self.layout.batched)
            for group in groups
        ]
        return torch.cat(outputs).index_select(0, rows)


def _paged_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    paged_pass: PagedPass,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Take `[1, heads, tokens, dim]` and return `[1, tokens, heads, dim]`."""
    if attention_mask is not None:
        raise NotImplementedError("the model builds its own attention mask")
    for name in _UNSUPPORTED:
        if keywords.get(name) is not None:
            raise NotImplementedError(f"the model's attention uses {name}")
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    return paged_pass.attend(q, k, v, scaling, sliding_window)[None], None


def _attend(group: Group, q: Tensor, layer: Tensor, scale: float | None, batched: bool) -> Tensor:
    tokens, heads, dim = q.shape
    _, key_heads, both = layer.shape
    kv = layer.index_select(0, group.slots).view(group.size, -1, key_heads, both).transpose(1, 2)
    if tokens == group.size:
        # One token each: the heads that share a key can stand in for tokens, with no copy of it.
        q = q.view(group.size, key_heads, -1, dim)
        k, v = kv.split_with_sizes((dim, both - dim), dim=3)
        output = scaled_dot_product_attention(q, k, v, group.mask, scale=scale)
        return output.reshape(group.size, heads, -1)
    if heads > key_heads and batched:  # CUDA's kernel for masks takes no shared keys.
        kv = kv.repeat_interleave(heads // key_heads, dim=1)
    q = q.view(group.size, -1, heads, dim).transpose(1, 2)
    k, v = kv.split_with_sizes((dim, both - dim), dim=3)
    output = scaled_dot_product_attention(
        q, k, v, group.mask, is_causal=group.mask is None, scale=scale, enable_gqa=not batched
    )
    return output.transpose(1, 2).flatten(0, 1)


AttentionInterface.register(IMPLEMENTATION, _paged_attention)
