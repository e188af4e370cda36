"""What a checkpoint holds, or lacks, never leads to a wrong answer in silence."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

PATHS = pytest.mark.parametrize("family", ["llama", "bloom"], ids=["paged", "fallback"])
REQUESTS = [
    {"prompt": "Go on and on", "max_tokens": 60},
    {"prompt": "x", "max_tokens": 40},
    {"prompt": "Größe 東京", "max_tokens": 9},
]
CHAT = {"messages": [{"role": "user", "content": "w5 w6"}], "max_tokens": 8}


@pytest.fixture
def copy(tiny, tmp_path):
    """A tiny model's folder that the test may change. Its outputs have their full length."""
    return lambda family, **config: str(
        shutil.copytree(tiny(family, eos_token_id=[], **config), tmp_path / "model")
    )


def configure(folder, **settings):
    Path(folder, "generation_config.json").write_text(json.dumps(settings))
    return folder


def drop_weights(folder, part):
    file = Path(folder, "model.safetensors")
    weights = {name: one.clone() for name, one in load_file(file).items() if part not in name}
    save_file(weights, file, {"format": "pt"})
    return folder


def sentencepiece(folder, start="<s>"):
    """Give the model a tokeniser like Llama 2's: a start token, and a space before every word."""
    pieces = ["<unk>", "<s>", "<t>", *(f"▁w{n}" for n in range(3, 257))]
    inner = Tokenizer(models.WordLevel({piece: n for n, piece in enumerate(pieces)}, "<unk>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    inner.add_special_tokens(pieces[:3])
    inner.post_processor = processors.TemplateProcessing(
        f"{start} $A".strip(), special_tokens=[("<s>", 1), ("<t>", 2)]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", unk_token="<unk>")
    tokenizer.chat_template = start.replace(" ", "") + "w3 {{ messages[0].content }} w4"
    tokenizer.save_pretrained(folder)
    return tokenizer


def resumed_texts(driver, request):
    """The whole text of a stream, and what a reader gets when it resumes from each chunk."""
    key = driver.add(request, stream=True)
    whole, texts = driver.finish()[key]["text"], driver.texts(key)
    states = [chunk.state for chunk in driver.chunks[key]]
    keys = [driver.add(request, stream=True, resume=states[:n]) for n in range(len(states) + 1)]
    driver.finish()
    assert not any(report.restarts for report in driver.reports)
    return whole, {"".join(texts[:n] + driver.texts(key)) for n, key in enumerate(keys)}


def test_an_embedding_model_has_no_head_and_does_not_start(serve):
    with pytest.raises(ValueError, match=r"lacks weights .*cls\.predictions\.transform\.dense"):
        serve("sentence-transformers/all-MiniLM-L6-v2")


@pytest.mark.parametrize(
    ("family", "weight"),
    [
        ("llama", "lm_head.weight"),
        ("llama", "model.layers.1.mlp.up_proj.weight"),
        ("bloom", "transformer.ln_f.bias"),
    ],
)
def test_a_missing_weight_stops_the_load_and_is_named(copy, serve, family, weight):
    with pytest.raises(ValueError, match=f"lacks weights .* random: {weight};"):
        serve(drop_weights(copy(family), weight))


def test_a_head_that_is_tied_to_the_embeddings_is_not_missing(copy, serve):
    folder = drop_weights(copy("llama", tie_word_embeddings=True), "lm_head")
    assert serve(folder).run(REQUESTS[2:])[0]["output_tokens"] == 9


def test_an_encoder_with_all_its_weights_does_not_start(copy, serve):
    with pytest.raises(ValueError, match="is not causal; give a decoder"):
        serve(copy("bert"))


def test_a_model_without_its_tokeniser_does_not_start(copy, serve):
    folder = copy("gpt2")
    for file in Path(folder).glob("tokenizer*"):
        file.unlink()
    with pytest.raises(OSError, match="no tokeniser files"):
        serve(folder)


@pytest.mark.parametrize(("family", "penalty"), [("llama", 1.4), ("llama", 0.8), ("bloom", 1.4)])
def test_the_checkpoints_repetition_penalty_is_applied(copy, serve, greedy, family, penalty):
    folder = copy(family)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    plain = greedy(AutoModelForCausalLM.from_pretrained(folder), tokenizer, REQUESTS)
    configure(folder, repetition_penalty=penalty)
    expected = greedy(AutoModelForCausalLM.from_pretrained(folder), tokenizer, REQUESTS)
    assert expected != plain

    driver = serve(folder)
    assert driver.tokens(REQUESTS) == expected
    whole, resumed = resumed_texts(driver, REQUESTS[1])
    assert resumed == {whole} == {tokenizer.decode(expected[1], skip_special_tokens=True)}


def test_the_repetition_penalty_also_applies_to_sampling(copy, serve):
    request = REQUESTS[1] | {"temperature": 0.01, "seed": 1}
    folder = copy("llama")
    [plain] = serve(folder).tokens([request])
    [penalised] = serve(configure(folder, repetition_penalty=100.0)).tokens([request])
    assert len(set(plain)) < len(set(penalised)) == 40


@pytest.mark.gpu
def test_the_repetition_penalty_on_cuda(copy, serve, greedy):
    folder = configure(copy("llama"), repetition_penalty=1.4)
    model = AutoModelForCausalLM.from_pretrained(folder).to("cuda:0")
    expected = greedy(model, AutoTokenizer.from_pretrained(folder), REQUESTS)
    assert serve(folder, "cuda:0", max_batch_size=4).tokens(REQUESTS) == expected


def test_a_repetition_penalty_that_cannot_be_applied_stops_the_load(copy, serve):
    with pytest.raises(ValueError, match="has repetition_penalty 0, but it must be a number from"):
        serve(configure(copy("llama"), repetition_penalty=0))


def test_a_checkpoint_in_float16_runs_in_float32_on_a_cpu(copy, serve):
    folder = copy("llama")
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16).save_pretrained(folder)
    with capture_logs() as logs:
        serve(folder)
    assert logs[-1]["dtype"] == "float32"


def test_the_context_of_a_roberta_decoder_leaves_out_the_positions_that_it_skips(copy, serve):
    driver = serve(copy("roberta", is_decoder=True, pad_token_id=1))
    assert driver.run(["x" * 124])[0]["output_tokens"] == 2


@PATHS
@pytest.mark.parametrize("start", ["<s>", "<t> <s>"])
def test_a_template_that_the_caller_rendered_gets_one_start_token(copy, serve, family, start):
    folder = copy(family)
    rendered = sentencepiece(folder, start).apply_chat_template(CHAT["messages"], tokenize=False)
    driver = serve(folder)
    prompts = [{"prompt": text, "max_tokens": 8} for text in (rendered, "w3 w5 w6 w4")]
    chat, *others = driver.tokens([CHAT, *prompts])
    assert others == [chat, chat]
    assert {one["prompt_tokens"] for one in driver.results.values()} == {4 + len(start.split())}


@pytest.mark.parametrize("start", ["<s>", ""])
def test_start_tokens_that_the_caller_wrote_all_stay(copy, serve, start):
    folder = copy("llama")
    sentencepiece(folder, start)
    outputs = serve(folder).run([{"prompt": "<s>" * n + "w5", "max_tokens": 1} for n in (1, 2)])
    assert [output["prompt_tokens"] for output in outputs] == [2, 3]


@PATHS
def test_a_reply_has_no_leading_space_and_a_continuation_keeps_its_own(copy, serve, family):
    folder = copy(family)
    tokenizer, driver = sentencepiece(folder), serve(folder)
    [tokens] = driver.tokens([CHAT])
    reply = tokenizer.decode(tokens, skip_special_tokens=True)
    assert reply.startswith("w")
    assert resumed_texts(driver, CHAT) == (reply, {reply})
    continuation = {"prompt": "w3 w5 w6 w4", "max_tokens": 8}
    assert driver.run([continuation])[0]["text"] == " " + reply


@pytest.mark.parametrize(
    ("stored", "asked", "scale", "served"),
    [
        ("bfloat16", "auto", 1, "float16"),
        ("bfloat16", "auto", 1e6, "float32"),
        ("bfloat16", "bfloat16", 1, "bfloat16"),
        ("float32", "auto", 1, "float32"),
    ],
)
def test_auto_avoids_bfloat16_where_the_device_only_emulates_it(
    copy, serve, monkeypatch, stored, asked, scale, served
):
    folder = copy("llama")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, stored))
    model.lm_head.weight.data *= scale
    model.save_pretrained(folder)
    monkeypatch.setattr("jitney.models.loading.prefers_float32", lambda _: False)
    monkeypatch.setattr("jitney.models.loading.emulates_bfloat16", lambda _: True)
    with capture_logs() as logs:
        driver = serve(folder, dtype=asked)
    assert (logs[-1]["path"], logs[-1]["dtype"]) == ("paged", served)
    assert any(event["event"] == "dtype_replaced" for event in logs) == (served != stored)
    assert driver.run(REQUESTS[2:])[0]["output_tokens"] == 9
    if scale > 1:
        with pytest.raises(ValueError, match="overflows in float16; set dtype to bfloat16"):
            serve(folder, dtype="float16")
