"""What a score of `rerank` stands for: the whole document, the whole query, and every digit."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.base.modules import Dense, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from jitney.cli.sample import sentences
from jitney.models.embed.encoding import Batch
from jitney.models.rerank import DEFAULT_MODEL, Request, Rerank
from support.tiny_models import save_encoder

QUERY, ANSWER = "When does the taxi leave?", "The taxi leaves at noon."
BREAD = "Bread is made of flour, water and salt, and is baked in a hot oven. "
FILLER = BREAD * 34


@pytest.fixture(scope="module")
def rerank():
    return Rerank()


@pytest.fixture(scope="module")
def model():
    return CrossEncoder(DEFAULT_MODEL, device="cpu")


def scores(handler, documents, query=QUERY, **fields):
    """In the order of the documents."""
    [ranking] = handler([Request(query=query, documents=documents, **fields)])
    return [one["score"] for one in sorted(ranking, key=lambda one: one["index"])]


def scorer(folder, kind="bert", **config):
    return save_encoder(folder, kind, AutoModelForSequenceClassification, num_labels=1, **config)


@pytest.mark.parametrize("before", [0, 12, 19, 34])
def test_an_answer_counts_wherever_it_is_in_a_long_document(rerank, before):
    document = f"{BREAD * before}{ANSWER} {BREAD * (34 - before)}"
    with_answer, without = scores(rerank, [document, FILLER])
    assert with_answer > without + 5


def test_a_long_document_has_the_score_of_its_best_window(rerank, model):
    request = Request(query=QUERY, documents=[ANSWER + FILLER])
    _, [windows] = rerank.prepare([request])
    expected = model.predict([piece.sequence for piece in windows.pieces], batch_size=1)
    assert len(expected) > 2
    assert rerank([request]) == [[{"index": 0, "score": pytest.approx(max(expected), abs=1e-4)}]]
    assert rerank.usage == [{"prompt_tokens": sum(windows.lengths)}]


def test_a_long_stretch_of_space_does_not_lift_a_score(rerank):
    spaced, plain = scores(rerank, ["\n" * 9000 + FILLER, FILLER])
    assert spaced == pytest.approx(plain, abs=0.3)


def test_a_pair_that_just_fits_is_read_whole(rerank, model):
    query, document = "taxi " * 500, "noon " * 9
    assert scores(rerank, [document], query) == pytest.approx(
        model.predict([(query, document)]), abs=1e-4
    )


@pytest.mark.parametrize("tokens", [1, 2, 600, 20_000])
def test_max_tokens_per_doc_keeps_just_so_many_tokens(rerank, tokens):
    request = Request(query=QUERY, documents=["bus, " * 3_000_000], max_tokens_per_doc=tokens)
    [pair] = rerank._pairs(Batch([request]))
    assert pair.text.rstrip() == ("bus, " * (tokens // 2) + "bus" * (tokens % 2)).rstrip()


def test_what_lies_past_max_tokens_per_doc_does_not_count(rerank):
    with_answer, without = scores(rerank, [FILLER + ANSWER, FILLER], max_tokens_per_doc=530)
    assert with_answer == pytest.approx(without, abs=1e-4)


def test_one_chunk_is_what_the_library_reads(rerank, model):
    expected = model.predict([(QUERY, FILLER + ANSWER)])
    assert scores(rerank, [FILLER + ANSWER], max_chunks_per_doc=1) == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize(("words", "told"), [(400, "403 tokens"), (2_000_000, "in its first")])
def test_a_query_that_leaves_too_little_room_is_refused_alone(rerank, words, told):
    long = Request(query="taxi " * words, documents=[FILLER] * 3)
    refused, ranking = rerank([long, Request(query=QUERY, documents=[ANSWER])])
    assert refused.failure.code == "invalid_input"
    assert told in refused.failure.error
    assert "shorten the query to 384 tokens" in refused.failure.error
    assert len(ranking) == 1


def test_a_huge_document_is_refused_and_named(rerank):
    [refused] = rerank([Request(query=QUERY, documents=[ANSWER, "bus " * 2_000_000])])
    assert refused.failure.error.startswith("documents[1]: a text of 8000000 characters is too")


def test_a_roberta_whose_tokeniser_knows_no_limit_reads_a_long_document(tmp_path):
    scorer(tmp_path, "roberta", max_position_embeddings=130)
    settings = json.loads((file := tmp_path / "tokenizer_config.json").read_text())
    del settings["model_max_length"]
    file.write_text(json.dumps(settings))
    handler = Rerank(model=str(tmp_path))
    assert np.isfinite(scores(handler, ["a " * words for words in range(120, 135)], "q")).all()


def test_normalize_turns_logits_into_probabilities(rerank, model):
    documents = [ANSWER, "Pay in cash."]
    pairs = [(QUERY, document) for document in documents]
    expected = model.predict(pairs, activation_fn=torch.nn.Sigmoid())
    np.testing.assert_allclose(scores(rerank, documents, normalize=True), expected, rtol=1e-4)


def ends_in_a_sigmoid(folder):
    backbone = Transformer(save_encoder(folder / "backbone", "bert", AutoModel))
    head = Dense(32, 1, activation_function=torch.nn.Sigmoid(), module_output_name="scores")
    model = CrossEncoder(modules=[backbone, Pooling(32), head], activation_fn=torch.nn.Identity())
    model.save(str(folder / "model"), create_model_card=False)
    return str(folder / "model")


@pytest.mark.parametrize("save", [scorer, ends_in_a_sigmoid])
def test_normalize_leaves_probabilities_as_they_are(tmp_path, save):
    folder, documents = save(tmp_path), [ANSWER, "Pay in cash."]
    expected = CrossEncoder(folder).predict([(QUERY, document) for document in documents])
    assert scores(Rerank(model=folder), documents, normalize=True) == pytest.approx(
        expected, abs=1e-5
    )


def test_keep_needs_a_value_for_each_document():
    with pytest.raises(ValueError, match="keep has 1 values for 2 documents"):
        Request(query=QUERY, documents=["a", "b"], keep=[1])


def test_scores_in_bfloat16_do_not_tie():
    documents = [" ".join(one.split()[:6]) + f" {n}" for n, one in enumerate(sentences(100))]
    assert len(set(scores(Rerank(dtype="bfloat16"), documents))) == 100


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: scorer(folder, "xlm-roberta"),
        lambda folder: scorer(folder, "mpnet"),
        lambda folder: save_encoder(
            folder, "qwen3", AutoModelForCausalLM, num_key_value_heads=2, tie_word_embeddings=True
        ),
        ends_in_a_sigmoid,
    ],
    ids=["packed", "padded", "language model", "dense"],
)
@pytest.mark.parametrize("as_on_a_gpu", [False, True], ids=["linear layers", "whole model"])
def test_every_kind_of_head_runs_in_float32(tmp_path, request, save, as_on_a_gpu):
    if as_on_a_gpu:
        request.getfixturevalue("gpu")
    folder, documents = save(tmp_path), [f"{n} {n * n}" for n in range(60)]
    rounded = scores(Rerank(model=folder, dtype="bfloat16"), documents, "q")
    assert len(set(rounded)) == 60
    expected = CrossEncoder(folder).predict([("q", document) for document in documents])
    assert rounded == pytest.approx(expected, abs=0.05)


def test_a_request_that_overflows_in_float16_fails_alone(tmp_path):
    model = CrossEncoder(scorer(tmp_path))
    table = model.transformers_model.get_input_embeddings().weight
    with torch.no_grad():
        table[model.tokenizer.convert_tokens_to_ids("^"), 0] = 1e6
    model.save(str(tmp_path / "model"), create_model_card=False)
    requests = [Request(query="q", documents=["a", last]) for last in ("^", "b")]
    failed, ranking = Rerank(model=str(tmp_path / "model"), dtype="float16")(requests)
    assert "the model overflows in float16 on this input" in failed.failure.error
    assert np.isfinite([one["score"] for one in ranking]).all()
