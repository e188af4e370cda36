"""The engine's contract, on the paged path and on the fallback."""

import time

import pytest
import torch

from jitney.base.engine import EngineTask
from jitney.base.records import ABORTED, EXPIRED
from jitney.base.values import codec
from jitney.models.generation.text import TextDecoder
from jitney.worker.runtime.batches.look_ahead import look_ahead

SEEDED = {"prompt": "Go on", "max_tokens": 70, "temperature": 1.0, "seed": 5}
SHORT = {"prompt": "Hello", "max_tokens": 4}


@pytest.fixture(params=["llama", "bloom"], ids=["paged", "fallback"])
def model(request, tiny):
    # With no end token, every output has its full length.
    return tiny(request.param, eos_token_id=[])


@pytest.fixture
def driver(model, serve):
    return serve(model)


def before_each_pass(driver, hook):
    embeddings = driver.engine._checkpoint.model.get_input_embeddings()
    return embeddings.register_forward_pre_hook(lambda _, inputs: hook(inputs[0]))


def test_output_and_usage(driver):
    [output] = driver.run([SHORT])
    usage = {"prompt_tokens": 5, "cached_tokens": 0, "output_tokens": 4}
    assert output == {"text": output["text"], "finish_reason": "length", **usage}
    assert driver.reports[-1].usage == {0: usage}
    assert not driver.chunks


def test_the_output_is_in_the_codec_of_its_task(driver):
    driver.engine.add([EngineTask(9, b'{"prompt": "Hi", "max_tokens": 1}', "json")])
    assert codec.decode(driver.engine.step().outputs[9], "json")["output_tokens"] == 1


def test_nulls_are_defaults_and_the_output_is_clipped_to_the_context(driver):
    nulls = dict.fromkeys(["messages", "max_tokens", "temperature", "top_p", "seed", "stop"])
    prompt = "x" * 125
    *same, _ = driver.run(
        [prompt, nulls | {"prompt": prompt}, {"prompt": prompt, "max_tokens": 10**9}, SEEDED]
    )
    assert len({output["text"] for output in same}) == 1
    assert {(output["output_tokens"], output["finish_reason"]) for output in same} == {
        (3, "length")
    }


BAD_INPUTS = [
    ("", "empty"),
    ("x" * 128, "128 tokens and the output needs at least 1, but the model's context is 128"),
    ("x" * 10**6, "1000000 characters, but the model's context is 128"),
    (7, "must be a string, or an object"),
    ({}, "either prompt or messages"),
    ({"prompt": "x", "messages": []}, "either prompt or messages"),
    ({"prompt": ["x"]}, "prompt must be a string"),
    ({"messages": [{"role": "user", "content": "x"}]}, "no chat template"),
    (SHORT | {"top_a": 1}, "'top_a' is unknown"),
    *[(SHORT | {"min_p": value}, "from 0 to 1") for value in (-0.1, 1.1, True)],
    (SHORT | {"stream_reasoning": 1}, "true or false"),
    *[(SHORT | {"top_k": value}, "top_k must be a whole") for value in (-2, 1.5, True)],
    *[(SHORT | {"repetition_penalty": value}, "0.01 to 100") for value in (0, float("inf"))],
    *[(SHORT | {name: 2.5}, "-2 to 2") for name in ("frequency_penalty", "presence_penalty")],
    *[(SHORT | {"logit_bias": {key: 1}}, "from 0 to 256") for key in ("257", -1, "a", "1" * 5000)],
    *[(SHORT | {"logit_bias": {"1": value}}, "-100 to 100") for value in (101, False)],
    (SHORT | {"logit_bias": [[1, 1]]}, "from token ids to numbers"),
    (SHORT | {"logit_bias": dict.fromkeys(range(1025), 1)}, "the limit is 1024"),
    *[(SHORT | {"logprobs": value}, "0 to 20") for value in (-1, 21, "all")],
    (SHORT | {"json_schema": "{}"}, "json_schema must be an object"),
    (SHORT | {"regex": 1}, "regex must be a string"),
    (SHORT | {"json_schema": {"const": "a" * 2**18}}, "the limit is 262144"),
    (SHORT | {"json_schema": {"anyOf": [{"pattern": ".?" * 4097}]}}, "8194 characters of patterns"),
    (SHORT | {"regex": ".?" * 4097}, "the limit is 8192"),
    (SHORT | {"regex": "a", "json_schema": {}}, "not both"),
    *[(SHORT | {"max_tokens": value}, "at least 1") for value in (0, -1, 1.5, True, "2")],
    *[(SHORT | {"temperature": value}, "0 to 100") for value in (-1, float("nan"), "hot")],
    *[(SHORT | {"top_p": value}, "at most 1") for value in (0, 1.1)],
    *[(SHORT | {"stop": value}, "at most 16") for value in ("", [1], ["x"] * 17, "x" * 257, 3)],
    (SHORT | {"seed": 0.5}, "seed must be"),
    (SHORT | {"cache_salt": 1}, "cache_salt must be"),
]


