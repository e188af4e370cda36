"""The kit: all that an offline host with its own torch lacks to run this checkout's tests.

    python benchmarks/gpu/kit.py build          make the kit, on a machine with a network
    python benchmarks/gpu/kit.py run ARGUMENTS  run this Python with the checkout and the kit

`run` changes nothing in the host's environment: what the host lacks goes into a temporary folder.
This file uses only the standard library, since it runs before anything is installed.
"""

import importlib.metadata
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KIT = ROOT / ".tools/gpu-kit"
MAX_BYTES = 45 * 2**20

_PYTHONS = ("3.11", "3.12")
# pip matches a platform's tag exactly. These admit the wheels that run on glibc 2.31 and later.
_PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(5, 32)))
_FROM_THE_HOST = {"numpy", "sentence-transformers", "torch", "transformers"}
# Only `pipeline` needs these, and the check does not run it. Their wheels take 49 MiB.
_LEFT_OUT = {"av", "pillow"}
_FOR_THE_TESTS = ["hypothesis", "psutil", "pytest>=8", "pytest-timeout"]
# torch reads a GPU's utilisation through this. Without it, the report lacks only that figure.
_OPTIONAL = ["nvidia-ml-py"]

# The server brings its own C library, which the host's locales and preloads may not suit.
_REDIS_LAUNCHER = """#!/bin/sh
lib="${{0%/*}}/../lib"
LC_ALL=C LD_PRELOAD= exec "$lib/{loader}" --library-path "$lib" "$lib/redis-server" "$@"
"""


def requirements() -> list[str]:
    """What jitney, its built-in handlers and the `gpu` tests need, less what the host must have."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], *project["optional-dependencies"]["models"]]
    return [one for one in needed if _name(one) not in _FROM_THE_HOST | _LEFT_OUT] + _FOR_THE_TESTS


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def build() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit("error: the kit takes this machine's Redis, so build it on x86-64 Linux")
    server = shutil.which("redis-server") or shutil.which("valkey-server")
    if not server:
        sys.exit("error: no redis-server or valkey-server is on PATH; `make gpu-kit` gets one")
    if not shutil.which("strip"):
        sys.exit("error: strip is not on PATH; install binutils")
    KIT.parent.mkdir(exist_ok=True)
    # Built apart, so that a failure never leaves half a kit.
    with tempfile.TemporaryDirectory(dir=KIT.parent) as scratch:
        kit = Path(scratch, "kit")
        copy_redis(Path(server), kit / "redis")
        _download_wheels(kit / "wheels")
        size = checked_size(kit)
        shutil.rmtree(KIT, ignore_errors=True)
        kit.rename(KIT)
    print(f"The kit is {KIT.relative_to(ROOT)} ({size / 2**20:.1f} MiB).")


def copy_redis(server: Path, folder: Path) -> None:
    """Make `folder`/bin/redis-server, which needs no library of the host that it runs on."""
    linked = subprocess.run(["ldd", server], capture_output=True, text=True).stdout
    libraries = [Path(path) for path in re.findall(r"(/.*) \(0x", linked)]
    loader = next((one.name for one in libraries if one.name.startswith("ld-")), None)
    if not loader:
        sys.exit(f"error: ldd cannot list the libraries of {server}; put another Redis on PATH")
    for part in ("bin", "lib"):
        (folder / part).mkdir(parents=True)
    for library in libraries:
        shutil.copy(library, folder / "lib")
    # Debugging symbols are most of conda-forge's build.
    subprocess.run(
        ["strip", "--strip-debug", "-o", folder / "lib/redis-server", server], check=True
    )
    (folder / "bin/redis-server").write_text(_REDIS_LAUNCHER.format(loader=loader))
    (folder / "bin/redis-server").chmod(0o755)


def _download_wheels(folder: Path) -> None:
    """The versions are those of requirements.txt. pip comes too, since a host may have none."""
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--dest={folder}", f"--constraint={ROOT / 'requirements.txt'}"]
    command += [f"--platform={tag}" for tag in _PLATFORMS]
    for python in _PYTHONS:
        wanted = [f"--python-version={python}", "pip", *requirements(), *_OPTIONAL]
        if subprocess.run([*command, *wanted]).returncode:
            sys.exit(f"error: pip could not download the wheels for Python {python}; see above")


def checked_size(kit: Path) -> int:
    sizes = {file: file.stat().st_size for file in kit.rglob("*") if file.is_file()}
    if (size := sum(sizes.values())) >= MAX_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        sys.exit(
            f"error: the kit takes {size / 2**20:.1f} MiB, and must stay under "
            f"{MAX_BYTES // 2**20}; start with {largest.name} ({sizes[largest] / 2**20:.1f} MiB)"
        )
    return size


def run(arguments: list[str]) -> int:
    """The checkout is importable as `jitney`, in that Python and in each one that it starts."""
    _require(sorted(_FROM_THE_HOST), "install them, or name another Python with PYTHON=")
    with tempfile.TemporaryDirectory(prefix="jitney-kit-") as site:
        path = os.environ.get("PATH", os.defpath)
        if KIT.exists():
            _install_what_is_lacking(site)
            path = f"{KIT / 'redis/bin'}{os.pathsep}{path}"
        else:
            fix = f"run `make gpu-kit` where there is a network, and copy {KIT.relative_to(ROOT)}"
            _require(requirements(), fix)
            if not (shutil.which("redis-server") or shutil.which("valkey-server")):
                sys.exit(f"error: no redis-server or valkey-server is on PATH; {fix}")
        Path(site, "jitney").symlink_to(ROOT)
        modules = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PATH": path, "PYTHONPATH": modules}
        with subprocess.Popen([sys.executable, *arguments], env=environment) as child:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends it to the child too.
            signal.signal(signal.SIGTERM, lambda *_: child.terminate())
            return child.wait()


def _require(wanted: list[str], fix: str) -> None:
    names = map(_name, wanted)
    if lacking := [name for name in names if not any(importlib.metadata.distributions(name=name))]:
        sys.exit(f"error: {sys.executable} lacks {', '.join(lacking)}; {fix}")


def _install_what_is_lacking(site: str) -> None:
    """A package of the host's is shadowed only if its version will not do."""
    # With --target, pip overlooks what is installed. So a dry run chooses the wheels first.
    plan = _pip_install("--dry-run", "--report=-", *requirements(), *_OPTIONAL)
    if wheels := [one["download_info"]["url"] for one in json.loads(plan)["install"]]:
        _pip_install("--no-deps", f"--target={site}", *wheels)


def _pip_install(*arguments: str) -> str:
    """Run the kit's own pip on the kit's wheels, with none of the host's pip settings."""
    (pip,) = (KIT / "wheels").glob("pip-*.whl")
    command = [sys.executable, str(pip / "pip"), "install", "--quiet", "--no-cache-dir"]
    command += ["--no-index", f"--find-links={KIT / 'wheels'}", "--root-user-action=ignore"]
    environment = {name: value for name, value in os.environ.items() if name[:4] != "PIP_"}
    environment["PIP_CONFIG_FILE"] = os.devnull
    done = subprocess.run([*command, *arguments], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(
            f"{done.stderr}error: the kit does not suit Python {platform.python_version()} here. "
            f"It has wheels for {' and '.join(_PYTHONS)} on x86-64 Linux; if pyproject.toml has "
            "changed, run `make gpu-kit` again"
        )
    return done.stdout


if __name__ == "__main__":
    if sys.argv[1:] == ["build"]:
        build()
    elif sys.argv[1:2] == ["run"]:
        sys.exit(run(sys.argv[2:]))
    else:
        sys.exit(__doc__)
