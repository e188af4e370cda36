"""What a figure depends on: the CPU, its features, and the versions of all that is measured."""

import os
import platform
import re
import shutil
import subprocess
import tomllib
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
PEERS_ENVIRONMENT = ROOT / ".tools/peers"
LLAMA_SERVER = ROOT / ".tools/llama-native/bin/llama-server"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_FEATURES = (
    *("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8", "amx_bf16"),
    *("asimddp", "i8mm", "bf16", "sve"),  # These are Arm's.
)
"""Those that decide the speed of a matrix product, as Linux names them."""
_OURS = ("torch", "transformers", "sentence-transformers")
_PEERS = (
    *("celery", "celery-batches", "dramatiq", "litserve", "mosec"),
    *("infinity_emb", "onnxruntime", "ctranslate2", "openvino"),
)


def has_bfloat16() -> bool:
    return any(feature.endswith("bf16") for feature in _features())


def describe() -> str:
    """A paragraph for the head of a report."""
    (cpu, *_) = _cpu_info("model name") or [platform.machine()]
    features = ", ".join(_features()) or "none known"
    server = shutil.which("redis-server") or shutil.which("valkey-server")
    versions = [
        f"jitney {tomllib.loads((ROOT / 'pyproject.toml').read_text())['project']['version']}",
        f"Python {platform.python_version()}",
        *_said(server, r"(\w+) server v=(\S+)", r"\1 \2"),
        *_installed(_OURS),
        *_installed(_PEERS, path=[*map(str, PEERS_ENVIRONMENT.glob("lib/*/site-packages"))]),
        *_said(LLAMA_SERVER, r"llama-cpp-python-([\d.]+)", r"llama.cpp from llama-cpp-python \1"),
    ]
    return (
        f"The CPU is {cpu}, with {CORES} cores and these features: {features}. "
        f"The versions are {', '.join(versions)}."
    )


def _features() -> list[str]:
    present = " ".join(_cpu_info("flags|Features")).split()
    return [feature for feature in _FEATURES if feature in present]


def _cpu_info(names: str) -> list[str]:
    file = Path("/proc/cpuinfo")
    return re.findall(rf"(?m)^(?:{names})\s*: (.*)", file.read_text() if file.exists() else "")


def _installed(names: tuple[str, ...], **where: Any) -> list[str]:
    found = {one.name: one.version for one in distributions(**where)}
    return [f"{name} {found[name]}" for name in names if name in found]


def _said(program: str | Path | None, pattern: str, form: str) -> list[str]:
    """What the program says of its version, if it is there."""
    if not (program and shutil.which(program)):
        return []
    said = subprocess.check_output([program, "--version"], stderr=subprocess.STDOUT, text=True)
    return [match.expand(form) for match in re.finditer(pattern, said)]
