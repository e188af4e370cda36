"""`generate` with its weights in int8 or bfloat16, on a CPU."""

import math
import statistics

import pytest
from structlog.testing import capture_logs
from transformers import AutoTokenizer

from jitney.cli.sample import sentences
from jitney.models import int8, loading
from jitney.models.generation.loading import DEFAULT_MODEL
from jitney.models.loading import load_model
from jitney.models.precision import cpu_has_bfloat16

REQUESTS = [{"prompt": f"Stop {number} " * number, "max_tokens": 1} for number in range(1, 13)]


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        ("qwen2", {}),
        ("qwen3", {"tie_word_embeddings": True}),
        ("llama", {"hidden_size": 40, "intermediate_size": 42}),
    ],
    ids=["llama", "qwen2", "qwen3", "odd widths"],
)
def test_a_narrow_type_mostly_picks_the_tokens_of_float32(tiny, serve, family, config, dtype):
    with capture_logs() as logs:
        driver = serve(tiny(family, **config), dtype=dtype)
    assert (logs[-1]["dtype"], logs[-1]["fused"]) == (dtype, True)
    expected = serve(tiny(family, **config)).tokens(REQUESTS)
    assert len({tuple(tokens) for tokens in expected}) > 3
    alone = [driver.tokens([request])[0] for request in REQUESTS]
    for got in (alone, driver.tokens(REQUESTS)):
        assert sum(one == other for one, other in zip(got, expected, strict=True)) >= 10


@pytest.mark.hub
def test_the_default_models_perplexity_stays_within_5_percent_of_float32s(serve):
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    tokens = tokenizer.encode(" ".join(sentences(20)).encode("ascii", "ignore").decode())[:80]
    forced = {"max_tokens": 1, "logprobs": True}
    requests = [
        forced | {"prompt": tokenizer.decode(tokens[:at]), "logit_bias": {tokens[at]: 100}}
        for at in range(16, len(tokens))
    ]

    def perplexity(dtype):
        driver = serve(DEFAULT_MODEL, dtype=dtype, tokens_per_block=1, max_cache_tokens=4096)
        scores = [output["logprobs"][0]["logprob"] for output in driver.run(requests)]
        return math.exp(-statistics.fmean(scores))

    exact = perplexity("float32")
    for dtype in ["int8"] + ["bfloat16"] * cpu_has_bfloat16():
        assert perplexity(dtype) == pytest.approx(exact, rel=0.05), dtype


def test_bfloat16_warns_where_the_cpu_only_emulates_it(tiny, serve, monkeypatch):
    monkeypatch.setattr(loading, "cpu_has_bfloat16", lambda: False)
    with capture_logs() as logs:
        serve(tiny("llama"), dtype="bfloat16")
    assert (logs[0]["event"], logs[0]["log_level"]) == ("dtype_emulated", "warning")


@pytest.mark.parametrize("family", ["gpt2", "lfm2"])
def test_int8_is_refused_for_a_family_whose_layers_are_not_known(tiny, serve, family):
    with pytest.raises(ValueError, match=r"dtype int8 is for Llama, .* set it to float32"):
        serve(tiny(family), dtype="int8")


def test_a_model_that_int8_spoils_stops_the_load(tiny, serve, monkeypatch):
    rounded = int8._rounded
    monkeypatch.setattr(int8, "_rounded", lambda weight, *rest: rounded(weight.sign(), *rest))
    with pytest.raises(ValueError, match="set dtype to float32, since int8 moves"):
        serve(tiny("llama"), dtype="int8")


def test_int8_is_refused_on_a_gpu_before_anything_is_read():
    with pytest.raises(ValueError, match="dtype int8 is for a CPU; on cuda:0, set it to float16"):
        load_model("any", "cuda:0", "int8", None, None)
