"""`map` bounds the bytes that it has in flight, and still fills the workers' batches."""

import asyncio
import itertools

import numpy as np
import pytest

from jitney import AsyncQueue, TaskRejected
from jitney.client import byte_budget

ROW_BYTES = 10_000
BUDGET_ROWS = 10
ECHO = "q=support.handlers:echo"
LARGE = {
    "bytes": bytes(ROW_BYTES),
    "text": "x" * ROW_BYTES,
    "text of wide characters": "é" * (ROW_BYTES // 2),
    "object": {"image": bytes(ROW_BYTES)},
    "array": np.zeros(ROW_BYTES // 4, np.float32),
}


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(byte_budget, "MAX_WINDOW_BYTES", BUDGET_ROWS * ROW_BYTES)
    # With no hurry to send, each read goes on until the window is full.
    monkeypatch.setattr("jitney.client.intake.LINGER_S", 60)


class Endless:
    def __init__(self, value):
        self.value, self.read = value, 0

    def __iter__(self):
        for self.read in itertools.count(1):
            yield self.value


def read_ahead(queue, value, **options):
    """How many inputs `map` reads while no output comes."""
    inputs = Endless(value)
    with pytest.raises(TimeoutError):
        next(queue.map(inputs, timeout=0.05, **options))
    return inputs.read


@pytest.mark.parametrize("kind", LARGE)
def test_large_inputs_stop_at_the_budget(rig, kind):
    assert read_ahead(rig.queue(), LARGE[kind]) == BUDGET_ROWS


def test_small_inputs_fill_the_window(rig):
    assert read_ahead(rig.queue(), {"text": "short"}) == 1024


def test_an_async_map_stops_at_the_budget(rig):
    inputs = Endless(LARGE["bytes"])

    async def wait():
        async with AsyncQueue("q", rig.url) as queue:
            await anext(queue.map(inputs, timeout=0.05))

    with pytest.raises(TimeoutError):
        asyncio.run(wait())
    assert inputs.read == BUDGET_ROWS


def test_each_instance_gets_four_batches_whatever_they_weigh(rig):
    rig.worker(ECHO, instances="cpu,cpu", max_batch_size=8)
    rig.admin().pause(True)
    queue, value = rig.queue(), LARGE["bytes"]
    assert read_ahead(queue, value) == 4 * 2 * 8
    assert read_ahead(queue, value, size=2) == 4 * 2 * 4
    assert read_ahead(queue, value, window=20) == 20
    assert read_ahead(rig.queue("first"), value, then=["q"]) == 4 * 2 * 8


def test_the_window_stays_between_its_marks_as_outputs_are_taken(rig):
    rig.worker(ECHO, max_batch_size=8)
    rig.admin().pause(True)
    inputs = Endless(LARGE["bytes"])

    def resuming_once_grown():
        """An output that came before the window had grown to fit the worker would go at once."""
        for value in inputs:
            if inputs.read == 32:
                rig.admin().pause(False)
            yield value

    outputs = itertools.islice(rig.queue().map(resuming_once_grown()), 200)
    in_flight = [inputs.read - taken for taken, _ in enumerate(outputs)]
    assert (min(in_flight), max(in_flight)) == (25, 32)


def test_inputs_over_the_whole_budget_run_and_bad_ones_keep_their_places(rig):
    rig.worker(ECHO, max_batch_size=1)
    huge = [{"n": number, "data": bytes(20 * ROW_BYTES)} for number in range(8)]
    first, bad, *rest = rig.queue().map([huge[0], object(), *huge[1:]], return_exceptions=True)
    assert ([first, *rest], type(bad)) == (huge, TaskRejected)


def test_an_object_that_the_caller_reuses_is_sent_as_it_was_read(rig):
    rig.worker(ECHO)

    def reused():
        row = {}
        for row["n"] in range(5):
            yield row

    assert list(rig.queue().map(reused())) == [{"n": number} for number in range(5)]
