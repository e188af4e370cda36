"""The memory limit, from the files that Linux shows on a host and in each kind of container."""

import psutil
import pytest

from jitney.base.host.memory import usable_memory

HOST = psutil.virtual_memory().total
V2 = "0::/a/b", "30 24 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw"
V1 = "3:cpu:/a\n4:memory:/a", "36 30 0:32 /a /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory"


@pytest.mark.parametrize(
    ("kind", "limits", "expected"),
    [
        (V2, {"a/b/memory.max": "max"}, HOST),
        (V2, {"a/b/memory.max": 2**28}, 2**28),
        (V2, {"a/b/memory.max": "max", "a/memory.max": 2**27}, 2**27),
        (V1, {"memory/memory.limit_in_bytes": 2**28}, 2**28),
        (V1, {"memory/memory.limit_in_bytes": 2**63 - 4096}, HOST),
    ],
    ids=["no limit", "its own", "its parent's", "version 1", "version 1 with no limit"],
)
def test_it_is_the_least_of_the_host_and_the_cgroups(tmp_path, kind, limits, expected):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    files["proc/self/cgroup"], files["proc/self/mountinfo"] = kind
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_memory(tmp_path) == expected
