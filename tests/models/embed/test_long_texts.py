"""What `embed` does with a text that its model cannot read whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Pooling, StaticEmbedding
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModel, AutoTokenizer

from jitney.models.embed import DEFAULT_MODEL, Embed, runner
from jitney.models.embed.handler import Request
from support.rig import ROOT

SHARED_START = "A shared taxi leaves when it is full. " * 28
TWINS = [SHARED_START + ending * 9 for ending in ("Cats sleep all day. ", "Stocks fell today. ")]
PATHS = pytest.mark.parametrize("kind", ["bert", "mpnet"], ids=["packed", "padded"])


@pytest.fixture(scope="module")
def embed():
    return Embed()


@pytest.fixture(scope="module")
def model():
    return SentenceTransformer(DEFAULT_MODEL, device="cpu")


@pytest.fixture
def tokenised(monkeypatch):
    """Every text that the library is given to tokenise."""
    texts, own = [], Transformer.preprocess

    def preprocess(self, inputs, *rest, **options):
        texts.extend(inputs)
        return own(self, inputs, *rest, **options)

    monkeypatch.setattr(Transformer, "preprocess", preprocess)
    return texts


def split(text, **fields):
    return Request(text=text, long_text="split", **fields)


def assert_same(vectors, expected):
    np.testing.assert_allclose(vectors, expected, atol=1e-5, rtol=0)


def assert_parts_equal_encode(parts, text, model, prompt=""):
    texts = [text[part["start"] : part["end"]] for part in parts]
    assert "".join(texts) == text
    ids = model.tokenizer([prompt + one for one in texts], verbose=False)["input_ids"]
    assert max(map(len, ids)) <= model.max_seq_length
    expected = model.encode(texts, prompt=prompt, batch_size=4)
    assert_same([part["vector"] for part in parts], expected)


def test_a_long_text_is_refused_alone_by_default(embed, model):
    refused, vector = embed([TWINS[0], "The bus is late."])
    assert (refused.failure.code, refused.failure.error_type) == ("invalid_input", "TextTooLong")
    assert refused.failure.error.startswith(
        "the text has 299 tokens, and the model reads at most 256; set long_text to "
    )
    assert_same(vector, model.encode("The bus is late."))


def test_the_limit_is_exact(embed, model):
    vector, refused = embed(["bus " * 254, "bus " * 255])
    assert_same(vector, model.encode("bus " * 254))
    assert "has 257 tokens" in refused.failure.error


def test_the_prompt_counts_toward_the_limit(embed):
    [refused] = embed([Request(text="bus " * 254, prompt="query: ")])
    assert "the text with its prompt has 258 tokens" in refused.failure.error


def test_truncate_gives_the_librarys_vector_and_says_so(embed, model):
    texts = [TWINS[0], "bus " * 254, TWINS[0] * 100]
    vectors = embed([Request(text=text, long_text="truncate") for text in texts])
    assert_same(vectors, model.encode([*texts[:2], TWINS[0]]))
    cut, whole = {"prompt_tokens": 256, "truncated": 1}, {"prompt_tokens": 256}
    assert embed.usage == [cut, whole, cut]


def test_split_tells_apart_two_documents_that_begin_alike(embed):
    cats, stocks = (parts[-1]["vector"] for parts in embed(list(map(split, TWINS))))
    assert cats @ stocks < 0.9


@pytest.mark.parametrize("text", ["", " \n", "The bus is late.", " " * 9000 + "late"], ids=len)
def test_under_split_a_text_that_fits_is_one_part(embed, model, text):
    [[part]] = embed([split(text)])
    assert (part["start"], part["end"]) == (0, len(text))
    assert_same(part["vector"], model.encode(text))


def test_a_long_stretch_of_space_is_no_part(embed):
    text = ("\n" * 9000).join(["", *TWINS, ""])
    [parts] = embed([split(text)])
    words = [text[part["start"] : part["end"]].split() for part in parts]
    assert all(words)
    assert [word for some in words for word in some] == text.split()


def test_a_huge_blank_text_is_one_part(embed):
    [parts] = embed([split(" " * 1_100_000)])
    assert len(parts) == 1


def test_the_parts_of_a_page_of_the_docs_have_the_real_models_vectors(embed, model):
    text = (ROOT / "docs/testing.md").read_text()
    [parts] = embed([split(text, prompt="passage: ")])
    assert len(parts) > 1
    assert_parts_equal_encode(parts, text, model, "passage: ")


def test_split_covers_all_the_docs(tmp_path):
    # The default model's tokeniser and limit, before a model that is quick to run.
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = AutoConfig.for_model("bert", num_hidden_layers=1, **sizes)
    AutoModel.from_config(config).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(DEFAULT_MODEL, model_max_length=256).save_pretrained(tmp_path)
    texts = [page.read_text() for page in ROOT.glob("docs/*.md")]
    outputs = Embed(model=str(tmp_path), long_text="split")(texts)
    model = SentenceTransformer(str(tmp_path), device="cpu")
    for text, parts in zip(texts, outputs, strict=True):
        assert_parts_equal_encode(parts, text, model)
        assert all(text[part["end"] - 1].isspace() for part in parts)


def test_the_parts_of_all_texts_share_a_pass(embed):
    _, [together] = embed.prepare([*map(split, TWINS), "The bus is late."])
    assert [len(one) for one in together.passes] == [5]


def test_usage_counts_the_tokens_of_every_part(embed):
    [parts] = embed([split(TWINS[0])])
    assert embed.usage == [{"prompt_tokens": 297 + 2 * len(parts)}]


def test_dimensions_shorten_every_part(embed):
    [parts] = embed([split(TWINS[0], dimensions=8)])
    assert_same([np.linalg.norm(part["vector"][:8]) for part in parts], [1, 1])


def test_a_text_that_fits_is_tokenised_once(embed, tokenised):
    embed(["The bus is late.", split("bus " * 253)])
    assert tokenised == ["The bus is late.", "bus " * 253]


@pytest.mark.parametrize(
    ("text", "most"), [("bus ", 2**16), ("東", 2**16), (" ", 2**21)], ids=["words", "cjk", "spaces"]
)
def test_a_huge_text_is_refused_by_its_head(embed, tokenised, text, most):
    [refused] = embed([text * 4_000_000])
    assert "and the model reads at most 256" in refused.failure.error
    assert sum(map(len, tokenised)) <= most


def test_a_text_too_huge_to_split_is_refused_by_its_head(embed, tokenised):
    [refused] = embed([split("bus " * 2_000_000)])
    assert "the limits are 4194304 characters and 16384 parts" in refused.failure.error
    assert sum(map(len, tokenised)) <= 2**16


def test_a_text_of_too_many_parts_is_refused(embed, monkeypatch):
    monkeypatch.setattr(runner, "MAX_PARTS", 2)
    refused, parts = embed([split(TWINS[0] * 2), split(TWINS[0])])
    assert "and 2 parts" in refused.failure.error
    assert len(parts) == 2


@pytest.mark.parametrize("long_text", ["refuse", "truncate", "split"])
def test_a_prompt_that_leaves_no_room_is_refused(embed, long_text):
    [refused] = embed([Request(text="bus", prompt="find " * 300, long_text=long_text)])
    assert "the prompt alone has 302 tokens" in refused.failure.error


def test_split_needs_a_quarter_of_the_room_for_the_text(embed):
    [refused] = embed([split(TWINS[0], prompt="find " * 200)])
    assert "shorten the prompt to 192 tokens" in refused.failure.error


@PATHS
def test_a_task_overrides_the_queues_option(tiny, kind):
    embed, model = Embed(model=tiny(kind), long_text="split"), SentenceTransformer(tiny(kind))
    text = SHARED_START * 3
    asked = [Request(text=text, long_text=value) for value in ("refuse", "truncate")]
    parts, refused, vector = embed([text, *asked])
    assert_parts_equal_encode(parts, text, model)
    assert "reads at most 300" in refused.failure.error
    assert_same(vector, model.encode(text))


def test_a_batch_of_many_parts_is_tokenised_a_slice_at_a_time(tiny, monkeypatch):
    monkeypatch.setattr(runner, "_CPU_SLICE_CHARS", 2000)
    monkeypatch.setattr(runner, "_AHEAD_TOKENS", 1)
    embed, text = Embed(model=tiny(), long_text="split"), SHARED_START * 10
    assert max(len(one.pieces) for one in embed.prepare([text, text])[1]) == 2
    assert_parts_equal_encode(embed([text, text])[1], text, SentenceTransformer(tiny()))


@pytest.mark.parametrize(
    ("settings", "name", "limit"),
    [
        ({"query_length": 20, "document_length": 400}, "query", 20),
        ({"query_length": 20, "document_length": 400}, "document", 400),
        ({"processing_kwargs": {"text": {"max_length": 40}}}, None, 40),
        ({"max_seq_length": 600}, None, 512),  # It has only 512 positions.
    ],
)
def test_the_limit_is_the_one_that_applies_to_the_text(tiny, tmp_path, settings, name, limit):
    modules = [Transformer(tiny(), **settings), Pooling(32)]
    SentenceTransformer(modules=modules).save(str(tmp_path), create_model_card=False)
    requests = [Request(text="bus " * words, prompt_name=name) for words in (limit - 2, limit - 1)]
    vector, refused = Embed(model=str(tmp_path))(requests)
    assert vector.shape == (32,)
    assert f"has {limit + 1} tokens, and the model reads at most {limit}" in refused.failure.error


def test_a_chat_template_counts_toward_the_limit(tiny, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    tokenizer.chat_template = "find this {% for m in messages %}{{ m.content }}{% endfor %} [SEP]"
    tokenizer.save_pretrained(shutil.copytree(tiny(), tmp_path / "plain"))
    reads = {"method": "forward", "method_output_name": "last_hidden_state"}
    chat = Transformer(
        str(tmp_path / "plain"),
        modality_config={"text": reads, "message": reads | {"format": "flat"}},
        module_output_name="token_embeddings",
    )
    SentenceTransformer(modules=[chat, Pooling(32)]).save(str(tmp_path), create_model_card=False)
    vector, refused = Embed(model=str(tmp_path))(["bus " * 297, "bus " * 298])
    assert vector.shape == (32,)
    assert "has 301 tokens, and the model reads at most 300" in refused.failure.error


def test_a_roberta_whose_tokeniser_knows_no_limit_has_that_of_its_positions(tmp_path):
    # roberta-base's own configuration and tokeniser, with narrow layers.
    sizes = {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1}
    config = AutoConfig.from_pretrained("FacebookAI/roberta-base", **sizes)
    AutoModel.from_config(config).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained("FacebookAI/roberta-base").save_pretrained(tmp_path)
    settings = json.loads((file := Path(tmp_path, "tokenizer_config.json")).read_text())
    del settings["model_max_length"]
    file.write_text(json.dumps(settings))
    embed, text = Embed(model=str(tmp_path)), SHARED_START * 3
    refused, vector, parts = embed([text, Request(text=text, long_text="truncate"), split(text)])
    model = SentenceTransformer(str(tmp_path), device="cpu")
    model.max_seq_length = 512
    assert "reads at most 512" in refused.failure.error
    assert_same(vector, model.encode(text))
    assert_parts_equal_encode(parts, text, model)


def test_a_limit_that_the_model_cannot_reach_stops_the_load(tiny, tmp_path):
    modules = [Transformer(tiny(), processing_kwargs={"text": {"max_length": 600}}), Pooling(32)]
    SentenceTransformer(modules=modules).save(str(tmp_path), create_model_card=False)
    with pytest.raises(ValueError, match="the model fails on a text of 600 tokens"):
        Embed(model=str(tmp_path))


def static_model(folder, tokenizer):
    static = StaticEmbedding(tokenizer, embedding_dim=4)
    SentenceTransformer(modules=[static]).save(str(folder), create_model_card=False)
    return Embed(model=str(folder))


def test_static_embeddings_have_no_limit_of_their_own(tiny, tmp_path):
    tokenizer = Tokenizer.from_file(f"{tiny()}/tokenizer.json")
    tokenizer.no_truncation()
    embed = static_model(tmp_path, tokenizer)
    embed(["bus " * 5000])
    assert embed.usage == [{"prompt_tokens": 5000}]


def test_static_embeddings_have_the_limit_in_their_tokenisers_file(tiny, tmp_path):
    tokenizer = Tokenizer.from_file(f"{tiny()}/tokenizer.json")
    tokenizer.enable_truncation(8)
    vector, refused = static_model(tmp_path, tokenizer)(["bus " * 8, "bus " * 9])
    assert vector.shape == (4,)
    assert "has 9 tokens, and the model reads at most 8" in refused.failure.error
