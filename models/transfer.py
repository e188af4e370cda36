"""Copies to the device that do not make the host wait for the work already queued there.

That takes pinned memory. torch keeps a pool of it, and reuses no buffer before its copy has ended.
"""

from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from .speed_ups import attempt


def upload(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    host = torch.as_tensor(values)
    return host.pin_memory().to(device, non_blocking=True) if _pins(device) else host.to(device)


@cache
def _pins(device: torch.device) -> bool:
    def round_trip() -> bool:
        sent = torch.arange(8)
        if not torch.equal(sent.pin_memory().to(device, non_blocking=True).cpu(), sent):
            raise ValueError("a copy from pinned memory arrived changed")
        return True

    return device.type == "cuda" and bool(attempt("pinned_memory", device, round_trip))