def test_bad_input_fails_alone(driver):
    *failures, good = driver.run([*(value for value, _ in BAD_INPUTS), SHORT])
    assert good["output_tokens"] == 4
    for failure, (_, message) in zip(failures, BAD_INPUTS, strict=True):
        kind = (failure.status, failure.code, failure.error_type)
        assert kind == ("error", "invalid_input", "ValueError")
        assert message in failure.error


def test_bad_messages_fail_alone(driver):
    driver.engine._checkpoint.tokenizer.chat_template = (
        "{% if messages[0].role != 'user' %}{{ raise_exception('users first') }}{% endif %}"
        "{{ messages[0].content }}"
    )
    turns = [[], ["x"], [{"role": "robot", "content": "x"}], [{"role": "user", "content": "x"}]]
    empty, bare, refused, good = driver.run([{"messages": m, "max_tokens": 1} for m in turns])
    assert "role and content" in empty.error
    assert "role and content" in bare.error
    assert "users first" in refused.error
    assert good["prompt_tokens"] == 1


def test_undecodable_input_is_rejected(driver):
    driver.engine.add([EngineTask(1, b"\xc1"), EngineTask(2, b"\x91" * 200 + b"\x01")])
    assert [(f.status, f.code) for f in driver.finish().values()] == [
        ("rejected", "invalid_task")
    ] * 2


def test_the_pool_bounds_prompt_and_output(tiny, serve):
    driver = serve(tiny("llama", eos_token_id=[]), max_cache_tokens=32)
    too_long, clipped = driver.run(["x" * 32, "x" * 30])
    assert "the cache holds 32 tokens" in too_long.error
    assert clipped["output_tokens"] == 2


def test_an_output_over_the_limit_fails_alone(model, serve):
    long, short = serve(model, max_output_bytes=100).run([SEEDED, SHORT])
    assert (long.code, short["output_tokens"]) == ("invalid_output", 4)
    assert "max_output_bytes is 100" in long.error


def test_tasks_join_and_leave_at_every_step(driver):
    long = driver.add(SEEDED)
    driver.step()
    short = driver.add(SHORT | {"max_tokens": 1})
    report = driver.step()
    assert (list(report.outputs), report.batch_size) == ([short], 2)
    assert driver.finish()[long]["output_tokens"] == 70
    assert len(driver.reports) == 70


def test_prompts_that_were_tokenised_ahead_are_not_tokenised_again(driver, monkeypatch):
    engine, values = driver.engine, [SHORT, "", SEEDED | {"max_tokens": 4}]
    expected = driver.run(values)
    look_ahead(engine, [EngineTask(9, codec.encode("revoked"))])
    tasks = [EngineTask(10 + n, codec.encode(value)) for n, value in enumerate(values)]
    tasks = look_ahead(engine, [*tasks, EngineTask(13, b"\xc1")])
    assert not engine.busy

    read, again = engine._read, []
    monkeypatch.setattr(engine, "_read", lambda value: again.append(value) or read(value))
    engine.add(tasks)
    results = driver.finish()
    assert [results[key] for key in (10, 11, 12)] == expected
    assert (results[13].code, again, 9 in results) == ("invalid_task", [""], False)


def test_abort(driver):
    running = driver.add(SEEDED)
    driver.step()
    new = driver.add(SEEDED)
    for key in (running, running, new, 99):
        driver.engine.abort(key)
    assert driver.engine.busy
    assert driver.step().failures == {running: ABORTED, new: ABORTED}
    assert not driver.engine.busy


def test_an_aborted_task_reports_the_tokens_that_it_has_had(driver):
    running = driver.add(SEEDED)
    driver.step()
    new = driver.add(SEEDED)
    for key in (running, new):
        driver.engine.abort(key)
    usage = driver.step().usage
    assert usage[running]["prompt_tokens"] > 0 < usage[running]["output_tokens"]
    assert not usage[new]


