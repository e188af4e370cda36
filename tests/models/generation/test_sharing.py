"""What a sequence is charged, and that giving way to a higher priority changes no text."""

from collections import Counter
from itertools import count
from time import monotonic
from types import SimpleNamespace

import pytest

from jitney.base.records import ABORTED

HIGH, NORMAL, LOW = range(3)
GREEDY = {"prompt": "Go on", "max_tokens": 100}
SAMPLED = GREEDY | {"temperature": 1.0}
SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 60}
REQUESTS = {
    "greedy": GREEDY | {"repetition_penalty": 1.5},
    "seeded": SAMPLED | {"seed": 5, "frequency_penalty": 1},
    "unseeded": SAMPLED,
    "schema": SAMPLED | {"seed": 6, "json_schema": SCHEMA},
}
SHORT_OF = {
    "slots": ("llama", {"max_batch_size": 1}),
    "blocks": ("llama", {"max_cache_tokens": 128}),
    "blocks-without-reuse": ("llama", {"max_cache_tokens": 128, "enable_block_reuse": False}),
    "fallback": ("bloom", {"max_batch_size": 1}),
    "fallback-blocks": ("bloom", {"max_cache_tokens": 128}),
}


@pytest.fixture(autouse=True)
def even_steps(monkeypatch):
    """Every step takes a second, so that no hiccup earns a lower priority a turn."""
    clock = SimpleNamespace(perf_counter=count().__next__, monotonic=monotonic)
    monkeypatch.setattr("jitney.models.generation.engine.time", clock)


@pytest.fixture(scope="module", params=SHORT_OF)
def cramped(request, tiny, serve):
    """An engine that has room for one of the requests at a time."""
    family, settings = SHORT_OF[request.param]
    return serve(tiny(family, eos_token_id=[]), **settings)


def costs(reports):
    total = Counter()
    for report in reports:
        total.update(report.costs)
    return total


def step_until_generating(driver, key):
    while not driver.chunks[key]:
        driver.step()


@pytest.mark.parametrize("request_", REQUESTS.values(), ids=REQUESTS)
def test_a_sequence_that_gives_way_resumes_with_the_same_text(cramped, request_, monkeypatch):
    seeds = count()
    monkeypatch.setattr("secrets.randbits", lambda _: next(seeds))
    low = cramped.add(request_, priority=LOW, stream=True)
    step_until_generating(cramped, low)
    high = cramped.add({"prompt": "x" * 120, "max_tokens": 8}, priority=HIGH)
    assert cramped.step().costs.keys() == {high}
    cramped.finish()
    [alone] = cramped.run([{"seed": 0} | request_])
    assert "".join(cramped.texts(low)) == cramped.results[low]["text"] == alone["text"]
    assert cramped.results[low]["output_tokens"] == 100


def test_a_lower_priority_goes_on_under_a_backlog_of_a_higher_one(cramped):
    low, highs = cramped.add(GREEDY | {"max_tokens": 3}, priority=LOW), []
    while low not in cramped.results:
        if sum(key not in cramped.results for key in highs) < 2:
            highs.append(cramped.add({"prompt": "x" * 120, "max_tokens": 8}, priority=HIGH))
        cramped.step()
    assert not all(key in cramped.results for key in highs)
    cramped.finish()


@pytest.mark.parametrize("family", ["llama", "bloom"], ids=["paged", "fallback"])
def test_the_charges_add_up_to_the_busy_time_and_every_ending_pays(tiny, serve, family):
    driver = serve(tiny(family, eos_token_id=[]))
    keys = [driver.add(value) for value in (GREEDY, GREEDY, "")]
    driver.step()
    driver.engine.abort(keys[1])
    assert driver.finish()[keys[1]] == ABORTED
    charged = costs(driver.reports)
    assert charged.total() == pytest.approx(sum(report.run_s for report in driver.reports))
    assert min(charged[key] for key in keys) > 0


def test_a_long_prompt_pays_for_its_reading_and_one_that_waits_pays_nothing(tiny, serve):
    driver = serve(tiny("llama", eos_token_id=[]), max_num_tokens=41, max_batch_size=2)
    decoding, reading, _ = (driver.add(value) for value in (GREEDY, "x" * 120, GREEDY))
    driver.step()
    charged = driver.step().costs
    assert charged == {decoding: charged[decoding], reading: pytest.approx(40 * charged[decoding])}
