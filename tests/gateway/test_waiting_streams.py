"""A stream whose first piece is long in coming begins without it, so that it is not cut as idle."""

import json

import pytest

from support.waiting import until

SLOW = """
from support.handlers import wait_for_gate

def slow(requests):
    gate = requests[0]["messages"][0]["content"]
    wait_for_gate(gate)
    return [ValueError("no") if "bad" in gate else {"text": "ab", "finish_reason": "stop"}]
"""


@pytest.fixture(scope="module")
def web(shared, start_gateway):
    (shared.folder / "own.py").write_text(SLOW)
    shared.worker("q=own:slow", max_batch_size=1)
    return start_gateway(limits={"FIRST_BYTE_S": 0.05}).client()


def stream(web, gate, route="chat/completions"):
    field = "input" if route == "responses" else "messages"
    body = {"model": "q", field: [{"role": "user", "content": gate}], "stream": True}
    return web.stream("POST", f"/v1/{route}", json=body)


def last_data(shared, web, gate, route):
    with stream(web, gate, route) as answer:
        lines = answer.iter_lines()
        assert (answer.status_code, next(lines)) == (200, ":")
        shared.open(gate)
        return [line for line in lines if line][-1].removeprefix("data: ")


def test_a_chat_gets_a_comment_and_then_its_answer(shared, web):
    assert last_data(shared, web, "a", "chat/completions") == "[DONE]"


def test_a_response_gets_a_comment_and_then_its_answer(shared, web):
    assert json.loads(last_data(shared, web, "b", "responses"))["type"] == "response.completed"


@pytest.mark.parametrize("route", ["chat/completions", "responses"])
def test_a_later_failure_is_an_event(shared, web, route):
    assert "no" in json.loads(last_data(shared, web, f"bad-{route[0]}", route))["error"]["message"]


def test_a_caller_who_leaves_meanwhile_cancels_its_task(shared, web):
    with stream(web, "first"):
        shared.await_delivery()
        with stream(web, "never") as second:
            assert next(second.iter_lines()) == ":"
        shared.open("first")
        until(shared.is_idle)
