"""How much memory this process may use: the host's, or less in a container or a service."""

import os
from contextlib import suppress
from pathlib import Path

from .cpus import cgroups


def usable_memory(root: Path = Path("/")) -> int:
    """The least of the host's memory and every cgroup's limit above this process, in bytes.

    /proc and the cgroups are looked for under `root`.
    """
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in cgroups(root):
        for file in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # With no limit, version 2 says "max".
                limits.append(int((group / file).read_text()))
    return min(limits)
