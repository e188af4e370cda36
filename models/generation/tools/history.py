"""Earlier calls and their results in a chat. Anything wrong with them is a ValueError."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any

from .offer import Offer
from .syntax import Frame, as_json

Message = dict[str, Any]


def checked_history(messages: list[Message]) -> list[Message]:
    """The messages with their calls in transformers' shape, and results in the order of the calls.

    Most templates show no ids, so the order is all that tells the model which result is whose.
    """
    checked: list[tuple[int, Message]] = []
    """Each message, behind the place of the call that it answers, or else 0."""
    called: dict[str | None, tuple[int, str]] = {}
    """The place and the function's name of each call so far, by its id."""
    count = 0
    for index, given in enumerate(messages):
        message = {key: value for key, value in given.items() if key != "tool_calls"}
        if calls := given.get("tool_calls"):
            if message["role"] != "assistant" or not isinstance(calls, list):
                raise ValueError(f"message {index} has tool_calls, so it must be an assistant's")
            message["tool_calls"] = [_call(call, index) for call in calls]
            for call in message["tool_calls"]:
                called[call.get("id")] = (count := count + 1), call["function"]["name"]
        if (call_id := message.get("tool_call_id")) is not None:
            if message["role"] != "tool" or call_id not in called:
                raise ValueError(
                    f"message {index} has a tool_call_id, so it must have the role tool, "
                    "and follow an assistant's call with that id"
                )
            message["name"] = message.get("name") or called[call_id][1]
        checked.append((0 if call_id is None else called[call_id][0], message))
    runs = groupby(checked, lambda placed: placed[0] > 0)
    return [message for _, run in runs for _, message in sorted(run, key=itemgetter(0))]


def _call(call: object, index: int) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    match call, function:
        case dict(), {"name": str(name), **rest} if isinstance(call.get("id", ""), str):
            arguments = rest.get("arguments") or {}
            if isinstance(arguments, str):
                arguments = _object_in(arguments)
            if isinstance(arguments, dict | str):
                known = {"id": call["id"]} if "id" in call else {}
                function = {"name": name, "arguments": arguments}
                return known | {"type": "function", "function": function}
    raise ValueError(
        f"each of the tool_calls of message {index} must be "
        '{"id", "type": "function", "function": {"name", "arguments"}}'
    )


def _object_in(text: str) -> Message | str:
    """Arguments that are no JSON object, as those of a call that was cut short, stay as text."""
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(text), dict) and as_json(arguments):
            return arguments
    return text


def with_json_arguments(message: Message) -> Message:
    """For a template that takes a call's arguments only as text."""

    def as_text(function: Message) -> Message:
        arguments = function["arguments"]
        return (
            function if isinstance(arguments, str) else function | {"arguments": as_json(arguments)}
        )

    calls = [
        call | {"function": as_text(call["function"])} for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def with_calls_as_text(message: Message, frame: Frame) -> Message:
    """For a template that has no place for calls."""
    rest = dict(message)
    calls = [frame.around(**call["function"]) for call in rest.pop("tool_calls", ())]
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def with_exchanges_as_text(messages: list[Message]) -> list[Message]:
    """For a template that has no place for results. Calls and results join the user's turn.

    Its model knows no tools, and would repeat a call that stood in a turn of its own.
    """
    turns = []
    for _, group in groupby(_told(messages), lambda message: message["role"] in ("tool", "user")):
        run = list(group)
        if any(message["role"] == "tool" for message in run):
            texts = (": ".join(filter(None, [one.get("name"), one["content"]])) for one in run)
            run = [{"role": "user", "content": "\n\n".join(texts)}]
        turns += run
    return turns


def _told(messages: list[Message]) -> Iterator[Message]:
    """The messages, with each call and its result in one sentence that has the role tool."""
    answered = {message.get("tool_call_id") for message in messages} - {None}
    written: dict[str | None, str] = {}
    for message in messages:
        rest = dict(message)
        calls = rest.pop("tool_calls", ())
        if message["role"] == "tool":
            call = written.get(message.get("tool_call_id")) or message.get("name") or "The function"
            yield {"role": "tool", "content": f"{call} returned: {message['content']}"}
        elif message["content"] or not calls:
            yield rest
        for call in calls:
            text = Frame("", "(", ")").around(**call["function"])
            if call.get("id") in answered:
                written[call["id"]] = text
            else:
                yield {"role": "tool", "content": f"{text} was called."}


def with_tools_as_text(messages: list[Message], offer: Offer, frame: Frame) -> list[Message]:
    """For a template that has no place for tools. The first message describes them."""
    functions = "\n".join(as_json(function.described()) for function in offer.required)
    told = (
        f"You can call these functions:\n{functions}\n"
        f"To call one, reply with {frame.around('NAME', '{...}')}"
    )
    first, *rest = messages
    return [first | {"content": f"{told}\n\n{first['content']}"}, *rest]
