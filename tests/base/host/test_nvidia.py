"""Why a GPU cannot be used: from given facts, and from real workers on a stand-in driver."""

import os
import re
import shutil
import subprocess

import pytest

from jitney.base.errors import StartError
from jitney.base.host import nvidia
from jitney.base.host.nvidia import Host, TorchBuild, choose_devices, diagnose
from support.rig import Worker

WORKING = Host(has_card=True, driver="580.65.06", cuda="13.0", gpus=2)
NOT_FOUND = "libcuda.so.1: cannot open shared object file"
TORCH = TorchBuild("2.11.0+cu130", "13.0")

# Two GPUs behind driver 470, which CUDA_VISIBLE_DEVICES hides whatever it says.
DRIVER = """
#include <stdlib.h>
int cuDriverGetVersion(int *version) { *version = 11040; return 0; }
int cuInit(unsigned flags) { return getenv("CUDA_VISIBLE_DEVICES") ? 100 : 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuGetErrorName(int error, const char **name) { *name = "CUDA_ERROR_NO_DEVICE"; return 0; }
"""


@pytest.mark.parametrize(
    ("host", "torch", "told"),
    [
        (
            WORKING._replace(driver="550.54.15", cuda="12.4"),
            TORCH,
            r"550\.54\.15 supports CUDA up to 12\.4, .* for CUDA 13\.0; .* 580 or later",
        ),
        (WORKING, TorchBuild("2.13.0+cpu", None), r"2\.13\.0\+cpu is built without CUDA"),
        (
            Host(load_error=NOT_FOUND, library_folder="/usr/local/nvidia/lib64"),
            TORCH,
            "is in /usr/local/nvidia/lib64, .* add that folder to LD_LIBRARY_PATH",
        ),
        (Host(has_card=True, load_error=NOT_FOUND), TORCH, "install the driver"),
        (
            WORKING._replace(gpus=0, init_error="CUDA_ERROR_NO_DEVICE", visible=""),
            TorchBuild("2.13.0+cpu", None),
            "CUDA_VISIBLE_DEVICES is '', which hides every GPU.* Also, .* without CUDA",
        ),
        (
            WORKING._replace(gpus=0, init_error="CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", visible="0"),
            TORCH,
            r"^the NVIDIA driver does not start \(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH\)",
        ),
    ],
)
def test_each_obstacle_is_named_with_its_fix(host, torch, told):
    assert re.search(told, diagnose(host, torch))


@pytest.mark.parametrize(
    ("host", "torch"),
    [
        (WORKING, TORCH),
        (WORKING, TorchBuild("2.9.1+cu128", "12.8")),
        (WORKING._replace(driver="535.183.01", cuda="12.2"), TorchBuild("2.9.1+cu128", "12.8")),
        (Host(load_error=NOT_FOUND, visible=""), None),
        (Host(cuda="13.0", init_error="CUDA_ERROR_NO_DEVICE"), None),
    ],
)
def test_a_working_host_and_one_with_no_gpu_have_no_obstacle(host, torch):
    assert diagnose(host, torch) == ""


def test_require_gpu_takes_every_gpu_and_never_the_cpu():
    assert choose_devices(WORKING, require_gpu=True) == (["cuda:0", "cuda:1"], "")
    assert choose_devices(Host(load_error=NOT_FOUND), require_gpu=False) == (["cpu"], "")
    with pytest.raises(StartError, match="this host shows no NVIDIA GPU"):
        choose_devices(Host(load_error=NOT_FOUND), require_gpu=True)


@pytest.mark.parametrize(
    ("files", "has_card", "folder"),
    [
        ({"dev/nvidia0": "", "usr/local/nvidia/lib64/libnone.so": ""}, True, "nvidia/lib64"),
        ({"sys/bus/pci/devices/a/vendor": "0x10de\n", "sys/bus/pci/devices/a/class": "0x030200\n"},
         True, ""),
        ({"sys/bus/pci/devices/a/vendor": "0x10de\n", "sys/bus/pci/devices/a/class": "0x060400\n"},
         False, ""),
    ],
)  # fmt: skip
def test_a_card_and_a_library_off_the_path_are_found(
    tmp_path, monkeypatch, files, has_card, folder
):
    monkeypatch.setattr(nvidia, "_LIBRARY", "libnone.so")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    host = nvidia.inspect_host(tmp_path)
    assert host.has_card == has_card
    assert host.library_folder == (folder and f"{tmp_path}/usr/local/{folder}")
    assert "libnone.so" in host.load_error


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    """Processes that the test starts find the stand-in in place of any real driver."""
    if not (shutil.which("cc") and os.path.exists("/proc/self/maps")):
        pytest.skip("needs Linux and a C compiler")
    library = tmp_path / "libcuda.so.470.57.02"
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-o", library, "-"]
    subprocess.run(compiler, input=DRIVER, text=True, check=True)
    (tmp_path / "libcuda.so.1").symlink_to(library)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_a_gpu_that_torch_cannot_use_stops_the_start_with_the_reason(rig, old_driver):
    done = rig.cli("worker", "support.handlers:echo", "--instances", "cuda")
    cause = r"(torch \S+ is built without CUDA|the NVIDIA driver 470\.57\.02 supports CUDA up to)"
    assert done.returncode == 1
    assert re.search(f"error: the device cuda:0 is missing: .*, because {cause}", done.stderr)


def test_the_driver_is_asked_in_another_process(old_driver):
    nvidia._inspect_in_another_process.cache_clear()
    host = nvidia._inspect_in_another_process()
    nvidia._inspect_in_another_process.cache_clear()
    assert (host.driver, host.cuda, host.gpus) == ("470.57.02", "11.4", 2)
    with open("/proc/self/maps") as maps:
        assert "470.57.02" not in maps.read()


def test_falling_to_the_cpu_warns_or_with_require_gpu_stops(rig, old_driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    hidden = "CUDA_VISIBLE_DEVICES is '-1', which hides every GPU; unset it"
    done = rig.cli("worker", "support.handlers:echo", "--require-gpu")
    assert done.returncode == 1
    assert done.stderr == f"error: require_gpu is on, and no GPU can be used: {hidden}\n"

    # The rig's own way to start a worker always names its instances.
    worker = Worker(rig, "default", ["q=support.handlers:echo"], rig.folder, rig.environment)
    try:
        worker.await_serving()
    finally:
        worker.stop()
    assert [(e["level"], e["reason"]) for e in worker.events("gpu_unusable")] == [
        ("warning", hidden)
    ]
    assert worker.events("instance_ready")[0]["device"] == "cpu"
    named = rig.worker("q=support.handlers:echo", instances="cpu", require_gpu=True)
    assert not named.events("gpu_unusable")
