"""Thread counts, from the files that Linux shows in each kind of container, and in real workers."""

import os
import sys

import pytest

from jitney.base.host.cpus import thread_variables, usable_cpus

V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "35 30 0:31 {top} /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
    "36 30 0:32 {top} /sys/fs/cgroup/cpu,cpuacct ro master:9 - cgroup cgroup rw,cpu,cpuacct\n"
    "37 30 0:33 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)
VARIABLES = ("OMP_NUM_THREADS", "RAYON_NUM_THREADS")

POOLS = """
import os, numpy, threadpoolctl, torch
def pools(inputs):
    sizes = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    return [sorted(sizes | {torch.get_num_threads(), int(os.environ["RAYON_NUM_THREADS"])})]
"""


def v1_quota(group, quota):
    folder = f"cpu,cpuacct/{group}"
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Lays out the files of a host with 64 cores, and returns its root."""

    def lay_out(memberships="0::/", mounts=V2, quotas=(), mask=64):
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(mask)), raising=False)
        files = {f"sys/fs/cgroup/{name}": text for name, text in dict(quotas).items()}
        files |= {"proc/self/cgroup": memberships, "proc/self/mountinfo": mounts.strip()}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    return lay_out


@pytest.mark.parametrize(
    ("memberships", "mounts", "quotas", "cpus"),
    [
        ("0::/", V2, {"cpu.max": "200000 100000"}, 2),
        ("0::/", V2, {"cpu.max": "max 100000"}, 64),
        ("0::/", V2, {"cpu.max": "350000 100000"}, 3),
        ("0::/", V2, {"cpu.max": "25000 50000"}, 1),
        ("0::/pod/app", V2, {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        ("0::/pod/app", V2, {"pod/cpu.max": "8000 1000", "pod/app/cpu.max": "3000 1000"}, 3),
        ("0::/pod/app", V2, {"other/cpu.max": "100000 100000"}, 64),
        ("4:cpu,cpuacct:/docker/a\n0::/", V1.format(top="/docker/a"), v1_quota("", "200000"), 2),
        ("4:cpu,cpuacct:/\n0::/", V1.format(top="/"), v1_quota("", "-1"), 64),
        (
            "4:cpu,cpuacct:/pod/app\n3:cpuset:/other\n0::/",
            V1.format(top="/"),
            v1_quota("pod", "600000") | v1_quota("pod/app", "-1") | v1_quota("other", "100000"),
            6,
        ),
    ],
)
def test_the_tightest_quota_above_the_process_counts(host, memberships, mounts, quotas, cpus):
    assert usable_cpus(host(memberships, mounts, quotas)) == cpus


@pytest.mark.parametrize("limit", [{"quotas": {"cpu.max": "200000 100000"}}, {"mask": 2}])
@pytest.mark.parametrize(("instances", "threads"), [(1, "2"), (2, "1"), (3, "1")])
def test_instances_split_the_2_of_64_cores_that_they_may_use(host, limit, instances, threads):
    assert thread_variables(instances, {}, host(**limit)) == dict.fromkeys(VARIABLES, threads)


def test_only_an_instance_with_the_whole_host_is_left_to_its_libraries(host):
    assert thread_variables(1, {}, host()) == {}
    assert thread_variables(4, {}, host()) == dict.fromkeys(VARIABLES, "16")
    assert usable_cpus(host(mask=5) / "no-proc") == 5


def test_no_variable_overrides_one_of_the_users(host):
    assert thread_variables(2, {"OMP_NUM_THREADS": "8"}, host()) == {"RAYON_NUM_THREADS": "32"}
    assert thread_variables(2, {"RAYON_RS_NUM_CPUS": "8"}, host()) == {"OMP_NUM_THREADS": "32"}


@pytest.mark.skipif(sys.platform != "linux" or usable_cpus() < 2, reason="needs 2 CPUs and Linux")
def test_the_cpu_instances_of_two_queues_size_every_pool_to_their_half(rig, monkeypatch):
    for name in (*VARIABLES, "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    (rig.folder / "threads.py").write_text(POOLS)
    mask = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(mask)[:2])  # The worker inherits it.
    try:
        rig.worker("q=threads:pools", "other=support.handlers:echo")
    finally:
        os.sched_setaffinity(0, mask)
    assert rig.queue().submit(None).result(60) == [1]
