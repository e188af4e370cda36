"""Typed clients: outputs of the caller's type, what mypy sees, and columns as inputs."""

import asyncio
import re
import subprocess
import sys
from datetime import UTC, datetime

import msgspec
import numpy as np
import pydantic
import pytest
from numpy.typing import NDArray

from jitney import AsyncQueue, Queue, TaskFailed
from support.rig import ROOT


class Label(pydantic.BaseModel):
    name: str
    top_k: int = pydantic.Field(1, alias="topK")


class Point(msgspec.Struct):
    x: int


@pytest.fixture
def echo(rig):
    rig.worker("q=support.handlers:echo")
    return rig.url


@pytest.mark.parametrize(
    ("kind", "sent", "expected"),
    [
        (Label, {"name": "cat", "topK": 3}, Label(name="cat", topK=3)),
        (Label, Label(name="cat", topK=3), Label(name="cat", topK=3)),
        (list[Label], [{"name": "cat"}], [Label(name="cat")]),
        (Point, {"x": 1}, Point(1)),
        (tuple[int, bytes], [1, b"\xff"], (1, b"\xff")),
    ],
)
def test_every_way_gives_outputs_of_the_type(echo, kind, sent, expected):
    with Queue("q", echo, output=kind) as queue:
        task = queue.submit(sent)
        outputs = [task.result(30), queue.task(task.id).result(30)]
        outputs += [*queue.map([sent]), *queue.submit_job([sent]).results()]
    assert outputs == [expected] * 4


def test_so_does_the_asynchronous_twin(echo):
    async def use():
        async with AsyncQueue("q", echo, output=Point) as queue:
            job = await queue.submit_job([{"x": 1}])
            lone = await (await queue.submit({"x": 1})).result(30)
            return [lone, await anext(queue.map([{"x": 1}])), await anext(job.results())]

    assert asyncio.run(use()) == [Point(1)] * 3


def test_an_array_gets_its_dtype(echo):
    with Queue("q", echo, output=NDArray[np.float32]) as queue:
        assert queue.submit([0.5]).result(30).dtype == np.float32


def test_an_output_of_another_type_fails_alone_and_names_the_field(echo):
    with Queue("q", echo, output=Label) as queue:
        bad, good = queue.map([{"name": 1}, {"name": "a"}], return_exceptions=True)
    assert (type(bad), bad.code, good) == (TaskFailed, "invalid_output", Label(name="a"))
    assert "output.name" in str(bad)


def _pandas(values):
    import pandas

    return pandas.Series(values, index=range(10, 10 + len(values))).convert_dtypes()


def _polars(values):
    import polars

    return polars.Series(values)


def _arrow(values):
    import pyarrow

    return pyarrow.chunked_array([values])


def _datasets(values):
    import datasets

    return datasets.Dataset.from_dict({"column": values})["column"]


@pytest.mark.parametrize("column_of", [_pandas, _polars, _arrow, _datasets])
def test_a_column_goes_into_map_as_it_is(echo, column_of):
    columns = [["a", None], [1, None], [0.5, 2.5], [True, False], [b"\xff"], [[1, 2], [3]]]
    columns += [[{"a": 1, "b": "x"}], [datetime(2020, 1, 2, tzinfo=UTC)]]
    with Queue("q", echo) as queue:
        outputs = [list(queue.map(column_of(values))) for values in columns]
    assert [
        [one.tolist() if hasattr(one, "tolist") else one for one in c] for c in outputs
    ] == columns


PROGRAM = """
from jitney import AsyncQueue, Queue, Task

class Label: ...

photos = Queue[bytes, Label]("photos", output=Label)
task: Task[Label] = photos.submit(b"", priority="high", then=["next"])
reveal_type(Queue("photos", output=Label).submit(1).result())
reveal_type(Queue("plain").submit(1).result())
reveal_type(next(photos.map([b""], return_exceptions=True)))
reveal_type(next(photos.submit_job([b""]).results()))

async def main() -> None:
    reveal_type(await (await AsyncQueue("photos", output=Label).submit(1)).result())

photos.submit("text")  # wrong
photos.submit(b"", priority="urgent")  # wrong
photos.submit(b"", ttl="1")  # wrong
photos.submit(b"", then="next")  # wrong
photos.submit_job([b""], delay=1)  # wrong
"""


def test_mypy_knows_the_outputs_and_checks_inputs_and_options(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "jitney").symlink_to(ROOT)
    flags = ["--follow-imports=silent", "--cache-dir", ROOT / ".tools" / "typed-cache"]
    command = [sys.executable, "-m", "mypy", *flags, "program.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    label, error = "program.Label", "jitney.base.errors.JitneyError"
    revealed = re.findall(r'Revealed type is "(.*)"', said)
    assert revealed == [label, "Any", f"{label} | {error}", label, label]
    wrong = [number for number, line in enumerate(PROGRAM.split("\n"), 1) if "# wrong" in line]
    assert list(map(int, re.findall(r"program.py:(\d+): error", said))) == wrong
