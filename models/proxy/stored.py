"""Keeps a request from what the server has stored, and from the tools that the server runs.

All tenants are one account to the server, so whatever it stores for one is open to the others. A
hosted tool fetches, runs code or searches stored files, at the operator's cost.
"""

import re
from collections.abc import Iterator
from typing import Any

_STORED_FIELDS: dict[str, tuple[str, ...]] = {
    "/chat/completions": (),
    "/responses": (
        *("previous_response_id", "conversation", "prompt", "background", "background_options"),
        *("prompt_cache_options.comparison_response_id", "request_id"),
    ),
    "/messages": (
        *("container", "thread", "resumption", "fallback_credit_token"),
        "diagnostics.previous_message_id",
    ),
}
"""With `request_id`, vLLM lets a request choose the id under which its answer is stored."""
_CALLERS_TOOL = re.compile(
    r"function|custom|namespace|local_shell|apply_patch|computer(_use_preview)?"
    r"|(bash|text_editor|memory|computer(_toolset)?)_\d{8}"
)
"""The tools that the model only asks the caller to run. Any other counts as hosted."""
_HOSTED_ITEM = re.compile(
    r"(file_search|web_search|code_interpreter|image_generation)_call|mcp_.*", re.DOTALL
)
_NO_STATE = "which may not be the caller's; send the whole conversation in the request"


def refuse_stored_state(path: str, body: dict[Any, Any]) -> None:
    """Raises ValueError. A chat has hosted tools, but no such state."""
    if (fields := _STORED_FIELDS.get(path.removesuffix("/count_tokens"))) is None:
        return
    if any(True for _ in _at(body, "web_search_options")):
        raise ValueError("web_search_options asks for a hosted tool; offer a function of your own")
    for name in fields:
        if any(value not in (False, {"type": "disabled"}) for value in _at(body, name)):
            raise ValueError(f"{name} uses state that the server stores, {_NO_STATE}")
    if any(_at(body, "mcp_servers")):
        raise ValueError("mcp_servers would make the server call other hosts; call them yourself")
    for place in ("tools", "input.tools", "messages.content.tool.definition"):
        for tool in _at(body, place):
            _refuse_hosted(tool)
    for item in _at(body, "input"):
        if isinstance(item, dict):
            _refuse_reference(item)


def _refuse_hosted(tool: object) -> None:
    for kind in _at(tool, "type"):
        is_local = (kind == "shell" and [*_at(tool, "environment.type")] == ["local"]) or (
            kind == "tool_search" and [*_at(tool, "execution")] == ["client"]
        )
        if not (is_local or (isinstance(kind, str) and _CALLERS_TOOL.fullmatch(kind))):
            raise ValueError(
                f"the tool {kind!r:.50} is hosted, which means that the server would run it; "
                "offer a function that you run yourself"
            )
    for inner in _at(tool, "tools"):
        _refuse_hosted(inner)


def _refuse_reference(item: dict[Any, Any]) -> None:
    kinds = [*_at(item, "type")]
    if "item_reference" in kinds or not (kinds or any(_at(item, "role"))):
        raise ValueError(f"an item_reference names an item that the server stores, {_NO_STATE}")
    has_text = any(_at(item, "content")) or any(_at(item, "encrypted_content"))
    if "reasoning" in kinds and any(_at(item, "id")) and not has_text:
        raise ValueError(
            "a reasoning item with an id and no content names one that the server stores; "
            "leave it out, or ask with include for reasoning.encrypted_content and send that"
        )
    for kind in kinds:
        if isinstance(kind, str) and _HOSTED_ITEM.fullmatch(kind):
            raise ValueError(f"the item {kind!r:.50} belongs to a hosted tool; leave it out")


def _at(value: object, path: str) -> Iterator[Any]:
    """Each value under these dotted names, through lists, and other than null.

    A server that is written in Go reads a name in any case, so all its spellings count.
    """
    if isinstance(value, list):
        for item in value:
            yield from _at(item, path)
    elif not path:
        yield from () if value is None else (value,)
    elif isinstance(value, dict):
        name, _, rest = path.partition(".")
        for key, inner in value.items():
            if str(key).casefold() == name:
                yield from _at(inner, rest)
