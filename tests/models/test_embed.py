"""The embed handler against sentence-transformers, on real models and on tiny random ones."""

import json
import subprocess
import sys
from typing import get_type_hints

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Transformer
from sentence_transformers.sentence_transformer.modules import CNN, Pooling, StaticEmbedding
from structlog.testing import capture_logs
from transformers import AutoConfig, AutoModel, AutoTokenizer

from jitney.models import attention
from jitney.models.embed import Embed

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
WIDTH = 32

TEXTS = [
    "The bus is late again.",
    "",
    " \t\n ",
    "Ünïcödé, 東京, مرحبا and 🚌",
    "A queue is a named stream of tasks, served by one handler. " * 60,
    "  MIXED Case, with space around it  ",
    "x",
    "It spells out [PAD] and [SEP] in the middle.",
    "https://example.com/photo.jpg",
    "The bus is late again.",
]

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def assert_same(vectors, expected, tolerance=1e-5):
    np.testing.assert_allclose(vectors, expected, atol=tolerance, rtol=0, strict=True)


def reference(model, texts=TEXTS, **options):
    return SentenceTransformer(model, device="cpu").encode(texts, **options)


def shapes_of_passes(embed, texts):
    """The shape of the token ids in each forward pass."""
    shapes = []

    def record(module, args):
        if isinstance(module, Transformer):
            shapes.append(tuple(args[0]["input_ids"].shape))

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        embed(texts)
    return shapes


@pytest.fixture(scope="module")
def minilm():
    return Embed(device="cpu")


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MINILM)


@pytest.fixture
def tiny(tmp_path, tokenizer):
    """Saves a small model with random weights, and returns its folder."""

    def save(kind="bert", *, after=None, config=None, dtype=torch.float32, **settings):
        torch.manual_seed(0)
        backbone = AutoModel.from_config(
            AutoConfig.for_model(
                kind,
                vocab_size=len(tokenizer),
                pad_token_id=tokenizer.pad_token_id,
                hidden_size=WIDTH,
                intermediate_size=WIDTH,
                num_hidden_layers=2,
                num_attention_heads=4,
                initializer_range=0.2,  # large enough for attention to matter
                **config or {},
            )
        )
        backbone.to(dtype).save_pretrained(tmp_path / "backbone")
        tokenizer.save_pretrained(tmp_path / "backbone")
        modules = [Transformer(str(tmp_path / "backbone"), max_seq_length=300)]
        modules += after or [Pooling(WIDTH)]
        model = SentenceTransformer(modules=modules, device="cpu", **settings)
        model.save(str(tmp_path / "model"), create_model_card=False)
        return str(tmp_path / "model")

    return save


def test_minilm_is_packed_and_equals_sentence_transformers(minilm):
    assert minilm.path == "packed"
    assert_same(minilm(TEXTS), reference(MINILM))


def test_mpnet_is_padded_and_equals_sentence_transformers():
    with capture_logs() as logs:
        embed = Embed(device="cpu", model=MPNET)
    [chosen] = [entry for entry in logs if entry["event"] == "embed_path_chosen"]
    assert embed.path == chosen["path"] == "padded"
    assert "MPNetModel" in chosen["reason"]
    texts = TEXTS[:6]
    assert_same(embed(texts), reference(MPNET, texts, batch_size=1))
    ids = AutoTokenizer.from_pretrained(MPNET)(texts, truncation=True, max_length=384)["input_ids"]
    assert embed.usage == [{"prompt_tokens": len(one)} for one in ids]


def test_a_text_gives_the_same_vector_alone_and_in_a_batch(minilm):
    assert_same(minilm(TEXTS), np.concatenate([minilm([text]) for text in TEXTS]))


def test_an_empty_batch_gives_no_rows(minilm):
    assert minilm([]).shape == (0, 384)


def test_usage_counts_the_tokens_that_the_model_reads(minilm, tokenizer):
    minilm(TEXTS)
    ids = tokenizer(TEXTS, truncation=True, max_length=256)["input_ids"]
    assert minilm.usage == [{"prompt_tokens": len(one)} for one in ids]
    minilm([])
    assert minilm.usage == []


def test_the_worker_can_read_the_input_type():
    assert get_type_hints(Embed.__call__)["texts"] == list[str]


def test_a_huge_text_gives_the_vector_of_its_head(minilm):
    assert_same(minilm([TEXTS[4] * 1000]), minilm([TEXTS[4]]))


def test_the_attention_for_gpus_gives_the_same_vectors(minilm, monkeypatch):
    expected = minilm(TEXTS)
    monkeypatch.setattr(attention, "layout_for", attention.Bucketed)
    assert_same(minilm(TEXTS), expected)


@pytest.mark.parametrize("mode", Pooling.POOLING_MODES)
def test_pooling_and_the_default_prompt_come_from_the_folder(tiny, mode):
    folder = tiny(
        after=[Pooling(WIDTH, mode, include_prompt=False)],
        prompts={"query": "find this: "},
        default_prompt_name="query",
    )
    embed = Embed(model=folder)
    assert embed.path == "packed"
    vectors = embed(TEXTS)
    assert_same(vectors, reference(folder), tolerance=1e-4 if "sqrt" in mode else 1e-5)
    assert np.linalg.norm(vectors, axis=1).min() > 2, "the folder does not ask for normalising"


def test_dense_layers_and_truncated_dimensions_come_from_the_folder(tiny):
    folder = tiny(after=[Pooling(WIDTH, "cls"), Dense(WIDTH, 16)], truncate_dim=8)
    embed = Embed(model=folder)
    assert embed.path == "packed"
    assert embed(TEXTS).shape == (len(TEXTS), 8)
    assert_same(embed(TEXTS), reference(folder))


