"""Faster forms of a linear layer on a CPU. In float32, its values do not change.

torch's own product leaves the widest instructions of some CPUs unused, and `nn.Linear`'s layout
makes it up to twice as slow for a few rows. oneDNN's operators have neither fault, but are private
to torch, and missing from some builds.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

HAS_ONEDNN: bool = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]

Product = Callable[[Tensor], Tensor]
"""What a linear layer does to its input."""
ProductMaker = Callable[[Tensor, Tensor | None], Product]
"""Makes a product from a weight and a bias."""


def merged(make: ProductMaker, *linears: nn.Linear) -> Product:
    """Linear layers that read the same input, as one product."""
    biased = linears[0].bias is not None
    bias = _stack([linear.bias.data for linear in linears]) if biased else None
    return make(_stack([linear.weight.data for linear in linears]), bias)


def replace_products(modules: Iterable[nn.Module], make: ProductMaker) -> None:
    """The layers keep their weights, since the model may read them."""
    for module in modules:
        if type(module) is nn.Linear and on_cpu_in_float32(module.weight):
            module.forward = merged(make, module)  # type: ignore[assignment,method-assign]


def store_by_column(model: nn.Module) -> None:
    """Suits a few rows, and unlike a packed product, needs no second copy of the weights."""
    for module in model.modules():
        if type(module) is nn.Linear and on_cpu_in_float32(module.weight):
            # A new parameter, so that embeddings tied to this one keep their rows contiguous.
            module.weight = nn.Parameter(_by_column(module.weight), requires_grad=False)


def packed(weight: Tensor, bias: Tensor | None) -> Product:
    """The fastest product, which holds its own copy of the weight."""
    if on_cpu_in_float32(weight):
        with suppress(AttributeError, RuntimeError):
            return _by_onednn(torch.ops.mkldnn._reorder_linear_weight(weight, 8), bias)
        weight = _by_column(weight)
    return partial(nn.functional.linear, weight=weight, bias=bias)


def in_bfloat16(weight: Tensor, bias: Tensor | None) -> Product:
    """Takes and gives float32, and multiplies in bfloat16. It needs a CPU that has that."""
    prepared = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16().contiguous(), 8)
    product = _by_onednn(prepared, None if bias is None else bias.bfloat16())
    return lambda rows: product(rows.bfloat16()).float()


def unpacked(weight: Tensor, bias: Tensor | None) -> Product:
    """A product that shares the weight, and lays it out anew in each call."""
    with suppress(AttributeError, RuntimeError):
        return _by_onednn(weight, bias)
    return partial(nn.functional.linear, weight=weight, bias=bias)


def _by_onednn(weight: Tensor, bias: Tensor | None) -> Product:
    operator = torch.ops.mkldnn._linear_pointwise.default

    def product(rows: Tensor) -> Tensor:
        output: Tensor = operator(rows, weight, bias, "none", [], "")
        return output

    product(torch.zeros(1, weight.shape[1], dtype=weight.dtype))
    return product


def _by_column(weight: Tensor) -> Tensor:
    return weight.t().contiguous().t()


def _stack(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def on_cpu_in_float32(weight: Tensor) -> bool:
    return weight.device.type == "cpu" and weight.dtype == torch.float32
