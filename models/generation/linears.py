"""Lays weights out for the few rows that a step of decoding has. Their values do not change.

`nn.Linear`'s own layout makes a CPU's matrix product up to twice as slow for a few rows.
"""

from contextlib import suppress

import torch
from torch import Tensor, nn


class Projection(nn.Module):
    """Linear layers that read the same input, as one product."""

    def __init__(self, *linears: nn.Linear) -> None:
        super().__init__()
        self._weight = _stack([linear.weight.data for linear in linears])
        biased = linears[0].bias is not None
        self._bias = _stack([linear.bias.data for linear in linears]) if biased else None
        if _on_cpu_in_float32(self._weight):
            self._weight = _for_cpu(self._weight)
        self._packed = self._weight.is_mkldnn

    def forward(self, rows: Tensor) -> Tensor:
        if self._packed:
            return _packed_product(rows, self._weight, self._bias)
        return nn.functional.linear(rows, self._weight, self._bias)


def store_by_column(model: nn.Module) -> None:
    """For linear layers that must stay what they are, since the model may read their weights."""
    for module in model.modules():
        if type(module) is nn.Linear and _on_cpu_in_float32(module.weight):
            # A new parameter, so that embeddings tied to this one keep their rows contiguous.
            module.weight = nn.Parameter(_by_column(module.weight), requires_grad=False)


def _for_cpu(weight: Tensor) -> Tensor:
    # oneDNN's operators are the fastest, but are private to torch, and missing from some builds.
    with suppress(AttributeError, RuntimeError):
        packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, 8)
        _packed_product(weight[:1], packed, None)
        return packed
    return _by_column(weight)


def _packed_product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
    return product


def _by_column(weight: Tensor) -> Tensor:
    return weight.t().contiguous().t()


def _stack(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _on_cpu_in_float32(weight: Tensor) -> bool:
    return weight.device.type == "cpu" and weight.dtype == torch.float32
