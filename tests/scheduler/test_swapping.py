"""The swap policy on a virtual clock, driving a model of a device and its queues."""

import math
from dataclasses import dataclass, field
from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from jitney.scheduler.swapping import MIN_STAY_S, InstanceState, SwapPolicy

ENDLESS = 10**9


@dataclass
class Model:
    """A queue. Its tasks arrive as (time, count), and each takes one batch."""

    name: str
    arrivals: list
    load_s: float = 1
    batch_s: float = 0.25
    copies: int = 1
    idle_unload_s: float = math.inf
    waiting: int = 0
    starts: list = field(default_factory=list)


@dataclass
class Copy:
    model: Model
    id: str
    state: str = "unloaded"
    until: float = math.inf
    """When its load or its batch ends."""

    def seen(self):
        model = self.model
        has_work = model.waiting > 0 or (self.state == "loaded" and self.until < math.inf)
        return InstanceState(
            model.name, self.id, self.state, has_work, model.load_s, 0, model.idle_unload_s
        )


def run(models, max_loaded, max_wait_s, for_s):
    """Returns the loads as (time, queue), and the longest that a queue waited to be loaded."""
    policy = SwapPolicy(max_loaded, max_wait_s)
    copies = [Copy(model, str(n)) for model in models for n in range(model.copies)]
    now, loads, since, longest = 0, [], {}, 0
    for model in models:
        model.arrivals = sorted(model.arrivals)
    while now <= for_s:
        for model in models:
            while model.arrivals and model.arrivals[0][0] <= now:
                model.waiting += model.arrivals.pop(0)[1]
        for copy in copies:
            if copy.until <= now:
                copy.until = math.inf
                copy.state = "unloaded" if copy.state == "unloading" else "loaded"
            if copy.state == "loaded" and copy.until == math.inf and copy.model.waiting:
                copy.model.waiting -= 1
                copy.model.starts.append(now)
                copy.until = now + copy.model.batch_s
        for model in models:
            states = {copy.state for copy in copies if copy.model is model}
            if model.waiting and states == {"unloaded"} and model.name not in since:
                since[model.name] = now
            elif model.name in since:
                longest = max(longest, now - since[model.name])
                if "loaded" in states:
                    del since[model.name]

        plan = policy.plan([copy.seen() for copy in copies], now)
        for copy in (copies[at] for at in plan.unload + plan.swap_out):
            assert copy.state == "loaded"
            copy.state, copy.until = "unloading", now if copy.until == math.inf else copy.until
        for copy in (copies[at] for at in plan.load):
            assert (copy.state, copy.model.waiting > 0) == ("unloaded", True)
            copy.state, copy.until = "loading", now + copy.model.load_s
            loads.append((now, copy.model.name))
        assert sum(copy.state != "unloaded" for copy in copies) <= max_loaded
        if not (plan.load or plan.unload or plan.swap_out):
            assert plan.wake_at > now
            arrivals = [model.arrivals[0][0] for model in models if model.arrivals]
            now = min(plan.wake_at, *arrivals, *(copy.until for copy in copies))
    assert now < math.inf or not since, "a queue waits, and nothing will ever happen"
    return loads, longest


def bound(models, max_wait_s):
    load_s, batch_s = max(m.load_s for m in models), max(m.batch_s for m in models)
    turn_s = load_s + max(load_s, MIN_STAY_S)
    return max(max_wait_s, turn_s) + batch_s + load_s + (len(models) - 2) * (batch_s + turn_s)


def test_tasks_queued_in_turn_cost_one_load_for_each_model():
    models = [Model(name, [(0.001 * n, 1) for n in range(100)], batch_s=0.01) for name in "abc"]
    loads, _ = run(models, 1, 30, 100)
    assert [name for _, name in loads] == ["a", "b", "c"]
    assert [len(model.starts) for model in models] == [100, 100, 100]


def test_a_flood_keeps_the_device_until_another_has_waited():
    flood, other = Model("flood", [(0, ENDLESS)], batch_s=0.75), Model("other", [(10, 1)])
    loads, _ = run([flood, other], 1, 30, 60)
    assert loads[:2] == [(0, "flood"), (40, "other")]
    assert other.starts == [41]
    assert loads[2:] == [(41.35, "flood")], "it is back as soon as the other has lingered"


def test_the_longest_waiter_comes_in_and_serves_for_as_long_as_it_loaded():
    models = [Model(name, [(at, ENDLESS)], load_s=5) for at, name in enumerate("acb")]
    loads, _ = run(models, 1, 0, 45)
    assert [name for _, name in loads] == ["a", "c", "b", "a", "c"]
    assert loads[1][0] == 10.25


def test_a_caller_that_sends_one_task_after_the_other_is_not_swapped_out_between_them():
    steady = Model("steady", [(0, 1), *((1.3 + 0.3 * n, 1) for n in range(50))])
    loads, _ = run([steady, Model("other", [(0.5, 1)])], 1, 30, 100)
    assert [name for _, name in loads] == ["steady", "other"]


def test_the_instance_that_has_been_idle_longest_makes_room():
    models = [Model("a", [(0, 1), (5, 1), (20, 1)]), Model("b", [(0, 1), (21, 1)])]
    loads, _ = run([*models, Model("c", [(10, 1)])], 2, 30, 100)
    assert loads == [(0, "a"), (0, "b"), (10, "c"), (21, "b")]


def test_an_idle_instance_ends_and_returns_with_the_next_task():
    model = Model("a", [(0, 1), (5, 1), (10.2, 1), (15.5, 1)], idle_unload_s=5)
    assert run([model], math.inf, 30, 100)[0] == [(0, "a"), (15.5, "a")]


def test_a_second_instance_of_a_queue_displaces_no_busy_one():
    models = [Model("a", [(0, ENDLESS)], copies=2), Model("b", [(3, ENDLESS)])]
    assert run(models, 2, 1, 100)[0] == [(0, "a"), (0, "a"), (4, "b")]


def test_the_bound_holds_in_every_small_case():
    kinds = list(product((0, 0.5, 3), (1, ENDLESS), (1, 2)))
    reached = 0
    for max_loaded, max_wait_s in product((1, 2), (0, 4)):
        for chosen in product(kinds[:4], kinds, kinds):
            models = [
                Model(str(n), [(at, count)], batch_s=1.5, copies=copies)
                for n, (at, count, copies) in enumerate(chosen)
            ]
            longest = run(models, max_loaded, max_wait_s, 25)[1]
            assert longest <= bound(models, max_wait_s)
            reached = max(reached, longest / bound(models, max_wait_s))
    assert reached > 0.8, "the bound is far from tight"


quarters = st.integers(1, 16).map(lambda n: n / 4)
arrivals = st.lists(st.tuples(st.integers(0, 40), st.sampled_from([1, 3, 20, ENDLESS])), max_size=5)
queues = st.tuples(arrivals, quarters, quarters, st.integers(1, 3), st.just(math.inf) | quarters)


@settings(max_examples=200)
@given(st.lists(queues, min_size=2, max_size=5), st.integers(1, 3), st.integers(0, 12))
def test_the_bound_holds_for_any_arrivals(drawn, max_loaded, max_wait_s):
    models = [Model(str(number), *fields) for number, fields in enumerate(drawn)]
    assert run(models, max_loaded, max_wait_s, 120)[1] <= bound(models, max_wait_s) + 1e-9
