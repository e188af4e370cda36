"""Reasoning is kept apart from the answer, and a request can turn it off or is refused."""

import re
from functools import cache

import pytest

from jitney.base.values import codec
from jitney.models.generation.chat.reasoning import Reasoning, find_tags
from jitney.models.generation.chat.template import ChatTemplate
from jitney.models.generation.text import TextDecoder
from support import tiny_models
from support.reasoning_model import OPENED, SWITCHED, TURNS, save_reasoning_model

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
OFF = [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
LEVELLED = "{{ reasoning_effort | default('medium') }} " + SWITCHED


@pytest.fixture(scope="module")
def served(tmp_path_factory, serve, drive):
    @cache
    def engine(template, special):
        return serve(save_reasoning_model(tmp_path_factory.mktemp("m"), template, special)).engine

    return lambda template=SWITCHED, special=False: drive(engine(template, special))


@pytest.fixture(
    params=[(SWITCHED, False), (SWITCHED, True), (OPENED, False)],
    ids=["model_opens", "special_tags", "template_opens"],
)
def driver(request, served):
    return served(*request.param)


def parts(output):
    return output.get("reasoning"), output["text"], output["finish_reason"]


def test_reasoning_is_returned_apart_from_the_answer(driver):
    assert parts(*driver.run([CHAT])) == ("hm.", "OK!", "stop")


def test_the_tokens_before_the_answer_are_counted(driver):
    [output] = driver.run([CHAT])
    assert output["output_tokens"] - output["reasoning_tokens"] == len("OK!") + 1


def test_an_output_that_ends_inside_its_reasoning_has_no_text(served):
    assert parts(*served().run([CHAT | {"max_tokens": 4}])) == ("hm", "", "length")


def test_only_a_reply_that_reasons_may_pass_the_usual_max_tokens(served, monkeypatch):
    monkeypatch.setattr("jitney.models.generation.request.DEFAULT_MAX_TOKENS", 2)
    reasoned, plain = map(parts, served().run([CHAT, CHAT | OFF[0]]))
    assert (reasoned, plain) == (("hm.", "OK!", "stop"), (None, "OK", "length"))


def test_a_prompt_is_continued_as_it_is(served):
    assert parts(*served().run(["@"])) == (None, "<think>\nhm. </think>\n\nOK!", "stop")


def test_stop_strings_apply_to_the_answer_alone(driver):
    assert parts(*driver.run([CHAT | {"stop": ["m", "\n", "!"]}])) == ("hm.", "OK", "stop")


def test_logprobs_are_those_of_the_answer(driver):
    [output] = driver.run([CHAT | {"logprobs": 1}])
    assert [entry["token"] for entry in output["logprobs"]] == ["O", "K", "!"]


def test_a_regex_holds_the_answer_alone(driver):
    [output] = driver.run([CHAT | {"regex": r"\d\d", "logprobs": True}])
    assert output["reasoning"] == "hm."
    assert re.fullmatch(r"\d\d", output["text"])
    assert "".join(entry["token"] for entry in output["logprobs"]) == output["text"]


def test_under_a_schema_a_reply_cannot_end_before_its_answer(served):
    eager = {"json_schema": {"enum": [7]}, "logit_bias": {tiny_models.END: 100}}
    assert parts(*served(OPENED).run([CHAT | eager])) == ("hm.", "7", "stop")


def test_under_a_schema_a_model_may_also_answer_at_once(served, byte_tokenizer):
    hasty = {"json_schema": {"enum": [7]}, "logit_bias": {byte_tokenizer.encode("7")[0]: 100}}
    assert parts(*served().run([CHAT | hasty])) == (None, "7", "stop")


def test_plain_chunks_are_strings_that_add_up_to_the_answer(driver):
    key = driver.add(CHAT, stream=True)
    driver.finish()
    assert driver.texts(key) == ["O", "K", "!"]


@pytest.mark.parametrize(
    "extra",
    [{"stream_reasoning": False}, {}, {"regex": "[A-Z]{3}"}, {"stop": "!"}],
    ids=["answer_only", "free", "regex", "stop"],
)
def test_a_stream_resumes_from_any_chunk(driver, extra):
    request = CHAT | {"stream_reasoning": True, "logprobs": True} | extra
    first = driver.add(request, stream=True)
    whole, chunks = driver.finish()[first], driver.chunks[first]
    reasoning = "hm." if request["stream_reasoning"] else ""
    for count in range(len(chunks) + 1):
        key = driver.add(request, stream=True, resume=[one.state for one in chunks[:count]])
        assert parts(driver.finish()[key]) == parts(whole)
        read = [codec.decode(chunk.data) for chunk in chunks[:count] + driver.chunks[key]]
        assert "".join(one.get("reasoning", "") for one in read) == reasoning
        assert "".join(one["text"] for one in read) == whole["text"]
        assert "".join(entry["token"] for one in read for entry in one["logprobs"]) == whole["text"]
    assert not any(report.restarts for report in driver.reports)


@pytest.mark.parametrize("off", OFF)
def test_reasoning_can_be_turned_off(served, off):
    [output] = served().run([CHAT | off])
    assert (*parts(output), output["output_tokens"]) == (None, "OK!", "stop", 4)


def test_reasoning_stays_off_though_the_model_would_ignore_its_templates_switch(served):
    driver = served("{{ enable_thinking }}" + TURNS + "@")
    [output] = driver.run([CHAT | OFF[0] | {"max_tokens": 1}])
    assert "reasoning_tokens" not in output


@pytest.mark.parametrize("off", OFF)
@pytest.mark.parametrize("template", [OPENED, TURNS + "@"], ids=["template_opens", "model_opens"])
def test_a_model_that_always_reasons_refuses_to_stop(served, template, off):
    [failure] = served(template).run([CHAT | off])
    assert (failure.code, "always reasons" in failure.error) == ("invalid_input", True)


@pytest.mark.parametrize("off", OFF)
def test_a_model_that_has_the_marks_but_does_not_reason_takes_none(served, off):
    assert parts(*served(TURNS + "O").run([CHAT | off])) == (None, "K!", "stop")


def test_a_template_with_a_switch_is_not_given_none_as_a_level(served):
    strict = "{% if reasoning_effort == 'none' %}{{ raise_exception('No level.') }}{% endif %}"
    assert parts(*served(strict + SWITCHED).run([CHAT | OFF[0]])) == (None, "OK!", "stop")


def template_of_a_model_that_writes(reply):
    """Neither its template nor its tokeniser has any tags."""
    tokenizer = tiny_models.byte_tokenizer()
    tokenizer.chat_template = TURNS
    tokens = iter(tokenizer.encode(reply))
    return ChatTemplate(tokenizer, lambda _: next(tokens))


@pytest.mark.parametrize(
    ("reply", "close"), [("<think>", "</think>"), ("\n<think>", "</think>"), ("<thin ", None)]
)
def test_marks_that_show_only_in_what_the_model_writes_are_found(reply, close):
    chat = template_of_a_model_that_writes(reply).render(CHAT["messages"], {}, None)
    assert (chat.tags and chat.tags.close) == close


def test_a_model_whose_marks_show_only_in_what_it_writes_refuses_to_stop():
    with pytest.raises(ValueError, match="always reasons"):
        template_of_a_model_that_writes("<think>").render(CHAT["messages"], {}, "none")


def test_an_effort_reaches_a_template_that_has_levels(served):
    usual, low = served(LEVELLED).run([CHAT, CHAT | {"reasoning_effort": "low"}])
    assert usual["prompt_tokens"] - low["prompt_tokens"] == len("medium") - len("low")


@pytest.mark.parametrize(
    ("template", "value", "cause"),
    [
        (SWITCHED, CHAT | {"reasoning_effort": "high"}, "reasoning_effort 'high' cannot be"),
        (LEVELLED, CHAT | {"reasoning_effort": "hard"}, "must be one of none, minimal"),
        (SWITCHED, CHAT | OFF[0] | {"chat_template_kwargs": {"thinking": True}}, "disagree"),
        (SWITCHED, CHAT | {"chat_template_kwargs": {"enable_thinking": "false"}}, "booleans"),
        (TURNS + "O", CHAT | {"chat_template_kwargs": {"enable_thinking": True}}, "no switch"),
        (SWITCHED, {"prompt": "@"} | OFF[0], "reasoning_effort works through the chat template"),
        (SWITCHED, {"prompt": "@"} | OFF[1], "chat_template_kwargs works through"),
    ],
    ids=["no_levels", "unknown", "conflict", "text", "no_switch", "prompt", "prompt_kwargs"],
)
def test_a_wish_that_cannot_be_met_is_refused_by_name(served, template, value, cause):
    [failure] = served(template).run([value])
    assert (failure.code, cause in failure.error) == ("invalid_input", True), failure.error


def split(tokenizer, reply, template="<think>", opened=False):
    """The reasoning and the answer of a reply. Neither may ever take back what it has shown."""
    answer = TextDecoder(tokenizer, [], ())
    reasoning, history = (
        Reasoning(tokenizer, find_tags(tokenizer, template), opened, answer, False),
        [],
    )
    for token in tokenizer.encode(reply):
        reasoning.push(token)
        history.append((reasoning.text, answer.settled))
    reasoning.finish()
    answer.finish()
    assert all(reasoning.text.startswith(a) and answer.settled.startswith(b) for a, b in history)
    return reasoning.text, answer.settled


@pytest.mark.parametrize(
    ("reply", "opened", "expected"),
    [
        ("\n<think>\n東 <b>\n</think>\n\n  é\n", False, ("東 <b>", "  é\n")),
        ("<think>\n\n</think>\n\nb", False, ("", "b")),
        ("<thing> b", False, ("", "<thing> b")),
        ("<thi", False, ("", "<thi")),
        ("b <think>a</think>", False, ("", "b <think>a</think>")),
        ("<think>a</think>b</think>", False, ("a", "b</think>")),
        ("a</think>b", True, ("a", "b")),
        ("<think>a</think>b", True, ("a", "b")),
        ("a </thi", True, ("a </thi", "")),
    ],
)
def test_marks_of_several_tokens(byte_tokenizer, reply, opened, expected):
    assert split(byte_tokenizer, reply, opened=opened) == expected


def test_a_token_that_ends_the_mark_may_also_begin_the_answer():
    tokenizer = tiny_models.byte_tokenizer()
    tokenizer.add_tokens([">\nb"])
    assert split(tokenizer, "<think>a</think>\nbc") == ("a", "bc")


def test_the_marks_that_a_tokeniser_declares_are_used():
    tokenizer = tiny_models.byte_tokenizer()
    tokenizer.response_template = {"fields": {"thinking": {"open": "((", "close": "))"}}}
    assert split(tokenizer, "((a))b", template="") == ("a", "b")


def test_under_a_schema_an_opening_mark_of_several_tokens_is_spelled_out(
    tmp_path, serve, byte_tokenizer
):
    folder = tiny_models.save_language_model(tmp_path, "llama")
    (tmp_path / "chat_template.jinja").write_text(SWITCHED)
    bias = {byte_tokenizer.encode("<")[0]: 100}
    request = CHAT | {"json_schema": {"enum": [7]}, "logit_bias": bias, "max_tokens": 9}
    request["chat_template_kwargs"] = {"enable_thinking": True}
    assert parts(*serve(folder).run([request])) == ("<<", "", "length")


def test_reasoning_counts_towards_max_output_bytes(tmp_path, serve, byte_tokenizer):
    driver = serve(save_reasoning_model(tmp_path, OPENED), max_output_bytes=20)
    endless = {"logit_bias": {byte_tokenizer.encode("h")[0]: 100}}
    assert driver.run([CHAT | endless])[0].code == "invalid_output"
    assert driver.reports[-1].usage[0]["output_tokens"] == 21
