"""What a checkpoint holds, or lacks, never leads to a wrong vector in silence."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Router, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from structlog.testing import capture_logs

from jitney.models import embed as built_in
from jitney.models.embed.handler import Request

# The last text is over every model's limit, where the library truncates.
Embed = partial(built_in.Embed, long_text="truncate")
TEXTS = ["The bus is late again.", "x", "A shared taxi leaves when it is full. " * 400]
PATHS = pytest.mark.parametrize("kind", ["bert", "mpnet"], ids=["packed", "padded"])


def assert_same(vectors, expected):
    np.testing.assert_allclose(vectors, expected, atol=1e-5, rtol=0, strict=True)


def drop_weights(folder, part):
    file = Path(folder, "model.safetensors")
    weights = {name: one.clone() for name, one in load_file(file).items() if part not in name}
    save_file(weights, file, {"format": "pt"})
    return str(folder)


def saved(folder, *modules, **settings):
    model = SentenceTransformer(modules=list(modules), device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return model


def router(tiny):
    """Queries and documents each have a backbone of their own."""
    query, document = ([*SentenceTransformer(tiny(kind))] for kind in ("roberta", "bert"))
    return [Router.for_query_document(query, document)]


def router_after_the_backbone(tiny):
    torch.manual_seed(0)
    heads = Router.for_query_document([Dense(32, 8)], [Dense(32, 8)], default_route="document")
    return [*SentenceTransformer(tiny()), heads]


def own_lengths(tiny):
    # The tokeniser's own limit is the lowest, and a long text must not be clipped to that.
    backbone = Transformer(tiny(), max_seq_length=4, query_length=6, document_length=300)
    return [backbone, Pooling(32)]


@PATHS
def test_a_missing_weight_stops_the_load_and_is_named(tiny, tmp_path, kind):
    folder = shutil.copytree(tiny(kind), tmp_path / "model")
    drop_weights(folder, "pooler")
    with pytest.raises(ValueError, match=r"random: encoder\.layer\.1\.output\.dense\.weight; give"):
        Embed(model=drop_weights(folder, "1.output.dense.weight"))


def test_the_error_counts_the_missing_weights_that_it_does_not_name(tiny, tmp_path):
    folder = drop_weights(shutil.copytree(tiny(), tmp_path / "model"), "encoder.")
    with pytest.raises(ValueError, match=r"lacks weights .* and 24 more"):
        Embed(model=folder)


@PATHS
def test_a_missing_pooler_that_nothing_reads_does_not_matter(tiny, tmp_path, kind):
    folder = drop_weights(shutil.copytree(tiny(kind), tmp_path / "model"), "pooler")
    assert_same(Embed(model=folder)(TEXTS), SentenceTransformer(tiny(kind)).encode(TEXTS))


def test_a_missing_pooler_that_makes_the_vector_stops_the_load(tiny, tmp_path):
    reads_pooler = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
    output = "sentence_embedding"
    saved(tmp_path, Transformer(tiny(), modality_config=reads_pooler, module_output_name=output))
    with pytest.raises(ValueError, match=r"random: pooler\.dense\.weight, pooler\.dense\.bias;"):
        Embed(model=drop_weights(tmp_path, "pooler"))


def test_only_the_route_that_the_queue_takes_needs_its_weights(tiny, tmp_path):
    model = saved(tmp_path, *router(tiny))
    drop_weights(next(tmp_path.glob("**/query_0_Transformer")), "1.output.dense.weight")
    assert_same(Embed(model=str(tmp_path))(TEXTS), model.encode_document(TEXTS))
    with pytest.raises(ValueError, match="lacks weights"):
        Embed(model=str(tmp_path), prompt_name="query")
    [refused] = Embed(model=str(tmp_path))([Request(text="x", prompt_name="query")])
    assert "lacks weights" in refused.failure.error


def test_a_model_without_its_tokeniser_does_not_start(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("token*"))
    with pytest.raises(OSError, match="no tokeniser files"):
        Embed(model=str(folder))


@pytest.mark.parametrize("prompts", [{}, {"query": "find: ", "passage": "keep: "}], ids=str)
@pytest.mark.parametrize(
    ("modules", "path"),
    [(router, "padded"), (router_after_the_backbone, "packed"), (own_lengths, "packed")],
)
def test_queries_and_documents_take_their_own_routes(tiny, tmp_path, modules, path, prompts):
    model = saved(tmp_path, *modules(tiny), prompts=prompts)
    assert not np.allclose(model.encode_query(TEXTS), model.encode(TEXTS, prompt_name="query"))
    expected = {
        None: model.encode(TEXTS),
        "query": model.encode_query(TEXTS),
        "document": model.encode_document(TEXTS),
    }
    if prompts:
        expected["passage"] = model.encode_document(TEXTS, prompt_name="passage")
    for name, vectors in expected.items():
        embed = Embed(model=str(tmp_path), prompt_name=name)
        assert embed.path == path
        assert_same(embed(TEXTS), vectors)


@pytest.mark.parametrize(
    ("prompts", "name", "listed"),
    [
        ({}, "query", "it has no prompts"),
        ({}, "document", "it has no prompts"),
        ({"topic": "on: "}, "query", r"use one of \['topic'\]"),
        (
            {"query": "find: ", "passage": "keep: "},
            "document",
            r"use one of \['passage', 'query'\]",
        ),
        ({"query": "find: "}, "passage", r"use one of \['document', 'query'\]"),
    ],
)
def test_a_prompt_that_the_model_lacks_stops_the_load(tiny, prompts, name, listed):
    with pytest.raises(ValueError, match=f"no prompt named '{name}': {listed}"):
        Embed(model=tiny(prompts=prompts), prompt_name=name)


def test_documents_may_have_no_prompt_where_queries_have_one(tiny):
    folder = tiny(prompts={"query": "find: "}, default_prompt_name="query")
    expected = SentenceTransformer(folder).encode_document(TEXTS)
    assert_same(Embed(model=folder, prompt_name="document")(TEXTS), expected)


def test_auto_avoids_bfloat16_where_the_device_only_emulates_it(tiny, monkeypatch):
    monkeypatch.setattr("jitney.models.loading.prefers_float32", lambda _: False)
    monkeypatch.setattr("jitney.models.loading.emulates_bfloat16", lambda _: True)
    with capture_logs() as logs:
        Embed(model=tiny(dtype=torch.bfloat16))
    assert (logs[-1]["path"], logs[-1]["dtype"]) == ("packed", "float16")
