"""A request of OpenAI's Responses API, and the chat that it stands for."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Discriminator, FailFast, Field, Tag, model_validator

from ...errors import ApiError, shorten
from ...http.shapes import Shape
from ...limits import MAX_MESSAGES
from .answers import Json
from .shapes import ChatRequest, TokenCount, TopCount

_STORED = ("previous_response_id", "conversation", "prompt", "background", "background_options")
_LOGPROBS = "message.output_text.logprobs"
_AS_IN_A_CHAT = {
    *("model", "stream", "temperature", "top_p", "top_k", "min_p", "seed", "cache_salt"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "chat_template_kwargs"),
}


def _unsupported(param: str, reason: str) -> ApiError:
    return ApiError(400, "unsupported_parameter", reason, param)


def _needs_state(name: str, param: str) -> ApiError:
    reason = f"{name} needs stored state, and nothing is stored; send the whole history in input"
    return _unsupported(param, reason)


class _Object(Shape):
    """An object in the request, without the fields that ask for nothing."""

    _IGNORED: ClassVar[tuple[str, ...]] = ()
    """The fields that cannot change an answer."""
    _NEUTRAL: ClassVar[dict[str, object]] = {}

    @classmethod
    def _is_ignored(cls, name: str, value: object) -> bool:
        return value is None or name in cls._IGNORED or value == cls._NEUTRAL.get(name)


class ResponseText(_Object):
    """One part of an item's content."""

    _IGNORED = ("annotations", "logprobs", "parsed")

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


def _parts(value: object) -> object:
    return [{"type": "input_text", "text": value}] if isinstance(value, str) else value


_Content = Annotated[
    list[ResponseText],
    FailFast(),
    BeforeValidator(_parts, json_schema_input_type=str | list[ResponseText]),
]


def _chat_parts(parts: list[ResponseText]) -> list[Json]:
    return [{"type": "text", "text": part.text} for part in parts]


class _Item(_Object):
    """An item of the history. Those of an answer can be sent back as they came."""

    _IGNORED = ("id", "status", "phase", "parsed_arguments")


class MessageItem(_Item):
    """What someone has said."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class ReasoningItem(_Item):
    """The model's reasoning before the item that follows."""

    _NEUTRAL: ClassVar = {"encrypted_content": ""}

    type: Literal["reasoning"]
    content: _Content = Field(default=[])
    summary: _Content = Field(default=[])


class CallItem(_Item):
    """The model's call of a function."""

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(_Item):
    """What a function has returned."""

    type: Literal["function_call_output"]
    call_id: str
    output: _Content
    name: str | None = None


def _kind(item: object) -> str | None:
    if not isinstance(item, dict):
        return getattr(item, "type", None)
    kind = item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")
    if kind == "item_reference":
        raise _needs_state("an item_reference", "input")
    return shorten(kind) if isinstance(kind, str) else None


_Items = Annotated[
    list[
        Annotated[
            Annotated[MessageItem, Tag("message")]
            | Annotated[ReasoningItem, Tag("reasoning")]
            | Annotated[CallItem, Tag("function_call")]
            | Annotated[CallOutputItem, Tag("function_call_output")],
            Discriminator(_kind),
        ]
    ],
    Field(max_length=MAX_MESSAGES, fail_fast=True),
]


def _items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class NamedFunction(_Object):
    """A function, by its name."""

    type: Literal["function"]
    name: str

    def for_chat(self) -> Json:
        return {"type": self.type, "function": {k: v for k, v in self if k != "type"}}


class FunctionTool(NamedFunction):
    """A function of the caller's that the model may call."""

    _NEUTRAL: ClassVar = {"defer_loading": False}

    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_a_function(cls, fields: Any) -> Any:
        match fields:
            case {"type": str(kind)} if kind != "function":
                reason = f"the tool {shorten(kind)!r} is not supported; only function tools are"
                raise _unsupported("tools", reason)
        return fields


