"""Sampling, penalties and logprobs, against transformers' processors and the plain model."""

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from jitney.base.values import codec
from jitney.models.generation.request import Request
from jitney.models.generation.sampling.drawing import draw

CHANCES = torch.tensor([0.15, 0.5, 0.05, 0.3])


def draws(logits, request, count):
    """A token for each of the request's first positions."""
    rows = logits.expand(count, -1)
    return draw(rows, [request] * count, range(count), rows.argmax(1))


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (1, 1, CHANCES),
        (0.5, 1, CHANCES**2),
        (1, 0.7, CHANCES * (CHANCES >= 0.3)),
        (1, 1e-300, CHANCES * (CHANCES >= 0.5)),
        (1e-5, 1, CHANCES * (CHANCES >= 0.5)),
    ],
)
def test_frequencies(temperature, top_p, weights):
    request = Request([0], 1, temperature, top_p, seed=2**64 - 1)
    tokens = draws(CHANCES.log(), request, 2000)
    frequencies = tokens.bincount(minlength=4) / len(tokens)
    torch.testing.assert_close(frequencies, weights / weights.sum(), atol=0.035, rtol=0)
    assert not frequencies[weights == 0].any()


@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1), (3, 1), (3, 0.8), (4, 1), (99, 0.9)])
def test_top_k_comes_after_temperature_and_before_top_p_as_in_transformers(top_k, top_p):
    logits = torch.tensor([0.1, 0.3, 0.05, 0.25, 0.2, 0.1]).log()  # The fourth place is a tie.
    expected = logits[None]
    for warp in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        expected = warp(None, expected)
    weights = expected[0].softmax(0)
    request = Request([0], 1, 0.7, top_p, top_k=top_k)
    tokens = draws(logits, request, 1500)
    frequencies = tokens.bincount(minlength=6) / len(tokens)
    torch.testing.assert_close(frequencies, weights, atol=0.035, rtol=0)
    assert torch.equal(frequencies > 0, weights > 0)


@pytest.mark.parametrize(("top_p", "min_p"), [(1, 0.3), (0.9, 0.1), (0.6, 0.01), (1, 1)])
def test_min_p_comes_after_top_p_as_in_transformers(top_p, min_p):
    logits = torch.cat([CHANCES.log(), torch.full([50], -9.0)])
    kept = MinPLogitsWarper(min_p)(None, TopPLogitsWarper(top_p)(None, logits[None]))[0].isfinite()
    request = Request([0], 1, 1, top_p, min_p=min_p)
    tokens = draws(logits, request, 200)
    assert torch.equal(tokens.bincount(minlength=len(logits)) > 0, kept)


ON_EACH_DEVICE = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
)
SETTINGS = [{}, {"top_k": 5}, {"top_k": 300, "top_p": 0.9}, {"top_p": 0.8}, {"min_p": 0.05}]


@ON_EACH_DEVICE
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_draws_from_a_wide_vocabulary_follow_the_weights_of_transformers(device, settings):
    logits = 2 * torch.randn(700, generator=torch.Generator().manual_seed(0))
    request, expected = Request([0], 1, 0.9, **settings), logits[None] / 0.9
    warps = TopKLogitsWarper(request.top_k or 700), TopPLogitsWarper(request.top_p)
    for warp in (*warps, MinPLogitsWarper(request.min_p)):
        expected = warp(None, expected)
    due = 10_000 * expected[0].softmax(0)
    counts = draws(logits.to(device), request, 10_000).cpu().bincount(minlength=700)
    assert not counts[due == 0].any()
    common = due > 5
    chi_squared, freedom = ((counts - due) ** 2 / due)[common].sum(), common.sum()
    assert chi_squared < freedom + 4 * (2 * freedom) ** 0.5


@ON_EACH_DEVICE
def test_a_row_gets_the_token_that_it_would_get_alone_on_a_cpu(device):
    requests = [
        Request([0], 1, temperature, seed=seed, **settings)
        for seed, settings in enumerate([*SETTINGS, {"top_k": 40, "top_p": 0.5}] * 4)
        for temperature in (0, 1.5)
    ]
    logits = torch.randn(len(requests), 5000, generator=torch.Generator().manual_seed(0)).half()
    alone = [draws(row, one, 1).item() for row, one in zip(logits, requests, strict=True)]
    rows = logits.to(device)
    assert draw(rows, requests, [0] * len(rows), rows.argmax(1)).tolist() == alone


@pytest.fixture(scope="module", params=["llama", "bloom"], ids=["paged", "fallback"])
def folder(request, tiny):
    return tiny(request.param, eos_token_id=[])


