"""jitney.testing, and through it what hooks and async handlers compute."""

import asyncio
import bdb
import os
import threading
from functools import partial, wraps
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import numpy as np
import pytest

from jitney import JitneyError, Retry, TaskFailed, testing
from jitney.base.engine import Preparing
from support import async_handlers, handlers
from support.rig import is_gone


def codes(outcomes):
    return [one.code if isinstance(one, TaskFailed) else one for one in outcomes]


@pytest.mark.parametrize("handler", [handlers.Scripted, "support.async_handlers:Scripted"])
def test_each_input_gets_its_output_or_its_failure(handler):
    texts = ["a", "raise", "unsendable", "flaky:2", "flaky:9", "x" * 100]
    outcomes = testing.run(handler, texts, max_batch_size=2, max_input_bytes=50)
    failures = ["handler_error", "invalid_output", "FLAKY:2", "retries_exhausted", "invalid_task"]
    assert codes(outcomes) == ["A", *failures]
    assert (outcomes[1].error_type, "in obey" in outcomes[1].traceback) == ("ValueError", True)
    assert handlers.times_seen("flaky:9") == 3
    assert testing.run(handler, []) == []


def test_mocks_work_and_all_runs_on_the_callers_thread():
    threads = set()
    hook = Mock(side_effect=lambda value: threads.add(threading.current_thread()) or value + 1)
    for kind in (Mock, AsyncMock):
        handler = kind(side_effect=lambda values: list(map(hook, values)))
        assert testing.run(handler, [0, 10], preprocess=hook, postprocess=hook) == [3, 13]
        handler.assert_called_once_with([1, 11])
    assert threads == {threading.current_thread()}


def test_a_method_of_a_built_in_type_may_be_a_hook():
    hooks = {"preprocess": str.strip, "postprocess": str.upper}
    assert testing.run(lambda texts: texts, [" a "], **hooks) == ["A"]


def test_a_plain_wrapper_must_run_its_async_handler_itself():
    async def plain(texts):
        return texts

    async def streaming(texts):
        yield texts

    for handler in (plain, streaming):
        (failed,) = testing.run(wraps(handler)(lambda texts, inner=handler: inner(texts)), ["a"])
        assert "must be async def too" in failed.message
    assert testing.run(wraps(plain)(lambda texts: asyncio.run(plain(texts))), ["a"]) == ["a"]


def test_it_runs_inside_an_event_loop():
    async def test():
        return [testing.run(module.Scripted, ["a"]) for module in (handlers, async_handlers)]

    assert asyncio.run(test()) == [["A"], ["A"]]


@pytest.mark.parametrize("where", ["handler", "preprocess", "postprocess"])
@pytest.mark.parametrize("kind", [Mock, AsyncMock])
def test_quitting_the_debugger_ends_the_run(where, kind):
    quits = (kind if where == "handler" else Mock)(side_effect=bdb.BdbQuit)
    with pytest.raises(bdb.BdbQuit):
        testing.run(inputs=[1, 2], **{"handler": kind(side_effect=list), where: quits})
    assert quits.call_count == 1


class Halves:
    """It changes its inputs, returns its own buffer, and raises on a 3."""

    def __init__(self, seen):
        self.seen, self.buffer = Path(seen), np.zeros((8, 1))

    def before(self, number: int):
        handlers.note(self.seen, number)
        if number < 0:
            raise ValueError("negative") if number == -1 else Retry("later")
        return {"x": np.array([float(number)])}

    def __call__(self, rows: list[str]):
        for index, row in enumerate(rows):
            row["x"] /= 2
            self.buffer[index] = row.pop("x")
        if 1.5 in self.buffer[: len(rows)]:
            raise ValueError("three")
        return self.buffer[: len(rows)]

    def after(self, row):
        return 1 / row.item() if row != 2 else object()


def test_hooks_fail_their_own_task_and_a_split_does_not_repeat_them():
    settings = {"preprocess": "before", "postprocess": "after", "options": {"seen": "seen"}}
    outcomes = testing.run(Halves, ["1", "text", -1, -2, 0, 3, 4, 8], max_attempts=1, **settings)
    assert codes(outcomes)[:4] == [2, "invalid_input", "handler_error", "retries_exhausted"]
    assert codes(outcomes)[4:] == ["handler_error", "handler_error", "invalid_output", 0.25]
    assert (outcomes[4].error_type, outcomes[5].message) == ("ZeroDivisionError", "three")
    assert Path("seen").read_text().split() == ["1", "-1", "-2", "0", "3", "4", "8"]


