"""Calls are enforced or read, whole and in streams, and their results reach the model."""

import json
from functools import cache

import pytest

from jitney.base.values import codec
from support.calling_model import ANSWER, TEMPLATE, WEATHER, save_calling_model
from support.reasoning_model import SWITCHED, TURNS, save_reasoning_model

USER = {"role": "user", "content": "Weather?"}
PARIS = ("get_weather", {"city": "Paris"})
NAMES = "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"


def tool(name="get_weather", strict=None, **properties):
    properties = properties or {"city": {"type": "string"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def calls(output):
    functions = [call["function"] for call in output.get("tool_calls", ())]
    return [(one["name"], json.loads(one["arguments"])) for one in functions]


CHAT = {"messages": [USER], "tools": [tool()]}
WAYS = {
    "auto": {},
    "strict": {"tools": [tool(strict=True), tool("other")]},
    "required": {"tool_choice": "required"},
    "named": {"tool_choice": named("get_weather")},
    "beside_a_schema": {"json_schema": {"type": "integer"}},
}


@pytest.fixture(scope="module")
def served(tmp_path_factory, serve, drive):
    @cache
    def engine(template, special):
        return serve(save_calling_model(tmp_path_factory.mktemp("m"), template, special)).engine

    return lambda template=TEMPLATE, special=False: drive(engine(template, special))


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_a_call_comes_apart_from_the_text(served, way, special):
    [output] = served(special=special).run([CHAT | WAYS[way]])
    assert (calls(output), output["text"], output["finish_reason"]) == ([PARIS], "", "tool_calls")


@pytest.mark.parametrize("way", ["auto", "strict"])
def test_the_result_of_a_call_reaches_the_model(served, way):
    driver, chat = served(), CHAT | WAYS[way]
    [first] = driver.run([chat])
    asked = {"role": "assistant", "tool_calls": first["tool_calls"]}
    result = {"role": "tool", "tool_call_id": first["tool_calls"][0]["id"], "content": WEATHER}
    [second] = driver.run([chat | {"messages": [USER, asked, result]}])
    assert (calls(second), second["text"], second["finish_reason"]) == ([], ANSWER, "stop")


def test_a_model_that_calls_nothing_is_held_to_the_schema(served):
    told = {"messages": [USER | {"content": WEATHER}], "regex": "It is (cold|hot)"}
    [output] = served().run([CHAT | told])
    assert (output["text"] in ("It is cold", "It is hot"), calls(output)) == (True, [])


def test_a_named_call_is_made_though_the_model_prefers_another(served):
    tools = [tool(), tool("final_result")]
    [output] = served().run([CHAT | {"tools": tools, "tool_choice": named("final_result")}])
    assert calls(output) == [("final_result", {"city": "Paris"})]


def test_a_strict_tool_keeps_the_models_own_call_to_its_schema(served):
    chat = CHAT | {"tools": [tool(strict=True, city={"const": "Rome"})]}
    [output] = served().run([chat | {"parallel_tool_calls": False}])
    assert calls(output) == [("get_weather", {"city": "Rome"})]


def test_with_the_choice_none_the_model_is_shown_no_tools(served):
    plain, idle = served().run([{"messages": [USER]}, CHAT | {"tool_choice": "none"}])
    assert (idle["prompt_tokens"], calls(idle)) == (plain["prompt_tokens"], [])


@pytest.mark.parametrize("way", WAYS)
def test_a_stop_string_does_not_cut_a_call(served, way):
    assert calls(*served().run([CHAT | WAYS[way] | {"stop": ["\n", "Par"]}])) == [PARIS]


def test_a_stop_string_cuts_the_text_of_a_chat_with_tools(served):
    [output] = served().run([CHAT | {"messages": [USER | {"content": WEATHER}], "stop": " wa"}])
    assert (output["text"], output["finish_reason"]) == ("It is", "stop")


def test_a_required_call_that_is_cut_short_has_the_arguments_so_far(served):
    [output] = served().run([CHAT | {"tool_choice": "required", "max_tokens": 5}])
    [call] = output["tool_calls"]
    assert (call["function"]["arguments"], output["finish_reason"]) == ('{"city":', "length")


@pytest.mark.parametrize("way", WAYS)
def test_a_stream_of_calls_resumes_from_any_chunk(served, way):
    driver, request = served(), CHAT | WAYS[way]
    first = driver.add(request, stream=True)
    driver.finish()
    chunks = driver.chunks[first]
    assert len(chunks) == (1 if way in ("auto", "strict") else 2)
    for count in range(len(chunks) + 1):
        key = driver.add(request, stream=True, resume=[one.state for one in chunks[:count]])
        [whole] = driver.finish()[key]["tool_calls"]
        read = [codec.decode(chunk.data) for chunk in chunks[:count] + driver.chunks[key]]
        head, *rest = [piece for one in read for piece in one["tool_calls"]]
        head["function"]["arguments"] += "".join(one["function"]["arguments"] for one in rest)
        assert head == whole | {"index": 0}
    assert not any(report.restarts for report in driver.reports)


def test_a_call_does_not_fail_a_task_that_requires_json(served):
    assert calls(*served().run([CHAT | WAYS["beside_a_schema"] | {"require_json": True}])) == [
        PARIS
    ]


def test_equal_requests_get_different_ids(served):
    one, other = (output["tool_calls"][0]["id"] for output in served().run([CHAT, CHAT]))
    assert one != other


def test_a_model_of_random_weights_makes_valid_calls(serve, tiny):
    defs = {"$defs": {"unit": {"enum": ["C", "F"]}}}
    heat = tool("heat", unit={"$ref": "#/$defs/unit"}, on={"type": "boolean"})
    heat["function"]["parameters"] |= defs
    request = {"prompt": "Go", "tools": [heat, named("halt")], "tool_choice": "required"}
    outputs = serve(tiny("llama")).run([request | {"temperature": 5, "seed": n} for n in range(24)])
    valid = [("heat", {"unit": unit, "on": on}) for unit in "CF" for on in (True, False)]
    made = [call for output in outputs for call in calls(output)]
    assert all(call in [*valid, ("halt", {})] for call in made)
    assert (len(made), {name for name, _ in made}) == (24, {"heat", "halt"})


def test_a_model_reasons_before_a_required_call(tmp_path, serve):
    driver = serve(save_reasoning_model(tmp_path, NAMES + SWITCHED))
    [output] = driver.run([CHAT | {"tools": [named("t")], "tool_choice": "required"}])
    assert (output["reasoning"], calls(output)) == ("hm.", [("t", {})])


def test_reasoning_stays_apart_in_a_chat_with_tools(tmp_path, serve):
    [output] = serve(save_reasoning_model(tmp_path, NAMES + "<tool_call>" + SWITCHED)).run([CHAT])
    assert (output["reasoning"], output["text"], calls(output)) == ("hm.", "OK!", [])


@pytest.mark.parametrize("arguments", ['{"city": "Par', '{"city": "\\ud800"}', "[" * 1500])
def test_an_earlier_call_with_broken_arguments_does_not_fail_the_chat(served, arguments):
    broken = {"id": "1", "function": {"name": "get_weather", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "1", "content": "Try again."}
    messages = [USER, {"role": "assistant", "tool_calls": [broken]}, result]
    assert calls(*served().run([CHAT | {"messages": messages}])) == [PARIS]


def test_only_auto_refuses_a_model_whose_template_has_no_tools(served):
    required = {"tools": [tool(city={"const": "Paris"})], "tool_choice": "required"}
    refused, output = served(TURNS).run([CHAT, CHAT | required])
    assert (refused.code, calls(output)) == ("invalid_input", [PARIS])
    assert "chat template has no tools" in refused.error


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"name": "f"}]}, "tools must be a list of"),
        ({"tools": [tool("a b")]}, "the tool name 'a b' must be"),
        ({"tools": [tool(), tool()]}, "two functions named 'get_weather'"),
        ({"tools": [tool(f"f{n}") for n in range(513)]}, "the limit is 512"),
        ({"tools": [], "tool_choice": "required"}, "has no tools"),
        ({"tool_choice": named("other")}, "'other', which is not among the tools"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"parallel_tool_calls": 0}, "true or false"),
        ({"messages": None, "prompt": "Go"}, "send messages, not prompt, or require a call"),
        ({"tools": [tool(strict=True, a={"max_length": 2})]}, "'get_weather' cannot be enforced"),
        ({"tools": [tool(a={"not": {}})], "tool_choice": "required"}, "schema of the tools"),
        ({"messages": [{"role": "tool", "content": "4", "tool_call_id": "1"}]}, "with that id"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}, "each of the tool_c"),
        ({"messages": [USER | {"tool_calls": [named("f")]}]}, "must be an assistant's"),
    ],
    ids=range(14),
)
def test_what_cannot_be_served_is_refused_with_its_cause(served, fields, cause):
    [failure] = served().run([CHAT | fields])
    assert (failure.code, cause in failure.error) == ("invalid_input", True), failure.error
