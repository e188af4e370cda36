"""Priorities among an instance's sequences, on a virtual clock with random costs."""

import random
from collections import Counter
from itertools import count

import pytest

from jitney.scheduler.generation import BlockCache, Sequence, StepPolicy, StepScheduler

HIGH, NORMAL, LOW = range(3)
POLICIES = ["guaranteed_no_evict", "max_utilization", "static_batch"]


class Device:
    """A step costs a fixed time and some for each token, each within a factor of two."""

    def __init__(self, seed=0, blocks=1000, slots=8, budget=256, reuse=True, size=10, **policy):
        self.rng = random.Random(seed)
        self.cache = BlockCache(blocks, size, reuse)
        self.scheduler = StepScheduler(StepPolicy(slots, budget, **policy), self.cache)
        self.slots, self.budget = slots, budget
        self.step_s, self.token_s = self.rng.uniform(5e-3, 3e-2), self.rng.uniform(1e-4, 2e-3)
        self.used_s, self.repeated_s, self.ended = Counter(), Counter(), []
        self._keys = count()

    @property
    def live(self):
        return self.scheduler.running + self.scheduler.waiting

    def add(self, priority, prompt, output, open_ended=False, family=None):
        key = next(self._keys)
        tokens = [key if family is None else family] * prompt
        sequence = Sequence(key, tokens, prompt + output, b"", open_ended, priority)
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        pieces = self.scheduler.schedule()
        tokens = sum(piece.length for piece in pieces)
        assert len({piece.sequence for piece in pieces}) == len(pieces)
        assert 0 < len(pieces) <= self.slots
        assert tokens <= self.budget
        seconds = (self.step_s + tokens * self.token_s) * self.rng.uniform(1, 2)
        for piece in pieces:
            sequence = piece.sequence
            assert piece.end <= len(sequence.blocks) * self.cache.block_size
            self.used_s[sequence.priority] += seconds * piece.length / tokens
            self.repeated_s[sequence.priority] += seconds * piece.repeated / tokens
            self.scheduler.record(piece, 7 if piece.samples else None)
            if len(sequence.tokens) == sequence.max_length:
                self.scheduler.remove(sequence)
                self.ended.append(sequence)
        self.scheduler.record_time(pieces, seconds)
        return [piece.sequence for piece in pieces]

    def under_backlogs(self, steps, backlogs):
        """Each priority has a number of sequences, and one that ends is replaced a step later."""
        missing = []
        for _ in range(steps):
            counts = Counter(one.priority for one in self.live) + Counter(missing)
            arriving = missing
            missing = [
                level for level, (n, *_) in backlogs.items() for _ in range(n - counts[level])
            ]
            if not (self.live or arriving):
                arriving, missing = missing, []
            for level in arriving:
                self.add(level, *(self.rng.randint(*span) for span in backlogs[level][1:]))
            self.step()

    def share(self, priority):
        return self.used_s[priority] / self.used_s.total()


@pytest.mark.parametrize("capacity", POLICIES)
@pytest.mark.parametrize("blocks", [1000, 40], ids=["slots", "blocks"])
@pytest.mark.parametrize("reuse", [True, False])
def test_a_higher_priority_is_in_the_next_step(capacity, blocks, reuse):
    for seed in range(20):
        device = Device(seed, blocks, reuse=reuse, capacity=capacity)
        for _ in range(10):
            device.add(LOW, device.rng.randint(20, 90), 60)
        for _ in range(device.rng.randint(1, 40)):
            device.step()
        assert device.add(seed % 2, device.rng.randint(1, 200), 20) in device.step()


def test_the_newest_of_the_lowest_priority_gives_up_its_slot_and_keeps_its_blocks():
    device = Device(slots=3)
    old, new, normal = (device.add(level, 30, 50) for level in (LOW, LOW, NORMAL))
    device.step()
    high = device.add(HIGH, 5, 2)
    assert [device.step() for _ in range(3)] == [[high, normal, old]] * 2 + [[normal, old, new]]
    assert not device.repeated_s.total()


def test_only_as_many_are_paused_as_free_the_blocks():
    device = Device(blocks=12)
    lows = [device.add(LOW, 11, 20) for _ in range(4)]
    device.step()
    high = device.add(HIGH, 31, 10)
    assert (device.step(), device.scheduler.waiting) == ([high, *lows[:2]], lows[2:])


def test_none_is_paused_if_that_would_not_make_room():
    device = Device(blocks=10)
    first, low = device.add(HIGH, 41, 20), device.add(LOW, 11, 20)
    device.step()
    device.add(HIGH, 41, 20)
    assert device.step() == [first, low]


