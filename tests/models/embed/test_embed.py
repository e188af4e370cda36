"""The embed handler against sentence-transformers, on real models and on tiny random ones."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense
from sentence_transformers.sentence_transformer.modules import CNN, Pooling, StaticEmbedding
from structlog.testing import capture_logs
from transformers import AutoTokenizer

from jitney.base.engine import EngineTask
from jitney.base.values import codec
from jitney.config import QueueSettings
from jitney.models import embed as built_in
from jitney.models.embed.layouts import Bucketed, PerSequence
from jitney.models.precision import cpu_has_bfloat16
from jitney.worker.messages import Load
from jitney.worker.runtime.batches.look_ahead import look_ahead
from jitney.worker.runtime.loading import load_engine
from support import fake_gpu
from support.passes import shapes_of_passes

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
WIDTH = 32
BFLOAT16 = "bfloat16" if cpu_has_bfloat16() else "float32"
# One of the texts is over every model's limit, where the library truncates.
Embed = partial(built_in.Embed, long_text="truncate")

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


def assert_same(vectors, expected, tolerance=1e-5):
    np.testing.assert_allclose(vectors, expected, atol=tolerance, rtol=0, strict=True)


def reference(model, texts=TEXTS, **options):
    return library_model(model).encode(texts, **options)


@lru_cache(maxsize=1)
def library_model(name):
    return SentenceTransformer(name, device="cpu")


@pytest.fixture(scope="module")
def minilm():
    return Embed(device="cpu")


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MINILM)


def test_minilm_is_packed_and_equals_sentence_transformers(minilm):
    assert minilm.path == "packed"
    assert_same(minilm(TEXTS), reference(MINILM))


def test_mpnet_is_padded_and_equals_sentence_transformers():
    with capture_logs() as logs:
        embed = Embed(device="cpu", model=MPNET)
    [chosen] = [entry for entry in logs if entry["event"] == "embed_path_chosen"]
    assert embed.path == chosen["path"] == "padded"
    assert "MPNetModel" in chosen["reason"]
    assert "texts_unbatched" not in [entry["event"] for entry in logs]
    texts = TEXTS[:6]
    assert_same(embed(texts), reference(MPNET, texts, batch_size=1))
    ids = AutoTokenizer.from_pretrained(MPNET)(texts, truncation=True, max_length=384)["input_ids"]
    assert [usage["prompt_tokens"] for usage in embed.usage] == [len(one) for one in ids]


def test_a_text_gives_the_same_vector_alone_and_in_a_batch(minilm):
    assert_same(minilm(TEXTS), np.concatenate([minilm([text]) for text in TEXTS]))


def test_int8_stays_close_to_float32_and_ignores_batch_mates(minilm):
    rounded = Embed(model=MINILM, dtype="int8")
    vectors = rounded(TEXTS)
    cosines = (vectors * minilm(TEXTS)).sum(axis=1)
    assert 0.985 <= cosines.min() < 0.9999
    assert_same(vectors, np.concatenate([rounded([text]) for text in TEXTS]))


def test_a_model_that_int8_spoils_stops_the_load(tiny):
    # All that reaches the output is the small difference between two large weights.
    weight = torch.eye(WIDTH)[:2] + 1000 * torch.eye(WIDTH)[2]
    wide = Dense(WIDTH, 2, False, None, weight)
    difference = Dense(2, 1, False, None, torch.tensor([[1.0, -1.0]]))
    with pytest.raises(ValueError, match=r"set dtype to float32, since int8 moves.* is 0\.25"):
        Embed(model=tiny(after=[Pooling(WIDTH), wide, difference]), dtype="int8")


def test_an_empty_batch_gives_no_rows(minilm):
    assert minilm([]).shape == (0, 384)


def test_usage_counts_the_tokens_that_the_model_reads(minilm, tokenizer):
    minilm(TEXTS)
    ids = tokenizer(TEXTS, truncation=True, max_length=256)["input_ids"]
    assert [usage["prompt_tokens"] for usage in minilm.usage] == [len(one) for one in ids]
    minilm([])
    assert minilm.usage == []


def test_a_huge_text_gives_the_vector_of_its_head(minilm):
    assert_same(minilm([TEXTS[4] * 1000]), minilm([TEXTS[4]]))


def test_minilm_gives_the_same_vectors_as_on_a_gpu_without_varlen(minilm, monkeypatch):
    expected = minilm(TEXTS)
    monkeypatch.setattr(minilm._runner._encoder, "layout", Bucketed)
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


def test_a_sliding_window_too_wide_to_check_is_padded(tiny):
    folder = tiny("mistral", config={"num_key_value_heads": 2, "sliding_window": 4096})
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


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_does_not_keep_padded_texts_apart(tiny, dtype):
    assert len(shapes_of_passes(Embed(model=tiny("mpnet"), dtype=dtype), TEXTS[:4])) == 1


@pytest.mark.parametrize("kind", ["convbert", "fnet"])
def test_texts_share_no_pass_where_the_model_would_read_the_padding(tiny, kind):
    with capture_logs() as logs:
        embed = Embed(model=tiny(kind))
    assert_same(embed(TEXTS), reference(tiny(kind), batch_size=1))
    assert "texts_unbatched" in [entry["event"] for entry in logs]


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
    embed = Embed(model=folder, dtype="bfloat16")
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
        ({"dtype": "int4"}, ValueError, "dtype must be one of auto, float32, bfloat16, float16"),
        ({"cuda_graphs": "no"}, ValueError, "cuda_graphs must be true or false"),
        ({"long_text": "cut"}, ValueError, "long_text must be one of refuse, truncate, split"),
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
        "import gc, sys, structlog\n"
        "gc.disable()\n"  # Collecting takes much of the time of the imports.
        "structlog.configure(processors=[structlog.processors.JSONRenderer()])\n"
        "from jitney.models.embed import Embed\n"
        "Embed(model=sys.argv[1])(['secret ' * 5000])\n"
        "gc.freeze()\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, folder], capture_output=True, text=True, check=True
    )
    assert done.stderr == ""
    events = [json.loads(line)["event"] for line in done.stdout.splitlines()]
    assert set(events) == {"model_library_warning", "embed_path_chosen"}
    assert "secret" not in done.stdout


def served(monkeypatch, folder, **settings):
    """The engine that an instance would drive."""
    monkeypatch.setattr("jitney.base.logs.configure_logs", lambda *_: None)
    queue = QueueSettings(handler="embed", **settings)
    arguments = queue.options | {"model": folder, "long_text": "truncate"}
    return load_engine(Load("embed", "cpu", arguments, 32, 2**20, "", "", queue.to_json()), print)


def tasks_of(values):
    return [EngineTask(key, codec.encode(value)) for key, value in enumerate(values)]


def vectors_of(engine, tasks):
    engine.add(tasks)
    report = engine.step()
    return np.stack([codec.decode(data) for data in report.outputs.values()]), report.failures


@pytest.mark.parametrize(
    ("kind", "settings", "dtype", "tolerance"),
    [
        ("bert", {"dtype": "float16"}, "float16", 0.02),
        ("mpnet", {"options": {"dtype": "bfloat16"}}, BFLOAT16, 0.1),
    ],
)
def test_dtype_sets_the_precision(tiny, monkeypatch, kind, settings, dtype, tolerance):
    with capture_logs() as logs:
        engine = served(monkeypatch, tiny(kind), **settings)
    assert logs[-1]["dtype"] == dtype
    assert_same(vectors_of(engine, tasks_of(TEXTS))[0], reference(tiny(kind)), tolerance)


def test_a_model_that_overflows_in_float16_stops_the_load(tiny):
    dense = Dense(WIDTH, 4, activation_function=None, init_weight=torch.full((4, WIDTH), 1e6))
    with pytest.raises(ValueError, match="overflows in float16; set dtype to bfloat16"):
        Embed(model=tiny(after=[Pooling(WIDTH), dense]), dtype="float16")


@pytest.mark.parametrize("kind", ["bert", "mpnet"], ids=["packed", "padded"])
def test_a_batch_that_was_tokenised_ahead_is_not_tokenised_again(tiny, monkeypatch, kind):
    engine, expected = served(monkeypatch, tiny(kind)), reference(tiny(kind))
    look_ahead(engine, tasks_of(["revoked"]))
    tasks = look_ahead(engine, tasks_of(TEXTS))
    assert not engine.busy
    with monkeypatch.context() as patch:
        patch.delattr(SentenceTransformer.__mro__[1], "preprocess")
        assert_same(vectors_of(engine, tasks)[0], expected)

    # What was prepared is for other texts than those that are left to run.
    tasks = tasks_of(TEXTS)
    tasks[0].deadline = 0
    assert_same(vectors_of(engine, look_ahead(engine, tasks))[0], expected[1:])
    vectors, failures = vectors_of(engine, look_ahead(engine, tasks_of([*TEXTS, {"txt": "x"}])))
    assert_same(vectors, expected)
    assert [failure.code for failure in failures.values()] == ["invalid_input"]


def test_two_threads_can_tokenise_at_once(tiny):
    # Clipping a huge text turns the tokeniser's truncation off, and embedding turns it on.
    embed, texts = Embed(model=tiny()), [TEXTS[4] * 4, "x"]
    with ThreadPoolExecutor(2) as threads:
        batches = list(threads.map(embed.prepare, [texts] * 30))
    assert [next(slices).lengths for _, slices in batches] == [[300, 3]] * 30


@pytest.mark.parametrize(
    ("kind", "config", "pooling", "graphs"),
    [
        ("bert", {}, "mean", 6),
        ("roberta", {}, "cls", 6),
        ("qwen3", {"num_key_value_heads": 2, "head_dim": 8}, "lasttoken", 6),
        ("bert", {}, "weightedmean", 0),  # Its pooling reads the lengths back from the device.
    ],
)
def test_on_a_gpu_with_varlen_attention_and_graphs(tiny, gpu, kind, config, pooling, graphs):
    folder = tiny(kind, config=config, after=[Pooling(WIDTH, pooling)])
    with capture_logs() as logs:
        embed = Embed(model=folder, pass_tokens=400)
    assert (logs[-1]["varlen_attention"], logs[-1]["cuda_graphs"]) == (True, graphs)
    # Among them two passes, one that would fill a shape to the brim, and the most texts that fit.
    batches = [TEXTS * 2, ["x"], ["x " * 62], [""] * 31, TEXTS[:4]]
    gpu.kernel_calls = gpu.recorder.replays = 0
    for texts in batches:
        assert_same(embed(texts), reference(folder, texts))
    assert gpu.kernel_calls == 2 * 6  # layers, passes
    assert gpu.recorder.replays == (6 if graphs else 0)


def test_graphs_can_be_turned_off(tiny, gpu, skipped):
    with capture_logs() as logs:
        Embed(model=tiny(), cuda_graphs=False)
    assert (logs[-1]["varlen_attention"], logs[-1]["cuda_graphs"], gpu.recorder) == (True, 0, None)
    assert skipped(logs)["cuda_graphs"] == "the option cuda_graphs is false"


def test_the_padded_path_says_why_each_speed_up_is_off(tiny, gpu, skipped):
    with capture_logs() as logs:
        Embed(model=tiny("mpnet"))
    reasons = skipped(logs)
    assert (
        reasons["varlen_attention"] == reasons["cuda_graphs"] == "the model keeps its own attention"
    )
    assert "not a CUDA device" in reasons["pinned_memory"]
    assert [logs[-1][name] for name in reasons] == [False, False, 0]


@pytest.mark.parametrize("kind", ["bert", "mpnet"], ids=["packed", "padded"])
def test_no_pass_on_a_gpu_may_use_cudnn_attention(tiny, gpu, cudnn_seen, kind):
    Embed(model=tiny(kind), cuda_graphs=False)(TEXTS)
    assert cudnn_seen == {False}


def poison(*_, **__):
    raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")


def test_an_error_that_sticks_is_no_reason_to_pad(tiny, monkeypatch):
    monkeypatch.setattr(PerSequence, "attend", poison)
    with pytest.raises(torch.AcceleratorError):
        Embed(model=tiny())


def test_an_error_that_sticks_is_no_reason_to_skip_a_speed_up(tiny, gpu):
    gpu.kernel = poison
    with pytest.raises(torch.AcceleratorError):
        Embed(model=tiny())


def wrong_kernel(q, k, v, *rest, **options):
    return fake_gpu.flash_attention(q, k, 1.01 * v, *rest, **options)


def missing_kernel(*_, **__):
    raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")


@pytest.mark.parametrize(("kernel", "why"), [(wrong_kernel, "differs"), (missing_kernel, "Ampere")])
def test_varlen_attention_that_fails_its_check_is_not_used(tiny, gpu, skipped, kernel, why):
    gpu.kernel = kernel
    with capture_logs() as logs:
        embed = Embed(model=tiny())
    assert why in skipped(logs)["varlen_attention"]
    assert "needs varlen_attention" in skipped(logs)["cuda_graphs"]
    assert (embed.path, logs[-1]["varlen_attention"]) == ("packed", False)
    assert_same(embed(TEXTS), reference(tiny()))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "path"), [("bert", "packed"), ("mpnet", "padded")])
def test_a_random_model_on_cuda_equals_sentence_transformers(tiny, kind, path):
    with capture_logs() as logs:
        embed = Embed(device="cuda:0", model=tiny(kind), dtype="float32")
    assert (embed.path, logs[-1]["pinned_memory"]) == (path, True)
    assert_same(embed(TEXTS), reference(tiny(kind)), tolerance=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.03), ("bfloat16", 0.2)])
@pytest.mark.parametrize(
    ("kind", "config"), [("bert", {}), ("qwen3", {"num_key_value_heads": 2, "head_dim": 8})]
)
def test_a_random_model_on_cuda_in_half_precision_has_every_speed_up(
    tiny, ampere, skipped, kind, config, dtype, tolerance
):
    folder = tiny(kind, config=config)
    with capture_logs() as logs:
        embed = Embed(device="cuda:0", model=folder, dtype=dtype)
    assert skipped(logs) == {}
    assert logs[-1]["cuda_graphs"] > 0
    for texts in (TEXTS, TEXTS[:1], TEXTS * 60):
        assert_same(embed(texts), reference(folder, texts), tolerance)


@pytest.mark.gpu
@pytest.mark.hub
@pytest.mark.parametrize(("model", "path"), [(MINILM, "packed"), (MPNET, "padded")])
def test_cuda_equals_sentence_transformers(model, path):
    embed = Embed(device="cuda:0", model=model, dtype="float32")
    assert embed.path == path
    assert_same(embed(TEXTS), reference(model), tolerance=1e-4)


@pytest.mark.gpu
@pytest.mark.hub
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 3e-3), ("bfloat16", 2e-2)])
def test_cuda_in_half_precision_has_varlen_attention_and_graphs(dtype, tolerance, ampere, skipped):
    with capture_logs() as logs:
        embed = Embed(device="cuda:0", dtype=dtype)
    assert skipped(logs) == {}
    assert logs[-1]["cuda_graphs"] > 0
    for texts in (TEXTS, TEXTS[:1], TEXTS * 60):
        assert_same(embed(texts), reference(MINILM, texts), tolerance)
