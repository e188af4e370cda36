"""Turns on each speed-up that passes its check on this device, and logs why any other is off."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Protocol

import structlog
import torch

from ...base.errors import first_line
from ...base.host.devices import raise_if_poisoned
from .transfer import use_pinned_memory

log = structlog.get_logger()


class FastPath(Protocol):
    """A model that runs packs. Each method checks a speed-up, and changes nothing if it raises."""

    graph_count: int

    def use_attention_kernel(self) -> None: ...

    def use_cuda_graphs(self) -> None: ...


def is_accelerator(device: torch.device) -> bool:
    """Whether each operation is a kernel launch, so that a few large ones beat many small ones."""
    return device.type != "cpu"


def speed_up(
    path: FastPath | None, attention: str, device: torch.device, cuda_graphs: bool
) -> dict[str, int]:
    """Try every speed-up on an accelerator, and return what to log of each.

    `path` is None for a model that cannot run packs, `attention` is the name of the path's kernel,
    and `cuda_graphs` is the user's option.
    """
    pinned = attempt("pinned_memory", device, partial(use_pinned_memory, device))
    has_kernel = False
    if path is None:
        for name in (attention, "cuda_graphs"):
            _skip(name, device, "the model keeps its own attention")
    else:
        has_kernel = attempt(attention, device, path.use_attention_kernel)
        if not cuda_graphs:
            _skip("cuda_graphs", device, "the option cuda_graphs is false")
        elif not has_kernel:
            _skip("cuda_graphs", device, f"it needs {attention}, which is off")
        else:
            attempt("cuda_graphs", device, path.use_cuda_graphs)
    # Later collections would walk all that the load has left, and idle the device meanwhile.
    gc.collect()  # Garbage that is frozen would keep its tensors for good.
    gc.freeze()
    graphs = path.graph_count if path else 0
    return {"pinned_memory": pinned, attention: has_kernel, "cuda_graphs": graphs}


def attempt(name: str, device: torch.device, turn_on: Callable[[], object]) -> bool:
    """Whether `turn_on` returned. Its error is logged, or raised if it has ruined the device."""
    try:
        turn_on()
    except Exception as error:  # a kernel, a driver or a model can object in any way it likes
        if device.type == "cuda":
            # Many CUDA errors here, such as a missing kernel, leave the device sound. Waiting for
            # it raises if this one did not.
            torch.cuda.synchronize(device)
        else:
            raise_if_poisoned(error, device)
        _skip(name, device, first_line(error))
        return False
    return True


def _skip(name: str, device: torch.device, reason: str) -> None:
    log.info("speed_up_skipped", speed_up=name, device=str(device), reason=reason)
