"""OpenAI's Responses API, as the stock openai package sees it."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from jitney.gateway.inference.openai.responses_answer import ResponseAnswer
from jitney.gateway.inference.openai.responses_request import ResponseRequest
from support.waiting import until

AGENT = """
import json

def agent(requests):
    (request,) = requests
    said = request["messages"][-1]["content"]
    if said == "break":
        yield 0, "a"
        raise ValueError("broken")
    if said != "call":
        return [{"text": json.dumps(request), "finish_reason": "stop"}]
    calls = [
        {"id": f"c{n}", "function": {"name": "add", "arguments": f'{{"a": {n}}}'}} for n in (1, 2)
    ]
    yield 0, "Adding."
    begun = {"id": "c1", "function": {"name": "add", "arguments": '{"a"'}}
    yield 0, {"text": "", "tool_calls": [begun]}
    return [{"text": "Adding.", "tool_calls": calls, "finish_reason": "tool_calls"}]
"""
ADD = {"name": "add", "parameters": {"type": "object"}, "strict": True}
TOOLS = [{"type": "function", **ADD}]
USER = {"role": "user", "content": "Hi"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def stock(shared, start_gateway):
    from support.reasoning_model import save_reasoning_model  # Collecting must not import torch.

    (shared.folder / "own.py").write_text(AGENT)
    shared.worker("agent=own:agent")
    model = save_reasoning_model(shared.folder / "m", do_sample=True, top_k=1)
    shared.worker("thinker=generate", model=model)
    with openai.OpenAI(base_url=f"{start_gateway().url}/v1", api_key="-", max_retries=0) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, stock):
    """The answer, once the stock types have validated it and all its events."""

    def answer(input="Hi", model="thinker", **fields):
        if request.param == "whole":
            made = stock.responses.create(model=model, input=input, **fields)
            return Response.model_validate(made.to_dict())
        with stock.responses.create(model=model, input=input, stream=True, **fields) as stream:
            events = [EVENT.validate_python(event.to_dict()) for event in stream]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert done == events[-1].response.output
        return events[-1].response

    return answer


def task_input(ask, *given, **fields):
    return json.loads(ask(*given, model="agent", **fields).output_text)


def test_reasoning_and_text_are_items_of_their_own(ask):
    answer = ask()
    assert [(item.type, item.content[0].text) for item in answer.output] == [
        ("reasoning", "hm."),
        ("message", "OK!"),
    ]
    usage = answer.usage
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (12, 8)
    assert (answer.status, usage.input_tokens) == ("completed", len("user: Hi;@"))


def test_an_answer_that_is_cut_off_is_incomplete(ask):
    answer = ask(max_output_tokens=4)
    assert (answer.status, answer.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in answer.output] == [("reasoning", "incomplete")]


def test_reasoning_can_be_turned_off(ask):
    assert [item.type for item in ask(reasoning={"effort": "none"}).output] == ["message"]


def test_logprobs_are_those_of_the_text(ask):
    [part] = ask(include=["message.output_text.logprobs"], top_logprobs=2).output[1].content
    assert [(one.token, len(one.top_logprobs)) for one in part.logprobs] == [
        (token, 2) for token in "OK!"
    ]


def test_an_answer_can_be_sent_back_as_it_came(stock, ask):
    with stock.responses.stream(model="thinker", input="Hi") as stream:
        again = ask([USER, *stream.get_final_response().output, USER])
    assert again.usage.input_tokens == len("user: Hi;assistant: (hm.)OK!;user: Hi;@")


class Seven(pydantic.BaseModel):
    n: Literal[7]


def test_parse_and_stream_give_the_type_that_was_asked_for(stock):
    request = {"model": "thinker", "input": "Hi", "text_format": Seven}
    assert stock.responses.parse(**request).output_parsed == Seven(n=7)
    with stock.responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == Seven(n=7)


def test_the_events_come_in_openais_order_under_their_names(stock):
    create = stock.responses.with_streaming_response.create
    with create(model="thinker", input="Hi", reasoning={"effort": "none"}, stream=True) as raw:
        names = [line[16:] for line in raw.iter_lines() if line.startswith("event: response.")]
    assert names == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *["output_text.delta"] * 3,
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]


def test_instructions_are_a_system_message_and_are_told_back(ask):
    answer = ask(model="agent", instructions="Be brief.", metadata={"a": "b"})
    assert (answer.instructions, answer.metadata) == ("Be brief.", {"a": "b"})
    system = {"role": "system", "content": "Be brief."}
    assert json.loads(answer.output_text)["messages"] == [system, USER]


def test_long_instructions_are_not_held_for_the_answer(ask):
    answer = ask(model="agent", instructions="x" * 70_000)
    assert (answer.instructions, "x" * 70_000 in answer.output_text) == (None, True)


def test_calls_are_items_of_their_own(ask):
    message, *calls = ask("call", model="agent", tools=TOOLS).output
    assert message.content[0].text == "Adding."
    assert [(call.call_id, call.name, call.arguments) for call in calls] == [
        ("c1", "add", '{"a": 1}'),
        ("c2", "add", '{"a": 2}'),
    ]


def test_logprobs_do_not_cut_a_streamed_call_into_pieces():
    first = {"id": "c1", "function": {"name": "add", "arguments": '{"a"'}}
    deltas = [{"tool_calls": [first]}, {}, {"tool_calls": [{"function": {"arguments": ": 1}"}}]}]
    scored = {"finish_reason": None, "logprobs": {"content": [{"token": "a"}]}}

    async def pieces():
        for delta in deltas:
            yield {"choices": [scored | {"delta": delta}], "usage": None}

    async def begun():
        events = ResponseAnswer(ResponseRequest(model="q", input="hi")).events(pieces())
        return [one["item"]["type"] async for one in events if "item" in one]

    assert asyncio.run(begun()) == ["function_call"]


def test_tools_and_their_history_reach_the_task_as_a_chats_do(stock, ask):
    with stock.responses.stream(model="agent", input="call", tools=TOOLS) as stream:
        turn = stream.get_final_response().output
    result = {"type": "function_call_output", "call_id": "c1", "output": "2"}
    named = {"type": "function", "name": "add"}
    value = task_input(
        ask, [*turn, result], tools=TOOLS, tool_choice=named, parallel_tool_calls=False
    )
    said, returned = value["messages"]
    assert (said["content"], [call["id"] for call in said["tool_calls"]]) == (
        "Adding.",
        ["c1", "c2"],
    )
    assert returned == {"role": "tool", "tool_call_id": "c1", "content": "2"}
    assert value["tools"] == [{"type": "function", "function": ADD}]
    assert value["tool_choice"] == {"type": "function", "function": {"name": "add"}}
    assert value["parallel_tool_calls"] is False


def test_only_the_allowed_tools_are_offered(ask):
    other = {"type": "function", "name": "other"}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [other]}
    value = task_input(ask, tools=[*TOOLS, other], tool_choice=allowed)
    assert [tool["function"] for tool in value["tools"]] == [{"name": "other"}]


IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id needs stored state"),
        ({"conversation": "conv_1"}, "conversation needs stored state"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt needs stored state"),
        ({"background": True}, "background needs stored state"),
        ({"input": [{"id": "msg_1"}]}, "item_reference needs stored state"),
        ({"tools": [{"type": "web_search"}]}, "web_search.* is not supported"),
        ({"truncation": "auto"}, "truncation is not supported"),
        ({"text": {"format": {"type": "json_schema"}}}, "goes with a schema"),
        ({"input": [IMAGE]}, "input.0.message.content.0.type"),
        ({"input": [{"type": "mcp_call"}]}, "mcp_call"),
        ({"input": []}, "input: Field required"),
        ({"temperature": 3}, "temperature"),
        ({"reasoning": {"effort": "high"}}, "cannot be applied"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(ask, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(**fields)


def test_an_answer_cannot_be_fetched_again(stock):
    answer = stock.responses.create(model="agent", input="Hi", store=True)
    with pytest.raises(openai.NotFoundError, match="no response is stored"):
        stock.responses.retrieve(answer.id)


def test_a_failure_in_a_stream_is_raised(stock):
    with pytest.raises(openai.APIError, match="broken"):
        list(stock.responses.create(model="agent", input="break", stream=True))


def test_a_batch_has_responses_and_counts_their_tokens(stock):
    url, body = "/v1/responses", {"model": "thinker", "input": "Hi", "instructions": "Be."}
    bodies = {"a": body | {"top_logprobs": 1}, "b": body | {"previous_response_id": "resp_1"}}
    lines = [{"custom_id": k, "method": "POST", "url": url, "body": v} for k, v in bodies.items()]
    file = stock.files.create(file="\n".join(map(json.dumps, lines)).encode(), purpose="batch")
    made = stock.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")
    until(lambda: stock.batches.retrieve(made.id).output_file_id)
    batch = stock.batches.retrieve(made.id)
    first, again = (stock.files.content(batch.output_file_id).json() for _ in range(2))
    answer = Response.model_validate(first["response"]["body"])
    assert (answer.output_text, len(answer.output[1].content[0].logprobs)) == ("OK!", 3)
    assert (first, batch.usage.total_tokens) == (again, answer.usage.total_tokens)
    assert "previous_response_id" in stock.files.content(batch.error_file_id).text
