"""Who pays for a batch, for its halving, and for a crash."""

import itertools
from collections import Counter

import pytest

from jitney.base.records import HeldTask, Standing
from jitney.scheduler import Batch
from jitney.scheduler.batching import Candidate
from jitney.scheduler.charges import Ledger

_KEYS = itertools.count()


def task(tenant, cost_s=1, **fields):
    key = next(_KEYS)
    return HeldTask(key, key, b"", tenant=tenant.encode(), standing=Standing(cost_s), **fields)


def batch_of(*tasks, filler=None):
    batch = Batch.of(1, "0", Candidate(list(tasks), True, list(tasks), filler=filler))
    batch.started_at = 0
    return batch


def paid(ledger):
    seconds = Counter()
    for charge in ledger.take():
        seconds[charge.tenant.decode()] += charge.seconds
    return pytest.approx(dict(seconds))


def test_tenants_split_a_shared_batch_in_the_ratio_of_their_estimates():
    ledger = Ledger()
    ledger.batch_ran(batch_of(task("a"), task("a"), task("b", 6)), 16, 16)
    assert paid(ledger) == {"a": 4, "b": 12}
    assert not ledger


def test_the_tenant_whose_input_failed_pays_for_the_halving():
    ledger, bad = Ledger(), task("bad")
    batch = batch_of(task("good"), task("good"), bad)
    ledger.failed(bad, batch)
    ledger.batch_ran(batch, 10, 10)
    assert paid(ledger) == {"good": 2, "bad": 8}


def test_a_tenant_that_fills_up_a_batch_pays_at_most_its_estimate():
    ledger = Ledger()
    ledger.batch_ran(batch_of(task("slow"), task("filler"), filler=b"filler"), 10, 10)
    assert paid(ledger) == {"slow": 9, "filler": 1}


def test_the_task_that_crashes_alone_pays_for_the_shared_crash_and_both_reloads():
    ledger = Ledger()
    ledger.crashed("0", [batch_of(task("good"), task("bad"))], 3)
    ledger.reloaded("0", 13)
    assert paid(ledger) == {"good": 1, "bad": 1}
    ledger.batch_ran(batch_of(task("good", alone=True)), 3, 16)
    assert paid(ledger) == {"good": 1}
    alone = batch_of(task("bad", alone=True))
    alone.started_at = 16
    ledger.crashed("0", [alone], 17)
    ledger.reloaded("0", 27)
    assert paid(ledger) == {"bad": 27 - 3}


def test_a_reload_does_not_count_as_what_a_task_costs():
    ledger = Ledger()
    ledger.crashed("0", [batch_of(task("bad"))], 1)
    ledger.reloaded("0", 101)
    charges = sorted((one.size, one.seconds, one.failures) for one in ledger.take())
    assert charges == [(0, 100, 0), (1, 1, 1)]


def test_nobody_pays_for_a_first_load():
    ledger = Ledger()
    ledger.reloaded("0", 100)
    ledger.crashed("0", [batch_of(task("bad"))], 1)
    assert paid(ledger) == {"bad": 1}


def test_a_task_that_has_not_run_is_refunded():
    ledger = Ledger()
    ledger.refund([task("a", 2, size=3)])
    assert [(one.seconds, one.estimate, one.size) for one in ledger.take()] == [(0, 6, 0)]


def test_a_tenant_pays_for_the_crash_of_its_own_batch_though_no_task_crashes_alone():
    ledger = Ledger()
    ledger.crashed("0", [batch_of(task("slow"), task("slow"))], 300)
    ledger.reloaded("0", 310)
    assert paid(ledger) == {"slow": 310}
    ledger.crashed("0", [batch_of(task("other"))], 1)
    assert paid(ledger) == {"other": 1}
