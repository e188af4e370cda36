"""A speed-up that depends on the device is used only after it has passed a check at load."""

from collections.abc import Callable
from typing import TypeVar

import structlog
import torch

from ..base.errors import first_line

log = structlog.get_logger()

Checked = TypeVar("Checked")


def is_accelerator(device: torch.device) -> bool:
    """Whether each operation is a kernel launch, so that a few large ones beat many small ones."""
    return device.type != "cpu"


def attempt(name: str, device: torch.device, check: Callable[[], Checked]) -> Checked | None:
    """What `check` returns. If it raises: None, and a log event that says why."""
    try:
        return check()
    except Exception as error:  # a kernel, a driver or a model can object in any way it likes
        # Many CUDA errors here, such as a missing kernel, leave the device sound. Waiting for it
        # raises if this one did not.
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        log.info("speed_up_skipped", speed_up=name, device=str(device), reason=first_line(error))
        return None
