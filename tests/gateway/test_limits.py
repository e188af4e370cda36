"""What is past a limit is refused briefly, and what users really send gets through."""

import json
import socket
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import quote, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.waiting import until

AS_JSON = {"Content-Type": "application/json"}
KEY = "key-of-acme"
TASKS, BATCHES = "/queues/echo/tasks", "/queues/echo/batches"
CHAT, PROMPTS, TEXTS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
HELLO = {"role": "user", "content": "Hi"}
GOOD = {
    TASKS: {"input": 1, "ttl": 60},
    BATCHES: {"inputs": [1], "size": 1},
    CHAT: {"model": "quote", "messages": [HELLO]},
    PROMPTS: {"model": "quote", "prompt": ["a", "b"]},
    TEXTS: {"model": "vectors", "input": "a"},
}
HANDLERS = """
import json

def quote(requests):
    return [{"text": json.dumps(request), "finish_reason": "stop"} for request in requests]

def vectors(texts):
    return [[0.5] * min(len(text), 1000) for text in texts]
"""


@pytest.fixture(scope="module")
def web(shared, start_gateway):
    (shared.folder / "own.py").write_text(HANDLERS)
    shared.worker("echo=support.handlers:echo", "quote=own:quote", "vectors=own:vectors")
    return start_gateway(api_key="key-of-operator", tenant_keys=f"acme={KEY}").client(KEY)


@pytest.fixture(scope="module")
def tight(web, start_gateway):
    """A gateway with limits that a test can reach."""
    limits = {"HELD_BYTES": 0, "HELD_BODIES": 1, "MAX_ANSWER_BYTES": 10_000, "UPLOAD_PAUSE_S": 2}
    return start_gateway(limits=limits, max_body_bytes=200_000)


