"""OpenAI's routes and the OpenAPI description, before scripted handlers."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from openai.types.audio import TranscriptionVerbose

from jitney.gateway.inference.openai.shapes import ChatRequest
from support.hand import Hand
from support.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai says so of completions.


@pytest.fixture(scope="module")
def stock(gateway):
    with openai.OpenAI(
        base_url=f"{gateway.url}/v1", api_key="key-of-acme", max_retries=0
    ) as client:
        yield client


@pytest.mark.parametrize(
    "extra",
    [{"best_of": 2}, {"reasoning_effort": "high"}, {"echo": True}, {"top_a": 0.1}],
    ids=lambda extra: next(iter(extra)),
)
def test_a_parameter_that_would_change_the_answer_is_refused(stock, extra):
    with pytest.raises(openai.BadRequestError) as refused:
        stock.completions.create(model="parrot", prompt="x", extra_body=extra)
    assert (refused.value.code, refused.value.param) == ("unsupported_parameter", *extra)


def test_a_users_own_handlers_serve_openais_routes(shared, stock):
    neutral = {"n": 1, "frequency_penalty": 0.0, "logit_bias": {}, "user": "u", "suffix": None}
    assert stock.completions.create(model="parrot", prompt="x", **neutral).choices[0].text == "ab"
    assert stock.embeddings.create(model="a/b", input="abcd").data[0].embedding == [4, 0.5]
    assert {"q", "a/b", "parrot"} <= {model.id for model in stock.models.list()}
    assert stock.models.retrieve("a/b").id == "a/b"
    until(lambda: not shared.inside("parrot").task_ids("@acme/"), what="freed results")


@pytest.mark.parametrize(
    ("limits", "sent"),
    [({}, 2**31), ({"max_tokens": 9}, 9), ({"max_tokens": 9, "max_completion_tokens": 5}, 5)],
)
def test_a_chat_without_a_limit_is_sent_with_the_number_that_means_none(limits, sent):
    messages = [{"role": "user", "content": "Hi"}]
    [value] = ChatRequest(model="generate", messages=messages, **limits).inputs()
    assert {key: item for key, item in value.items() if item} == {
        "messages": messages,
        "max_tokens": sent,
        "temperature": 1,
        "top_p": 1,
    }


USER = {"role": "user", "content": "Hi"}
TOOLS = [{"type": "function", "function": {"name": "look_up"}}]
NAMED = {"type": "function", "function": {"name": "other"}}


def test_what_frameworks_send_is_accepted_and_adds_no_key_to_the_task():
    silent = {"role": "assistant", "content": None, "tool_calls": [], "parsed": {"a": 1}}
    fields = {"model": "generate", "messages": [USER | {"name": "asker"}, silent]}
    idle = {"functions": [], "chat_template_kwargs": {}, "tools": TOOLS, "tool_choice": "none"}
    idle |= {"logprobs": False, "presence_penalty": 0, "response_format": {"type": "text"}}
    [value] = ChatRequest.read(fields | idle).inputs()
    assert value["messages"] == [USER | {"name": "asker"}, {"role": "assistant", "content": ""}]
    released = {"messages", "max_tokens", "temperature", "top_p", "seed", "stop", "cache_salt"}
    assert value.keys() == released


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools.0.type"),
        ({"tool_choice": "required"}, "has no tools"),
        ({"functions": [{"name": "look_up"}]}, "use tools"),
        ({"tools": TOOLS, "tool_choice": NAMED}, "'other', which is not among the tools"),
        ({"messages": [{"role": "function", "content": "4", "name": "f"}]}, "the role tool"),
        ({"messages": [{"role": "user", "content": None}]}, "messages.0.content"),
        ({"top_logprobs": 2}, "needs logprobs=true"),
        ({"response_format": {"type": "json_schema"}}, "goes with"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "json_schema.schema"),
        ({"extra_headers": {"X-Jitney-Priority": "urgent"}}, "high, normal or low"),
    ],
    ids=range(10),
)
def test_a_chat_that_cannot_be_served_names_its_cause(stock, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        stock.chat.completions.create(**{"model": "parrot", "messages": [USER]} | fields)


def test_the_header_and_the_service_tier_set_the_priority(shared, stock):
    def ask(name, tier=None, header=None):
        headers = {"Authorization": "Bearer key-of-operator"}  # A tenant's key is held to normal.
        headers |= {"X-Jitney-Priority": header} if header else {}
        extras = {"extra_body": {"service_tier": tier}, "extra_headers": headers}
        pool.submit(stock.embeddings.create, model="single", input=name, **extras)

    hand = Hand(shared.url, queue="single")
    hand.pull()
    with ThreadPoolExecutor(5) as pool:
        asked = [
            ("flex", "flex"),
            ("auto", "auto"),
            ("header over tier", "priority", "normal"),
            ("priority", "priority"),
            ("header", None, "High"),
        ]
        for count, arguments in enumerate(asked, 1):
            ask(*arguments)
            until(lambda count=count: shared.figures("single").waiting == count)
        order = hand.serve()
    assert order == ["priority", "header", "auto", "header over tier", "flex"]


def test_a_rerank_takes_its_priority_likewise(shared, web):
    name, path = "unserved", "/v2/rerank"
    shared.worker(f"{name}=support.handlers:echo").stop()
    body = {"model": name, "query": "q", "documents": ["a"], "service_tier": "flex"}
    with ThreadPoolExecutor(2) as pool:
        for count, headers in enumerate([{}, {"X-Jitney-Priority": "high"}], 1):
            pool.submit(web.post, path, json=body, headers=headers)
            until(lambda count=count: shared.figures(name).waiting == count)
        listed = shared.cli("task", "list", name).stdout
        shared.cli("queue", "purge", name, "--yes")
    assert [json.loads(line)["priority"] for line in listed.splitlines()] == ["low", "high"]


def test_openais_errors(stock):
    with pytest.raises(openai.NotFoundError, match="nowhere") as missing:
        stock.embeddings.create(model="nowhere", input="x")
    assert missing.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError, match="does not return vectors"):
        stock.embeddings.create(model="q", input="x")
    with pytest.raises(openai.BadRequestError, match="dimensions must be 2"):
        stock.embeddings.create(model="a/b", input="x", dimensions=1)
    with pytest.raises(openai.BadRequestError, match=r"token ids.*proxy"):
        stock.embeddings.create(model="a/b", input=[[1, 2]])
    with pytest.raises(openai.InternalServerError, match="broken") as failed:
        stock.completions.create(model="parrot", prompt="break")
    assert (failed.value.status_code, failed.value.code) == (502, "handler_error")
    stream = stock.completions.create(model="parrot", prompt="break", stream=True)
    assert next(stream).choices[0].text == "a"
    with pytest.raises(openai.APIError, match="broken"):
        next(stream)


def test_schemathesis_finds_no_server_error(gateway, web, tmp_path):
    # Left to chance, every name would be unknown. A wait would only make the run longer.
    web.post("/queues/parrot/tasks?wait=60", json={"input": "x", "id": "known", "stream": True})
    (tmp_path / "schemathesis.toml").write_text(
        '[parameters]\n"path.queue" = "parrot"\n"path.id" = "known"\n"query.wait" = 0\n'
    )
    description = web.get("/openapi.json").json()
    for request, queue in {
        "Embedding": "a/b",
        "Completion": "parrot",
        "Chat": "parrot",
        "Response": "parrot",
        "Rerank": "a/b",
    }.items():
        fields = description["components"]["schemas"][f"{request}Request"]["properties"]
        fields["model"]["enum"] = [queue]
    (tmp_path / "openapi.json").write_text(json.dumps(description))
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json"]
    command += ["--url", gateway.url]
    command += ["--checks", f"{checks},response_schema_conformance", "--phases", "examples,fuzzing"]
    command += ["--max-examples", "15", "--seed", "1", "--generation-database", "none"]
    command += ["--header", "Authorization: Bearer key-of-operator"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Tested: 26" in done.stdout


def test_a_users_own_handler_gets_only_plain_texts_to_embed(stock):
    assert (
        stock.embeddings.create(model="a/b", input="abcd", dimensions=2).data[0].embedding[0] == 4
    )
    with pytest.raises(openai.BadRequestError, match="prompt needs a queue that the built-in"):
        stock.embeddings.create(model="a/b", input="abcd", extra_body={"prompt": "query: "})


@pytest.mark.parametrize(
    ("kind", "answer"),
    [("text", "3 bytes\n"), ("vtt", "WEBVTT\n\n1\n00:00:00.000 --> 01:01:01.500\nin time\n\n")],
)
def test_a_users_own_handler_can_transcribe(stock, kind, answer):
    transcribe = stock.audio.transcriptions.create
    assert transcribe(model="ears", file=b"\0\r\n", response_format=kind) == answer


def test_a_bad_form_or_a_queue_of_another_kind_is_refused(web):
    def refusal(path="/v1/audio/transcriptions", **request):
        answer = web.post(path, **request)
        return answer.status_code, answer.json()["error"]["code"]

    form = {"Content-Type": "multipart/form-data; boundary=x"}
    assert refusal(json={"model": "ears"}) == (415, "not_a_form")
    assert refusal(content=b"--x\r\n\0", headers=form) == (400, "invalid_request")
    assert refusal(files={"model": (None, "ears"), "file": (None, "a.wav")})[1] == "invalid_request"
    assert refusal(data={"model": "ears"}, files={"file": bytes(100_001)})[0] == 413
    assert refusal(data={"model": "a/b"}, files={"file": b"x"}) == (400, "wrong_model")
    assert refusal(data={"model": "ears"}, files={"file": b"odd"}) == (400, "wrong_model")
    ranking = {"model": "a/b", "query": "x", "documents": ["y"]}
    assert refusal("/v2/rerank", json=ranking) == (400, "wrong_model")


def test_verbose_json_validates_as_the_stock_type(stock):
    request = {"model": "ears", "file": b"x", "response_format": "verbose_json", "temperature": 0.5}
    answer = stock.audio.transcriptions.create(**request).to_dict()
    [segment] = TranscriptionVerbose.model_validate(answer).segments
    assert (segment.temperature, segment.compression_ratio) == (0.5, 7 / 15)
