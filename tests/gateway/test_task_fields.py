"""The task routes act on each field that they accept, and change no output."""

import json

import pytest

TASKS = "/queues/q/tasks"


@pytest.fixture(scope="module")
def web(shared, start_gateway):
    shared.worker("q=support.handlers:echo")
    return start_gateway().client()


@pytest.mark.parametrize(
    ("method", "path", "name"),
    [
        ("POST", TASKS, "priority"),
        ("POST", TASKS, "timeout"),
        ("POST", "/queues/q/batches", "tenant"),
        ("GET", f"{TASKS}/a", "result_ttl"),
        ("DELETE", f"{TASKS}/a", "wait"),
        ("GET", f"{TASKS}/a/events", "wait"),
    ],
)
def test_a_parameter_in_the_query_that_would_have_no_effect_is_refused(web, method, path, name):
    body = {"inputs": [1]} if "batches" in path else {"input": 1} if method == "POST" else None
    answer = web.request(method, path, params={name: 1}, json=body)
    error = answer.json()["error"]
    assert (answer.status_code, error["code"], error["param"]) == (
        400,
        "unsupported_parameter",
        name,
    )


def test_a_browser_may_add_a_parameter_to_get_past_its_cache(web):
    path = web.post(f"{TASKS}?wait=60", json={"input": 1}).headers["location"]
    assert web.get(path, params={"_": 7}).json()["output"] == 1


def test_two_spellings_of_a_field_must_agree(web):
    answer = web.post(TASKS, json={"input": 1, "stream": False, "streaming": True})
    assert (answer.status_code, "stream and streaming" in answer.text) == (400, True)


def test_an_infinity_in_an_output_keeps_its_sign(web):
    sent = {
        "content": '{"input": [-Infinity, NaN]}',
        "headers": {"Content-Type": "application/json"},
    }
    assert web.post(f"{TASKS}?wait=60", **sent).json()["output"] == ["-Infinity", None]


def test_any_reader_of_lines_gets_whole_events(web):
    text = "a\u2028b\u2029c\x85d"
    path = web.post(TASKS, json={"input": text}).headers["location"]
    lines = web.get(f"{path}/events").text.splitlines()
    (data,) = (line.removeprefix("data: ") for line in lines if line.startswith("data: "))
    assert json.loads(data)["output"] == text
