"""How `proxy` joins the events of a stream into one answer."""

import pytest

from jitney.models.proxy.answers import Choices, add_event, as_generated


def piece(arguments, name=None, **fields):
    return {"function": {"arguments": arguments} | ({"name": name} if name else {})} | fields


def calls_of(pieces):
    answer, choices = {}, Choices()
    for one in pieces:
        choices.follow(event := {"choices": [{"index": 0, "delta": {"tool_calls": [one]}}]})
        add_event(answer, event)
    calls = answer["choices"][0]["message"]["tool_calls"]
    return [(one["index"], one["function"]["name"], one["function"]["arguments"]) for one in calls]


@pytest.mark.parametrize(
    "pieces",
    [
        [piece('{"a":1}', "f", index=0, id="x"), piece('{"a":2}', "f", index=0, id="y")],
        [piece('{"a":1}', "f", index=0), piece('{"a":2}', "f", index=0)],
        [piece('{"a"', "f", id="x"), piece(":1}"), piece("", "f", id="y"), piece('{"a":2}')],
        [
            *(piece("", "f", index=0, id="x"), piece('{"a":2}', "f", index=1, id="y")),
            *(piece('{"a"', "f", index=0, id="x"), piece(":1}", "f", index=0)),
        ],
    ],
    ids=["all at 0", "all at 0 with no ids", "with no index", "interleaved and named again"],
)
def test_parallel_tool_calls_stay_apart(pieces):
    assert calls_of(pieces) == [(0, "f", '{"a":1}'), (1, "f", '{"a":2}')]


def test_a_stream_has_not_ended_while_one_of_its_choices_has_not():
    choices = Choices()
    choices.follow({"choices": [{"index": 0, "finish_reason": "stop"}, {"index": 1, "text": "a"}]})
    assert not choices.have_ended


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_is_returned_as_generate_returns_it(field):
    output = as_generated({"choices": [{"message": {"content": "4", field: "2 and 2"}}]})
    assert (output["text"], output["reasoning"]) == ("4", "2 and 2")
