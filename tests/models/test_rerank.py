"""The rerank handler against CrossEncoder.predict, on the default model and on tiny random ones."""

import numpy as np
import pytest
from sentence_transformers import CrossEncoder
from structlog.testing import capture_logs
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from jitney import testing
from jitney.config import QueueSettings
from jitney.models.embed import runner
from jitney.models.precision import cpu_has_bfloat16
from jitney.models.rerank import DEFAULT_MODEL, Request, Rerank
from support.passes import shapes_of_passes
from support.tiny_models import save_encoder

LONG = "A queue is a named stream of tasks, served by one handler. "
DOCUMENTS = ["The bus is late again.", "", "Ünïcödé, 東京 and 🚌", LONG, "It has [SEP] in it."]
REQUESTS = [
    Request(query="Is the bus late?", documents=DOCUMENTS),
    Request(query="nothing", documents=[]),
    Request(query="", documents=["x", "https://example.com/photo.jpg"]),
]


def assert_equals_predict(handler, model, requests=REQUESTS, tolerance=1e-4):
    for request, ranking in zip(requests, handler(requests), strict=True):
        scores = [one["score"] for one in ranking]
        assert scores == sorted(scores, reverse=True)
        assert sorted(one["index"] for one in ranking) == list(range(len(request.documents)))
        pairs = [(request.query, request.documents[one["index"]]) for one in ranking]
        expected = model.predict(pairs, batch_size=1) if pairs else []
        np.testing.assert_allclose(scores, expected, atol=tolerance, rtol=0)


def scorer(folder, kind="bert", **config):
    return save_encoder(folder, kind, AutoModelForSequenceClassification, num_labels=1, **config)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return scorer(tmp_path_factory.mktemp("bert"))


def test_the_default_model_equals_predict_and_tasks_share_a_pass():
    handler, model = Rerank(), CrossEncoder(DEFAULT_MODEL)
    assert handler.path == "packed"
    assert_equals_predict(handler, model)
    passes = shapes_of_passes(handler, REQUESTS)
    assert passes == [(1, sum(usage["prompt_tokens"] for usage in handler.usage))]
    assert handler.usage[1] == {"prompt_tokens": 0}
    assert_equals_predict(Rerank(dtype="int8"), model, tolerance=0.5)  # Scores span -11 to 11.


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("xlm-roberta", "packed"),
        ("distilbert", "packed"),
        ("electra", "packed"),
        ("mpnet", "padded"),
        ("convbert", "padded"),  # It reads its padding, so its pairs must share no pass.
    ],
)
def test_other_architectures(tmp_path, kind, path):
    handler = Rerank(model=scorer(tmp_path, kind))
    assert handler.path == path
    assert_equals_predict(handler, CrossEncoder(str(tmp_path)))


def test_a_language_model_is_scored_by_its_last_token(tmp_path):
    save_encoder(tmp_path, "qwen3", AutoModelForCausalLM, num_key_value_heads=2, head_dim=8)
    handler = Rerank(model=str(tmp_path))
    assert handler.path == "packed"
    assert_equals_predict(handler, CrossEncoder(str(tmp_path)))


def test_many_documents_are_tokenised_and_run_a_few_at_a_time(bert, monkeypatch):
    monkeypatch.setattr(runner, "_SLICE_PIECES", 7)
    monkeypatch.setattr(runner, "_CPU_SLICE_CHARS", 150)
    monkeypatch.setattr(runner, "_AHEAD_TOKENS", 1)
    handler = Rerank(model=bert, pass_tokens=40)
    requests = [Request(query="bus", documents=list(map(str, range(20)))), *REQUESTS]
    assert [len(one.pieces) for one in handler.prepare(requests)[1]] == [7, 7, 7, 4, 2]
    assert max(tokens for _, tokens in shapes_of_passes(handler, requests[:1])) <= 40
    for ahead in (requests, REQUESTS):  # The second is for a batch that has changed since.
        handler.prepared = handler.prepare(ahead)
        assert_equals_predict(handler, CrossEncoder(bert), requests)


def test_top_n_and_ties_and_a_bad_input_that_fails_alone(bert, monkeypatch):
    monkeypatch.setattr("jitney.base.logs.configure_logs", lambda *_: None)
    good = {"query": "bus", "documents": ["x"] * 3, "top_n": 2}
    bad = ["bus", good | {"documents": [1]}, good | {"top_n": 0}, good | {"topn": 1}]
    bad.append({"query": "q" * 20_000, "documents": [""] * 10_000})
    ranking, *failed = testing.run("rerank", [good, *bad], model=bert, options={"pass_tokens": 1})
    assert [one["index"] for one in ranking] == [0, 1]
    assert [error.code for error in failed] == ["invalid_input"] * 5
    assert "comes to 200000000 characters" in failed[-1].message
    assert QueueSettings(handler="rerank").refuses_mixed_versions


def test_a_model_that_is_no_reranker_does_not_start(tmp_path):
    with pytest.raises(ValueError, match=r"would be random: classifier\.weight"):
        Rerank(model=save_encoder(tmp_path / "a", "bert", AutoModel))
    with pytest.raises(ValueError, match="gives 2 scores for a pair"):
        Rerank(model=save_encoder(tmp_path / "b", "bert", AutoModelForSequenceClassification))


@pytest.mark.hub
def test_the_default_models_scores_in_bfloat16_stay_close_to_float32():
    handler = Rerank(dtype="bfloat16")
    assert_equals_predict(handler, CrossEncoder(DEFAULT_MODEL), tolerance=0.1)


def test_half_precision(bert):
    with capture_logs() as logs:
        handler = Rerank(model=bert, dtype="bfloat16")
    assert logs[-1]["path"] == "packed"
    assert logs[-1]["dtype"] == ("bfloat16" if cpu_has_bfloat16() else "float32")
    assert_equals_predict(handler, CrossEncoder(bert), tolerance=0.03)


def test_on_a_gpu_with_varlen_attention_and_graphs(bert, gpu):
    with capture_logs() as logs:
        handler = Rerank(model=bert, pass_tokens=256)
    assert (logs[-1]["varlen_attention"], logs[-1]["cuda_graphs"]) == (True, 2)
    gpu.recorder.replays = 0
    assert_equals_predict(handler, CrossEncoder(bert), [REQUESTS[2]])
    assert gpu.recorder.replays == 1


@pytest.mark.gpu
def test_a_random_model_on_cuda_equals_predict(bert):
    rerank = Rerank("cuda:0", bert, dtype="float32")
    assert_equals_predict(rerank, CrossEncoder(bert, device="cpu"), tolerance=1e-3)


@pytest.mark.gpu
def test_by_default_cuda_has_every_speed_up_and_is_near_predict(bert, ampere, skipped):
    with capture_logs() as logs:
        rerank = Rerank("cuda:0", bert)
    assert skipped(logs) == {}
    assert_equals_predict(rerank, CrossEncoder(bert, device="cpu"), tolerance=1e-2)
