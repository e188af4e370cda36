"""What is read from a server's answers. Any field may be missing, or of another type."""

from typing import Any

from ...base.engine import Failing
from ...base.records import Failure
from .tool_calls import ToolCallNumbers

_REPEATED = ("id", "type", "role", "name", "finish_reason", "stop_reason")
"""Texts in a choice that an event gives whole. All others come piece by piece."""
_BROKEN_OFF = ("error", "abort")
"""The finish reasons with which a server ends an answer that it could not complete."""
_COUNTS = {
    "prompt_tokens": ("prompt_tokens", "input_tokens"),
    "cached_tokens": (
        "prompt_tokens_details.cached_tokens",
        "input_tokens_details.cached_tokens",
        "cache_read_input_tokens",
    ),
    "output_tokens": ("completion_tokens", "output_tokens"),
}
"""Where a chat, the Responses API and Anthropic's have each count."""
_APART = ("cache_read_input_tokens", "cache_creation_input_tokens")
"""The tokens of a prompt that Anthropic leaves out of its `input_tokens`."""
_STATUSES = {
    **dict.fromkeys(("invalid_request_error", "invalid_prompt", "context_length_exceeded"), 400),
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded"), 429),
    "overloaded_error": 529,
}
"""What the Responses API and Anthropic's mean by the type or the code of an error in a stream."""


class Choices:
    """Follows the choices of one streamed answer."""

    def __init__(self) -> None:
        self._has_ended: dict[str, bool] = {}
        self._tool_calls = ToolCallNumbers()

    @property
    def have_ended(self) -> bool:
        return bool(self._has_ended) and all(self._has_ended.values())

    def follow(self, event: dict[str, Any]) -> None:
        """Take note of an event, and correct the indexes of its tool calls."""
        for choice in _choices(event):
            index = str(choice.get("index"))
            self._has_ended[index] = self._has_ended.get(index) or bool(choice.get("finish_reason"))
            self._tool_calls.correct(index, _at(choice, "delta", "tool_calls"))


def bad_answer(message: str) -> Failing:
    return Failing(Failure("error", "bad_answer", message))


def add_event(answer: dict[str, Any], event: dict[str, Any]) -> None:
    """Build up, from a stream's events, the answer that the server would have given whole."""
    for name, value in event.items():
        if name == "choices":
            answer[name] = _joined(answer.get(name), value, name)
        elif value is not None:
            answer[name] = value
    if answer.get("object") == "chat.completion.chunk":
        answer["object"] = "chat.completion"


def _joined(old: Any, new: Any, name: str) -> Any:
    """`old` is changed, and `new` is not."""
    if isinstance(new, dict):
        old = old if isinstance(old, dict) else {}
        for key, value in new.items():
            key = "message" if (name, key) == ("choices", "delta") else key
            old[key] = _joined(old.get(key), value, key)
        return old
    if isinstance(new, list):
        old = old if isinstance(old, list) else []
        for item in new:
            index = _at(item, "index")
            same = index is not None and next((o for o in old if _at(o, "index") == index), None)
            joined = _joined(same or None, item, name)
            old += [] if same else [joined]
        return old
    if isinstance(old, str) and isinstance(new, str):
        return (new or old) if name in _REPEATED else old + new
    return old if new is None else new


def text_of(part: object) -> str:
    """The text in an answer or an event."""
    choice = _at(part, "choices", 0)
    texts = _at(choice, "text"), _at(choice, "delta", "content"), _at(choice, "message", "content")
    return next((text for text in texts if isinstance(text, str)), "")


def usage_of(answer: object) -> dict[str, int]:
    """The counts that the server has given, under the names that `generate` has for them."""
    usage, counts = _at(answer, "usage"), dict[str, int]()
    for name, places in _COUNTS.items():
        given = [_at(usage, *place.split(".")) for place in places]
        if found := [n for n in given if type(n) is int and 0 <= n < 2**51]:
            counts[name] = found[0]
    for name in _APART if "prompt_tokens" in counts and _at(usage, "prompt_tokens") is None else ():
        if type(n := _at(usage, name)) is int and 0 <= n < 2**51:
            counts["prompt_tokens"] += n
    return counts


def as_generated(answer: object) -> dict[str, object]:
    if not isinstance(choice := _at(answer, "choices", 0), dict):
        raise bad_answer("the server's answer has no choices")
    ending = {"text": text_of(answer), "finish_reason": choice.get("finish_reason") or "stop"}
    message = choice.get("message")
    if reasoning := _at(message, "reasoning") or _at(message, "reasoning_content"):
        ending["reasoning"] = reasoning
    if isinstance(calls := _at(message, "tool_calls"), list) and calls:
        keys = "id", "type", "function"
        ending["tool_calls"] = [{key: _at(call, key) for key in keys} for call in calls]
    return ending | {"prompt_tokens": 0, "cached_tokens": 0, "output_tokens": 0} | usage_of(answer)


def error_status(part: object, is_error: bool) -> int:
    """The status of the error that an answer or an event reports, or 0 if it reports none."""
    error = _at(part, "error") or _at(part, "response", "error")
    is_error = is_error or _at(part, "type") in ("error", "response.failed")
    is_broken_off = any(choice.get("finish_reason") in _BROKEN_OFF for choice in _choices(part))
    if not (is_error or error or is_broken_off or _at(part, "object") == "error"):
        return 0
    code = _at(error or part, "code")
    if _at(part, "type"):
        names = (name for name in (code, _at(error, "type")) if isinstance(name, str))
        code = next((_STATUSES[name] for name in names if name in _STATUSES), code)
    return code if type(code) is int and 400 <= code < 600 else 500


def _choices(part: object) -> list[dict[str, Any]]:
    choices = _at(part, "choices")
    return [one for one in choices if isinstance(one, dict)] if isinstance(choices, list) else []


def _at(value: Any, *path: str | int) -> Any:
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value