def refusal(response):
    assert len(response.content) < 1000
    error = response.json()["error"]
    return response.status_code, error["code"], error["message"]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"messages": [{}] * 70_000}, "the limit is 65536"),
        (CHAT, {"messages": [[]] * 70_000}, "the limit is 65536"),
        (CHAT, {"messages": [HELLO] * 10_001}, "at most 10000"),
        (CHAT, {"metadata": [0] * 70_000}, "the limit is 65536"),
        (TEXTS, {"input": ["a"] * 70_000}, "the limit is 65536"),
        (PROMPTS, {"prompt": ["a"] * 2048, "stop": "a" * 3000}, "the limit is 4194304"),
        (TASKS, dict.fromkeys(map(str, range(70_000))), "outside input; the limit is 65536"),
        (TASKS, {"k" * 100_000: 1}, "kkk is not supported"),
        (BATCHES, {"inputs": [0] * 70_000}, "send several batches"),
        (BATCHES, {"batch_key": "k" * 100_000}, "100000 bytes long; the limit is 1024"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_past_a_limit_gets_a_short_refusal(web, path, fields, named):
    status, _, message = refusal(web.post(path, json=GOOD[path] | fields))
    assert status == 400
    assert named in message


def test_large_inputs_reach_the_handler_as_they_were_sent(web):
    image = [[[x, y, 0.5] for x in range(224)] for y in range(224)]
    value = {"image": image, "caption": '😀 "\\\n' * 20_000, "none": None}
    assert web.post(f"{TASKS}?wait=60", json={"input": value}).json()["output"] == value
    batch = web.post(f"{BATCHES}?wait=60", json={"inputs": [image, 2**70, "a"]}).json()["tasks"]
    assert [task.get("output", task["status"]) for task in batch] == [image, "rejected", "a"]

    texts = web.post(TEXTS, json={"model": "vectors", "input": ["a" * 40] * 2048}).json()["data"]
    assert [text["embedding"] for text in texts] == [[0.5] * 40] * 2048

    parts = {"role": "user", "content": [{"type": "text", "text": text} for text in "a😀"]}
    chat = web.post(CHAT, json={"model": "quote", "messages": [HELLO] * 9999 + [parts]}).json()
    messages = json.loads(chat["choices"][0]["message"]["content"])["messages"]
    assert messages == [HELLO] * 9999 + [{"role": "user", "content": "a\n😀"}]


def test_stalled_uploads_keep_out_only_large_bodies_and_only_for_a_while(tight):
    web, large = tight.client(), {"input": "a" * 100_000}
    with closing(HTTPConnection(urlsplit(tight.url).netloc, timeout=60)) as slow:
        slow.request("POST", TASKS, b" " * 150_000, AS_JSON | {"Content-Length": "200000"})
        for _ in range(3):  # The gateway reads that body meanwhile.
            web.get("/healthz")

        def is_busy():
            slow.send(b" ")
            return web.post(TASKS, json=large).headers.get("retry-after")

        until(is_busy)
        assert web.post(TASKS, json={"input": "a" * 60_000}).is_success
        answer = slow.getresponse()
        assert (answer.status, json.load(answer)["error"]["code"]) == (408, "slow_upload")
    assert web.post(TASKS, json=large).is_success


def test_a_request_that_waits_for_its_result_holds_no_body(shared, tight):
    data = json.dumps({"input": "a" * 150_000, "delay": 600}).encode()
    head = f"POST {TASKS}?wait=600 HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
    with ExitStack() as callers:
        for count in range(1, 5):
            caller = socket.create_connection(("127.0.0.1", urlsplit(tight.url).port))
            callers.enter_context(caller).sendall(head.encode())
            caller.sendall(b"Content-Type: application/json\r\n\r\n" + data)
            until(lambda count=count: shared.figures("echo").delayed == count)
            until(lambda: tight.client().post(TASKS, json={"input": "a" * 150_000}).is_success)


def test_an_answer_gathers_only_so_much(tight):
    web, inputs = tight.client(), ["a" * 6000] * 4
    batch = web.post(f"{BATCHES}?wait=60", json={"inputs": inputs})
    last = batch.json()["tasks"][-1]
    assert (batch.status_code, last["status"]) == (202, "unknown")
    assert web.get(f"{TASKS}/{last['id']}?wait=60").json()["output"] == inputs[-1]
    vectors = web.post(TEXTS, json={"model": "vectors", "input": inputs})
    assert refusal(vectors)[:2] == (400, "answer_too_large")


FIELDS = "input inputs id tenant reply_to size ttl delay stream priority instance model messages "
FIELDS += "prompt stop seed max_tokens temperature stream_options dimensions role content type text"
SHORT = st.text(st.characters() | st.sampled_from('\ud800\x00"\\😀'), max_size=6)
LONG = st.builds(lambda text, times: text * times, SHORT, st.sampled_from([1, 200, 30_000]))
NAMES = st.sampled_from(FIELDS.split()) | LONG
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.just(10**400) | LONG,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=4,
)


def check(status, content):
    assert status < 500, content
    if status >= 400:
        assert len(json.loads(content)["error"]["message"]) <= 600
        assert len(json.loads(content)["error"]["param"] or "") <= 200
        assert b"key-of" not in content
        assert b"redis://" not in content


@pytest.mark.parametrize("path", GOOD)
@settings(max_examples=50)
@given(
    fields=st.dictionaries(NAMES, VALUES, max_size=2),
    padding=st.sampled_from([0, 70_000]),
    damage=st.none() | st.tuples(st.integers(0, 60), st.binary(max_size=2) | st.just(b"[" * 2000)),
)
def test_no_body_crashes_a_route_or_makes_a_long_error(web, path, fields, padding, damage):
    body = json.dumps(GOOD[path] | fields).encode()
    if damage:
        body = body[: damage[0]] + damage[1] + body[damage[0] + 1 :]
    response = web.post(path, content=body + b" " * padding, headers=AS_JSON)
    check(response.status_code, response.content)


@settings(max_examples=15)
@given(st.binary(min_size=1, max_size=4), st.sampled_from([1, 250, 4000]))
def test_no_path_query_or_header_does_either(web, part, times):
    text = quote(part * times, safe="")
    paths = [f"/{text}", f"/v1/models/{text}", f"/queues/{text}/tasks/a", f"{TASKS}/{text}"]
    requests = [(path, {}) for path in (*paths, f"{TASKS}/a?wait={text}")]
    for name in ("Last-Event-ID", "Authorization", "Host"):
        requests.append((f"{TASKS}/a/events", {name: KEY + text}))
    for path, headers in requests:
        response = web.get(path, headers=headers)
        check(response.status_code, response.content)
