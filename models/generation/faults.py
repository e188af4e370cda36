"""Whose fault an error in the model is: the device's, the step's size, or one request's."""

import torch

from ...base.records import Failure

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY)


def raise_if_poisoned(error: Exception, device: torch.device) -> None:
    """Raise if every later use of the device may fail too."""
    if isinstance(error, torch.AcceleratorError) and not is_out_of_memory(error):
        raise error
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # A poisoned device raises here.


def failure_of(error: Exception, device: torch.device) -> Failure:
    """What to tell a request of an error that the process can survive. Any other is raised."""
    raise_if_poisoned(error, device)
    return Failure.of(error, "out_of_memory" if is_out_of_memory(error) else "handler_error")
