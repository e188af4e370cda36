"""`embed` and `rerank` run a batch of books in steps, so that no step outlasts its timeout."""

import pytest
from transformers import AutoModel, AutoModelForSequenceClassification

from jitney.base.engine import EngineTask
from jitney.base.records import ABORTED
from jitney.base.values import codec
from jitney.models.embed import Embed
from jitney.models.rerank import Rerank
from jitney.worker.messages import Load
from jitney.worker.runtime.assembly import Loaded, assemble
from support.tiny_models import save_encoder

BOOK = "A shared taxi leaves when it is full.\n\n" * 4000
LOAD = Load("handler", "cpu", {}, 32, 2**26, "info", "text", "{}")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"), "bert", AutoModel)


@pytest.fixture(scope="module")
def embed(encoder):
    return Embed(model=encoder, long_text="split")


@pytest.fixture(scope="module")
def rerank(tmp_path_factory):
    folder, kind = tmp_path_factory.mktemp("scorer"), AutoModelForSequenceClassification
    return Rerank(model=save_encoder(folder, "bert", kind, num_labels=1))


def engine_with(handler, value):
    engine = assemble(Loaded(handler), LOAD, pytest.fail)
    engine.add([EngineTask(0, codec.encode(value, "msgpack"), stream=True)])
    return engine


def reports_of(engine):
    reports = []
    while engine.busy:
        reports.append(engine.step())
    return reports


def test_a_book_is_embedded_in_several_steps(embed):
    *earlier, last = reports_of(engine_with(embed, BOOK))
    assert [(report.outputs, report.chunks) for report in earlier] == [({}, [])] * 2
    assert codec.decode(last.outputs[0], "msgpack")[-1]["end"] == len(BOOK)
    assert last.usage[0]["prompt_tokens"] > len(BOOK.split())


def test_a_book_is_scored_in_several_steps(rerank):
    *earlier, last = reports_of(engine_with(rerank, {"query": "when?", "documents": [BOOK]}))
    assert len(earlier) >= 2
    assert [one["index"] for one in codec.decode(last.outputs[0], "msgpack")] == [0]


def test_an_ordinary_batch_takes_one_step(embed):
    [report] = reports_of(engine_with(embed, "The bus is late."))
    assert list(report.outputs) == [0]


def test_a_cancelled_book_is_not_read_to_its_end(embed):
    engine = engine_with(embed, BOOK)
    engine.step()
    engine.abort(0)
    assert [report.failures for report in reports_of(engine)] == [{0: ABORTED}]


def test_a_subclass_is_served_by_its_own_call(encoder):
    class Width(Embed):
        def __call__(self, texts: list[str]):
            return [len(vector) for vector in super().__call__(texts)]

    [report] = reports_of(engine_with(Width(model=encoder), "The bus is late."))
    assert codec.decode(report.outputs[0], "msgpack") == 32
