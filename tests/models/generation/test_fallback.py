"""A model on the fallback path keeps its own cache between steps, within a limit on memory."""

import pytest
import torch
from structlog.testing import capture_logs
from transformers import AutoModelForCausalLM, AutoTokenizer

from jitney.models.generation.fallback import caches
from jitney.models.generation.fallback.forward import OwnForward

HIGH, LOW = 0, 2
FAMILIES = pytest.mark.parametrize("family", ["qwen3_5_text", "gpt_oss"])
# Some are shorter than gpt-oss's window of 20 tokens, and some pass it as they decode.
PROMPTS = ["A prompt that is longer than the window of the model.", "x", "Fourteen bytes", "y" * 90]
REQUESTS = [{"prompt": one, "max_tokens": 18 + 4 * n} for n, one in enumerate(PROMPTS)]


@pytest.fixture
def expected(greedy):
    def texts(folder, requests=REQUESTS):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokens = greedy(AutoModelForCausalLM.from_pretrained(folder), tokenizer, requests)
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    return texts


def passes_of(driver):
    """The shape of the tokens in each pass from now on."""
    shapes, embeddings = [], driver.engine._checkpoint.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    return shapes


def computed(passes):
    return sum(shape.numel() for shape in passes)


def needed(requests):
    """A sequence's last token is never computed."""
    return sum(len(one["prompt"]) + one["max_tokens"] - 1 for one in requests)


def texts_of(driver):
    return [result["text"] for _, result in sorted(driver.finish().items())]


def held_bytes(driver):
    return sum(caches.cache_bytes(one.cache) for one in driver.engine.runner._forward.batches)


@FAMILIES
def test_no_token_is_computed_twice_as_sequences_join_and_leave(tiny, serve, expected, family):
    folder = tiny(family, eos_token_id=[])
    driver = serve(folder, max_num_tokens=32)
    passes = passes_of(driver)
    for request in REQUESTS:
        driver.add(request)
        for _ in range(3):
            driver.step()
    assert texts_of(driver) == expected(folder)
    assert computed(passes) == needed(REQUESTS)
    assert max(shape.numel() for shape in passes) <= 32
    assert max(rows for rows, _ in passes) > 2


@FAMILIES
def test_a_sequence_that_gives_up_its_slot_keeps_its_cache(tiny, serve, expected, family):
    folder = tiny(family, eos_token_id=[])
    driver = serve(folder, max_batch_size=3)
    passes = passes_of(driver)
    for request in REQUESTS[:3]:
        driver.add(request, priority=LOW)
    for _ in range(3):
        driver.step()
    urgent = driver.add(REQUESTS[3], priority=HIGH)
    # The lower priority may be owed a step first.
    assert any(urgent in driver.step().costs for _ in range(3))
    assert texts_of(driver) == expected(folder)
    assert computed(passes) == needed(REQUESTS)


@FAMILIES
def test_a_cancelled_sequence_costs_the_others_nothing(tiny, serve, expected, family):
    folder = tiny(family, eos_token_id=[])
    driver = serve(folder)
    passes = passes_of(driver)
    cancelled, *others = [driver.add(request) for request in REQUESTS]
    for _ in range(3):
        driver.step()
    before = held_bytes(driver)
    driver.engine.abort(cancelled)
    driver.step()
    assert held_bytes(driver) < before
    assert [driver.finish()[key]["text"] for key in others] == expected(folder, REQUESTS[1:])
    assert computed(passes) == needed([REQUESTS[0] | {"max_tokens": 3}, *REQUESTS[1:]])


@FAMILIES
@pytest.mark.parametrize("policy", ["guaranteed_no_evict", "max_utilization"])
def test_the_caches_stay_within_the_spare_memory(
    tiny, serve, expected, monkeypatch, family, policy
):
    spare = 80_000
    monkeypatch.setattr("jitney.models.generation.fallback.loading.spare_bytes", lambda *_: spare)
    folder = tiny(family, eos_token_id=[])
    driver = serve(folder, capacity_policy=policy)
    requests = [{"prompt": chr(97 + n) * (1 + 5 * n), "max_tokens": 24} for n in range(10)]
    for request in requests:
        driver.add(request)
    while driver.engine.busy:
        driver.step()
        assert held_bytes(driver) <= spare
    assert 1 < max(report.batch_size for report in driver.reports) < len(requests)
    assert texts_of(driver) == expected(folder, requests)


@FAMILIES
def test_a_cache_that_a_failed_pass_has_half_changed_is_not_used(tiny, serve, expected, family):
    folder = tiny(family, eos_token_id=[])
    driver = serve(folder)
    for request in REQUESTS:
        driver.add(request)
    for _ in range(3):
        driver.step()

    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with driver.engine._checkpoint.model.model.layers[1].register_forward_pre_hook(run_out):
        driver.step()
    assert texts_of(driver) == expected(folder)


@pytest.mark.parametrize("family", ["mamba", "rwkv"])
def test_a_model_with_no_attention_keeps_its_state(tiny, serve, expected, family):
    folder = tiny(family, eos_token_id=[])
    driver, requests = serve(folder), [one | {"max_tokens": 4} for one in REQUESTS[:3]]
    passes = passes_of(driver)
    assert [result["text"] for result in driver.run(requests)] == expected(folder, requests)
    assert computed(passes) == needed(requests)


def test_states_that_a_model_keeps_in_its_layers_stay_with_their_sequences(tiny, serve, greedy):
    folder = tiny("recurrent_gemma", eos_token_id=[])
    driver = serve(folder, max_num_tokens=32)
    passes = passes_of(driver)
    tokens = driver.tokens(REQUESTS)
    assert computed(passes) == needed(REQUESTS)
    # A model for each, since `generate()` would leave one request's states to the next.
    tokenizer, load = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained
    assert tokens == [greedy(load(folder), tokenizer, [one])[0] for one in REQUESTS]
    assert len({token for output in tokens for token in output}) > 10


def pad_on_the_right(monkeypatch):
    pad = caches._padded
    monkeypatch.setattr(caches, "_padded", lambda rows: pad([x.flip(1) for x in rows]).flip(2))


def forget_the_cache_when(is_forgotten):
    def patch(monkeypatch):
        run = OwnForward._pass

        def forgetful(self, batch, count):
            batch.cache = None if is_forgotten(count) else batch.cache
            return run(self, batch, count)

        monkeypatch.setattr(OwnForward, "_pass", forgetful)

    return patch


@pytest.mark.parametrize(
    ("fault", "lost"),
    [
        (lambda _: None, set()),
        (pad_on_the_right, {"batches"}),
        (forget_the_cache_when(lambda count: count > 1), {"chunks_prompts"}),
        (forget_the_cache_when(lambda _: True), {"keeps_cache", "chunks_prompts", "batches"}),
    ],
    ids=["none", "batches", "chunks", "cache"],
)
def test_what_fails_the_check_at_load_is_not_used(tiny, serve, expected, monkeypatch, fault, lost):
    fault(monkeypatch)
    folder = tiny("gemma2", eos_token_id=[])
    with capture_logs() as logs:
        driver = serve(folder, max_num_tokens=32)
    abilities = ("keeps_cache", "chunks_prompts", "batches")
    assert {name for name in abilities if not logs[-1][name]} == lost
    assert [result["text"] for result in driver.run(REQUESTS)] == expected(folder)
