"""What NVIDIA's driver says of this host, and why a GPU that the host has cannot be used.

Asking the driver loads it into the process, so a worker asks through `default_devices`, which
runs this module as a program.

The questions go to libcuda, which is the library that torch will load. nvidia-ml-py asks NVML
instead, which can tell neither whether libcuda loads and starts, nor which GPUs
CUDA_VISIBLE_DEVICES leaves. Those are the obstacles in tests/base/host/test_nvidia.py.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..errors import StartError

_LIBRARY = "libcuda.so.1"
# Where GKE, NVIDIA's GPU Operator and WSL put the library, which the loader may not search.
_FOLDERS = ("usr/local/nvidia/lib*", "run/nvidia/driver/usr/lib/*-linux-gnu", "usr/lib/wsl/lib")
_FIRST_DRIVER_OF_CUDA = {11: 450, 12: 525, 13: 580}
_NO_DEVICE = "CUDA_ERROR_NO_DEVICE"


class Host(NamedTuple):
    """The facts that decide whether a process can use this host's NVIDIA GPUs."""

    has_card: bool = False
    """Whether the PCI bus or /dev shows a GPU, usable or not."""
    load_error: str = ""
    """Why the driver's library did not load."""
    library_folder: str = ""
    """A usual folder that holds the library."""
    driver: str = ""
    """The driver's version, such as 580.65.06."""
    cuda: str = ""
    """The latest CUDA that the driver supports, such as 13.0."""
    init_error: str = ""
    """The name of the error with which the driver refused to start."""
    gpus: int = 0
    """The GPUs that the driver offers."""
    visible: str | None = None
    """The value of CUDA_VISIBLE_DEVICES."""


class TorchBuild(NamedTuple):
    """The installed torch, as far as it decides whether a GPU can be used."""

    version: str
    cuda: str | None
    """The CUDA that it was built for, or None."""


def inspect_host(root: Path = Path("/")) -> Host:
    """Load the driver into this process, and ask it. Files are looked for under `root`."""
    host = Host(_has_card(root), visible=os.environ.get("CUDA_VISIBLE_DEVICES"))
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError as error:
        found = (file for folder in _FOLDERS for file in root.glob(f"{folder}/{_LIBRARY}"))
        folder = next((str(file.parent) for file in found), "")
        return host._replace(load_error=str(error), library_folder=folder)
    cuda, count, error_name = ctypes.c_int(), ctypes.c_int(), ctypes.c_char_p()
    library.cuDriverGetVersion(ctypes.byref(cuda))
    # The library's name is a link to a file that is named for the driver's version.
    maps = Path("/proc/self/maps").read_text(errors="replace")
    mapped = re.search(r"libcuda\.so\.(\d{3,}[\d.]*)", maps)
    host = host._replace(
        driver=mapped[1] if mapped else "",
        cuda=f"{cuda.value // 1000}.{cuda.value % 1000 // 10}" if cuda.value else "",
    )
    if status := library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count)):
        library.cuGetErrorName(status, ctypes.byref(error_name))
        return host._replace(init_error=(error_name.value or b"error %d" % status).decode())
    return host._replace(gpus=count.value)


def _has_card(root: Path) -> bool:
    # 0x10de is NVIDIA, and class 0x03 is a display controller.
    return any(root.glob("dev/nvidia[0-9]*")) or any(
        vendor.read_text().strip() == "0x10de"
        and vendor.with_name("class").read_text().startswith("0x03")
        for vendor in root.glob("sys/bus/pci/devices/*/vendor")
    )


def diagnose(host: Host, torch: TorchBuild | None = None) -> str:
    """All that keeps a process from the host's GPUs, with the fixes; or "" if nothing does."""
    found = [*_driver_obstacles(host), *(_torch_obstacles(host, torch) if torch else [])]
    return ". Also, ".join(found)


def _driver_obstacles(host: Host) -> list[str]:
    if host.library_folder:
        return [
            f"the driver's library is in {host.library_folder}, but does not load "
            f"({host.load_error}); add that folder to LD_LIBRARY_PATH"
        ]
    if host.load_error and host.has_card:
        return [
            f"this host has an NVIDIA GPU, but the driver's library does not load "
            f"({host.load_error}); install the driver, add its folder to LD_LIBRARY_PATH, or "
            "give the container a GPU"
        ]
    if host.load_error or host.gpus:
        return []
    no_device = host.init_error in ("", _NO_DEVICE)
    if no_device and host.visible is not None:
        return [f"CUDA_VISIBLE_DEVICES is {host.visible!r}, which hides every GPU; unset it"]
    if no_device and not host.has_card:
        return []
    return [
        f"the NVIDIA driver does not start ({host.init_error or _NO_DEVICE}); see what nvidia-smi "
        "says, and reboot if the driver has just been upgraded"
    ]


def _torch_obstacles(host: Host, torch: TorchBuild) -> list[str]:
    if torch.cuda is None:
        return [f"torch {torch.version} is built without CUDA; install a CUDA build of torch"]
    # A driver runs any CUDA of its own major version, or of an earlier one.
    if not host.cuda or _major(host.cuda) >= _major(torch.cuda):
        return []
    first = _FIRST_DRIVER_OF_CUDA.get(_major(torch.cuda))
    driver = f"the NVIDIA driver {host.driver}".rstrip()
    return [
        f"{driver} supports CUDA up to {host.cuda}, but torch {torch.version} is built for CUDA "
        f"{torch.cuda}; upgrade the driver{f' to {first} or later' if first else ''}, or install "
        f"a torch built for CUDA {_major(host.cuda)}"
    ]


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def choose_devices(host: Host, require_gpu: bool) -> tuple[list[str], str]:
    """Each GPU that the driver offers, or else the CPU; and why a GPU is left unused, if one is."""
    if host.gpus:
        return [f"cuda:{number}" for number in range(host.gpus)], ""
    reason = diagnose(host)
    if require_gpu:
        reason = reason or "this host shows no NVIDIA GPU; give it one, or turn require_gpu off"
        raise StartError(f"require_gpu is on, and no GPU can be used: {reason}")
    return ["cpu"], reason


def default_devices(require_gpu: bool) -> tuple[list[str], str]:
    """`choose_devices` for this host, with the driver kept out of the calling process."""
    return choose_devices(_inspect_in_another_process(), require_gpu)


@cache
def _inspect_in_another_process() -> Host:
    ask = [sys.executable, "-P", "-m", __name__]
    done = subprocess.run(ask, capture_output=True, text=True, check=False)
    if done.returncode:
        return Host(init_error=f"the process that asked it ended with status {done.returncode}")
    return Host(*json.loads(done.stdout.splitlines()[-1]))


if __name__ == "__main__":
    print(json.dumps(inspect_host()))
