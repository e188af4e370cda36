"""What one task may ask of embed: a prompt, a route and a width of its own."""

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Router, Transformer
from sentence_transformers.sentence_transformer.modules import CNN, Normalize, Pooling
from transformers import AutoTokenizer, CLIPConfig, CLIPImageProcessorPil, CLIPModel, CLIPProcessor

from jitney import testing
from jitney.models.embed import Embed
from jitney.models.embed.handler import Request

TEXT = "The bus is late again."
PROMPTS = {"query": "find: ", "passage": "keep this: "}


def assert_same(vectors, expected):
    np.testing.assert_allclose(vectors, expected, atol=1e-5, rtol=0, strict=True)


@pytest.mark.parametrize("kind", ["bert", "mpnet"], ids=["packed", "padded"])
def test_one_batch_holds_tasks_with_different_prompts(tiny, kind):
    folder = tiny(kind, after=[Pooling(32, include_prompt=False)], prompts=PROMPTS)
    asked = [{"prompt_name": "passage"}, {"prompt": "one more: "}, {"prompt": ""}] * 2
    embed, model = Embed(model=folder, prompt_name="query"), SentenceTransformer(folder)
    vectors = embed([TEXT, Request(text=TEXT), *(Request(text=TEXT, **one) for one in asked)])
    asked = [{"prompt_name": "query"}] * 2 + asked
    assert_same(vectors, np.stack([model.encode(TEXT, **one) for one in asked]))
    assert [usage["prompt_tokens"] for usage in embed.usage] == [10, 10, *[14, 11, 8] * 2]


@pytest.mark.parametrize("normalises", [False, True])
def test_a_shortened_vector_is_normalised_if_the_model_normalises(tiny, normalises):
    folder = tiny(after=[Pooling(32), *[Normalize()] * normalises])
    short, whole = Embed(model=folder)([Request(text=TEXT, dimensions=n) for n in (8, 32)])
    model = SentenceTransformer(folder)
    assert_same(short, model.encode(TEXT, truncate_dim=8, normalize_embeddings=normalises))
    assert_same(whole, model.encode(TEXT))


def test_a_shortened_vector_is_normalised_only_on_a_route_that_normalises(tiny, tmp_path):
    router = Router.for_query_document([Pooling(32), Normalize()], [Pooling(32)])
    model = SentenceTransformer(modules=[Transformer(tiny()), router], device="cpu")
    model.save(str(tmp_path), create_model_card=False)
    asked = [Request(text=TEXT, dimensions=8, prompt_name=name) for name in ("query", "document")]
    query, document = Embed(model=str(tmp_path))(asked)
    assert_same(query, model.encode_query(TEXT, truncate_dim=8, normalize_embeddings=True))
    assert_same(document, model.encode_document(TEXT, truncate_dim=8))


def test_a_bad_request_fails_alone(tiny, monkeypatch):
    monkeypatch.setattr("jitney.base.logs.configure_logs", lambda *_: None)
    faults = {
        "dimensions is 33; it can be at most the model's 32": {"dimensions": 33},
        "input.dimensions: Input should be greater than 0": {"dimensions": 0},
        "no prompt named 'nope': use one of ['passage', 'query']": {"prompt_name": "nope"},
        "not both": {"prompt": "a", "prompt_name": "query"},
        "input.promt: Extra inputs": {"promt": "a"},
    }
    inputs = [*({"text": TEXT} | fault for fault in faults.values()), 5, TEXT.encode()]
    *failed, good = testing.run("embed", inputs, model=tiny(prompts=PROMPTS))
    for message, error in zip([*faults, "input: Input should be a valid str"], failed, strict=True):
        assert (error.code, message in error.message) == ("invalid_input", True), error
    assert_same(good, SentenceTransformer(tiny(prompts=PROMPTS)).encode(TEXT))


def test_a_route_that_only_tasks_take_is_checked_at_load_too(tiny, tmp_path):
    torch.manual_seed(0)
    # The convolution reads across the boundaries of a pack.
    routes = [CNN(32, 8, kernel_sizes=[3]), Pooling(8, "cls")], [Pooling(32), Dense(32, 8)]
    router = Router.for_query_document(*routes, default_route="document")
    model = SentenceTransformer(modules=[Transformer(tiny()), router], device="cpu")
    model.save(str(tmp_path), create_model_card=False)
    embed = Embed(model=str(tmp_path))
    assert embed.path == "padded"
    vectors = embed([Request(text=TEXT, prompt_name="query")] * 2 + [TEXT])
    assert_same(vectors, np.stack([*model.encode_query([TEXT] * 2), model.encode_document(TEXT)]))


@pytest.mark.parametrize(("include_prompt", "replays"), [(True, 1), (False, 0)])
def test_another_prompt_uses_the_graphs_unless_pooling_skips_it(tiny, gpu, include_prompt, replays):
    folder = tiny(after=[Pooling(32, "cls", include_prompt=include_prompt)])
    embed = Embed(model=folder, prompt="find: ", pass_tokens=64)
    gpu.recorder.replays = 0
    [vector] = embed([Request(text=TEXT, prompt="one more: ")])
    assert_same(vector, SentenceTransformer(folder).encode(TEXT, prompt="one more: "))
    assert gpu.recorder.replays == replays


def test_prompts_are_not_kept_for_ever(tiny):
    embed = Embed(model=tiny())
    embed([Request(text="x", prompt=str(number)) for number in range(40)])
    assert len(embed._model[0]._prompt_length_mapping) <= 16


def test_a_model_that_also_takes_images_reads_a_path_as_text(tiny, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    text = sizes | {"eos_token_id": tokenizer.sep_token_id, "max_position_embeddings": 300}
    config = CLIPConfig(text_config=text, vision_config=sizes, projection_dim=8)
    CLIPModel(config).save_pretrained(tmp_path)
    CLIPProcessor(CLIPImageProcessorPil(), tokenizer).save_pretrained(tmp_path)
    image = pytest.importorskip("PIL.Image")  # The GPU kit collects this file, and lacks Pillow.
    image.new("RGB", (8, 8)).save("cat.png")
    model, embed = SentenceTransformer(str(tmp_path)), Embed(model=str(tmp_path))
    as_text = model.encode([{"text": "cat.png"}, {"text": TEXT}])
    assert not np.allclose(model.encode("cat.png"), as_text[0], atol=0.01)
    assert_same(embed(["cat.png", TEXT]), as_text)
    [refused] = embed([Request(text=TEXT, prompt="cat.png")])
    assert "would open this prompt" in refused.failure.error
