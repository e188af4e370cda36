"""Each family takes the path that is right for it, and then equals `generate()`."""

from unittest.mock import ANY

import pytest
import torch
from structlog.testing import capture_logs
from transformers import AutoModelForCausalLM, AutoTokenizer

from jitney.config.settings import QueueSettings
from jitney.models.generation.checkpoint import load_checkpoint
from jitney.models.generation.loading import build_engine
from jitney.models.generation.paged import fused, grouped, tiled
from jitney.models.generation.paged.fixed import FixedStep
from support import fake_gpu

FUSED = ["llama", "mistral", "qwen2", "qwen3"]
PAGED = [*FUSED, "qwen3_moe", "phi3", "gpt2", "gemma3_text"]
FALLBACK = ["gemma2", "lfm2", "bloom", "qwen3_5_text", "gpt_oss"]
SPEED_UPS = ["pinned_memory", "paged_attention", "cuda_graphs"]
SHARED = "A prefix that is longer than the sliding window, "
REQUESTS = [
    {"prompt": SHARED + "and more", "max_tokens": 12},
    {"prompt": "x", "max_tokens": 36},
    {"prompt": SHARED + "or less", "max_tokens": 9},
    {"prompt": "Größe 東京", "max_tokens": 14},
    {"prompt": SHARED, "max_tokens": 11},
]


@pytest.fixture(scope="module")
def expected(greedy):
    known = {}

    def tokens(folder, device="cpu"):
        if (folder, device) not in known:
            model = AutoModelForCausalLM.from_pretrained(folder).to(device)
            known[folder, device] = greedy(model, AutoTokenizer.from_pretrained(folder), REQUESTS)
        return known[folder, device]

    return tokens


def chosen(logs):
    [event] = [event for event in logs if event["event"] == "generate_path_chosen"]
    return event


@pytest.mark.parametrize("family", PAGED + FALLBACK)
def test_family(family, tiny, serve, expected):
    with capture_logs() as logs:
        driver = serve(tiny(family), max_num_tokens=40)
    assert chosen(logs)["path"] == ("paged" if family in PAGED else "fallback")
    assert chosen(logs).get("fused", False) == (family in FUSED)
    for _ in ("cold", "warm"):
        assert driver.tokens(REQUESTS) == expected(tiny(family))
    assert max(report.batch_size for report in driver.reports) == len(REQUESTS)


@pytest.mark.parametrize("family", PAGED)
@pytest.mark.parametrize("budget", [25, 2048])
def test_the_attention_for_gpus_on_a_cpu(family, budget, tiny, drive, expected):
    checkpoint = load_checkpoint(tiny(family), "cpu", "float32")
    settings = QueueSettings(max_num_tokens=budget, enable_prefix_aware_scheduling=False)
    driver = drive(build_engine(checkpoint, settings, batched=True))
    for layer in driver.engine.runner._forward.pool.layers:
        with torch.inference_mode():
            layer.fill_(torch.nan)  # as memory that was never written may be
    for _ in ("cold", "warm"):
        assert driver.tokens(REQUESTS) == expected(tiny(family))


def test_the_attention_for_gpus_is_not_a_loop_over_sequences(tiny, drive, monkeypatch):
    checkpoint = load_checkpoint(tiny("llama"), "cpu", "float32")
    driver = drive(build_engine(checkpoint, QueueSettings(), batched=True))
    sizes, attend = [], grouped.scaled_dot_product_attention
    monkeypatch.setattr(
        grouped,
        "scaled_dot_product_attention",
        lambda q, *rest, **options: sizes.append(len(q)) or attend(q, *rest, **options),
    )
    for n in range(12):
        driver.add({"prompt": chr(65 + n) * (17 + n), "max_tokens": 2})
    driver.finish()
    assert sizes == [12] * 4  # two layers, two steps


@pytest.mark.parametrize("family", PAGED)
def test_on_a_gpu_with_paged_attention_and_graphs(family, gpu, tiny, serve, expected):
    with capture_logs() as logs:
        driver = serve(tiny(family), max_batch_size=4, max_num_tokens=25)
    graphs = 0 if family == "gpt2" else 4  # It reads its input back, to look for a padding token.
    assert (chosen(logs)["paged_attention"], chosen(logs)["cuda_graphs"]) == (True, graphs)
    forward = driver.engine.runner._forward
    for layer in getattr(forward, "_eager", forward).pool.layers:
        with torch.inference_mode():
            layer.fill_(torch.nan)
    gpu.kernel_calls = gpu.recorder.replays = 0
    assert driver.tokens(REQUESTS) == expected(tiny(family))
    assert (gpu.recorder.replays > 0, gpu.kernel_calls > 0) == (graphs > 0, graphs == 0)


def test_a_graph_that_ignores_its_inputs_is_not_used(gpu, tiny, serve, skipped, monkeypatch):
    run = FixedStep.run
    monkeypatch.setattr(FixedStep, "run", lambda self, inputs, to: run(self, 0 * inputs, to))
    with capture_logs() as logs:
        serve(tiny("llama"), dtype="bfloat16", max_batch_size=2)
    assert "a graph differs from its pass" in skipped(logs)["cuda_graphs"]
    assert (chosen(logs)["path"], chosen(logs)["cuda_graphs"]) == ("paged", 0)


def test_every_step_has_a_graph_however_long_its_sequences_are(gpu, tiny, serve):
    folder = tiny("llama", max_position_embeddings=700, eos_token_id=[])
    requests = [{"prompt": "xyz" * 200, "max_tokens": 12}, {"prompt": "y", "max_tokens": 10}]
    settings = {"max_batch_size": 2, "tokens_per_block": 7, "max_num_tokens": 100}
    plain = serve(folder, options={"cuda_graphs": False}, **settings).tokens(requests)
    assert gpu.recorder is None
    driver = serve(folder, **settings)
    gpu.recorder.replays = 0
    assert driver.tokens(requests) == plain
    assert gpu.recorder.replays == len(driver.reports)


