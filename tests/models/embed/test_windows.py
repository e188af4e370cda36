"""Models with sliding windows run packed, and equal sentence-transformers at any length."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling
from structlog.testing import capture_logs
from transformers import AutoModelForSequenceClassification

from jitney.models.embed import Embed
from jitney.models.embed.layouts import PerSequence
from jitney.models.precision import cpu_has_bfloat16
from jitney.models.rerank import Request, Rerank
from support import fake_gpu
from support.tiny_models import save_encoder

WORDS = "the bus is late again so one more rider has waited long enough in the rain"
# Each word is a token. The longest text takes three blocks under a window.
TEXTS = [
    " ".join(np.random.default_rng(count).choice(WORDS.split(), count))
    for count in (3, 0, 290, 7, 8, 9, 40, 130)
]
MODERNBERT = {"local_attention": 16, "global_attn_every_n_layers": 2, "decoder_bias": False}
MODERNBERT |= {f"{name}_token_id": 2 for name in ("bos", "eos", "cls", "sep")}
CONFIGS = {
    "modernbert": MODERNBERT,
    "gemma3_text": {
        "use_bidirectional_attention": True,
        "sliding_window": 16,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_key_value_heads": 1,
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
    },
    "mistral": {"num_key_value_heads": 2, "sliding_window": 16},
}
KINDS = pytest.mark.parametrize("kind", CONFIGS)
POOLINGS = pytest.mark.parametrize("pooling", ["cls", "mean"])


@pytest.fixture(scope="module")
def folders(tiny):
    """Each has the modules that follow EmbeddingGemma's backbone, and a prompt as it has."""
    torch.manual_seed(0)
    heads = (
        Dense(*widths, bias=False, activation_function=None) for widths in [(32, 64), (64, 32)]
    )
    after = [Pooling(32), *heads, Normalize()]
    prompts = {"prompts": {"query": "find: "}, "default_prompt_name": "query"}
    return lambda kind, **config: tiny(kind, config=CONFIGS[kind] | config, after=after, **prompts)


def assert_equals_encode(embed, folder, texts=TEXTS, tolerance=1e-5):
    expected = SentenceTransformer(folder, device="cpu").encode(texts, batch_size=1)
    np.testing.assert_allclose(embed(texts), expected, atol=tolerance, rtol=0)


def scorer(folder, pooling):
    config = MODERNBERT | {"num_labels": 1, "classifier_pooling": pooling}
    return save_encoder(folder, "modernbert", AutoModelForSequenceClassification, **config)


def assert_equals_predict(rerank, folder):
    documents = ["", "a", "the bus is late again", "it has waited long enough " * 3]
    [ranking] = rerank([Request(query="late?", documents=documents)])
    pairs = [("late?", documents[one["index"]]) for one in ranking]
    expected = CrossEncoder(folder, device="cpu").predict(pairs, batch_size=1)
    np.testing.assert_allclose([one["score"] for one in ranking], expected, atol=1e-5, rtol=0)


@KINDS
def test_a_model_with_a_window_is_packed(folders, kind):
    embed = Embed(model=folders(kind))
    assert embed.path == "packed"
    assert_equals_encode(embed, folders(kind))


@KINDS
def test_on_a_gpu_it_has_varlen_attention_and_graphs(folders, gpu, kind):
    with capture_logs() as logs:
        embed = Embed(model=folders(kind), pass_tokens=400)
    assert (logs[-1]["varlen_attention"], logs[-1]["cuda_graphs"]) == (True, 6)
    gpu.recorder.replays = 0
    assert_equals_encode(embed, folders(kind))
    assert gpu.recorder.replays == 2


@pytest.mark.parametrize("kind", ["modernbert", "gemma3_text"])
@pytest.mark.parametrize("dtype", ["int8"] + ["bfloat16"] * cpu_has_bfloat16())
def test_it_is_packed_in_the_faster_types_too(folders, kind, dtype):
    with capture_logs() as logs:
        embed = Embed(model=folders(kind), dtype=dtype)
    assert (logs[-1]["path"], logs[-1]["dtype"]) == ("packed", dtype)
    expected = SentenceTransformer(folders(kind), device="cpu").encode(TEXTS)
    assert (embed(TEXTS) * expected).sum(axis=1).min() > 0.99


def test_a_window_that_is_one_too_wide_fails_the_check_though_the_usual_probes_fit_in_it(
    folders, monkeypatch
):
    attend = PerSequence.attend

    def too_wide(self, q, k, v, scale, window, causal):
        return attend(self, q, k, v, scale, window and window + 1, causal)

    monkeypatch.setattr(PerSequence, "attend", too_wide)
    folder = folders("mistral", sliding_window=250)
    embed = Embed(model=folder)
    assert embed.path == "padded"
    assert_equals_encode(embed, folder)


def test_a_kernel_that_ignores_the_window_is_not_used(folders, gpu, skipped):
    gpu.kernel = lambda *inputs, **options: fake_gpu.flash_attention(
        *inputs, **options | {"window_size_left": -1, "window_size_right": -1}
    )
    folder = folders("gemma3_text", sliding_window=500)
    with capture_logs() as logs:
        embed = Embed(model=folder)
    assert "differs" in skipped(logs)["varlen_attention"]
    assert embed.path == "packed"
    assert_equals_encode(embed, folder)


@POOLINGS
def test_a_modernbert_reranker_is_packed(tmp_path, pooling):
    rerank = Rerank(model=scorer(tmp_path, pooling))
    assert rerank.path == "packed"
    assert_equals_predict(rerank, str(tmp_path))


@POOLINGS
def test_on_a_gpu_a_modernbert_reranker_has_graphs(tmp_path, gpu, pooling):
    rerank = Rerank(model=scorer(tmp_path, pooling), pass_tokens=256)
    gpu.recorder.replays = 0
    assert_equals_predict(rerank, str(tmp_path))
    assert gpu.recorder.replays == 1


@pytest.mark.gpu
@KINDS
def test_on_cuda_it_has_varlen_attention(folders, ampere, kind):
    with capture_logs() as logs:
        embed = Embed("cuda:0", folders(kind), dtype="float16")
    assert logs[-1]["varlen_attention"]
    assert_equals_encode(embed, folders(kind), tolerance=0.01)
