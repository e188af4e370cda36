"""Copies to and from the device that do not make the host wait for the work queued there.

That takes pinned memory. torch keeps a pool of it, and reuses no buffer before its copy has ended.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_pinning: set[torch.device] = set()


def upload(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    host = torch.as_tensor(values)
    return _through_pinned_memory(host, device) if device in _pinning else host.to(device)


def take_rows(tensor: Tensor, rows: list[int]) -> Tensor:
    """The rows, which are in ascending order. Indexing with a list would wait for the device."""
    if not rows or rows[-1] == len(rows) - 1:
        return tensor[: len(rows)]
    return tensor.index_select(0, upload(np.array(rows), tensor.device))


def download(*tensors: Tensor) -> Callable[[], list[list[Any]]]:
    """Start to copy, and return what reads the values. That waits for no work queued later."""
    device = tensors[0].device
    if device not in _pinning:
        return lambda: [tensor.tolist() for tensor in tensors]
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    copied = torch.cuda.current_stream(device).record_event()

    def read() -> list[list[Any]]:
        copied.synchronize()
        return [copy.tolist() for copy in copies]

    return read


def use_pinned_memory(device: torch.device) -> None:
    """Make every later upload to the device go through pinned memory, or raise if it cannot."""
    if device.type != "cuda":
        raise NotImplementedError(f"{device} is not a CUDA device")
    sent = torch.arange(8)
    if not torch.equal(_through_pinned_memory(sent, device).cpu(), sent):
        raise ValueError("a copy from pinned memory arrived changed")
    _pinning.add(device)


def _through_pinned_memory(host: Tensor, device: torch.device) -> Tensor:
    return host.pin_memory().to(device, non_blocking=True)
