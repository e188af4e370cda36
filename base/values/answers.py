"""Reads a language model's answer as JSON. Workers and commands judge an answer alike."""

import msgspec

from ..errors import JitneyError
from ..records import Failure


class BadAnswer(JitneyError):
    """A model's answer is not the value that was asked for."""

    def __init__(self, message: str, code: str = "bad_answer") -> None:
        super().__init__(message)
        self.code = code


def json_value(text: str, finish_reason: object) -> object:
    """The value that an answer spells, or a BadAnswer."""
    is_cut = finish_reason == "length"
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        if not is_cut:
            return BadAnswer(f"the answer is not JSON: {text!r:.200}")
    else:
        if not (is_cut and type(value) in (int, float)):  # More digits may have followed.
            return value
    return BadAnswer(
        f"the answer was cut off before its JSON ended, at {text[-60:]!r}; allow more tokens "
        "(max_tokens, or --max-tokens), or bound the schema with maxLength and maxItems",
        "cut_off",
    )


def json_failure(text: str, finish_reason: object) -> Failure | None:
    """How a task with `require_json` fails on this answer, if it does."""
    if finish_reason == "tool_calls":  # The answer comes once the calls have their results.
        return None
    value = json_value(text, finish_reason)
    return Failure("error", value.code, str(value)) if isinstance(value, BadAnswer) else None
