"""Puts jitney's attention in the place of a transformers model's own, so that it can run a pack.

A pack is one row that holds many sequences end to end, and a token must see only its own sequence.
Where they lie travels as the keyword `pack` of the model's call, so there is no global state.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from transformers import AttentionInterface

from ..base.errors import first_line
from ..base.host.devices import raise_if_poisoned

Checked = TypeVar("Checked")

_IMPLEMENTATION = "jitney"
# These may take effect only on texts longer than any probe, so they are refused outright.
_UNSUPPORTED = ("softcap", "position_bias", "s_aux")


class PackAttention(Protocol):
    """The attention of one pack. It is built once for a pass, and every layer calls it in turn."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None, causal: bool
    ) -> Tensor:
        """Every tensor is `[tokens, heads, dim]`. `window` is the layer's sliding window."""


class CannotPack(Exception):
    """The model must keep its own attention, for the reason in the message."""


def replace_attention(model: Any, check: Callable[[], Checked]) -> Checked:
    """Replace the model's attention, and return what `check` then returns.

    If `check` raises, the model gets its own attention back and this raises `CannotPack`. An error
    that leaves the device unusable is raised as it is, since no slower path would work either.
    """
    if not model.is_backend_compatible():
        raise CannotPack(f"{type(model).__name__} does not let its attention be replaced")
    own = model.config._attn_implementation
    try:
        model.set_attn_implementation(_IMPLEMENTATION)
        return check()
    except Exception as error:  # a model can object to packing in any way it likes
        raise_if_poisoned(error, model.device)
        model.set_attn_implementation(own)
        raise CannotPack(first_line(error)) from error


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    pack: PackAttention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Take `[1, heads, tokens, dim]` and return `[1, tokens, heads, dim]`."""
    if attention_mask is not None:
        raise NotImplementedError("the model builds its own attention mask")
    for name in _UNSUPPORTED:
        if keywords.get(name) is not None:
            raise NotImplementedError(f"the model's attention uses {name}")
    if is_causal is None:
        is_causal = bool(getattr(module, "is_causal", False))
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    return pack.attend(q, k, v, scaling, sliding_window, is_causal)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attention)
