"""Each setting of generation_config.json is applied, or stops the load with its name."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import (
    AutoModelForCausalLM,
    EpsilonLogitsWarper,
    EtaLogitsWarper,
    TypicalLogitsWarper,
)

from jitney.config.built_ins import NO_TOKEN_LIMIT
from jitney.models.generation.sampling.drawing import draw
from support.tiny_models import END

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUEST = {"prompt": "Go on and on", "max_tokens": 30}
SEEDED = REQUEST | {"seed": 3}


@pytest.fixture
def configured(tiny, tmp_path):
    def folder(family="llama", **settings):
        shutil.copytree(tiny(family, eos_token_id=[]), tmp_path, dirs_exist_ok=True)
        (tmp_path / "generation_config.json").write_text(
            json.dumps({"eos_token_id": [], "pad_token_id": END} | settings)
        )
        return str(tmp_path)

    return folder


@pytest.fixture(scope="module")
def plain(tiny, serve):
    return serve(tiny("llama", eos_token_id=[]))


def test_a_real_model_samples_with_its_checkpoints_settings(tmp_path, serve):
    for file in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / file).symlink_to(hf_hub_download(SMOLLM2, file))
    settings = {"temperature": 3.0, "top_k": 5, "top_p": 0.9, "min_p": 0.2}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings | {"do_sample": True}))
    request = {"prompt": "Once upon a time", "max_tokens": 6, "seed": 3}
    unfiltered = {"temperature": 3.0, "top_k": 0, "top_p": 1, "min_p": 0}
    changes = [{"temperature": "auto"}, settings, unfiltered, {}, {"temperature": 0}]
    driver = serve(str(tmp_path), max_cache_tokens=256)
    auto, stated, wild, usual, greedy = driver.tokens([request | one for one in changes])
    assert wild != auto == stated != usual == greedy


@pytest.mark.parametrize("setting", [{"top_k": 3}, {"top_p": 0.3}, {"min_p": 0.5}], ids=str)
def test_what_a_request_that_samples_leaves_out_comes_from_the_checkpoint(
    configured, serve, plain, setting
):
    request = SEEDED | {"temperature": 1}
    whole, narrowed = plain.tokens([request, request | setting])
    everything = {"top_k": 0, "top_p": 1, "min_p": 0}
    assert serve(configured(**setting)).tokens([request, request | everything]) == [narrowed, whole]
    assert narrowed != whole


@pytest.mark.parametrize(
    ("settings", "temperature"),
    [
        ({}, 1),
        ({"temperature": 0.5}, 0.5),
        ({"do_sample": True, "temperature": 0.5}, 0.5),
        ({"do_sample": False, "temperature": 0.5}, 0),
    ],
)
def test_the_temperature_auto_is_the_checkpoints(configured, serve, plain, settings, temperature):
    auto = serve(configured(**settings)).tokens([SEEDED | {"temperature": "auto"}])
    assert auto == plain.tokens([SEEDED | {"temperature": temperature}])


@pytest.mark.parametrize(
    ("setting", "warper"),
    [
        ({"typical_p": 0.5}, TypicalLogitsWarper(0.5)),
        ({"epsilon_cutoff": 0.12}, EpsilonLogitsWarper(0.12)),
        ({"eta_cutoff": 0.5}, EtaLogitsWarper(0.5)),
    ],
    ids=["typical_p", "epsilon_cutoff", "eta_cutoff"],
)
def test_the_other_filters_keep_the_tokens_that_transformers_keeps(
    configured, serve, setting, warper
):
    request = serve(configured(**setting)).engine._read(SEEDED | {"temperature": 1})
    logits = torch.tensor([0.4, 0.25, 0.2, 0.1, 0.05]).log()
    kept = warper(None, logits[None])[0].isfinite().nonzero().flatten().tolist()
    rows = logits.expand(200, -1)
    assert draw(rows, [request] * 200, range(200), rows.argmax(1)).unique().tolist() == kept
    assert len(kept) < 5


RULES = {
    "bad_words_ids": lambda free: {"bad_words_ids": [free[3:5]]},
    "sequence_bias": lambda free: {"sequence_bias": [[free[1:3], -9.0]], "repetition_penalty": 1.1},
    "suppress_tokens": lambda free: {"suppress_tokens": free[2:4]},
    "begin_suppress_tokens": lambda free: {"begin_suppress_tokens": free[:1]},
    "no_repeat_ngram_size": lambda free: {"no_repeat_ngram_size": 1},
    "min_new_tokens": lambda free: {"min_new_tokens": 4, "eos_token_id": free[3]},
    "min_length": lambda free: {"min_length": 16, "eos_token_id": free[3]},
}


@pytest.mark.parametrize(
    ("family", "rule"), [*(("llama", rule) for rule in RULES), ("bloom", "no_repeat_ngram_size")]
)
def test_a_rule_gives_the_tokens_of_generate(
    configured, serve, greedy, byte_tokenizer, family, rule
):
    def expected(folder):
        return greedy(AutoModelForCausalLM.from_pretrained(folder), byte_tokenizer, [REQUEST])

    [free] = expected(configured(family))
    settings = RULES[rule](free)
    without = expected(configured(family, **settings | {rule: None}))
    folder = configured(family, **settings)
    assert serve(folder).tokens([REQUEST]) == expected(folder) != without


def test_a_rule_that_leaves_a_regex_no_token_is_named_as_the_cause(configured, serve):
    [failure] = serve(configured(no_repeat_ngram_size=1)).run([REQUEST | {"regex": "zz"}])
    assert "generation config forbids all that the json_schema or regex allows" in failure.error


def test_the_checkpoints_stop_strings_end_the_text(configured, serve):
    [output] = serve(configured(stop_strings=["b"])).run([REQUEST | {"regex": "abc", "stop": "c"}])
    assert output["text"] == "a"


def test_max_new_tokens_bounds_only_a_request_without_a_limit_of_its_own(configured, serve):
    requests = [REQUEST | {"max_tokens": most} for most in (None, NO_TOKEN_LIMIT, 9)]
    outputs = serve(configured(max_new_tokens=5, max_length=20)).run(requests)
    assert [output["output_tokens"] for output in outputs] == [5, 5, 9]


@pytest.mark.parametrize(
    ("setting", "value"),
    [("num_beams", 4), ("guidance_scale", 1.5), ("top_p", 2), ("bad_words_ids", [[999]])],
)
def test_a_setting_that_cannot_be_applied_stops_the_load(configured, serve, setting, value):
    with pytest.raises(
        ValueError, match=f'has {setting} .* \'generation_config={{"{setting}": null'
    ):
        serve(configured(**{setting: value}))


def test_the_option_overrides_the_checkpoints_settings(configured, serve, plain):
    options = {"generation_config": {"num_beams": None, "top_k": 1}}
    driver = serve(configured(num_beams=4, top_k=9), options=options)
    assert driver.tokens([SEEDED | {"temperature": 2}]) == plain.tokens([REQUEST])


def test_a_temperature_in_the_option_counts_though_the_checkpoint_is_greedy(
    configured, serve, plain
):
    driver = serve(configured(do_sample=False), options={"generation_config": {"temperature": 2}})
    auto = driver.tokens([SEEDED | {"temperature": "auto"}])
    assert auto == plain.tokens([SEEDED | {"temperature": 2}])


def test_the_option_refuses_an_unknown_setting(configured, serve):
    with pytest.raises(ValueError, match="unknown setting 'topk'"):
        serve(configured(), options={"generation_config": {"topk": 1}})


def test_a_file_that_is_not_json_stops_the_load(configured, serve):
    folder = configured()
    Path(folder, "generation_config.json").write_text('{"top_k": 1,}')
    with pytest.raises(OSError, match=r"generation_config\.json"):
        serve(folder)