def test_paged_attention_with_a_wrong_window_is_not_used(gpu, tiny, serve, expected, skipped):
    gpu.attend = lambda *args: fake_gpu.attend(*args[:-1], None)
    with capture_logs() as logs:
        driver = serve(tiny("llama"), max_batch_size=2)
    assert "with a window" in skipped(logs)["paged_attention"]
    assert (chosen(logs)["paged_attention"], chosen(logs)["cuda_graphs"]) == (False, 0)
    gpu.attend = None
    assert driver.tokens(REQUESTS) == expected(tiny("llama"))


@pytest.mark.parametrize(
    ("family", "options", "reasons"),
    [
        ("llama", {"cuda_graphs": False}, {"cuda_graphs": "the option cuda_graphs is false"}),
        ("bloom", {}, dict.fromkeys(SPEED_UPS[1:], "the model keeps its own attention")),
    ],
)
def test_on_a_gpu_each_speed_up_is_on_or_says_why_not_and_cudnn_is_off(
    gpu, tiny, serve, skipped, cudnn_seen, family, options, reasons
):
    with capture_logs() as logs:
        serve(tiny(family), options=options).tokens(REQUESTS[:1])
    assert skipped(logs) == reasons | {"pinned_memory": ANY}
    assert {name for name in SPEED_UPS if not chosen(logs)[name]} == skipped(logs).keys()
    assert cudnn_seen == {False}


def poison(*_, **__):
    raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (grouped, "attend_group"),
        (fused, "_rotation"),
        (tiled.Tiled, "attend"),
        (FixedStep, "run"),
    ],
    ids=["paged", "fused", "kernel", "graphs"],
)
def test_an_error_that_sticks_stops_the_load(gpu, tiny, serve, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, poison)
    with pytest.raises(torch.AcceleratorError):
        serve(tiny("llama"))


def test_a_fused_layer_that_is_wrong_is_not_used(tiny, serve, expected, monkeypatch):
    monkeypatch.setattr(fused, "_rotation", lambda *both: [x.transpose(0, 1) for x in both])
    with capture_logs() as logs:
        driver = serve(tiny("llama"))
    assert (chosen(logs)["path"], chosen(logs)["fused"]) == ("paged", False)
    assert driver.tokens(REQUESTS) == expected(tiny("llama"))


def test_a_model_that_is_silently_wrong_falls_back(tiny, serve, expected, monkeypatch):
    attend = grouped.attend_group
    monkeypatch.setattr(grouped, "attend_group", lambda *arguments: 1.01 * attend(*arguments))
    with capture_logs() as logs:
        driver = serve(tiny("llama"))
    assert "logits differ" in chosen(logs)["reason"]
    assert driver.tokens(REQUESTS) == expected(tiny("llama"))


def test_the_context_ends_where_rope_would_change_for_the_whole_batch(tiny, serve):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    driver = serve(tiny("phi3", rope_parameters=rope, original_max_position_embeddings=32))
    assert "context is 32 tokens" in driver.run(["x" * 40])[0].error


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [({"options": {"dtype": "bfloat16"}}, "bfloat16"), ({"dtype": "float16"}, "float16")],
)
def test_half_precision_is_paged(settings, dtype, tiny, serve):
    with capture_logs() as logs:
        driver = serve(tiny("qwen3"), **settings)
    assert chosen(logs)["dtype"] == dtype
    assert (chosen(logs)["path"], chosen(logs)["fused"]) == ("paged", True)
    assert all(driver.tokens(REQUESTS))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"colour": 1}}, "no option 'colour'"),
        ({"options": {"dtype": "int3"}}, "dtype must be one of"),
        ({"options": {"cuda_graphs": 0}}, "cuda_graphs must be true or false"),
        ({"max_cache_tokens": 15}, "less than one block of 16"),
    ],
)
def test_bad_settings_stop_the_load(settings, message, tiny, serve):
    with pytest.raises(ValueError, match=message):
        serve(tiny("llama"), **settings)


def test_a_folder_with_no_model_stops_the_load(tmp_path, serve):
    with pytest.raises(OSError, match=r"^cannot load the model .* folder"):
        serve(str(tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize("family", PAGED + FALLBACK)
def test_family_on_cuda(family, tiny, serve, expected):
    with capture_logs() as logs:
        driver = serve(
            tiny(family), "cuda:0", max_num_tokens=100, max_batch_size=8, dtype="float32"
        )
    assert chosen(logs)["path"] == ("paged" if family in PAGED else "fallback")
    assert chosen(logs)["paged_attention"] == (family in PAGED)
    for _ in ("cold", "warm"):
        assert driver.tokens(REQUESTS) == expected(tiny(family), "cuda:0")


@pytest.mark.gpu
def test_seeded_sampling_on_cuda(tiny, serve):
    driver = serve(tiny("llama"), "cuda:0")
    seeded = {"prompt": "x", "max_tokens": 20, "temperature": 1, "top_p": 0.9, "seed": 3}
    assert driver.tokens([*REQUESTS, seeded])[-1:] == driver.tokens([seeded])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", FUSED)
def test_cuda_in_half_precision_has_every_speed_up(family, dtype, tiny, serve, skipped):
    with capture_logs() as logs:
        driver = serve(tiny(family), "cuda:0", dtype=dtype, max_batch_size=8, max_num_tokens=100)
    assert skipped(logs) == {}
    assert chosen(logs)["cuda_graphs"] > 0
    assert all(driver.tokens(REQUESTS))
