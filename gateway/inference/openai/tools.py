"""Tools in OpenAI's chats: those that a request offers, and the calls of them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field

from ...errors import ApiError, shorten
from ...http.shapes import Shape

_ECHOED = ("index", "parsed_arguments")
"""What clients add to a call that they have read, and then send back with it."""


class _Typed(Shape):
    @classmethod
    def _is_ignored(cls, name: str, value: object) -> bool:
        return value is None or name in _ECHOED


class Named(_Typed):
    """A function, by its name."""

    name: str


class Function(Named):
    """A function that the model may call."""

    description: str | None = None
    parameters: dict[str, Any] | None = None
    """A JSON schema of the arguments. Without one, the function takes none."""
    strict: bool | None = None


class Tool(_Typed):
    """Only functions can be tools, since the caller runs them."""

    type: Literal["function"]
    function: Function


class NamedTool(_Typed):
    """One of the request's tools."""

    type: Literal["function"]
    function: Named


class Allowed(_Typed):
    """Some of the request's tools."""

    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(min_length=1, fail_fast=True)


class AllowedTools(_Typed):
    """Only these tools are offered to the model."""

    type: Literal["allowed_tools"]
    allowed_tools: Allowed


ToolChoice = (
    Literal["none", "auto", "required"]
    | Annotated[NamedTool | AllowedTools, Field(discriminator="type")]
)


class Called(Named):
    """A function, and what it was called with."""

    arguments: str
    """A JSON object, as text."""


class ToolCall(_Typed):
    """A call that the model made in an earlier turn."""

    id: str
    type: Literal["function"] = "function"
    function: Called


def offer(tools: Sequence[Tool], choice: ToolChoice, parallel: bool) -> dict[str, object]:
    """The keys of a task's input that offer the tools. There are none if no tool can be called."""
    names = {tool.function.name for tool in tools}
    chosen = [choice] if isinstance(choice, NamedTool) else []
    if isinstance(choice, AllowedTools):
        chosen, choice = choice.allowed_tools.tools, choice.allowed_tools.mode
        allowed = {tool.function.name for tool in chosen}
        tools = [tool for tool in tools if tool.function.name in allowed]
    for name in (tool.function.name for tool in chosen if tool.function.name not in names):
        message = f"tool_choice names {shorten(name)!r}, which is not among the tools"
        raise ApiError(400, "invalid_request", message, "tool_choice")
    if choice == "required" and not tools:
        message = "tool_choice requires a call, but the request has no tools"
        raise ApiError(400, "invalid_request", message, "tool_choice")
    if not tools:
        return {}
    return {
        "tools": [tool.model_dump(exclude_none=True) for tool in tools],
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
    } | ({} if parallel else {"parallel_tool_calls": False})


class _Function(msgspec.Struct):
    name: str = ""
    arguments: str = ""


class Call(msgspec.Struct):
    """A call in a handler's output, or a piece of one in a chunk.

    The first piece of a call has its `id` and its name. Later ones only add to its arguments.
    """

    function: _Function
    id: str = ""
    index: int = 0
    """Its place among the answer's calls."""

    def whole(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": msgspec.to_builtins(self.function)}

    def delta(self) -> dict[str, Any]:
        rest = self.whole() if self.id else {"function": {"arguments": self.function.arguments}}
        return {"index": self.index, **rest}

    def after(self, told: int) -> "Call":
        """The piece that is left once so many characters of the arguments have been sent."""
        return Call(_Function(arguments=self.function.arguments[told:]), index=self.index)


def read_calls(calls: object) -> list[Call]:
    """Raises msgspec's ValidationError. A call that has no index is numbered by its place."""
    listed = msgspec.convert(calls, list[dict[str, Any]])
    return [msgspec.convert({"index": place} | one, Call) for place, one in enumerate(listed)]
