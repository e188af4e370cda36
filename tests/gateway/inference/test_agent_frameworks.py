"""Agent frameworks, given only a base URL, a key and a model's name.

Each runs against `generate`, and against llama.cpp's own server behind `proxy`. The small trained
model of the other tests has no tools in its chat template, so both serve a tiny scripted one. The
frameworks are imported inside the tests, since they would slow down every collection.
"""

import asyncio
import json
import subprocess
from contextlib import ExitStack

import openai
import pydantic
import pytest

from support.programs import needs
from support.rig import ROOT
from support.servers import free_port
from support.waiting import until

KEY, QUESTION = "key-of-acme", "What is the weather in Paris?"
WEATHER, ANSWER = "21°C", "It is warm."
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LANGSMITH_TRACING_V2": "false",
    "DO_NOT_TRACK": "1",
}


class Place(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def checkpoint(shared):
    from support.calling_model import save_calling_model  # Collecting must not import torch.

    return save_calling_model(shared.folder / "caller")


@pytest.fixture(scope="module")
def on_generate(shared, checkpoint):
    shared.worker("near=generate", model=checkpoint, max_cache_tokens=16384)
    return "near"


@pytest.fixture(scope="module")
def on_llama_server(shared, checkpoint):
    with pytest.MonkeyPatch.context() as patch:
        # Only for this import, since the checkout's folders have names like config and worker.
        patch.syspath_prepend(ROOT)
        from benchmarks.peers.gguf_file import write_gguf
    write_gguf(checkpoint, file := shared.folder / "caller.gguf", eight_bit=False)
    port, template = free_port(), f"{checkpoint}/chat_template.jinja"
    flags = "--model", file, "--chat-template-file", template, "--jinja", "--threads", 1
    command = ["llama-server", "--host", "127.0.0.1", "--port", str(port), *map(str, flags)]
    with ExitStack() as stack:
        log = stack.enter_context((shared.folder / "llama.log").open("wb"))
        stack.callback(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)).kill)
        shared.worker("far=proxy", option=f"url=http://127.0.0.1:{port}/v1")
        yield "far"


@pytest.fixture(scope="module")
def base_url(start_gateway):
    return f"{start_gateway(api_key='key-of-operator', tenant_keys=f'acme={KEY}').url}/v1"


@pytest.fixture(params=["generate", pytest.param("llama_server", marks=needs("llama-server"))])
def model(request, base_url, monkeypatch):
    name = request.getfixturevalue(f"on_{request.param}")
    variables = {"OPENAI_BASE_URL": base_url, "OPENAI_API_BASE": base_url, "OPENAI_API_KEY": KEY}
    for variable, value in (variables | NO_TELEMETRY).items():
        monkeypatch.setenv(variable, value)
    return name


@pytest.fixture(scope="module")
def loop():
    """One for all tests, since the Agents SDK keeps its connections for the whole process."""
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture
def asked():
    return []


@pytest.fixture
def get_weather(asked):
    def get_weather(city: str) -> str:
        """Tell the weather in a city."""
        asked.append(city)
        return WEATHER

    return get_weather


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
def test_the_openai_agents_sdk_runs_a_tool(model, loop, get_weather, asked, streamed):
    from agents import Agent, Runner, function_tool

    agent = Agent("Forecaster", instructions="Be brief.", model=model)
    agent.tools = [function_tool(get_weather)]

    async def run():
        if not streamed:
            return await Runner.run(agent, QUESTION)
        result = Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result

    assert (loop.run(run()).final_output, asked) == (ANSWER, ["Paris"])


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", ["openai", "openai-chat"])
def test_pydantic_ai_runs_a_tool_and_gives_its_output_type(
    model, loop, get_weather, asked, api, streamed
):
    from pydantic_ai import Agent

    async def run():
        async with Agent(f"{api}:{model}", output_type=Place, tools=[get_weather]) as agent:
            if not streamed:
                return (await agent.run(QUESTION)).output
            async with agent.run_stream(QUESTION) as result:
                return await result.get_output()

    assert (loop.run(run()), asked) == (Place(city="Paris"), ["Paris"])


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
def test_langchain_binds_a_tool(model, get_weather, asked, streamed):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    weather = tool(get_weather)
    chat = ChatOpenAI(model=model).bind_tools([weather])

    def reply(*messages):
        first, *rest = chat.stream(messages) if streamed else [chat.invoke(messages)]
        return sum(rest, first)

    calling = reply(QUESTION)
    answer = reply(QUESTION, calling, *map(weather.invoke, calling.tool_calls))
    assert (answer.content, asked) == (ANSWER, ["Paris"])


def tool_named(name):
    return openai.pydantic_function_tool(Place, name=name)


def test_the_python_client_gets_a_named_call(shared, model):
    named = {"type": "function", "function": {"name": "final_result"}}
    tools = [json.loads(json.dumps(tool_named(name))) for name in ("get_weather", "final_result")]
    chat = {"messages": [{"role": "user", "content": QUESTION}], "tools": tools}
    output = shared.queue(model).submit(chat | {"tool_choice": named}).result(60)
    [call] = output["tool_calls"]
    assert call["function"] == {"name": "final_result", "arguments": '{"city":"Paris"}'}
    assert (output["text"], output["finish_reason"]) == ("", "tool_calls")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_openais_client_parses_a_call_from_a_stream(model, choice):
    chat = {"model": model, "messages": [{"role": "user", "content": QUESTION}]}
    offer = {"tools": [tool_named("get_weather")], "tool_choice": choice}
    with openai.OpenAI() as client, client.chat.completions.stream(**chat, **offer) as stream:
        [answer] = stream.get_final_completion().choices
    [call] = answer.message.tool_calls
    assert call.function.parsed_arguments == Place(city="Paris")
    assert answer.finish_reason == "tool_calls"


def test_a_batch_has_calls(model):
    messages = [{"role": "user", "content": QUESTION}]
    body = {"model": model, "messages": messages, "tools": [tool_named("get_weather")]}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    with openai.OpenAI() as client:
        file = client.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
        batch = client.batches.create(
            input_file_id=file.id, endpoint=line["url"], completion_window="24h"
        )
        output = until(lambda: client.batches.retrieve(batch.id).output_file_id)
        [answer] = client.files.content(output).json()["response"]["body"]["choices"]
    [call] = answer["message"]["tool_calls"]
    assert Place.model_validate_json(call["function"]["arguments"]) == Place(city="Paris")
    assert answer["finish_reason"] == "tool_calls"
