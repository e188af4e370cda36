"""On a GPU, a step is launched before the last one's tokens are known, and no output changes."""

import time
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from jitney.base.records import ABORTED
from jitney.models.generation.completion import Completion
from jitney.models.generation.paged.ahead import AheadRunner

SEEDED = {"prompt": "Go on", "max_tokens": 40, "temperature": 1.0, "seed": 5}
REQUESTS = [
    SEEDED,
    {"prompt": "x" * 70, "max_tokens": 1},
    {"prompt": "x" * 70 + "y", "max_tokens": 9, "repetition_penalty": 1.5},
    SEEDED | {"stop": list("aeiou0123")},
    SEEDED | {"frequency_penalty": 2, "top_p": 0.9, "max_tokens": 2**31},
    SEEDED | {"seed": 6, "max_tokens": 2**31},
    SEEDED | {"regex": "[a-z]{3,12}", "top_k": 9},  # Last, since it starts once it is compiled.
]


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama", eos_token_id=[])


@pytest.fixture(scope="module")
def expected(model, serve):
    return serve(model).tokens(REQUESTS)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def ahead(request, expected, model, serve):
    """It asks for `expected`, which must be worked out before the CPU is taken for a GPU."""
    if request.param == "cpu":
        request.getfixturevalue("gpu")

    def driver(**settings):
        made = serve(model, request.param, **{"max_batch_size": 4, "max_num_tokens": 32} | settings)
        assert isinstance(made.engine.runner, AheadRunner)
        return made

    return driver


def before_each_pass(driver, hook):
    runner, forward = driver.engine.runner, driver.engine.runner._forward
    runner._forward = lambda pieces: hook(pieces) or forward(pieces)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"capacity_policy": "static_batch"},
        {"capacity_policy": "max_utilization", "max_cache_tokens": 128, "tokens_per_block": 4},
    ],
    ids=["default", "static", "pausing"],
)
def test_the_tokens_are_those_of_one_step_at_a_time(ahead, expected, settings):
    driver = ahead(**settings)
    for _ in ("cold", "warm"):
        assert driver.tokens(REQUESTS) == expected
    cache = driver.engine.runner.cache
    assert cache.available == cache.total


@pytest.mark.parametrize(
    "settings",
    [{"max_batch_size": 2}, {"max_cache_tokens": 128, "tokens_per_block": 4}],
    ids=["slots", "blocks"],
)
def test_sequences_that_give_way_to_a_higher_priority_keep_their_text(ahead, settings, monkeypatch):
    clock = SimpleNamespace(perf_counter=count().__next__, monotonic=time.monotonic)
    monkeypatch.setattr("jitney.models.generation.engine.time", clock)
    driver, requests = ahead(**settings), [SEEDED, SEEDED | {"seed": 6}]
    alone = [output["text"] for output in driver.run(requests)]
    lows = [driver.add(request, priority=2) for request in requests]
    for _ in range(5):
        driver.step()
    highs = [driver.add({"prompt": letter * 20, "max_tokens": 80}, priority=0) for letter in "ab"]
    driver.step()  # It had been launched before they came.
    ran = driver.step().costs.keys()
    assert (highs[0] in ran, lows[1] in ran) == (True, False)
    results = driver.finish()
    assert [results[low]["text"] for low in lows] == alone


def test_the_next_pass_starts_before_a_token_is_read(ahead, monkeypatch):
    driver, order, push = ahead(), [], Completion.push
    before_each_pass(driver, lambda _: order.append("pass"))
    monkeypatch.setattr(Completion, "push", lambda *args: order.append("read") or push(*args))
    driver.run([SEEDED | {"max_tokens": 3}])
    assert order == ["pass", "pass", "read", "pass", "read", "read"]


def test_the_blocks_of_an_output_are_cached_under_its_real_tokens(ahead, byte_tokenizer):
    driver = ahead(max_batch_size=2, tokens_per_block=4)
    letters = SEEDED | {"regex": "[a-z]{40}"}
    # While others wait, the scheduler names the blocks that each step is about to fill.
    first, *_ = driver.run([letters, *[SEEDED | {"seed": n} for n in range(3)]])
    [again] = driver.run([{"prompt": "Go on" + first["text"], "max_tokens": 1}])
    assert again["cached_tokens"] == 44


def test_a_task_that_is_aborted_while_its_step_runs_disturbs_no_other(ahead, expected):
    driver = ahead()
    [alone] = driver.run([SEEDED])
    first, second = driver.add(SEEDED | {"seed": 1}), driver.add(SEEDED)
    driver.step()
    driver.engine.abort(first)
    results = driver.finish()
    assert (results[first], results[second]) == (ABORTED, alone)


def test_a_launch_that_runs_out_of_memory_is_made_smaller(ahead, expected):
    def limit(pieces):
        if sum(piece.end - piece.start for piece in pieces) > 20:
            raise torch.OutOfMemoryError("CUDA out of memory")

    driver = ahead()
    before_each_pass(driver, limit)
    assert driver.tokens(REQUESTS) == expected


def test_a_task_that_breaks_a_launch_fails_alone(ahead):
    def refuse(pieces):
        if any(piece.end == 9 and piece.sequence.key == 1 for piece in pieces):
            raise IndexError("no")

    driver = ahead()
    [alone] = driver.run([SEEDED])
    before_each_pass(driver, refuse)
    bad, good = driver.run([SEEDED, SEEDED])
    assert (bad.error_type, good) == ("IndexError", alone)


def test_logits_that_overflow_fail_their_task_alone(ahead, expected):
    driver = ahead()
    fatal = next(token for token in expected[5] if token not in expected[0])
    with torch.inference_mode():
        driver.engine._checkpoint.model.get_input_embeddings().weight[fatal] = torch.nan
    good, bad = driver.run([REQUESTS[0], REQUESTS[5]])
    assert (good["output_tokens"], bad.error_type) == (40, "FloatingPointError")
