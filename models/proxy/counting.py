"""A stream's tokens. A server counts them only if it is asked, and tells only at the end."""

from typing import Any

_BYTES_PER_TOKEN = 4
_NO_TEXT = frozenset(("type", "role", "id", "model", "url", "image_url", "data", "file_data"))


def asking_for_counts(value: Any) -> Any:
    """A task's input with `include_usage` added to its body, or itself if that is not needed."""
    body = value.get("body") if isinstance(value, dict) else None
    if not isinstance(body, dict) or value.get("path") not in ("/chat/completions", "/completions"):
        return value
    # A server that is written in Go reads a name in any case.
    if not any(one for key, one in body.items() if str(key).casefold() == "stream"):
        return value
    given = body.get("stream_options")
    options = _with(given if isinstance(given, dict) else {}, "include_usage", True)
    asking = _with(body, "stream_options", options)
    return value if asking == body else value | {"body": asking}


def has_only_counts(chunk: object) -> bool:
    return isinstance(chunk, dict) and bool(chunk.get("usage")) and not chunk.get("choices")


class Estimate:
    """The tokens of a stream that has not ended, by the length of its texts."""

    def __init__(self, value: Any) -> None:
        self._asked = value.get("body", value) if isinstance(value, dict) else value
        self._output_tokens = 0

    def add(self, chunk: Any) -> None:
        """A chunk is a text, or an event as the server has sent it."""
        if isinstance(chunk, dict):
            choices = chunk.get("choices")
            parts = (
                [one for one in choices if isinstance(one, dict)] if type(choices) is list else []
            )
            chunk = [[one.get("delta"), one.get("text")] for one in (chunk, *parts)]
        self._output_tokens += _tokens_in(chunk)

    def usage(self) -> dict[str, int]:
        """Nothing, until the server has shown that it has read the prompt."""
        if not self._output_tokens:
            return {}
        return {"prompt_tokens": _tokens_in(self._asked), "output_tokens": self._output_tokens}


def _with(fields: dict[Any, Any], name: str, value: object) -> dict[Any, Any]:
    return {key: one for key, one in fields.items() if str(key).casefold() != name} | {name: value}


def _tokens_in(value: object) -> int:
    size, left = 0, [value]
    while left:
        one = left.pop()
        if isinstance(one, str):
            size += len(one.encode(errors="replace"))
        elif isinstance(one, dict):
            left += (part for key, part in one.items() if key not in _NO_TEXT)
        elif isinstance(one, list):  # A prompt may be given as the ids of its tokens.
            size += _BYTES_PER_TOKEN * sum(type(part) is int for part in one)
            left += one
    return size and max(1, round(size / _BYTES_PER_TOKEN))
