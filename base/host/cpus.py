"""How many CPUs this process may use, and the thread pools' sizes that follow from that.

Math libraries size their pools from the host's cores. In a container that may use only a few of
them, the surplus threads spin through the CPU quota, and the whole process is then throttled.

loky's `cpu_count` reads only the quota at the top of /sys/fs/cgroup, so it misses that of a systemd
service or a parent group. It also rounds up, which gives more threads than the quota pays for.
tests/base/host/test_cpus.py has both cases.
"""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath


def thread_variables(
    sharing: int, environment: Mapping[str, str], root: Path = Path("/")
) -> dict[str, str]:
    """The variables to add to `environment` for one of `sharing` processes that split the CPUs.

    There are none if the process has the whole host, where the libraries choose well.
    """
    threads = max(1, usable_cpus(root) // sharing)
    if threads == os.cpu_count():
        return {}
    # torch, MKL and OpenBLAS all follow OMP_NUM_THREADS. Their own variables would override a
    # value that the user gave it, so they are left unset. Rayon is the pool of `tokenizers`.
    pools = (["OMP_NUM_THREADS"], ["RAYON_NUM_THREADS", "RAYON_RS_NUM_CPUS"])
    return {names[0]: str(threads) for names in pools if environment.keys().isdisjoint(names)}


def usable_cpus(root: Path = Path("/")) -> int:
    """The least of the affinity mask and every CPU quota above this process, in whole CPUs.

    /proc and the cgroups are looked for under `root`.
    """
    has_mask = hasattr(os, "sched_getaffinity")  # macOS has none.
    allowed = len(os.sched_getaffinity(0)) if has_mask else os.cpu_count() or 1
    return max(1, int(min([allowed, *map(_quota, cgroups(root))])))


def cgroups(root: Path) -> Iterator[Path]:
    """The folders of this process's cgroups that may hold a limit, and those above them."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
        mounts = (root / "proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return
    groups = {}
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in mounts:
        mount, _, filesystem = line.partition(" - ")
        if member := groups.get(filesystem.partition(" ")[0]):
            # A container's mount may show only a branch of the tree, which starts at `top`.
            top, mount_point = mount.split()[3:5]
            below = member.relative_to(top) if member.is_relative_to(top) else PurePosixPath()
            yield from (root / mount_point[1:] / part for part in (below, *below.parents))


def _quota(group: Path) -> float:
    """The CPUs that a cgroup allows. With no limit, version 2 says "max" and version 1 says -1."""
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = (int(n) for file in files for n in (group / file).read_text().split())
            if quota > 0:
                return quota / period
    return math.inf