def test_a_higher_priority_without_a_limit_grows_into_the_reservation_of_a_lower_one():
    device = Device(blocks=10)
    high, _ = device.add(HIGH, 30, 70, open_ended=True), device.add(LOW, 30, 40)
    assert all(high in device.step() for _ in range(35))
    assert [one.priority for one in device.scheduler.waiting] == [LOW]


def test_a_lower_priority_that_runs_beside_a_higher_one_never_stalls_it():
    device = Device()
    both = [device.add(level, 1, 500) for level in (HIGH, LOW)]
    assert all(device.step() == both for _ in range(500))


def test_a_priority_saves_no_turns_while_nothing_passes_it():
    device = Device(blocks=5000, slots=64)
    device.add(NORMAL, 1, 600)
    for _ in range(62):
        device.add(LOW, 1, 600)
    for _ in range(500):
        device.step()
    assert device.add(HIGH, 5, 5) in device.step()


def test_a_long_prompt_of_a_lower_priority_does_not_slip_in_between_two_of_a_higher():
    device = Device(slots=2)
    device.add(HIGH, 1, 1)
    device.add(HIGH, 1, 1)
    low = device.add(LOW, 5000, 1)
    device.step()
    assert (device.step(), low.computed) == ([low], 2)


def test_a_lower_priority_that_waits_for_blocks_holds_up_only_the_one_that_has_them():
    device = Device(blocks=100)
    device.add(NORMAL, 10, 500)
    low = device.add(LOW, 10, 600)
    for _ in range(50):
        device.step()
    normal, high = device.add(NORMAL, 5, 5), device.add(HIGH, 5, 5)
    assert high in device.step()
    assert device.scheduler.waiting == [normal, low]


SHAPES = {
    "chat": ((5, 60), (5, 60)),
    "reading": ((200, 300), (1, 2)),
    "writing": ((1, 5), (99, 200)),
}


@pytest.mark.parametrize("capacity", POLICIES)
@pytest.mark.parametrize("blocks", [1000, 45], ids=["slots", "blocks"])
@pytest.mark.parametrize("high", SHAPES)
def test_each_lower_priority_keeps_its_share_under_a_backlog(capacity, blocks, high):
    for seed, lower in enumerate(SHAPES.values()):
        device = Device(seed, blocks, reuse=bool(seed % 2), capacity=capacity)
        device.under_backlogs(
            1200, {HIGH: (8, *SHAPES[high]), NORMAL: (2, *lower), LOW: (2, *lower)}
        )
        assert min(device.share(NORMAL), device.share(LOW)) >= 0.05
        # A static batch leaves slots empty as it drains, and lower priorities may have those.
        assert device.share(HIGH) >= (0.5 if capacity == "static_batch" else 0.7)
        assert device.repeated_s[NORMAL] + device.repeated_s[LOW] <= 0.08 * device.used_s.total()


@pytest.mark.parametrize("capacity", POLICIES)
@pytest.mark.parametrize("every", [3, 10])
def test_a_long_prompt_that_keeps_losing_its_blocks_ends_all_the_same(capacity, every):
    device = Device(blocks=100, budget=32, reuse=False, capacity=capacity)
    low = device.add(LOW, 950, 40)
    for step in range(5000):
        if step % every == 0 and len(device.live) < 8:
            device.add(HIGH, 30, 30 if every == 10 else 2)
        device.step()
        if low in device.ended:
            break
    assert low in device.ended


@pytest.mark.parametrize("capacity", POLICIES)
@pytest.mark.parametrize(("reuse", "aware"), [(True, True), (True, False), (False, True)])
def test_random_traffic_ends_and_only_a_higher_priority_breaks_a_reservation(
    capacity, reuse, aware
):
    for seed in range(40):
        rng = random.Random(seed)
        size, slots, budget = rng.randint(1, 5), rng.randint(1, 6), rng.randint(1, 24)
        blocks = -(-30 // size) + rng.randint(0, 12)
        options = {"capacity": capacity, "prefix_aware": aware}
        device = Device(seed, blocks, slots, budget, reuse, size, **options)
        for step in count():
            assert step < 5000
            if step < 150 and (rng.random() < 0.3 or not device.live):
                prompt, is_open = rng.randint(1, 18), rng.random() < 0.3
                output = 30 - prompt if is_open else rng.randint(1, 12)
                device.add(rng.randrange(3), prompt, output, is_open, rng.randrange(3))
            if not device.live:
                break
            top = min(one.priority for one in device.live)
            safe = {
                one
                for one in device.scheduler.running
                if one.priority == top and not one.open_ended and capacity != "max_utilization"
            }
            device.step()
            assert safe.isdisjoint(device.scheduler.waiting)
            held = {block for one in device.live for block in one.blocks}
            assert len(held) + device.cache.available == blocks
            if rng.random() < 0.03 and device.live:
                device.scheduler.remove(rng.choice(device.live))
