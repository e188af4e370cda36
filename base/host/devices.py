"""An instance's device: whether it is there, and what its errors mean. torch is optional."""

import importlib.util
import mmap
import re
import sys
from types import ModuleType

from ..errors import StartError
from ..records import Failure
from . import nvidia

_OUT_OF_MEMORY = re.compile(
    r"(CUDA|HIP|XPU|MPS)[\w :]* out of memory|CUBLAS_STATUS_ALLOC_FAILED|can't allocate memory"
)
_STICKY = re.compile(r"(CUDA|HIP) (driver )?error|device-side assert")


def select(device: str) -> None:
    """Check that the device can be used, and make it torch's current one."""
    if device == "cpu":
        return
    kind, _, number = device.partition(":")
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    if torch:
        backend = getattr(torch, kind)
        count, counter = backend.device_count() if backend.is_available() else 0, "torch"
    else:
        count = nvidia.inspect_host().gpus if kind == "cuda" else 0
        counter = "a machine without torch"
    if int(number or 0) >= count:
        missing = f"the device {device} is missing: {counter} sees {count} {kind} devices"
        raise StartError(missing + (_why_so_few_gpus(torch) if kind == "cuda" else ""))
    if torch and number:
        backend.set_device(int(number))


def _why_so_few_gpus(torch: ModuleType | None) -> str:
    if torch and torch.version.hip:  # AMD's GPUs also go by the name cuda.
        return ""
    host = nvidia.inspect_host()
    build = nvidia.TorchBuild(torch.__version__, torch.version.cuda) if torch else None
    if reason := nvidia.diagnose(host, build):
        return f", because {reason}"
    if host.gpus and host.visible is not None:
        return f", because CUDA_VISIBLE_DEVICES is {host.visible!r}; those are numbered from cuda:0"
    return "" if host.gpus else ", because this host shows no NVIDIA GPU"


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(_message(error)))


def raise_if_poisoned(error: BaseException, device: object) -> None:
    """Raise if, after this error, every later use of the device may fail too."""
    named = type(error).__name__ == "AcceleratorError"
    sticky = isinstance(error, RuntimeError) and (named or _STICKY.search(_message(error)))
    if sticky and not is_out_of_memory(error):
        raise error
    torch = sys.modules.get("torch")
    if torch and str(device).startswith("cuda") and torch.cuda.is_initialized():
        torch.cuda.synchronize(device)  # The handler may have hidden the device's error in its own.


def failure_of(error: BaseException, device: object) -> Failure:
    """What to tell a task of an error that the process can survive. Any other is raised."""
    raise_if_poisoned(error, device)
    return Failure.of(error, "out_of_memory" if is_out_of_memory(error) else "handler_error")


def _message(error: BaseException) -> str:
    return error.args[0] if error.args and isinstance(error.args[0], str) else ""


def memory_bytes(device: str) -> int:
    """What this process holds: on its GPU, or else in main memory. 0 if that cannot be told."""
    torch = sys.modules.get("torch")
    if torch and device.startswith("cuda"):
        return int(torch.cuda.memory_reserved(device))
    try:
        with open("/proc/self/statm") as sizes:
            return int(sizes.read().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


def free_cached_memory() -> None:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
