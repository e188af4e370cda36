"""A pause and rate limits, over a fleet of real workers."""

import json
import time
from bisect import bisect_right

import pytest

from support.waiting import until

STAMP = "q=support.handlers:stamp"


def test_a_pause_lets_running_batches_finish_and_starts_none_that_was_staged(rig):
    rig.worker(max_batch_size=2)
    queue = rig.queue()
    running, tasks = rig.block(queue), queue.submit_many(list("abcd"))
    until(lambda: rig.consumers() == {"w0/0": -1})
    rig.admin().pause(True)
    until(lambda: rig.consumers() == {"w0/0": 0})
    rig.open()
    assert running.result(60) == "GATE:A"
    rig.await_delivery()
    assert (rig.seen(), rig.figures().waiting) == (["gate:a"], 4)
    rig.admin().pause(False)
    assert [task.result(60) for task in tasks] == list("ABCD")
    assert rig.seen()[1:] == list("abcd")


@pytest.mark.parametrize(
    "limit",
    [{"rate_limit": 100}, {"tenant_rate_limits": json.dumps({"t": 100})}],
    ids=["queue", "tenant"],
)
def test_a_rate_holds_across_two_workers_and_a_kill(rig, limit):
    for _ in range(2):
        rig.worker(STAMP, lease_s=1, **limit)
    tasks = rig.queue().submit_many(range(700), tenant="t")
    tasks[350].result(60)
    rig.workers[0].kill()
    starts = sorted(task.result(60) for task in tasks)
    # A busy machine can only start fewer, and the bucket makes up for up to a second of that.
    assert 90 <= 500 / (starts[650] - starts[150]) <= 110
    assert max(bisect_right(starts, at + 1) - place for place, at in enumerate(starts)) <= 210


def test_a_worker_with_no_rate_of_its_own_keeps_the_one_in_force(rig):
    rig.worker(STAMP)
    rig.worker(STAMP, rate_limit=100)
    until(lambda: rig.figures().limits.rate_limit)
    began = time.monotonic()
    starts = [task.result(60) for task in rig.queue().submit_many(range(300))]
    assert max(starts) - began >= 1.9, "a burst of 100, and then 100 a second"


def test_time_behind_a_long_batch_saves_up_no_larger_burst(rig):
    rig.worker(rate_limit=4)
    queue = rig.queue()
    rig.block(queue)
    tasks, began = queue.submit_many(list("abcdefghijkl")), time.monotonic()
    until(lambda: rig.figures().deferred == 4 and time.monotonic() > began + 2)
    rig.open()
    assert [task.result(60) for task in tasks] == list("ABCDEFGHIJKL")
    assert max(map(len, rig.journal())) == 4
