"""The streams of the Responses API and of Anthropic's, in which each event has a type.

The `add_` functions build up the answer that the server would have given whole.
"""

from contextlib import suppress
from typing import Any

import msgspec

LAST_TYPES = ("response.completed", "response.incomplete", "message_stop")
_IN_CONTENT = ("response.content_part.", "response.output_text.", "response.reasoning_text.")
_UNPARSED = "partial_json"


def add_response_event(answer: dict[str, Any], event: dict[str, Any]) -> None:
    if event.get("type") in LAST_TYPES and isinstance(event.get("response"), dict):
        answer.update(event["response"])


def add_message_event(answer: dict[str, Any], event: dict[str, Any]) -> None:
    blocks = answer.setdefault("content", [])
    match event:
        case {"type": "message_start", "message": dict(message)}:
            answer.update(message, content=blocks)
        case {"type": "content_block_start", "content_block": dict(block)}:
            blocks.append(dict(block))
        case {"type": "content_block_delta", "index": int(at), "delta": dict(delta)}:
            if 0 <= at < len(blocks):
                _add_delta(blocks[at], delta)
        case {"type": "message_delta", "delta": dict(delta)}:
            usages = (one for one in (answer.get("usage"), event.get("usage")) if type(one) is dict)
            usage = {name: n for one in usages for name, n in one.items() if n is not None}
            answer.update(delta, content=blocks, usage=usage)
        case {"type": "message_stop"}:
            for block in (block for block in blocks if _UNPARSED in block):
                with suppress(ValueError, TypeError, RecursionError):  # A call may be cut off.
                    block["input"] = msgspec.json.decode(block.pop(_UNPARSED))


def _add_delta(block: dict[str, Any], delta: dict[str, Any]) -> None:
    for name, value in delta.items():
        if name == "citation":
            old = block.get("citations")
            block["citations"] = [*old, value] if isinstance(old, list) else [value]
        elif name != "type" and isinstance(value, str):
            old = block.get(name)
            block[name] = old + value if isinstance(old, str) else value


class ResponsePlaces:
    """Fills in the indexes and ids that a server leaves out of its events, as llama.cpp does.

    Without them, OpenAI's client cannot follow a stream, and pydantic-ai loses a call's arguments.
    """

    def __init__(self) -> None:
        self._events = self._items = 0
        self._places: dict[str, int] = {}

    def complete(self, event: dict[str, Any]) -> None:
        kind, item = str(event.get("type")), event.get("item")
        if not kind.startswith("response."):
            return
        event.setdefault("sequence_number", self._events)
        self._events += 1
        if isinstance(response := event.get("response"), dict):
            output = response.setdefault("output", [])
            for one in output if isinstance(output, list) else ():
                _give_id(one)
            return
        _give_id(item)
        given = [item.get("id"), item.get("call_id")] if isinstance(item, dict) else []
        names = [name for name in (*given, event.get("item_id")) if isinstance(name, str)]
        if kind == "response.output_item.added":
            self._places |= dict.fromkeys(names, self._items)
            self._items += 1
        if places := [self._places[name] for name in names if name in self._places]:
            event.setdefault("output_index", places[0])
        if kind.startswith(_IN_CONTENT):
            event.setdefault("content_index", 0)


def _give_id(item: object) -> None:
    """The events with a call's arguments name it by its `call_id`, if it has no `id`."""
    if isinstance(item, dict) and "call_id" in item:
        item.setdefault("id", item["call_id"])
