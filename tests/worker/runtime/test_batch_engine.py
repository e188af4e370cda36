from pathlib import Path

import numpy as np
import pytest

from jitney.base.engine import EngineTask, Metered
from jitney.base.records import Failure
from jitney.base.values import codec
from jitney.worker.messages import Load
from jitney.worker.runtime.assembly import Loaded, assemble
from jitney.worker.runtime.batches.look_ahead import look_ahead
from jitney.worker.runtime.values.annotations import converter_for
from support import handlers, typed


def engine_for(handler, max_output_bytes=1000):
    load = Load("handler", "cpu", {}, 32, max_output_bytes, "", "", "")
    return assemble(Loaded(handler), load, pytest.fail)


def run(engine, values, **options):
    engine.add(
        [EngineTask(key, codec.encode(value), **options) for key, value in enumerate(values)]
    )
    return finish(engine)


def finish(engine):
    outcomes = {}
    while engine.busy:
        report = engine.step()
        assert not outcomes.keys() & (report.outputs | report.failures).keys()
        outcomes |= {key: codec.decode(data) for key, data in report.outputs.items()}
        outcomes |= report.failures
    return [outcomes[key] for key in sorted(outcomes)]


def test_inputs_decoded_ahead_serve_one_call_only_and_an_abort_still_counts():
    calls = []

    def greedy(rows):
        calls.append([list(row) for row in rows])
        return [1 // row.pop() for row in rows]

    engine = engine_for(greedy)
    tasks = [EngineTask(key, codec.encode([value])) for key, value in enumerate([1, 0, -1])]
    engine.add(look_ahead(engine, tasks))
    first, failed, last = finish(engine)
    assert (first, failed.error_type, last) == (1, "ZeroDivisionError", -1)
    assert calls[:2] == [[[1], [0], [-1]], [[1], [0]]]

    engine.add(look_ahead(engine, [*tasks, EngineTask(3, b"\xc1")]))
    engine.abort(1)
    first, aborted, last, unreadable = finish(engine)
    assert (first, aborted.status, last, unreadable.status) == (1, "cancelled", -1, "rejected")


@pytest.mark.parametrize(
    "handler", [typed.model, typed.Dataclass(), typed.struct, typed.mapping], ids=range(4)
)
def test_an_annotation_converts_inputs_and_a_bad_one_fails_alone(handler):
    good, bad, other = run(engine_for(handler), [{"stars": 1}, {"stars": "many"}, {"stars": 3}])
    assert (good, other, bad.status, bad.code) == (2, 4, "error", "invalid_input")
    assert "stars" in bad.error


def test_nested_lists_become_arrays_and_an_array_gives_a_row_each():
    first, text, second = run(engine_for(typed.arrays), [[1, 2], "text", np.array([3, 4])])
    assert (first.tolist(), second.tolist(), text.code) == ([2, 4], [6, 8], "invalid_input")


def test_a_torch_module_takes_tensors_and_gives_a_row_each():
    import torch

    class Double(torch.nn.Module):
        def forward(self, rows: list[torch.Tensor]):
            return 2 * torch.stack(rows)

    assert [row.tolist() for row in run(engine_for(Double()), [[1.0], [2.0]])] == [[2], [4]]


def test_an_annotation_that_cannot_be_read_is_warned_of():
    warnings = []
    assert converter_for(typed.unreadable, warnings.append) is None
    assert "Decimal" in warnings[0]


@pytest.mark.parametrize(
    "outputs", [None, "ab", {0: 1, 1: 2}, {1, 2}, np.array(1), [1, 2, 3], (n for n in "ab")]
)
def test_any_other_shape_is_an_error_for_each_task(outputs):
    assert [one.code for one in run(engine_for(lambda _: outputs), "ab")] == ["handler_error"] * 2


def test_too_few_outputs_never_shift_to_another_task():
    outcomes = run(engine_for(lambda texts: [t for t in texts if t != "drop"]), ["a", "drop", "b"])
    assert (outcomes[0], outcomes[2]) == ("a", "b")
    assert "0 outputs for 1 inputs" in outcomes[1].error


def test_a_handler_may_change_its_inputs_and_reuse_its_buffer():
    buffer = np.zeros((32, 1))

    def careless(rows):
        for index, row in enumerate(rows):
            buffer[index] = row.pop()
        if -1 in buffer[: len(rows)]:
            raise ValueError("negative")
        return buffer[: len(rows)]

    outcomes = run(engine_for(careless), [[1], [2], [-1], [4]])
    assert [one.error if isinstance(one, Failure) else one[0] for one in outcomes] == [
        1,
        2,
        "negative",
        4,
    ]


def test_an_error_that_cannot_be_printed_or_stored_still_fails_its_task():
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    errors = [Unprintable(), ValueError("\ud800" + "x" * 10**6)]
    unprintable, long = run(engine_for(lambda _: errors), "ab")
    assert unprintable.error_type == "Unprintable"
    assert len(long.error.encode()) < 20_000


def test_an_aborted_or_expired_task_never_reaches_the_handler():
    seen = []
    engine = engine_for(lambda texts: seen.extend(texts) or texts)
    engine.add([EngineTask(0, b"\x00"), EngineTask(1, b"\x01", deadline=0), EngineTask(2, b"\x02")])
    engine.abort(0)
    aborted, expired, output = finish(engine)
    assert (aborted.status, expired.status, output, seen) == ("cancelled", "expired", 2, [2])


def test_a_generator_stops_when_all_its_tasks_are_aborted_and_a_bad_chunk_fails_alone():
    engine = engine_for(handlers.spell)
    engine.add([EngineTask(0, codec.encode("a b hang"), stream=True)])
    assert [codec.decode(chunk.data) for chunk in engine.step().chunks] == ["A"]
    engine.abort(0)
    assert finish(engine)[0].status == "cancelled"
    bad, good = run(engine, ["a unsendable c", "d e"], stream=True)
    assert (bad.code, good) == ("invalid_output", "D E")


@pytest.mark.parametrize(
    ("size", "stream", "chunks"),
    [(100, True, 10), (2000, True, 1), (0, True, 992), (100, False, 1001)],
)
def test_an_endless_generator_is_closed_at_the_limit_and_its_mates_succeed(size, stream, chunks):
    texts = ["before", f"endless:{size}", "after"]
    before, endless, after = run(engine_for(handlers.endless), texts, stream=stream)
    assert (before, endless.code, after) == ("before", "invalid_output", "after")
    assert "max_output_bytes is 1000" in endless.error
    assert len(Path("yields").read_text().split()) <= chunks
    assert Path("closed").read_text().count("before") == 2


def test_tiny_chunks_are_bounded_by_their_number(monkeypatch):
    monkeypatch.setattr("jitney.worker.runtime.batches.batch_calls.MAX_CHUNKS", 50)
    (endless,) = run(engine_for(handlers.endless, 2**26), ["endless:0"], stream=True)
    assert "more than 50 chunks" in endless.error


def test_an_endless_task_that_is_aborted_does_not_hold_its_mate_for_ever():
    engine = engine_for(handlers.endless)
    texts = ["endless:100", "mate"]
    engine.add([EngineTask(key, codec.encode(text), stream=True) for key, text in enumerate(texts)])
    engine.step()
    engine.abort(0)
    aborted, mate = finish(engine)
    assert (aborted.status, mate) == ("cancelled", "mate")


def test_a_generators_call_is_reported_once_however_often_it_yields():
    engine = engine_for(handlers.spell)
    engine.add([EngineTask(0, codec.encode("a b c"), stream=True)])
    assert [engine.step().batch_size for _ in range(4)] == [0, 0, 0, 1]


class TestOutOfMemory:
    @pytest.fixture
    def sizes(self):
        return []

    @pytest.fixture
    def engine(self, sizes):
        import torch

        def hungry(texts):
            sizes.append(len(texts))
            if len(texts) > 8 or "giant" in texts:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
            return texts

        return engine_for(hungry)

    def test_the_batch_splits_stays_small_and_probes_upward(self, engine, sizes):
        for _ in range(8):
            assert run(engine, range(32)) == list(range(32))
        assert sizes[:18] == [32, 16, *[8] * 16]
        assert sizes[18:20] == [16, 8]

    def test_one_that_is_too_big_alone_fails_alone_and_leaves_the_limit(self, engine, sizes):
        outcomes = run(engine, [*range(5), "giant", 6, 7])
        assert outcomes.pop(5).code == "out_of_memory"
        assert outcomes == [*range(5), 6, 7]
        run(engine, range(8))
        assert sizes[-1] == 8


def test_aborting_the_rest_of_a_split_batch_leaves_nothing_to_report():
    engine = engine_for(lambda texts: list(map(handlers.obey, texts)))
    engine.add([EngineTask(0, codec.encode("raise")), EngineTask(1, codec.encode("mate"))])
    engine.step()
    engine.abort(1)
    assert engine.step().failures.keys() == {0, 1}
    assert not engine.busy


@pytest.mark.parametrize("postprocess", [None, str])
def test_a_task_that_is_aborted_during_its_call_reports_its_usage(postprocess):
    class Counting(Metered):
        def __call__(self, inputs):
            yield 0, "chunk"
            self.usage = [{"prompt_tokens": count} for count in inputs]
            return inputs

    load = Load("handler", "cpu", {}, 32, 1000, "", "", "")
    engine = assemble(Loaded(Counting(), postprocess=postprocess), load, pytest.fail)
    engine.add([EngineTask(key, codec.encode(7 + key)) for key in range(2)])
    engine.step()
    engine.abort(0)
    assert engine.step().usage[0] == {"prompt_tokens": 7}


def test_a_mate_is_not_blamed_for_an_aborted_tasks_error():
    engine = engine_for(handlers.spell)
    engine.add([EngineTask(0, codec.encode("a raise")), EngineTask(1, codec.encode("b c"))])
    engine.step()
    engine.abort(0)
    aborted, mate = finish(engine)
    assert (aborted.status, mate) == ("cancelled", "B C")
