"""Reasoning and a checkpoint's sampling settings, as the stock openai package sees them."""

import json

import openai
import pytest

from jitney.gateway.inference.openai.logprobs import Logprobs
from jitney.gateway.inference.openai.shapes import ChatRequest
from support.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai says so of completions.

USER = {"role": "user", "content": "Hi"}
CHAT = {"model": "thinker", "messages": [USER]}


@pytest.fixture(scope="module")
def stock(shared, start_gateway):
    from support.reasoning_model import save_reasoning_model  # Collecting must not import torch.

    # At this temperature, only the checkpoint's top_k keeps the model to its script.
    model = save_reasoning_model(shared.folder / "m", do_sample=True, temperature=100.0, top_k=1)
    shared.worker("thinker=generate", model=model)
    with openai.OpenAI(base_url=f"{start_gateway().url}/v1", api_key="-", max_retries=0) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, stock):
    def answer(**fields):
        if request.param == "whole":
            return stock.chat.completions.create(**CHAT | fields)
        usage = {"stream_options": {"include_usage": True}}
        with stock.chat.completions.stream(**CHAT | fields | usage) as stream:
            return stream.until_done().current_completion_snapshot

    return answer


def test_reasoning_comes_apart_from_the_answer_under_both_its_names(ask):
    message = ask().choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == ("hm.", "hm.", "OK!")


def test_usage_counts_the_reasoning(ask):
    usage = ask().usage
    assert (usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens) == (12, 8)


def test_reasoning_is_streamed_as_it_is_written(stock):
    deltas = [one.choices[0].delta for one in stock.chat.completions.create(**CHAT, stream=True)]
    pieces = [(getattr(delta, "reasoning", ""), delta.content or "") for delta in deltas]
    assert pieces == [("h", ""), ("m", ""), (".", ""), ("", "O"), ("", "K"), ("", "!"), ("", "")]


def test_an_answer_may_end_inside_its_reasoning(stock):
    [choice] = stock.chat.completions.create(**CHAT, max_tokens=4).choices
    assert (choice.message.reasoning, choice.message.content) == ("hm", "")
    assert choice.finish_reason == "length"


def test_a_schema_and_logprobs_are_for_the_answer(ask):
    seven = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [7]}}}
    [choice] = ask(response_format=seven, logprobs=True).choices
    assert (choice.message.reasoning, json.loads(choice.message.content)) == ("hm.", 7)
    assert [entry.token for entry in choice.logprobs.content] == ["7"]


@pytest.mark.parametrize(
    "off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_reasoning_can_be_turned_off(ask, off):
    answer = ask(extra_body=off)
    message = answer.choices[0].message
    assert (message.content, message.model_extra, answer.usage.completion_tokens) == ("OK!", {}, 4)


def test_an_effort_that_the_model_cannot_follow_is_refused(ask):
    with pytest.raises(
        openai.BadRequestError, match=r"reasoning_effort .*high.* cannot be applied"
    ):
        ask(reasoning_effort="high")


def test_an_answer_can_be_sent_back_with_its_reasoning(ask):
    again = ask(messages=[USER, ask().choices[0].message, USER])
    assert again.usage.prompt_tokens == len("user: Hi;assistant: (hm.)OK!;user: Hi;@")


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({}, {"temperature": 100, "top_k": 1}),
        ({"top_k": 0}, {"temperature": 100, "top_k": 0}),
        ({"top_k": 0, "min_p": 0.9}, {"temperature": 100, "top_k": 0, "min_p": 0.9}),
    ],
)
def test_a_request_samples_with_the_checkpoints_settings(shared, stock, sent, meant):
    request = {"prompt": "@", "max_tokens": 8, "seed": 1}
    [choice] = stock.completions.create(model="thinker", **request, extra_body=sent).choices
    assert choice.text == shared.queue("thinker").submit(request | meant).result(60)["text"]


def test_each_of_n_choices_is_what_its_own_seed_gives(ask):
    fields = {"max_tokens": 8, "reasoning_effort": "none", "extra_body": {"top_k": 0}}
    both, alone = ask(n=2, seed=1, **fields), [ask(seed=seed, **fields) for seed in (1, 2)]
    said = [(one.index, one.message.role, one.message.content) for one in both.choices]
    assert said == [(n, "assistant", one.choices[0].message.content) for n, one in enumerate(alone)]
    assert both.usage.prompt_tokens == alone[0].usage.prompt_tokens
    assert both.usage.completion_tokens == sum(one.usage.completion_tokens for one in alone)


def test_n_choices_without_a_seed_differ_and_follow_their_prompts(stock):
    request = {"model": "thinker", "prompt": ["a@", "b@"], "extra_body": {"top_k": 0}}
    choices = stock.completions.create(**request, n=3).choices
    assert [one.index for one in choices] == list(range(6))
    assert len({one.text for one in choices}) > 2


@pytest.mark.parametrize(
    ("prompt", "n"),
    [(["a"] * 17, 128), ("a" * 50_000, 128), ("a", 129)],
    ids=["tasks", "bytes", "n"],
)
def test_too_many_choices_are_refused(stock, prompt, n):
    with pytest.raises(openai.BadRequestError) as refused:
        stock.completions.create(model="thinker", prompt=prompt, n=n)
    assert refused.value.param == "n"


def test_a_batch_samples_with_the_checkpoints_settings_too(stock):
    url, body = "/v1/chat/completions", CHAT | {"seed": 1, "max_tokens": 8, "top_k": 0, "n": 2}
    line = json.dumps({"custom_id": "a", "method": "POST", "url": url, "body": body})
    file = stock.files.create(file=line.encode(), purpose="batch")
    made = stock.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")
    output_id = until(lambda: stock.batches.retrieve(made.id).output_file_id)
    answer = stock.files.content(output_id).json()["response"]["body"]
    assert (
        answer["choices"] == stock.post("/chat/completions", body=body, cast_to=object)["choices"]
    )


def test_a_users_own_handler_gets_openais_defaults_and_no_key_that_was_not_sent():
    [value] = ChatRequest.read(CHAT | {"stream": True}).for_handler("").inputs()
    usual = {"temperature": 1, "top_p": 1, "seed": None, "stop": [], "cache_salt": None}
    assert value == usual | {"messages": [USER], "max_tokens": 2**31}


@pytest.mark.parametrize(
    ("response_format", "cause"),
    [
        ({"type": "json_object", "regex": "a"}, "response_format.regex is not supported"),
        ({"type": "json_schema", "json_schema": {"schema": {}, "required": ["a"]}}, "required is"),
        ({"type": "text", "schema": {"type": "object"}}, "goes with the type json_object"),
    ],
)
def test_a_part_of_response_format_that_would_do_nothing_is_refused(stock, response_format, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        stock.chat.completions.create(**CHAT, response_format=response_format)


def test_parts_of_characters_do_not_overwrite_each_other_in_a_completions_top_logprobs():
    first, second = (
        {"token": "\N{REPLACEMENT CHARACTER}", "bytes": [byte], "logprob": logprob}
        for byte, logprob in ((0xE6, -1), (0xE4, -2))
    )
    shaped = Logprobs(chat=False).shape([first | {"top_logprobs": [first, second]}])
    assert shaped["top_logprobs"] == [{r"bytes:\xe6": -1, r"bytes:\xe4": -2}]
