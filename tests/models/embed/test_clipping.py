"""Clipping never changes the tokens that a model reads."""

import random

import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer
from transformers import AutoConfig, AutoModel

from jitney.models.embed.clipping import Clipper

LIMIT = 16
PROSE = "A shared taxi leaves when it is full. " * 2000 + "The end."


@pytest.fixture(
    scope="module",
    params=[
        "sentence-transformers/all-MiniLM-L6-v2",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
    ids=["wordpiece", "byte_bpe", "unigram"],
)
def model(request, tmp_path_factory):
    """A real tokeniser, in front of a model that is never run."""
    folder = tmp_path_factory.mktemp("model")
    config = AutoConfig.for_model(
        "bert", vocab_size=8, hidden_size=4, num_hidden_layers=1, num_attention_heads=1
    )
    AutoModel.from_config(config).save_pretrained(folder)
    transformer = Transformer(
        str(folder), max_seq_length=LIMIT, tokenizer_name_or_path=request.param
    )
    return SentenceTransformer(modules=[transformer], device="cpu")


def tokens(model, text, prompt=None):
    return model.preprocess([text], prompt=prompt)["input_ids"].tolist()


def test_long_prose_is_cut_short(model):
    clipped = Clipper(model)(PROSE)
    assert len(clipped) < 2000
    assert tokens(model, clipped) == tokens(model, PROSE)


def test_a_text_whose_words_come_late_is_kept_whole(model):
    text = " " * 5000 + "late words"
    assert Clipper(model)(text) == text


def test_awkward_texts_keep_their_tokens(model):
    pieces = [
        "word ",
        "un",
        "a" * 120,
        " " * 200,
        "\n",
        "東京",
        "e\u0301",
        "🚌",
        "[SEP]",
        "</s>",
        ".",
    ]
    clip, rng, cut = Clipper(model), random.Random(0), 0
    for _ in range(60):
        text = "".join(rng.choices(rng.sample(pieces, 4), k=300))
        clipped = clip(text)
        if clipped != text:
            cut += 1
            for prompt in (None, "query"):
                assert tokens(model, clipped, prompt) == tokens(model, text, prompt)
    assert cut >= 10


def test_nothing_is_cut_when_the_model_keeps_the_tail(model, monkeypatch):
    monkeypatch.setattr(model.tokenizer, "truncation_side", "left")
    assert Clipper(model)(PROSE) == PROSE


def test_nothing_is_cut_when_the_model_sets_its_own_truncation(model, monkeypatch):
    monkeypatch.setattr(model[0], "processing_kwargs", {"text": {"max_length": 500}})
    assert Clipper(model)(PROSE) == PROSE
