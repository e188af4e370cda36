"""Tools on their way from a chat request to a task, and calls on their way back."""

from jitney.gateway.inference.openai.answers import Completion, Told
from jitney.gateway.inference.openai.shapes import ChatRequest

USER = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"a": {"const": None}}}
F, G = ({"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg")
ONLY_G = {"type": "function", "function": {"name": "g"}}


def call(name, arguments="{}"):
    return {"id": name * 9, "type": "function", "function": {"name": name, "arguments": arguments}}


def request(**fields):
    return ChatRequest.read({"model": "m", "messages": [USER]} | fields)


def test_tools_reach_the_task_as_they_were_given():
    offer = {"tools": [F, G], "tool_choice": ONLY_G, "parallel_tool_calls": False}
    [value] = request(**offer).inputs()
    assert {key: value[key] for key in offer} == offer


def test_only_the_allowed_tools_are_offered():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [ONLY_G]}}
    [value] = request(tools=[F, G], tool_choice=choice).inputs()
    assert (value["tools"], value["tool_choice"]) == ([G], "required")


def test_a_call_is_taken_back_with_what_a_client_added_to_it():
    echoed = call("f") | {"index": 0}
    echoed["function"] |= {"parsed_arguments": {}}
    result = {"role": "tool", "content": "4", "tool_call_id": "f" * 9}
    [value] = request(messages=[{"role": "assistant", "tool_calls": [echoed]}, result]).inputs()
    asked = {"role": "assistant", "content": "", "tool_calls": [call("f")]}
    assert value["messages"] == [asked, result]


def test_a_stream_ends_with_what_its_chunks_left_out_of_the_calls():
    answer, told = Completion(request(tools=[F, G])), Told()
    told.add(answer.read_part({"text": "", "tool_calls": [call("f"), call("g", '{"a"')]}))
    output = {"text": "", "tool_calls": [call("f"), call("g", '{"a":1}'), call("h")]}
    [choice] = answer.piece(0, told.rest_of(answer.read_part(output)))["choices"]
    rest = [{"index": 1, "function": {"arguments": ":1}"}}, {"index": 2} | call("h")]
    assert choice["delta"]["tool_calls"] == rest
