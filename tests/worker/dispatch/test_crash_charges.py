"""What a tenant's usage shows after an instance has died with its tasks."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

from support.usage import usage_of
from support.waiting import until


def test_a_tenant_pays_for_a_batch_that_times_out_though_each_task_fits(rig):
    tasks = rig.queue().submit_many(["sleep:0.3"] * 4, tenant="slow")
    rig.worker(batch_timeout_s=1)
    for task in tasks:
        task.result(60)
    assert usage_of(rig.url)["slow"].device_us >= 1e6


def test_nobody_pays_for_the_time_until_a_removed_instance_is_added_again(rig):
    def scale(devices):
        assert not rig.cli("scale", "q", "--worker", "w0", "--instances", devices).returncode

    rig.worker()
    scale("cpu,cpu")
    queue = rig.queue()
    task = rig.block(queue, instance="w0/1", tenant="killed")
    with ThreadPoolExecutor(1) as pool:
        removal = pool.submit(scale, "cpu")
        until(lambda: rig.consumers().get("w0/1") != 0)
        os.kill(int((rig.folder / "loads").read_text().split()[1]), signal.SIGKILL)
        removal.result()
    rig.open()
    task.result(30)
    before = usage_of(rig.url)["killed"]
    scale("cpu,cpu")
    queue.submit("witness").result(30)
    assert usage_of(rig.url)["killed"] == before
