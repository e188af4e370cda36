"""Gives a model on a CPU the fastest linear layers for its `dtype`.

For bfloat16 and int8 the model comes in float32, and all but its linear layers stay in that.
"""

from collections.abc import Callable

import structlog
import torch
from torch import Tensor, nn

from ...base.host.allocator import return_freed_memory
from .. import int8, linears
from ..precision import cpu_has_bfloat16, require_close
from .fused import fuse_layers
from .packed import PackedEncoder
from .padded import PaddedEncoder
from .streams import in_streams

log = structlog.get_logger()

_MAX_COPIED_BYTES = 2**30
_EPSILONS = 32
"""How far rounding may move a vector, in bfloat16's epsilons: a quarter, to a cosine near 0.97."""


def speed_up(
    model: nn.Module,
    encoder: PackedEncoder | PaddedEncoder,
    dtype: str,
    probe: Callable[[], list[tuple[Tensor, Tensor]]],
) -> dict[str, str]:
    """Returns what to log. `probe` gives outputs of the encoder, each with the plain one."""
    if dtype == "bfloat16" and not cpu_has_bfloat16():
        dtype = "float32"
        log.warning("dtype_replaced", dtype=dtype, reason="the CPU has no native bfloat16")
    if dtype not in ("bfloat16", "int8"):
        small = sum(weight.nbytes for weight in model.parameters()) <= _MAX_COPIED_BYTES
        linears.replace_products(model.modules(), linears.packed if small else linears.unpacked)
        return {}
    make = int8.for_encoders if dtype == "int8" else linears.in_bfloat16
    # A head stays wide, since bfloat16 has so few numbers that scores would often tie.
    rounded = set(model.modules()) if dtype == "int8" else _in_lists_of_layers(model)
    if isinstance(encoder, PackedEncoder):
        fused = fuse_layers(encoder.backbone, make)
        linears.replace_products(rounded - fused, make)
        encoder.run = in_streams(encoder.run)
    else:
        linears.replace_products(rounded, make)
    complaint = f"set dtype to float32, since {dtype} moves this model's output"
    for rows, expected in probe():
        require_close(rows, expected, torch.bfloat16, complaint, _EPSILONS)
    _drop_weights(rounded, lambda: all(rows.isfinite().all() for rows, _ in probe()))
    return_freed_memory()
    return {"dtype": dtype}


def _in_lists_of_layers(model: nn.Module) -> set[nn.Module]:
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return {module for layers in lists for module in layers.modules()}


def _drop_weights(modules: set[nn.Module], is_finite: Callable[[], bool]) -> None:
    """Put one NaN in place of each linear layer's weight, unless the model reads the values."""
    weights = {module: module.weight for module in modules if type(module) is nn.Linear}
    for module, weight in weights.items():
        module.weight = nn.Parameter(torch.tensor(torch.nan).expand_as(weight), requires_grad=False)
    if not is_finite():
        for module, weight in weights.items():
            module.weight = weight
