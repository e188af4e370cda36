"""The Responses API and Anthropic's through `proxy`, before a server that answers as it is told."""

import json
from contextlib import closing

import anthropic
import openai
import pytest

from jitney import TaskFailed
from jitney.models.proxy.requests import RequestReader
from support.openai_server import OpenAIServer

KEY = "sk-0123456789-secret-of-the-server"
HI = {"model": "q", "messages": [{"role": "user", "content": "Hi"}]}
CALL = {"type": "tool_use", "id": "t1", "name": "open", "input": {"url": "http://a.test"}}
USAGE = {"input_tokens": 3, "cache_read_input_tokens": 4, "cache_creation_input_tokens": 1}
MESSAGE = {
    "id": "m",
    "type": "message",
    "role": "assistant",
    "model": "q",
    "content": [{"type": "text", "text": "ab"}, CALL],
    "stop_reason": "tool_use",
    "usage": USAGE | {"output_tokens": 2},
}


def block(index, start, kind, name, *pieces):
    deltas = [{"delta": {"type": kind, name: piece}} for piece in pieces]
    return [
        {"type": "content_block_start", "index": index, "content_block": start},
        *({"type": "content_block_delta", "index": index} | delta for delta in deltas),
        {"type": "content_block_stop", "index": index},
    ]


BEGUN = MESSAGE | {"content": [], "stop_reason": None, "usage": USAGE | {"output_tokens": 0}}
MESSAGE_EVENTS = [
    {"type": "message_start", "message": BEGUN},
    {"type": "ping"},
    *block(0, {"type": "text", "text": ""}, "text_delta", "text", "a", "b"),
    *block(
        1, CALL | {"input": {}}, "input_json_delta", "partial_json", '{"url":', '"http://a.test"}'
    ),
    {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 2}},
    {"type": "message_stop"},
]
RESPONSE = {
    "id": "resp_1",
    "output": [],
    "error": None,
    "usage": {"input_tokens": 8, "input_tokens_details": {"cached_tokens": 4}, "output_tokens": 2},
}
RESPONSE_EVENTS = [
    {"type": "response.created", "response": RESPONSE | {"usage": None}},
    {"type": "response.completed", "response": RESPONSE},
]


@pytest.fixture(scope="module")
def server(shared):
    with closing(OpenAIServer(shared, "requests")) as server:
        server.start()
        yield server


@pytest.fixture(scope="module")
def gateway(shared, server, start_gateway):
    options = f'{{ url = "{server.url}", api_key_env = "SERVER_KEY" }}'
    config = f'[queues.q]\nhandler = "proxy"\nmax_attempts = 1\noptions = {options}\n'
    (shared.folder / "jitney.toml").write_text(config)
    shared.worker("q", environment=shared.environment | {"SERVER_KEY": KEY})
    shared.worker("spell=support.handlers:spell")
    return start_gateway(api_key="key-of-operator", tenant_keys="acme=key-of-acme")


@pytest.fixture(scope="module")
def queue(shared, gateway):
    return shared.queue()


@pytest.fixture(autouse=True)
def _after_a_success(queue):
    """Different inputs that fail with no success between would hold the queue."""
    queue.submit("fine").result(timeout=60)


