"""From a chat's answer, whole or in pieces, to that of OpenAI's Responses API."""

import secrets
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

import msgspec

from ....base.errors import TaskRejected
from ....base.values import codec
from ... import limits
from .answers import Json
from .responses_request import ResponseRequest

_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
_EVENTS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
}
"""How the events that bring each kind of item's text are named."""
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}

_Event = tuple[str, Json]


@dataclass
class _Item:
    """An item of the output, as far as it has been written."""

    kind: str
    id: str
    call: Json
    """A function call's `call_id` and `name`."""
    texts: list[str] = field(default_factory=list)
    logprobs: list[object] = field(default_factory=list)

    def part(self) -> Json:
        part = {"type": _EVENTS[self.kind], "text": "".join(self.texts)}
        extra = {"annotations": [], "logprobs": [*self.logprobs]}
        return part | extra if self.kind == "message" else part

    def shaped(self, status: str) -> Json:
        head = {"id": self.id, "type": self.kind, "status": status}
        if self.call:
            return head | self.call | {"arguments": "".join(self.texts)}
        own: Json = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return head | own | {"content": [self.part()] if self.texts else []}


class ResponseAnswer:
    """The answer to one request. A whole one is put together as a streamed one is."""

    def __init__(self, request: ResponseRequest, name: str = "", created: int = 0) -> None:
        """A batch gives `name` and `created`, since its lines must be the same for each reader."""
        self._name = name or secrets.token_hex(12)
        self._response: Json = {
            "id": f"resp_{self._name}",
            "object": "response",
            "created_at": created or int(time.time()),
            "model": request.model,
            "status": "in_progress",
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            **_settings(request),
        }
        self._output: list[Json] = []
        self._item: _Item | None = None
        self._finish_reason = ""

    def whole(self, chat: Json) -> Json:
        (choice,) = chat["choices"]
        *_, (_, last) = *self._follow(choice, choice["message"]), *self._end(chat["usage"])
        response: Json = last["response"]
        return response

    async def events(self, pieces: AsyncGenerator[Json, None]) -> AsyncGenerator[Json, None]:
        """None comes before the chat's first piece, so that a bad prompt is still a 400."""
        count = 0
        async with aclosing(pieces):
            async for piece in pieces:
                for name, fields in self._events_of(piece, is_first=not count):
                    yield {"type": f"response.{name}", "sequence_number": count, **fields}
                    count += 1

    def _events_of(self, piece: Json, is_first: bool) -> Iterator[_Event]:
        for name in ("created", "in_progress") if is_first else ():
            yield name, {"response": self._response | {"output": []}}
        for choice in piece["choices"]:
            yield from self._follow(choice, choice["delta"])
        if piece["usage"]:
            yield from self._end(piece["usage"])

    def _follow(self, choice: Json, delta: Json) -> Iterator[_Event]:
        self._finish_reason = choice["finish_reason"] or self._finish_reason
        if reasoning := delta.get("reasoning"):
            yield from self._write("reasoning", reasoning)
        logprobs = choice["logprobs"]["content"] if choice["logprobs"] else []
        is_in_call = delta.get("tool_calls") or (self._item and self._item.call)
        if delta.get("content") or (logprobs and not is_in_call):
            yield from self._write("message", delta.get("content") or "", logprobs)
        for call in delta.get("tool_calls") or ():
            if call.get("id"):  # Only the first piece of a call has one.
                named = {"call_id": call["id"], "name": call["function"]["name"]}
                yield from self._begin("function_call", named)
            yield from self._write("function_call", call["function"].get("arguments") or "")

    def _write(self, kind: str, text: str, logprobs: Sequence[object] = ()) -> Iterator[_Event]:
        if not (self._item and self._item.kind == kind):
            yield from self._begin(kind, {})
        assert self._item
        self._item.texts.append(text)
        self._item.logprobs += logprobs
        if text or logprobs:
            scores = {"logprobs": logprobs} if kind == "message" else {}
            yield f"{_EVENTS[kind]}.delta", self._place(self._item) | {"delta": text} | scores

    def _begin(self, kind: str, call: Json) -> Iterator[_Event]:
        yield from self._close("completed")
        index = len(self._output)
        self._item = item = _Item(kind, f"{_ID_PREFIXES[kind]}_{self._name}_{index}", call)
        yield "output_item.added", {"output_index": index, "item": item.shaped("in_progress")}
        if not call:
            yield "content_part.added", self._place(item) | {"part": item.part()}

    def _close(self, status: str) -> Iterator[_Event]:
        if not (item := self._item):
            return
        place, shaped, done = self._place(item), item.shaped(status), f"{_EVENTS[item.kind]}.done"
        if item.call:
            yield done, place | {"name": shaped["name"], "arguments": shaped["arguments"]}
        else:
            (part,) = shaped["content"]
            yield done, place | {name: part[name] for name in ("text", "logprobs") if name in part}
            yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"output_index": len(self._output), "item": shaped}
        self._output.append(shaped)
        self._item = None

    def _end(self, usage: Json) -> Iterator[_Event]:
        reason = _INCOMPLETE.get(self._finish_reason)
        status = "incomplete" if reason else "completed"
        if not reason and (not self._item or self._item.kind == "reasoning"):
            yield from self._write("message", "")
        yield from self._close(status)
        ending = {
            "status": status,
            "incomplete_details": reason and {"reason": reason},
            "output": self._output,
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": usage["completion_tokens_details"],
                "total_tokens": usage["total_tokens"],
            },
        }
        yield status, {"response": self._response | ending}

    def _place(self, item: _Item) -> Json:
        place = {"item_id": item.id, "output_index": len(self._output)}
        return place if item.call else place | {"content_index": 0}


def _settings(request: ResponseRequest) -> Json:
    """What an answer repeats of its request. A long value is not held while the request waits."""
    small = ("max_output_tokens", "parallel_tool_calls", "temperature", "top_p", "top_logprobs")
    settings: Json = {name: getattr(request, name) for name in small}
    settings |= {"store": False, "background": False, "truncation": "disabled"}
    settings["reasoning"] = {"effort": request.reasoning.effort, "summary": None}
    empty: Json = {"instructions": None, "metadata": {}, "text": None}
    empty |= {"tools": [], "tool_choice": "auto"}
    given = request.model_dump(include=set(empty), by_alias=True, exclude_none=True)
    for name, value in (empty | given).items():
        try:
            encoded = codec.encode(value, "json")
        except codec.CodecError as error:
            raise TaskRejected(f"{name} cannot be sent: {error}") from None
        is_short = len(encoded) <= limits.MAX_ECHOED_BYTES
        settings[name] = msgspec.Raw(encoded) if is_short else empty[name]
    return settings
