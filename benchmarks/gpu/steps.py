"""python -m benchmarks.gpu.steps DEVICE DTYPE STEP FOLDER: one step of the check.

Each finding is written at once, so that it survives a crash later in the step.
"""

import importlib.metadata
import json
import platform
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from jitney.base.errors import StartError
from jitney.base.host import devices, nvidia
from jitney.base.host.cpus import usable_cpus

from .report import Finding

_PACKAGES = ("torch", "transformers", "sentence-transformers", "numpy")


def main(device: str, dtype: str, step: str, scratch: str) -> int:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A step that overruns is ended with SIGABRT.
    folder = Path(scratch)

    def record(finding: Finding) -> None:
        with (folder / "findings").open("a") as findings:
            print(json.dumps(finding), file=findings)

    if step in ("model tests", "worker tests"):
        from . import testing

        return testing.run(step == "model tests", device, record)
    if step == "host":
        findings = _host(device, dtype)
    else:
        from . import serving

        findings = getattr(serving, step)(device, dtype, folder)
    try:
        for finding in findings:
            record(finding)
    except StartError as error:
        record(Finding("start", str(error), "FAILED"))
    return 0


def _host(device: str, dtype: str) -> Iterator[Finding]:
    yield Finding("Python", platform.python_version())
    for package in _PACKAGES:
        yield Finding(package, importlib.metadata.version(package))
    redis = subprocess.check_output(
        [shutil.which("redis-server") or "valkey-server", "--version"], text=True
    )
    yield Finding("Redis", redis.partition(" sha=")[0])
    yield Finding("CPUs", str(usable_cpus()))
    host = nvidia.inspect_host()
    driver = f"{host.driver or 'of unknown version'}, for CUDA up to {host.cuda}"
    yield Finding("NVIDIA driver", driver if host.cuda else "none")

    import torch

    yield Finding("torch's CUDA", torch.version.cuda or "none")
    devices.select(device)
    yield Finding("precision", dtype)
    if device == "cpu":
        yield Finding("card", "none: these are tiny models on a CPU, and no CUDA code ran")
        return
    card = torch.cuda.get_device_properties(device)
    free_bytes, _ = torch.cuda.mem_get_info(device)
    memory = f"{free_bytes / 2**30:.0f} of {card.total_memory / 2**30:.0f} GiB free"
    yield Finding("card", f"{card.name}, compute capability {card.major}.{card.minor}, {memory}")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
