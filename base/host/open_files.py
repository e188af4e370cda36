"""The limit on a process's open files, which counts its connections."""

import resource
from contextlib import suppress

_ENOUGH = 2**16


def raise_open_files_limit(wanted: int = _ENOUGH) -> int:
    """Raise the soft limit, often 1,024, as far as the hard one allows. Returns the new one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return max(soft, wanted)
    with suppress(ValueError, OSError):  # macOS has a lower limit than it tells of.
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