@pytest.mark.parametrize("kind", ["bert", "mpnet"])
@pytest.mark.parametrize("options", [{"prompt": "hm: "}, {"prompt": ""}, {"prompt_name": "other"}])
def test_an_option_replaces_the_default_prompt(tiny, kind, options):
    folder = tiny(kind, prompts={"query": "find: ", "other": "keep: "}, default_prompt_name="query")
    assert_same(Embed(model=folder, **options)(TEXTS), reference(folder, **options))


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("roberta", {}),
        ("xlm-roberta", {}),
        ("distilbert", {}),
        ("qwen3", {"num_key_value_heads": 2, "head_dim": 8}),
    ],
)
def test_other_architectures_are_packed(tiny, kind, config):
    folder = tiny(kind, config=config)
    embed = Embed(model=folder)
    assert embed.path == "packed"
    assert_same(embed(TEXTS), reference(folder))


def test_a_sliding_window_wider_than_the_probes_is_padded(tiny):
    folder = tiny("mistral", config={"num_key_value_heads": 2, "sliding_window": 256})
    embed = Embed(model=folder)
    assert embed.path == "padded"
    assert_same(embed(TEXTS), reference(folder))


@pytest.mark.parametrize("pass_tokens", [None, 1])
def test_a_model_that_packs_wrongly_without_raising_is_padded(tiny, pass_tokens):
    # The convolution reads across the boundaries of a pack.
    folder = tiny(after=[CNN(WIDTH, 8, kernel_sizes=[3]), Pooling(8, "cls")])
    with capture_logs() as logs:
        embed = Embed(model=folder, pass_tokens=pass_tokens)
    assert embed.path == "padded"
    assert "differs" in logs[-1]["reason"]
    assert_same(embed(TEXTS), reference(folder))


def test_a_model_with_no_transformer_is_padded(tmp_path):
    static = StaticEmbedding(AutoTokenizer.from_pretrained(MINILM), embedding_dim=WIDTH)
    SentenceTransformer(modules=[static]).save(str(tmp_path), create_model_card=False)
    embed = Embed(model=str(tmp_path))
    assert embed.path == "padded"
    assert_same(embed(TEXTS), reference(str(tmp_path)))
    embed(["The bus is late.", "", "x"])
    assert [usage["prompt_tokens"] for usage in embed.usage] == [5, 0, 1]


def test_a_half_precision_model_is_packed_and_returns_float32(tiny):
    folder = tiny(dtype=torch.bfloat16)
    embed = Embed(model=folder)
    assert embed.path == "packed"
    assert_same(embed(TEXTS), reference(folder), tolerance=0.1)


@pytest.mark.parametrize(("kind", "path"), [("bert", "packed"), ("mpnet", "padded")])
def test_a_pass_holds_at_most_pass_tokens_or_one_text(tiny, kind, path):
    folder = tiny(kind)
    embed = Embed(model=folder, pass_tokens=40)
    assert embed.path == path
    shapes = shapes_of_passes(embed, TEXTS * 3)
    assert [shape for shape in shapes if shape[0] * shape[1] > 40] == [(1, 300)] * 3
    assert len(shapes) < len(TEXTS * 3)
    assert_same(embed(TEXTS * 3), reference(folder, TEXTS * 3))


def test_a_pack_holds_no_padding(minilm, tokenizer):
    tokens = sum(map(len, tokenizer(TEXTS, truncation=True, max_length=256)["input_ids"]))
    assert shapes_of_passes(minilm, TEXTS) == [(1, tokens)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"promt": "a"}, TypeError, "promt"),
        ({"prompt": 5}, TypeError, "prompt must be a string"),
        ({"prompt": "a", "prompt_name": "b"}, ValueError, "not both"),
        ({"prompt_name": "nope"}, ValueError, "no prompt named 'nope'.*query"),
        ({"pass_tokens": 0}, ValueError, "pass_tokens"),
        ({"pass_tokens": "many"}, ValueError, "pass_tokens"),
    ],
)
def test_a_bad_option_names_itself(tiny, options, error, message):
    with pytest.raises(error, match=message):
        Embed(model=tiny(), **options)


@pytest.mark.parametrize("folder", ["missing", ""], ids=["missing", "empty"])
def test_the_first_line_of_a_load_error_names_the_model(tmp_path, folder):
    name = str(tmp_path / folder)
    with pytest.raises(OSError, match="cannot load") as caught:
        Embed(model=name)
    assert str(caught.value).startswith(f"cannot load the model {name!r}: give a model's folder")


def test_loading_writes_only_log_events(tiny):
    # A default prompt makes sentence-transformers warn.
    folder = tiny(prompts={"query": "find: "}, default_prompt_name="query")
    script = (
        "import sys, structlog\n"
        "structlog.configure(processors=[structlog.processors.JSONRenderer()])\n"
        "from jitney.models.embed import Embed\n"
        "Embed(model=sys.argv[1])(['secret ' * 5000])\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, folder], capture_output=True, text=True, check=True
    )
    assert done.stderr == ""
    events = [json.loads(line)["event"] for line in done.stdout.splitlines()]
    assert set(events) == {"model_library_warning", "embed_path_chosen"}
    assert "secret" not in done.stdout


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize(("model", "path"), [(MINILM, "packed"), (MPNET, "padded")])
def test_cuda_equals_sentence_transformers(model, path):
    embed = Embed(device="cuda:0", model=model)
    assert embed.path == path
    assert_same(embed(TEXTS), reference(model), tolerance=1e-4)
