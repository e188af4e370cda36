from collections import Counter

import pytest

from jitney.scheduler import MemoryLimit, ResourcePool


def take_turns(pool, claimants, runs):
    """Every claimant always has work. The oldest holder finishes first, and asks again at once."""
    holding, order = [], []
    while len(order) < runs:
        for queue, instance in claimants:
            if (queue, instance) not in holding and pool.acquire(queue, instance, "cuda:0"):
                holding.append((queue, instance))
                order.append(queue)
        queue, instance = done = holding.pop(0)
        mine = [i for q, i in claimants if q == queue]
        pool.keep(queue, [i for q, i in holding if q == queue], mine)
        claimants = [done, *(other for other in claimants if other != done)]
    return order[:runs]


def test_backlogged_queues_take_turns_by_weight():
    pool = ResourcePool({"a": {"gb": 12}, "b": {"gb": 12}}, {"a": 2, "b": 1}, {})
    assert Counter(take_turns(pool, [("a", "0"), ("b", "0")], 30)) == {"a": 20, "b": 10}


def test_a_large_demand_never_starves():
    pool = ResourcePool({"small": {"gb": 1}, "large": {"gb": 4}}, {"small": 1, "large": 1}, {})
    claimants = [*(("small", str(n)) for n in range(3)), ("large", "0")]
    assert take_turns(pool, claimants, 40).count("large") >= 10


def test_a_batch_takes_all_or_nothing_and_devices_are_apart():
    demands = {"a": {"gb": 8}, "b": {"gb": 8, "decoder": 1}, "c": {"decoder": 1}}
    pool = ResourcePool(demands, dict.fromkeys("abc", 1), {"gb": 12})
    assert pool.acquire("a", "0", "cuda:0")
    assert not pool.acquire("b", "0", "cuda:0")
    assert pool.acquire("b", "1", "cuda:1")
    assert pool.keep("b", running=["1"], waiting=[])
    assert pool.acquire("c", "0", "cuda:0")


def test_idle_time_earns_a_queue_nothing():
    pool = ResourcePool({"a": {"gb": 1}, "b": {"gb": 1}}, {"a": 1, "b": 1}, {})
    take_turns(pool, [("a", "0")], 100)
    assert take_turns(pool, [("a", "0"), ("b", "0")], 10).count("b") in (5, 6)


def test_a_pool_below_a_demand_is_refused():
    with pytest.raises(ValueError, match=r"'a' needs gb = 12.*offers 8"):
        ResourcePool({"a": {"gb": 12}}, {"a": 1}, {"gb": 8})


def test_the_memory_limit_probes_upward_ever_more_rarely_and_recovers():
    limit, failures = MemoryLimit(32), []
    for call in range(1000):
        if limit.size > 8:
            failures.append(call)
            limit.ran_out(limit.size)
        else:
            limit.fitted()
    assert 4 < len(failures) < 12
    for _ in range(300):
        limit.fitted()
    assert limit.size == 32
