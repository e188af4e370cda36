"""A tenant that has used up a budget gets 429 on every route, and is told until when."""

import json
import time
from contextlib import closing
from datetime import datetime

import openai
import pytest

from support.openai_server import USAGE, OpenAIServer
from support.usage import usage_of
from support.waiting import until

pytestmark = pytest.mark.usefixtures("within_one_day")

CHAT = {"messages": [{"role": "user", "content": "hello"}]}


@pytest.fixture(scope="module")
def server(shared):
    """It does the work of the queue far, where each tenant has a budget of one token."""
    with closing(OpenAIServer(shared, "requests")) as server:
        server.start()
        options = "--option", f"url={server.url}"
        settings = {"model": "theirs", "tenant_token_budgets": "*=1", "wait": False}
        shared.worker("far=proxy", *options, **settings).await_serving()
        shared.await_heartbeat("far")
        yield server


@pytest.fixture(scope="module")
def spent(server, gateway):
    """The tenant acme, once its one answer has taken all of its tokens."""
    acme = gateway.client("key-of-acme")
    assert acme.post("/v1/chat/completions", json={"model": "far", **CHAT}).status_code == 200
    return acme


def client_of(shared, gateway, tenant):
    return gateway.client(json.loads(shared.cli("key", "create", tenant).stdout)["key"])


def test_a_stream_that_its_caller_leaves_uses_up_the_budget(shared, gateway, server):
    web = client_of(shared, gateway, "leaver")
    body = {"model": "far", "prompt": "gate never-opened", "stream": True}
    with web.stream("POST", "/v1/completions", json=body) as response:
        assert next(response.iter_lines()).startswith("data: ")
    used = until(lambda: usage_of(shared.url, "far").get("leaver"))
    assert (used.tasks, used.prompt_tokens, used.output_tokens) == (0, 4, 1)
    assert web.post("/v1/completions", json=body).status_code == 429


@pytest.mark.parametrize("asks", [None, False, True])
def test_a_stream_is_counted_whether_or_not_its_caller_asks(shared, gateway, server, asks):
    body = {"model": "far", "stream": True, **CHAT}
    body |= {} if asks is None else {"stream_options": {"include_usage": asks}}
    answer = client_of(shared, gateway, f"asks-{asks}").post("/v1/chat/completions", json=body)
    assert server.requests()[-1]["body"]["stream_options"] == {"include_usage": True}
    assert ('"usage"' in answer.text) == bool(asks)
    assert usage_of(shared.url, "far")[f"asks-{asks}"].output_tokens == USAGE["completion_tokens"]


def test_the_tokens_that_a_server_states_are_counted(shared, spent):
    used = usage_of(shared.url, "far")["acme"]
    counts = USAGE["prompt_tokens"], USAGE["completion_tokens"]
    assert (used.prompt_tokens, used.output_tokens) == counts


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/queues/far/tasks", {"input": "a"}),
        ("/queues/far/tasks", {"input": "a", "id": "chosen"}),
        ("/queues/far/batches", {"inputs": ["a", "b"]}),
        ("/v1/chat/completions", {"model": "far", "stream": True, **CHAT}),
        ("/v1/embeddings", {"model": "far", "input": ["a", "b"]}),
    ],
)
def test_the_answer_is_429_with_the_periods_end(spent, path, body):
    answer = spent.post(path, json=body)
    error = answer.json()["error"]
    assert (answer.status_code, error["code"]) == (429, "over_budget")
    left_s = datetime.fromisoformat(error["message"].split()[-1]).timestamp() - time.time()
    assert int(answer.headers["Retry-After"]) == pytest.approx(left_s, abs=60)


def test_the_stock_client_is_refused_a_batch_and_does_not_try_again(gateway, spent):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions"}
    file = json.dumps(line | {"body": {"model": "far", **CHAT}}).encode()
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="key-of-acme") as stock:
        file_id = stock.files.create(file=file, purpose="batch").id
        with pytest.raises(openai.RateLimitError, match="has used its budget") as raised:
            stock.batches.create(
                input_file_id=file_id, endpoint=line["url"], completion_window="1h"
            )
    assert raised.value.request.headers["x-stainless-retry-count"] == "0"


def test_another_tenant_is_still_served(gateway, spent):
    globex = gateway.client("key-of-globex")
    assert globex.post("/v1/chat/completions", json={"model": "far", **CHAT}).status_code == 200
