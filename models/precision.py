"""The number formats that a model can run in, and how far rounding may move its output."""

from typing import get_args

import torch
from torch import Tensor, nn

from ..config.settings import Dtype
from .linears import HAS_ONEDNN


class Overflow(ValueError):
    """A model's numbers grow too large for float16."""


def check_dtype(dtype: object) -> str:
    if dtype not in get_args(Dtype):
        raise ValueError(f"dtype must be one of {', '.join(get_args(Dtype))}, not {dtype!r}")
    return str(dtype)


def has_weights_in(model: nn.Module, dtype: torch.dtype) -> bool:
    return any(weight.dtype == dtype for weight in model.parameters())


def prefers_float32(device: torch.device) -> bool:
    """Most CPUs only emulate half precision, and on any CPU our faster layers need float32."""
    return device.type == "cpu"


def emulates_bfloat16(device: torch.device) -> bool:
    """Whether it is a GPU from before Ampere's generation, such as a T4, where that is slow."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return not torch.cuda.is_bf16_supported(including_emulation=False)


def cpu_has_bfloat16() -> bool:
    """Whether oneDNN multiplies it natively. It also offers to emulate it on older AVX-512 CPUs."""
    if not HAS_ONEDNN:
        return False
    is_emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return not is_emulated and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def require_close(
    rows: Tensor, expected: Tensor, dtype: torch.dtype, complaint: str, epsilons: int = 8
) -> float:
    """The largest relative distance between two rows, which rounding must explain.

    That is 1e-4, or in half precision, `epsilons` times the gap between neighbouring numbers.
    """
    if rows.shape != expected.shape:
        raise ValueError(f"{complaint} in shape: {list(rows.shape)}, not {list(expected.shape)}")
    rows, expected = rows.float(), expected.float()
    if rows.shape[-1] == 1:  # A lone score near zero has no scale, so the scores count as one row.
        rows, expected = rows.flatten(), expected.flatten()
    distance = float(((rows - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(1e-12)).max())
    limit = max(1e-4, epsilons * torch.finfo(dtype).eps)
    if not distance <= limit:  # NaN fails too.
        raise ValueError(f"{complaint} by {distance:.3g}, and the limit is {limit:.3g}")
    return distance
