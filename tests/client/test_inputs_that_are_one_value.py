"""A text, a dict or a table can be iterated, but is refused where many inputs are wanted."""

import asyncio

import numpy as np
import pandas as pd
import pyarrow as pa
import pydantic
import pytest

from jitney import AsyncQueue, Queue, TaskRejected, testing
from jitney.broker.redis.embedded import free_port

TABLE = {"text": ["a", "b"]}
REFUSED = {
    "text": ("hello", r"not one str; put a single input in a list, as in \[value\]"),
    "bytes": (b"hello", "not one bytes; put a single input in a list"),
    "dict": (TABLE, r"not one dict; .* or pass its \.values\(\)"),
    "model": (pydantic.create_model("Query", text=str)(text="a"), "not one Query; put a single"),
    "pandas": (pd.DataFrame(TABLE), r'one column, or the rows as dicts, with \.to_dict\("records"'),
    "arrow": (pa.table(TABLE), r"one column, or the rows as dicts, with \.to_pylist\(\)"),
    "arrow batch": (pa.record_batch(TABLE), r"with \.to_pylist\(\)"),
}
each_refused = pytest.mark.parametrize(("inputs", "advice"), REFUSED.values(), ids=REFUSED)
each_call = pytest.mark.parametrize("call", ["map", "submit_many", "submit_job"])


@pytest.fixture
def url():
    """Nothing listens there, since the refusal comes before anything is sent."""
    return f"redis://127.0.0.1:{free_port()}"


@each_call
@each_refused
def test_a_queue_says_what_to_pass(url, call, inputs, advice):
    with Queue("q", url) as queue, pytest.raises(TaskRejected, match=advice):
        getattr(queue, call)(inputs)


@each_call
@each_refused
def test_an_async_queue_says_what_to_pass(url, call, inputs, advice):
    async def send():
        async with AsyncQueue("q", url) as queue:
            await getattr(queue, call)(inputs)

    with pytest.raises(TaskRejected, match=advice):
        asyncio.run(send())


@each_refused
def test_a_run_in_this_process_says_what_to_pass(inputs, advice):
    with pytest.raises(TypeError, match=advice):
        testing.run(list, inputs)


@pytest.mark.parametrize(
    "inputs",
    [
        pd.DataFrame(TABLE)["text"],
        pa.table(TABLE)["text"],
        np.array(["a", "b"]),
        {1: "a", 2: "b"}.values(),
    ],
)
def test_a_column_is_many_inputs(inputs):
    assert testing.run(lambda texts: texts, inputs) == ["a", "b"]


def test_a_model_that_yields_its_items_is_many_inputs():
    class Texts(pydantic.RootModel[list[str]]):
        def __iter__(self):
            return iter(self.root)

    assert testing.run(sorted, Texts(["a", "b"])) == ["a", "b"]