def test_abort_frees_blocks_for_the_next_step(tiny, serve):
    driver = serve(tiny("llama"), max_cache_tokens=80)
    first, second = driver.add(SEEDED), driver.add(SHORT | {"max_tokens": 1})
    assert driver.step().batch_size == 1
    driver.engine.abort(first)
    assert list(driver.step().outputs) == [second]
    assert driver.engine.runner.cache.available == 5


@pytest.mark.parametrize(("max_tokens", "together"), [(2**31, 6), (10**9, 2), (123, 2)])
def test_requests_without_a_limit_run_together_and_give_the_same_text(
    tiny, serve, max_tokens, together
):
    # Each can fill half of the cache. The gateway sends 2**31 for "no limit".
    model = tiny("llama", eos_token_id=[])
    requests = [SEEDED | {"seed": n, "max_tokens": max_tokens} for n in range(6)]
    driver = serve(model, max_cache_tokens=256)
    keys = [driver.add(request, stream=True) for request in requests]
    results = driver.finish()
    assert max(report.batch_size for report in driver.reports) == together
    assert [results[key] for key in keys] == serve(model).run(requests)
    assert all("".join(driver.texts(key)) == results[key]["text"] for key in keys)


def test_only_a_task_that_has_not_started_expires(model, serve, monkeypatch):
    driver, now = serve(model, max_num_tokens=3), time.monotonic()
    started, waiting = (driver.add(SEEDED, deadline=now + 1000) for _ in range(2))
    driver.step()
    monkeypatch.setattr(time, "monotonic", lambda: now + 2000)
    assert driver.step().failures == {waiting: EXPIRED}
    assert driver.finish()[started]["output_tokens"] == 70


def test_the_cache_is_not_shared_across_tenants_or_salts(tiny, serve):
    driver, request = serve(tiny("llama")), {"prompt": "x" * 40, "max_tokens": 1}
    scopes = [(b"a", None), (b"b", None), (b"a", "salt"), (b"a", "pepper")]
    outputs = [driver.run([request | {"cache_salt": s}], tenant=t)[0] for t, s in scopes * 2]
    assert [output["cached_tokens"] for output in outputs] == [0] * 4 + [32] * 4


def test_a_seed_decides_the_output_and_batch_mates_do_not(driver):
    [alone] = driver.tokens([SEEDED])
    unseeded = SEEDED | {"seed": None}
    mates = [SHORT, SEEDED | {"seed": -5}, unseeded, unseeded, SEEDED]
    outputs = driver.tokens(mates)
    assert outputs[-1] == alone
    assert len(set(map(tuple, outputs))) == len(mates)


def test_a_stop_string_ends_the_text_and_never_shows(driver):
    text = driver.run([SEEDED])[0]["text"]
    stop = next(text[n : n + 2] for n in range(35, 60) if text[n : n + 2].isascii())
    key = driver.add(SEEDED | {"stop": [stop, text[3] + "never"]}, stream=True)
    output = driver.finish()[key]
    assert output["text"] == "".join(driver.texts(key)) == text[: text.index(stop)]
    assert output["finish_reason"] == "stop"
    assert output["output_tokens"] < 70


@pytest.mark.parametrize("stop", [None, "e", "e never"])
def test_a_stream_resumes_from_any_chunk(driver, model, serve, stop):
    request = SEEDED | {"stop": stop}
    key = driver.add(request, stream=True)
    whole, texts = driver.finish()[key], driver.texts(key)
    assert "".join(texts) == whole["text"]
    states, other = [chunk.state for chunk in driver.chunks[key]], serve(model)
    resumed = [other.add(request, stream=True, resume=states[:n]) for n in range(len(states) + 1)]
    other.finish()
    for n, key in enumerate(resumed):
        assert "".join(texts[:n] + other.texts(key)) == whole["text"]
        assert other.results[key] | {"cached_tokens": 0} == whole
    assert not any(report.restarts for report in other.reports)


def test_an_unseeded_stream_survives_an_interruption_at_every_chunk(driver):
    request, states, text = SEEDED | {"seed": None}, [], ""
    while True:
        key = driver.add(request, stream=True, resume=list(states))
        while key not in driver.chunks and key not in driver.results:
            driver.step()
        states += [chunk.state for chunk in driver.chunks[key]]
        text += "".join(driver.texts(key))
        if key in driver.results:
            break
        driver.engine.abort(key)
    assert (driver.results[key]["text"], driver.results[key]["output_tokens"]) == (text, 70)