class AllowedFunctions(_Object):
    """Only these functions are offered to the model."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedFunction] = Field(min_length=1, fail_fast=True)

    def for_chat(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.for_chat() for tool in self.tools]}
        return {"type": self.type, "allowed_tools": allowed}


class TextFormat(_Object):
    """What the text of the answer must be. A schema is always enforced."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _keep_what_counts(cls, fields: Any) -> Any:
        """Shape's would take `schema` for an unknown field, since it is an alias."""
        known = "type", "name", "description", "strict", "schema"
        for name, value in fields.items() if isinstance(fields, dict) else ():
            if name not in known and value is not None:
                param = f"text.format.{shorten(name)}"
                raise _unsupported(param, f"{param} is not supported")
        return fields

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError("the type json_schema goes with a schema, and no other type does")
        return self

    def for_chat(self) -> Json:
        named = None if self.definition is None else {"schema": self.definition}
        return {"type": self.type, "json_schema": named}


class TextOptions(_Object):
    """The form of the answer's text."""

    _NEUTRAL: ClassVar = {"verbosity": "medium"}

    format: TextFormat = TextFormat(type="text")


class ReasoningOptions(_Object):
    """How the model is to reason. The answer has the reasoning itself, and no summary of it."""

    _IGNORED = ("summary", "generate_summary")

    effort: str | None = Field(default=None, max_length=16)


class ResponseRequest(_Object):
    """A request for the next items of a conversation, all of which it holds."""

    _IGNORED = (
        *("store", "user", "safety_identifier", "service_tier", "stream_options"),
        *("prompt_cache_key", "prompt_cache_retention", "max_tool_calls"),
    )
    _NEUTRAL: ClassVar = {"truncation": "disabled", "background": False}

    model: str
    """A queue."""
    input: Annotated[_Items, BeforeValidator(_items, json_schema_input_type=str | _Items)] = Field(
        default=[]
    )
    instructions: str | None = None
    """A system message before the input."""
    max_output_tokens: TokenCount | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: list[FunctionTool] = Field(default=[], fail_fast=True)
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[NamedFunction | AllowedFunctions, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field(
        default=[], fail_fast=True
    )
    """Reasoning comes in plain text, whatever this says."""
    top_logprobs: TopCount = 0
    metadata: dict[str, Any] | None = None
    stream: bool = False
    temperature: float | None = None
    """This and the parameters after it are as in a chat."""
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _needs_no_state(cls, fields: Any) -> Any:
        for name in _STORED if isinstance(fields, dict) else ():
            if not cls._is_ignored(name, fields.get(name)):
                raise _needs_state(name, name)
        return fields

    def for_handler(self, built_in: str) -> ChatRequest:
        """The chat that asks the same."""
        if not (messages := self._messages()):
            raise ApiError(400, "invalid_request", "input: Field required", "input")
        choice = self.tool_choice
        fields = {name: getattr(self, name) for name in _AS_IN_A_CHAT} | {
            "messages": messages,
            "max_completion_tokens": self.max_output_tokens,
            "response_format": self.text.format.for_chat(),
            "reasoning_effort": self.reasoning.effort,
            "logprobs": _LOGPROBS in self.include or self.top_logprobs > 0,
            "top_logprobs": self.top_logprobs,
            "tools": [tool.for_chat() for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.for_chat(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "stream_options": {"include_usage": True},
        }
        return ChatRequest.read(fields).for_handler(built_in)

    def _messages(self) -> list[Json]:
        """The model's items that follow each other are one turn, and so one message."""
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for item in self.input:
            match item:
                case CallOutputItem():
                    content = _chat_parts(item.output)
                    messages.append(
                        {"role": "tool", "tool_call_id": item.call_id, "content": content}
                    )
                case CallItem():
                    function = {"name": item.name, "arguments": item.arguments}
                    call = {"id": item.call_id, "type": "function", "function": function}
                    _turn(messages).setdefault("tool_calls", []).append(call)
                case ReasoningItem():
                    reasoning = "\n".join(part.text for part in item.content or item.summary)
                    _turn(messages, "content", "reasoning")["reasoning"] = reasoning
                case MessageItem(role="assistant"):
                    _turn(messages, "content")["content"] = _chat_parts(item.content)
                case MessageItem():
                    messages.append({"role": item.role, "content": _chat_parts(item.content)})
        return messages


def _turn(messages: list[Json], *without: str) -> Json:
    """The model's turn at the end of the messages. It is a new one if the last has such a field."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & without:
        messages.append({"role": "assistant"})
    return messages[-1]
