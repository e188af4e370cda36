"""The number formats that a model can run in, and how far rounding may move its output."""

from typing import get_args

import torch
from torch import Tensor

from ..config.settings import Dtype


def check_dtype(dtype: object) -> str:
    if dtype not in get_args(Dtype):
        raise ValueError(f"dtype must be one of {', '.join(get_args(Dtype))}, not {dtype!r}")
    return str(dtype)


def require_close(
    rows: Tensor, expected: Tensor, dtype: torch.dtype, complaint: str, epsilons: int = 8
) -> float:
    """The largest relative distance between two rows, which rounding must explain.

    That is 1e-4, or in half precision, `epsilons` times the gap between neighbouring numbers.
    """
    if rows.shape != expected.shape:
        raise ValueError(f"{complaint} in shape: {list(rows.shape)}, not {list(expected.shape)}")
    rows, expected = rows.float(), expected.float()
    distance = float(((rows - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(1e-12)).max())
    if not distance <= max(1e-4, epsilons * torch.finfo(dtype).eps):  # NaN fails too.
        raise ValueError(f"{complaint} by {distance:.0e}")
    return distance