@pytest.mark.parametrize(
    "state", [b"", codec.encode([[999], 0, "", []]), codec.encode([[40], 1, "", []])]
)
def test_a_stream_of_another_model_starts_over(driver, state):
    key = driver.add(SHORT, stream=True, resume=[state])
    assert driver.step().restarts == [key]
    assert (
        driver.finish()[key]["text"] == "".join(driver.texts(key)) == driver.run([SHORT])[0]["text"]
    )


def test_a_stream_of_another_version_with_the_same_tokeniser_starts_over(model, serve):
    old, new = serve(model), serve(model)
    old.engine.model_version, new.engine.model_version = "v1", "v2"
    key = old.add(SEEDED, stream=True)
    old.finish()
    states = [old.chunks[key][0].state]
    key = new.add(SEEDED, stream=True, resume=states)
    assert new.step().restarts == [key]
    old.add(SEEDED, stream=True, resume=states)
    assert old.step().restarts == []


def test_a_step_that_runs_out_of_memory_is_made_smaller(driver):
    requests = [{"prompt": letter * 20, "max_tokens": 4} for letter in "abcd"]

    def limit(ids):
        if ids.numel() > 25:
            raise torch.OutOfMemoryError("CUDA out of memory")

    with before_each_pass(driver, limit):
        tight = driver.tokens(requests)
    assert tight == driver.tokens(requests)


def test_a_task_that_never_fits_in_memory_fails(driver):
    def limit(_):
        raise MemoryError

    with before_each_pass(driver, limit):
        assert [failure.code for failure in driver.run([SHORT, SEEDED])] == ["out_of_memory"] * 2
    assert driver.run([SHORT])[0]["output_tokens"] == 4


def test_a_task_that_breaks_the_pass_fails_alone(driver, byte_tokenizer):
    [expected] = driver.run([SHORT | {"max_tokens": 1}])

    def refuse(ids):
        if byte_tokenizer.encode("!")[0] in ids[:, -1]:
            raise IndexError("no")

    with before_each_pass(driver, refuse):
        good, bad = driver.run([SHORT | {"max_tokens": 1}, "Hello!"])
    assert (good, bad.error_type) == (expected, "IndexError")


def test_nan_fails_its_task_alone_even_among_those_that_share_its_prefix(tiny, serve):
    driver = serve(tiny("llama", eos_token_id=[]))
    requests = [SEEDED | {"prompt": "x" * 100, "max_tokens": 5, "seed": n} for n in range(4)]
    expected = driver.tokens(requests)
    fatal = expected[0][1]
    with torch.inference_mode():
        driver.engine._checkpoint.model.get_input_embeddings().weight[fatal] = torch.nan
    failed = [not isinstance(result, dict) for result in driver.run(requests)]
    assert failed == [fatal in tokens[:-1] for tokens in expected]
    assert not all(failed)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("extra", [{}, {"regex": "[a-z]+"}], ids=["free", "masked_by_a_regex"])
def test_a_logit_that_overflows_fails_its_task_alone(driver, byte_tokenizer, value, extra):
    [fatal] = byte_tokenizer.encode("!")

    def overflow(_, arguments, keywords, output):
        last = keywords["input_ids"][:, keywords["logits_to_keep"] if "pack" in keywords else [-1]]
        output.logits[..., fatal][last == fatal] = value

    driver.engine._checkpoint.model.register_forward_hook(overflow, with_kwargs=True)
    request = {"max_tokens": 1, "logprobs": 2} | extra
    good, bad = driver.run([request | {"prompt": prompt} for prompt in ("Hello", "Hello!")])
    assert -100 < good["logprobs"][0]["logprob"] < 0
    assert "logits are not finite for this input; set dtype" in bad.error


def test_a_fault_in_decoding_fails_its_task_alone(driver, monkeypatch):
    push = TextDecoder.push
    monkeypatch.setattr(
        TextDecoder, "push", lambda self, n: 1 / 0 if self._stops else push(self, n)
    )
    bad, good = driver.run([SHORT | {"stop": "x"}, SHORT])
    assert (bad.error_type, good["output_tokens"]) == ("ZeroDivisionError", 4)


def test_a_poisoned_device_ends_the_engine(driver):
    def poison(_):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    with before_each_pass(driver, poison), pytest.raises(torch.AcceleratorError):
        driver.run([SHORT])