@pytest.fixture(scope="module")
def claude(gateway):
    with anthropic.Anthropic(base_url=gateway.url, api_key="key-of-acme", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def stock(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="key-of-acme", max_retries=0) as ai:
        yield ai


def test_a_message_passes_with_anthropics_headers_and_the_servers_own_key(claude, server):
    headers = {"anthropic-beta": "a,b", "anthropic-version": "2030-01-01"}
    answer = claude.messages.create(
        **HI, max_tokens=9, extra_body={"answer": MESSAGE}, extra_headers=headers
    )
    got = server.requests()[-1]
    assert (answer.to_dict(), got["path"], got["x-api-key"]) == (MESSAGE, "/v1/messages", KEY)
    assert headers.items() <= got.items()
    assert answer._request_id


def test_a_message_streams_under_anthropics_event_names(claude):
    with claude.messages.stream(
        **HI, max_tokens=9, extra_body={"events": MESSAGE_EVENTS}
    ) as stream:
        text, call = stream.get_final_message().content
    assert (text.text, call.input) == ("ab", CALL["input"])


def test_tokens_are_counted_by_the_server(claude, server):
    answer = claude.messages.count_tokens(**HI, extra_body={"answer": {"input_tokens": 5}})
    assert (answer.input_tokens, server.requests()[-1]["path"]) == (5, "/v1/messages/count_tokens")


def test_a_response_streams_under_its_event_names(gateway):
    body = {"model": "q", "stream": True, "events": RESPONSE_EVENTS}
    lines = gateway.client("key-of-acme").post("/v1/responses", json=body).text.split("\n\n")
    names = ["event: response.created", "event: response.completed", ""]
    assert [line.partition("\n")[0] for line in lines] == names


@pytest.mark.parametrize(
    ("path", "body", "whole"),
    [
        ("/messages", {"answer": MESSAGE}, MESSAGE),
        ("/messages", {"events": MESSAGE_EVENTS}, MESSAGE),
        ("/responses", {"answer": RESPONSE}, RESPONSE),
        ("/responses", {"events": RESPONSE_EVENTS}, RESPONSE),
    ],
)
def test_a_task_gets_the_whole_answer_and_its_usage(queue, path, body, whole):
    task = queue.submit({"path": path, "body": body | {"stream": "events" in body}})
    assert task.result(60) == whole
    assert task.details["usage"] == {"prompt_tokens": 8, "cached_tokens": 4, "output_tokens": 2}


FAILED = {"type": "response.failed", "response": {"error": {"code": "invalid_prompt"}}}


@pytest.mark.parametrize(
    ("path", "events", "code"),
    [
        ("/messages", MESSAGE_EVENTS[:-1], "retries_exhausted"),
        ("/messages", [{"type": "error", "error": {"type": "invalid_request_error"}}], "http_400"),
        ("/responses", RESPONSE_EVENTS[:-1], "retries_exhausted"),
        ("/responses", [RESPONSE_EVENTS[0], FAILED], "http_400"),
    ],
)
def test_a_stream_that_is_cut_off_or_fails_is_no_success(queue, path, events, code):
    with pytest.raises(TaskFailed) as failed:
        queue.submit({"path": path, "body": {"stream": True, "events": events}}).result(60)
    assert failed.value.code == code


def test_an_error_in_a_stream_is_raised_by_anthropics_client(claude):
    error = {"type": "error", "error": {"type": "invalid_request_error", "message": "late"}}
    events = {"events": [MESSAGE_EVENTS[0], error]}
    with pytest.raises(anthropic.APIStatusError, match="late"):
        list(claude.messages.create(**HI, max_tokens=9, stream=True, extra_body=events))


@pytest.mark.parametrize(
    ("fields", "status", "kind", "cause"),
    [
        ({"key": "wrong"}, 401, "authentication_error", "key"),
        ({"model": "nobody"}, 404, "not_found_error", "nobody"),
        ({"model": "spell"}, 400, "invalid_request_error", "the proxy handler"),
        ({"model": 1}, 400, "invalid_request_error", "model"),
        ({"extra_body": {"container": "c"}}, 400, "invalid_request_error", "container"),
        (
            {"extra_body": {"answer": {"error": {"message": "theirs"}}, "status": 413}},
            *(413, "request_too_large", "theirs"),
        ),
    ],
)
def test_errors_have_anthropics_shape(claude, fields, status, kind, cause):
    request = HI | fields
    client = claude.with_options(api_key=request.pop("key", "key-of-acme"))
    with pytest.raises(anthropic.APIStatusError) as refused:
        client.messages.create(**request, max_tokens=9)
    error, body = refused.value, refused.value.body
    assert (error.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert cause in body["error"]["message"]
    assert body["request_id"] == error.request_id


def test_stored_state_is_refused_on_every_way_in_before_the_server_sees_it(stock, queue, server):
    body, before = {"model": "q", "previous_response_id": "resp_1"}, len(server.requests())
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        stock.responses.create(**body)
    with pytest.raises(TaskFailed, match="previous_response_id"):
        queue.submit({"path": "/responses", "body": body}).result(60)
    assert len(server.requests()) == before


def read(path, body, **others):
    return RequestReader("q", None, False).read({"path": path, "body": body, **others}, b"", False)


def said(*parts, field="messages"):
    return {field: [{"role": "user", "content": list(parts)}]}


SEARCH = {"type": "web_search_20250305", "name": "web_search"}
ADDED = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": SEARCH}}


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        ("/responses", {"Previous_Response_ID": "r"}, "previous_response_id"),
        ("/responses", {"conversation": {"id": "c"}}, "conversation"),
        ("/responses", {"prompt": {"id": "p"}}, "prompt"),
        ("/responses", {"background": True}, "background"),
        ("/responses", {"input": [{"id": "m"}]}, "item_reference"),
        ("/responses", {"input": [{"type": "item_reference", "id": "m"}]}, "item_reference"),
        ("/responses", {"input": [{"type": "reasoning", "id": "r"}]}, "reasoning item"),
        ("/responses", {"input": [{"type": "mcp_approval_response"}]}, "mcp_approval_response"),
        ("/chat/completions", {"web_search_options": {}}, "web_search_options"),
        ("/chat/completions", {"tools": [{"type": "mcp"}]}, "mcp"),
        ("/responses", {"type": "tool_use", "input": [{"role": "u", "file_id": "f"}]}, "file_id"),
        ("/responses", {"tools": [{"type": "file_search"}]}, "file_search"),
        ("/responses", {"tools": [{"type": "shell"}]}, "shell"),
        ("/responses", {"tools": [{"type": "namespace", "tools": [{"type": "mcp"}]}]}, "mcp"),
        ("/responses", {"input": [{"type": "additional_tools", "tools": [SEARCH]}]}, "web_search"),
        ("/responses", said({"file_url": "http://a.test"}, field="input"), "file_url"),
        ("/responses", said({"file_id": "f"}, field="input"), "file_id"),
        ("/messages", {"thread": {"type": "create"}}, "thread"),
        ("/messages", {"diagnostics": {"previous_message_id": "m"}}, "previous_message_id"),
        ("/messages", {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ("/messages", said(ADDED), "web_search"),
        ("/messages", said({"source": {"type": "url", "url": "http://a.test"}}), "url"),
        ("/messages", said({"source": {"type": "file", "file_id": "f"}}), "file_id"),
        ("/messages/count_tokens", {"tools": [SEARCH]}, "web_search"),
    ],
)
def test_what_reaches_past_the_request_is_refused_by_name(path, body, name):
    with pytest.raises(ValueError, match=name):
        read(path, body)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/responses", {"background": False, "previous_response_id": None, "input": "Hi"}),
        ("/responses", {"tools": [{"type": "function", "parameters": {"type": "object"}}]}),
        ("/responses", {"tools": [{"type": "shell", "environment": {"type": "local"}}]}),
        ("/responses", {"input": [{"type": "reasoning", "id": "r", "encrypted_content": "x"}]}),
        ("/responses", {"text": {"format": {"schema": {"default": {"url": "http://a.test"}}}}}),
        ("/messages", {"tools": [{"name": "f"}, {"type": "bash_20250124"}], "mcp_servers": []}),
        ("/messages", said(CALL)),
    ],
)
def test_what_the_caller_runs_or_sends_itself_passes(path, body):
    assert json.loads(read(path, body).body) == body


@pytest.mark.parametrize("headers", [{"Host": "a"}, {"anthropic-beta": "a\r\nb: c"}, ["a"]])
def test_a_task_has_no_other_headers(headers):
    with pytest.raises(ValueError, match="header"):
        read("/messages", {}, headers=headers)
