"""The tools that a request offers. Anything wrong with them is a ValueError."""

import re
from typing import Any, Literal, NamedTuple

import msgspec

NAME = r"[A-Za-z0-9_.:/-]{1,128}"
"""No call syntax has to escape these characters."""
_MAX_TOOLS = 512


class Function(msgspec.Struct, forbid_unknown_fields=True):
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def described(self) -> dict[str, Any]:
        """As chat templates take it. Many fail on a tool that lacks one of these keys."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        return {"name": self.name, "description": self.description or "", "parameters": parameters}


class _Tool(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["function"]
    function: Function


class Offer(NamedTuple):
    """The functions that the model is shown, and what it has to do about them."""

    functions: list[Function]
    required: list[Function]
    """The reply must call one of these. If there are none, the model chooses whether to call."""
    parallel: bool

    def tools(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": one.described()} for one in self.functions]


def read_offer(fields: dict[str, Any]) -> Offer | None:
    """Takes a task's input. None if no tool may be called."""
    functions = _functions(fields.get("tools", []))
    parallel = fields.get("parallel_tool_calls", True)
    if not isinstance(parallel, bool):
        raise ValueError("parallel_tool_calls must be true or false")
    match fields.get("tool_choice", "auto"):
        case "none":
            return None
        case "auto":
            return Offer(functions, [], parallel) if functions else None
        case "required":
            if not functions:
                raise ValueError("tool_choice requires a call, but the input has no tools")
            return Offer(functions, functions, parallel)
        case {"type": "function", "function": {"name": str(name)}}:
            if named := [one for one in functions if one.name == name]:
                return Offer(functions, named, parallel)
            raise ValueError(f"tool_choice names {name!r:.50}, which is not among the tools")
    raise ValueError(
        'tool_choice must be "auto", "none", "required" or '
        '{"type": "function", "function": {"name": ...}}'
    )


def _functions(tools: object) -> list[Function]:
    try:
        functions = [tool.function for tool in msgspec.convert(tools, list[_Tool])]
    except msgspec.ValidationError as error:
        raise ValueError(
            'tools must be a list of {"type": "function", "function": {"name", "description", '
            f'"parameters"}}}}: {error!s:.200}'
        ) from None
    if len(functions) > _MAX_TOOLS:
        raise ValueError(f"tools has {len(functions)} functions; the limit is {_MAX_TOOLS}")
    names = set()
    for function in functions:
        if not re.fullmatch(NAME, function.name):
            raise ValueError(
                f"the tool name {function.name!r:.50} must be 1 to 128 ASCII letters, digits "
                "and any of _ . : / -"
            )
        if function.name in names:
            raise ValueError(f"tools has two functions named {function.name!r}")
        if (function.parameters or {}).get("type", "object") != "object":
            raise ValueError(f"the parameters of the tool {function.name!r} must have type object")
        names.add(function.name)
    return functions
