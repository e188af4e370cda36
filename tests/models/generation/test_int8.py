import pytest
from structlog.testing import capture_logs

from jitney.models import int8
from jitney.models.loading import load_model

REQUESTS = [{"prompt": f"Stop {number} " * number, "max_tokens": 1} for number in range(1, 13)]


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_int8_mostly_picks_the_tokens_of_float32(tiny, serve, family):
    with capture_logs() as logs:
        driver = serve(tiny(family), dtype="int8")
    assert logs[-1]["dtype"] == "int8"
    expected = serve(tiny(family)).tokens(REQUESTS)
    assert len({tuple(tokens) for tokens in expected}) > 3
    alone = [driver.tokens([request])[0] for request in REQUESTS]
    for got in (alone, driver.tokens(REQUESTS)):
        assert sum(one == other for one, other in zip(got, expected, strict=True)) >= 10


@pytest.mark.parametrize("family", ["gpt2", "lfm2"])
def test_int8_is_refused_for_a_family_whose_layers_are_not_known(tiny, serve, family):
    with pytest.raises(ValueError, match=r"dtype int8 is for Llama, .* set it to float32"):
        serve(tiny(family), dtype="int8")


def test_int8_is_refused_for_a_model_whose_layers_it_cannot_round(tiny, serve):
    with pytest.raises(ValueError, match="int8 cannot round this model's layers"):
        serve(tiny("llama", hidden_size=40, intermediate_size=40), dtype="int8")


def test_a_model_that_int8_spoils_stops_the_load(tiny, serve, monkeypatch):
    rounded = int8._rounded
    monkeypatch.setattr(int8, "_rounded", lambda weight: rounded(weight.sign()))
    with pytest.raises(ValueError, match="set dtype to float32, since int8 moves"):
        serve(tiny("llama"), dtype="int8")


def test_int8_is_refused_on_a_gpu_before_anything_is_read():
    with pytest.raises(ValueError, match="dtype int8 is for a CPU; on cuda:0, set it to float16"):
        load_model("any", "cuda:0", "int8", None, None)