@pytest.fixture(scope="module")
def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def reference(model, prompt, request):
    """Greedy tokens. transformers lacks OpenAI's two penalties, so they follow its formula."""
    ids = torch.tensor([prompt])
    for _ in range(request["max_tokens"]):
        logits = model(ids).logits[:, -1]
        if biases := request.get("logit_bias"):
            listed = [[[int(token)], float(bias)] for token, bias in biases.items()]
            logits = SequenceBiasLogitsProcessor(listed)(ids, logits)
        penalty = float(request.get("repetition_penalty", 1))
        logits = RepetitionPenaltyLogitsProcessor(penalty)(ids, logits)
        counts = ids[0, len(prompt) :].bincount(minlength=logits.shape[1])
        logits = logits - counts * request.get("frequency_penalty", 0)
        logits = logits - (counts > 0) * request.get("presence_penalty", 0)
        ids = torch.cat([ids, logits.argmax(1, keepdim=True)], 1)
    return ids[0, len(prompt) :].tolist()


def test_penalties_and_biases_in_one_batch(folder, plain, serve, byte_tokenizer):
    driver, base = serve(folder), {"prompt": "Go on", "max_tokens": 36}
    [free] = driver.tokens([base])
    bias = {str(free[0]): -100, 70: 3.5, 71: 3.0}
    changes = [
        {},
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 0.5},
        {"logit_bias": bias},
        {"logit_bias": bias, "frequency_penalty": 0.6},
        {"logit_bias": bias, "presence_penalty": 0.6},
        {"frequency_penalty": -2},
        {"logit_bias": bias, "repetition_penalty": 2, "frequency_penalty": 1}
        | {"presence_penalty": -1.5},
    ]
    requests, prompt = [base | change for change in changes], byte_tokenizer.encode("Go on")
    outputs = driver.tokens(requests)
    assert outputs == [reference(plain, prompt, request) for request in requests]
    assert len(set(map(tuple, outputs))) >= len(changes) - 1


def test_logprobs_are_the_plain_models_whatever_changes_the_pick(
    folder, plain, serve, byte_tokenizer
):
    base = {"prompt": "Go on", "max_tokens": 36, "seed": 1}
    changed = {"temperature": 2, "top_k": 9, "repetition_penalty": 3, "regex": "[a-zé]{40}"}
    requests = [base | {"logprobs": True}, base, base | changed | {"logprobs": 3}]
    driver, prompt = serve(folder), byte_tokenizer.encode("Go on")
    tokens = driver.tokens(requests)
    assert "logprobs" not in driver.results[1]
    for key, top in ((0, 0), (2, 3)):
        output, picked = driver.results[key], tokens[key]
        logits = plain(torch.tensor([prompt + picked])).logits[0, len(prompt) - 1 : -1]
        for entry, token, row in zip(output["logprobs"], picked, logits, strict=True):
            told = [entry, *entry["top_logprobs"]]
            ids = [token, *row.topk(top).indices.tolist()]
            assert [one["id"] for one in told] == ids
            expected = row.log_softmax(0)[ids].tolist()
            assert [one["logprob"] for one in told] == pytest.approx(expected, abs=1e-4)
    spelt = b"".join(bytes(entry["bytes"]) for entry in output["logprobs"])
    assert spelt.decode(errors="replace") == output["text"]


def test_a_stream_with_logprobs_and_penalties_resumes_from_any_chunk(folder, serve):
    request = {"prompt": "Go on", "max_tokens": 40, "temperature": 1, "seed": 5, "logprobs": 1}
    request |= {"frequency_penalty": 2, "top_k": 4}
    driver = serve(folder)
    first = driver.add(request, stream=True)
    whole, chunks = driver.finish()[first], driver.chunks[first]
    states = [chunk.state for chunk in chunks]
    for n in range(0, len(states) + 1, max(1, len(states) // 4)):
        key = driver.add(request, stream=True, resume=states[:n])
        output = driver.finish()[key]
        read = [codec.decode(chunk.data) for chunk in chunks[:n] + driver.chunks[key]]
        assert "".join(chunk["text"] for chunk in read) == output["text"] == whole["text"]
        assert [entry for chunk in read for entry in chunk["logprobs"]] == output["logprobs"]
        ours, theirs = ([entry["logprob"] for entry in one["logprobs"]] for one in (output, whole))
        assert ours == pytest.approx(theirs, abs=1e-4)
    assert not any(report.restarts for report in driver.reports)
