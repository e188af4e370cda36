"""How models write their calls."""

import json
from typing import Any, NamedTuple

from .offer import NAME

Fields = dict[str, dict[str, Any]]
"""The fields of a response template, from which transformers' parser learns a syntax."""


class Frame(NamedTuple):
    """The text around the name and the JSON arguments of a call. A grammar can enforce it."""

    before: str = '{"name": "'
    between: str = '", "arguments": '
    after: str = "}"

    def around(self, name: str, arguments: object) -> str:
        text = arguments if isinstance(arguments, str) else as_json(arguments)
        return f"{self.before}{name}{self.between}{text}{self.after}"


class Syntax(NamedTuple):
    """What is known of the way that one model writes calls."""

    fields: Fields | None = None
    """How to read the calls that it writes freely. None if that is unknown."""
    frame: Frame = Frame()
    """What a call is held to, when one is enforced."""
    is_native: bool = False
    """Whether `frame` is just what the model writes when it is free."""


def as_json(value: object) -> str:
    """Half a surrogate pair is refused too, since it could be neither tokenised nor stored."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"a tool or the arguments of a call are not JSON: {error}") from None


def _calls(function: object, **field: object) -> Fields:
    transform = {"type": "function", "function": function}
    return {"tool_calls": {"content": "json", "repeats": True, "transform": transform, **field}}


TAGGED = Frame('<tool_call>\n{"name": "', after="}\n</tool_call>")
_NAMED = {"name": "{name}", "arguments": "{content}"}
_LISTED = {"name": "{name}", "arguments": "{arguments}"}
KNOWN_FIELDS = (
    # Hermes, Qwen2.5, Qwen3, SmolLM3, Granite 4 and many others.
    _calls("{content}", open="<tool_call>", close="</tool_call>"),
    # Qwen3-Coder and Qwen3.5. A value keeps its own indentation and line breaks.
    _calls(
        _NAMED,
        open_pattern=rf"<tool_call>\s*<function=(?P<name>{NAME})>",
        close="</tool_call>",
        content="xml-inline",
        content_args={"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
    ),
    # GLM.
    _calls(
        _NAMED,
        open_pattern=rf"<tool_call>(?P<name>{NAME})",
        close="</tool_call>",
        content="xml-inline",
        content_args={
            "tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*"
            r"<arg_value>(?P<value>.*?)</arg_value>"
        },
    ),
    # Mistral's later models, and then its earlier ones.
    _calls(
        _NAMED,
        open_pattern=rf"\[TOOL_CALLS\](?P<name>{NAME})(?:\[CALL_ID\]\w*)?\[ARGS\]",
        close_pattern=r"(?=\[TOOL_CALLS\])",
    ),
    _calls(_LISTED, open="[TOOL_CALLS]", transform_each=True),
    # Llama 3, whose whole reply is the call.
    _calls(
        {"name": "{content.name}", "arguments": "{content.parameters}"},
        open_pattern=r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"(?:name|type)")',
    ),
    # Gemma 4.
    _calls(
        _NAMED,
        open_pattern=rf"<\|tool_call>call:(?P<name>{NAME})",
        close="<tool_call|>",
        content_args={"string_delims": [['<|"|>'] * 2], "unquoted_keys": True},
    ),
    # LFM2.
    _calls(
        _LISTED,
        open="<|tool_call_start|>",
        close="<|tool_call_end|>",
        content="python-call-list",
        transform_each=True,
    ),
)


def declared_fields(tokenizer: Any) -> Fields | None:
    """What the checkpoint's own response template says of calls, and of the tags around them."""
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    if "tool_calls" not in fields:
        return None
    content = fields.get("content", {})
    closing = {key: content[key] for key in ("close", "close_pattern") if key in content}
    return {"tool_calls": fields["tool_calls"] | {"optional": True}, "content": closing}
