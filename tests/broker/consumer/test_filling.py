"""Batches over interleaved keys: the real broker and scheduler, against the stated bounds."""

import itertools
import random
from collections import Counter

import pytest

from jitney.scheduler import BatchPolicy, BatchScheduler
from support.hand import Hand, inputs


def submit(producer, tasks):
    """Each is a tenant, a key and a count of rows, or 0 for one task. Returns them by input."""
    sent, admissions = [], []
    for tenant, key, rows in tasks:
        values = range(len(sent), len(sent) + max(1, rows))
        sent += [(tenant, key)] * len(values)
        admissions.append(producer.prepare(values, rows=rows > 0, tenant=tenant, batch_key=key))
    producer.admit(admissions)
    return sent


def batches_of(hand):
    """The inputs of each batch of one instance, until the queue is empty."""
    scheduler = BatchScheduler(BatchPolicy(hand.settings.max_batch_size), lambda batch: True)
    scheduler.open("w/0")
    while True:
        pulled = hand.pull_for(scheduler.demand())
        scheduler.add(pulled.tasks)
        if pulled.stopped == "capped":
            continue
        scheduler.plan(0)
        if not (batch := next(scheduler.batches(), None)):
            return
        tasks = scheduler.finish("w/0", list(batch.tasks), 0)
        hand.finish(tasks)
        yield inputs(tasks)


@pytest.mark.parametrize(("keys", "limit"), [(2, 32), (4, 32), (16, 32), (4, 300)])
def test_keys_in_turn_make_full_batches(rig, producer, keys, limit):
    hand = Hand(rig.url, max_batch_size=limit)
    submit(producer, [("", str(number % keys), 0) for number in range(2 * keys * limit)])
    assert [len(batch) for batch in batches_of(hand)] == [limit] * 2 * keys
    rig.assert_drained()


def test_the_oldest_task_picks_the_key_and_none_passes_one_of_its_own_key(rig):
    hand, queue = Hand(rig.url, max_batch_size=4), rig.queue()
    for name, size in (("a1", 1), ("b1", 1), ("a2", 1), ("c1", 1), ("a3", 3), ("a4", 1), ("b2", 1)):
        queue.submit(name, batch_key=name[0], size=size)
    assert [hand.serve(2) for _ in range(3)] == [["a1", "a2"], ["b1", "b2"], ["c1", "a3"]]


def test_a_batch_does_not_fill_from_a_lower_priority(rig):
    hand, queue = Hand(rig.url, max_batch_size=4), rig.queue()
    for name, priority in (("a0", "low"), ("a1", "high"), ("b1", "high"), ("a2", "high")):
        queue.submit(name, batch_key=name[0], priority=priority)
    assert hand.serve(3) == ["a1", "a2", "b1"]


def random_backlog(rig, producer, seed):
    """Up to three tenants, with keys that are rare or common, and half the time rows."""
    draw = random.Random(seed)
    limit, tenants = draw.choice([2, 4, 8]), "abc"[: draw.randint(1, 3)]
    weights = {tenant: draw.choice([1, 1, 2]) for tenant in tenants}
    keys = ["", *"vwxyz"][: draw.randint(2, 6)]
    odds = {tenant: [draw.random() ** 3 for _ in keys] for tenant in tenants}
    rows = [0] if seed % 2 else [0, 0, 0, 2, limit]
    hand = Hand(rig.url, max_batch_size=limit, tenant_weights=weights)
    drawn = [
        (tenant, draw.choices(keys, odds[tenant])[0], draw.choice(rows))
        for tenant in draw.choices(tenants, k=200)
    ]
    return hand, submit(producer, drawn)


@pytest.mark.parametrize("seed", range(24))
def test_the_bounds_hold_for_any_backlog(rig, producer, seed):
    hand, sent = random_backlog(rig, producer, seed)
    limit, weights = hand.settings.max_batch_size, hand.settings.tenant_weights
    left = {name: [n for n, one in enumerate(sent) if one[0] == name] for name in weights}
    served, passed_by = Counter(), Counter()
    for batch in batches_of(hand):
        (key,) = {sent[number][1] for number in batch}
        for number in batch:
            tenant = sent[number][0]
            place = left[tenant].index(number)
            assert key not in {sent[older][1] for older in left[tenant][:place]}
            passed_by.update((older, key) for older in left[tenant][:place])
            del left[tenant][place]
            served[tenant] += 1 / weights[tenant]
        backlogged = [served[tenant] for tenant in weights if left[tenant]] or [0]
        assert max(backlogged) - min(backlogged) <= 4 * limit
    assert not any(left.values())
    assert max(passed_by.values(), default=0) < 2 * limit
    rig.assert_drained()


def test_shares_do_not_drift_whatever_the_sizes_and_keys(rig, producer):
    hand, draw = Hand(rig.url, max_batch_size=8), random.Random(1)
    mixed = [("mixed", draw.choice("xyz"), draw.choice([0, 0, 8])) for _ in range(900)]
    sent = submit(producer, mixed + [("plain", "x", 8)] * 400)
    served = Counter()
    for batch in itertools.islice(batches_of(hand), 600):
        served.update(sent[number][0] for number in batch)
        assert abs(served["mixed"] - served["plain"]) <= 4 * 8
    assert served.total() > 4000


def test_one_call_looks_through_only_so_many_tenants_backlogs(rig, producer):
    hand = Hand(rig.url, max_batch_size=128)
    for tenant in "abc":
        producer.send([tenant], tenant=tenant, batch_key="rare")
        producer.send_apart([tenant] * 2048, lambda one: {"tenant": one, "batch_key": "common"})
    first, second = hand.run(hand.pull_calls(room=128, count=2))
    assert (inputs(first.tasks), first.stopped) == (["a", "b"], "capped")
    assert inputs(second.tasks) == ["c"]
