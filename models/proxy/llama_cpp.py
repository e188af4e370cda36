"""What llama.cpp's server needs in a request, where it ignores a field without saying so."""

from typing import Any

from ...base.values import codec
from .requests import Request

_SALT_DIGITS = 16


def for_llama_cpp(request: Request) -> Request:
    if request.path == "/responses":
        change = _with_chats_format
    elif request.is_anthropics and request.salt:
        change = _with_salted_prompt
    else:
        return request
    body = codec.decode(request.body, "json")
    return request._replace(body=codec.encode(body | change(body, request.salt), "json"))


def _with_chats_format(body: dict[str, Any], salt: str) -> dict[str, Any]:
    """It takes no notice of `text.format`, but enforces a chat's `response_format`."""
    match body.get("text"):
        case {"format": {"type": "json_schema", **described}}:
            return {"response_format": {"type": "json_schema", "json_schema": described}}
        case {"format": {"type": "json_object"} as plain}:
            return {"response_format": plain}
    return {}


def _with_salted_prompt(body: dict[str, Any], salt: str) -> dict[str, Any]:
    """On Anthropic's routes nothing turns its cache off, so tenants' prompts must begin apart.

    A chat template begins with either the system prompt or the tools, so both get the salt. The
    first tool's name stays as it is, since the model's calls must use it.
    """
    line, system = f"[{salt[:_SALT_DIGITS]}]\n", body.get("system")

    def salted(text: object) -> str:
        return line + (text if isinstance(text, str) else "")

    blocks = isinstance(system, list) and [{"type": "text", "text": line}, *system]
    changes: dict[str, Any] = {"system": blocks or salted(system)}
    match body.get("tools"):
        case [dict() as first, *others]:
            changes["tools"] = [first | {"description": salted(first.get("description"))}, *others]
    return changes