def test_postprocess_gets_a_copy_of_its_row_and_never_an_exception():
    import torch

    buffer, got = torch.ones(2, 3), []
    testing.run(lambda _: buffer, list("ab"), postprocess=got.append)
    outcomes = testing.run(
        lambda _: [{"row": buffer[0]}, KeyError()], list("ab"), postprocess=got.append
    )
    buffer.zero_()
    assert [got[0].sum(), got[1].sum(), got[2]["row"].sum(), len(got)] == [3, 3, 3, 3]
    assert codes(outcomes) == [None, "handler_error"]


def test_what_preprocess_returns_is_checked_and_tokenised_ahead_for_a_built_in():
    from jitney.base.engine import EngineTask
    from jitney.base.values import codec
    from jitney.worker.messages import Load
    from jitney.worker.runtime.assembly import Loaded, assemble
    from jitney.worker.runtime.batches.look_ahead import look_ahead

    class BuiltIn(Preparing):
        def prepare(self, texts):
            return [text.upper() for text in texts]

        def __call__(self, texts: list[str]):
            return self.prepared

    load = Load("built-in", "cpu", {}, 8, 100, "", "", "", hook_threads=1)
    engine = assemble(Loaded(BuiltIn(), lambda row: row[0], None, True), load, pytest.fail)
    tasks = [EngineTask(key, codec.encode([value])) for key, value in enumerate(["a", 5])]
    engine.add(look_ahead(engine, tasks))
    report = engine.step()
    assert (codec.decode(report.outputs[0]), report.failures[1].code) == ("A", "invalid_input")


async def yields(values, _):
    for value in values:
        yield value


@pytest.mark.parametrize("values", [[], [(0, "a")], [(1, "a")], ["a"], [["a"], (0, "a")], [[1, 2]]])
def test_an_async_generator_must_yield_chunks_and_last_its_outputs(values):
    assert codes(testing.run(partial(yields, values), ["a"])) == ["handler_error"]
    assert testing.run(partial(yields, [(0, "a"), np.ones(1)]), ["a"]) == [1]


def test_an_async_handlers_own_timeouts_and_cancellations_fail_only_their_task():
    async def handler(texts):
        if "cancelled" in texts:
            raise asyncio.CancelledError
        async with asyncio.timeout(0):
            while "endless" in texts:
                yield 0, "chunk"
        yield texts

    good, endless, cancelled = testing.run(handler, ["good", "endless", "cancelled"])
    assert (good, endless.error_type, cancelled.code) == ("good", "TimeoutError", "handler_error")


def test_concurrency_bounds_the_batches_in_flight():
    running, barrier = [], asyncio.Barrier(3)

    async def handler(values):
        running.append(values)
        count = len(running)
        await barrier.wait()
        running.remove(values)
        return [count]

    assert max(testing.run(handler, range(9), concurrency=3, max_batch_size=1)) == 3


@pytest.mark.parametrize(
    ("handler", "settings", "cause"),
    [
        (sorted, {"max_batch": 2}, "did you mean max_batch_size"),
        (sorted, {"concurrency": 2, "resources": {"gb": 1}}, "resources .* 2 batches at once"),
        (sorted, {"preprocess": "decode"}, "has no such method"),
        (sorted, {"postprocess": "nowhere:f"}, "cannot import postprocess nowhere:f"),
        (sorted, {"postprocess": divmod}, "must take one item"),
        ("generate", {"preprocess": "builtins:str"}, "do not apply to generate"),
    ],
)
def test_a_wrong_setting_is_raised(handler, settings, cause):
    with pytest.raises(JitneyError, match=cause):
        testing.run(handler, [1], **settings)


def test_serve_gives_a_real_queue_and_leaves_nothing_behind(capsys):
    Path("jitney.toml").write_text("[queues.scripted]\nmax_input_bytes = 20")
    before = dict(os.environ)
    settings = {"options": {"batch_s": 0}, "max_batch_size": 2, "postprocess": handlers.obey}
    settings["preprocess"] = str.strip
    with testing.serve(handlers.Scripted, instances=["cpu"], **settings) as queue:
        assert dict(os.environ) == before
        tasks = queue.submit_many([" a ", "print:1", "c"])
        assert [task.result(30) for task in tasks] == ["A", "PRINT:1", "C"]
        assert tasks[0].details["batch_size"] == 2
        with pytest.raises(JitneyError, match="max_input_bytes is 20"):
            queue.submit("x" * 30)
    assert is_gone(int(Path("loads").read_text()))
    assert "." * 99 in capsys.readouterr().err


@pytest.mark.parametrize(
    ("handler", "cause"), [(lambda texts: texts, "at the top of a module"), ("no:f", "No module")]
)
def test_serve_says_why_a_handler_cannot_be_served(handler, cause):
    with pytest.raises(JitneyError, match=cause), testing.serve(handler):
        pytest.fail("it was served")
