"""OpenAI's requests. A parameter is honoured, cannot change the answer, or is refused."""

from abc import abstractmethod
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, FailFast, Field, model_validator

from ....base.errors import TaskRejected
from ....base.values import codec
from ....config.built_ins import NO_TOKEN_LIMIT
from ...errors import ApiError
from ...http.parsing import encoded_text
from ...http.shapes import Shape
from ...limits import MAX_CHOICES, MAX_MESSAGES, MAX_REPEATED_BYTES, MAX_TEXTS
from .formats import ResponseFormat
from .tools import Tool, ToolCall, ToolChoice, offer

_LIKELIEST_ONLY = 1e-9
_OPENAI_DEFAULTS: dict[str, object] = {"temperature": 1, "top_p": 1}
_MAX_TOP_LOGPROBS = 20
_USE_PROXY = "a queue with the proxy handler passes them on to a server that takes them"

_BOOKKEEPING = {
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
    "include_obfuscation",
    "parsed",
}
"""The fields that cannot change an answer. `service_tier` is read earlier, for the priority."""
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "tool_calls": ([],),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "chat_template_kwargs": ({},),
    "verbosity": ("medium",),
    "annotations": ([],),
}
"""The values at which parameters ask for nothing. They are dropped, supported or not."""


def _asks_nothing(name: str, value: object) -> bool:
    # 0 equals False, and yet logprobs=0 asks for the chosen tokens' own.
    return name in _BOOKKEEPING or any(
        value == neutral and isinstance(value, bool) == isinstance(neutral, bool)
        for neutral in _NEUTRAL.get(name, ())
    )


class Strict(Shape):
    """An object in one of OpenAI's requests, without the fields that ask for nothing."""

    @classmethod
    def _is_ignored(cls, name: str, value: object) -> bool:
        return value is None or _asks_nothing(name, value)


def _refuse_functions(fields: dict[str, Any]) -> None:
    older = ("functions", "function_call")
    asked = [name for name in older if not Strict._is_ignored(name, fields.get(name))]
    if asked or fields.get("role") == "function":
        message = (
            "functions, function_call and the role function are not supported; "
            "use tools, tool_choice, tool_calls and the role tool"
        )
        raise ApiError(400, "unsupported_parameter", message, asked[0] if asked else "role")


def _size(value: object) -> int:
    try:
        return len(codec.encode(value))
    except codec.CodecError as error:
        raise TaskRejected(f"the input cannot be sent: {error}") from None


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _texts(value: object) -> object:
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise ValueError(
            "token ids are not supported, since they differ by model; send text (in LangChain, "
            f"set check_embedding_ctx_length=False). Or else, {_USE_PROXY}"
        )
    return _listed(value)


_TextList = Annotated[list[str], Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)]
Texts = Annotated[
    _TextList,
    BeforeValidator(_texts, json_schema_input_type=str | _TextList),
]
TokenCount = Annotated[int, Field(ge=1, le=NO_TOKEN_LIMIT)]
TopCount = Annotated[int, Field(ge=0, le=_MAX_TOP_LOGPROBS)]


class PassedRequest(BaseModel):
    """Any request to a `proxy` queue. Its server judges the body, so nothing is checked here."""

    model: str
    input: Any
    """The task's: the path and the body."""

    def inputs(self) -> list[object]:
        return [self.input]


class StreamOptions(Strict):
    """What a streamed answer is to carry besides its text."""

    include_usage: bool = False


class Sampling(Strict):
    """The parameters that completions and chats share."""

    model: str
    """A queue."""
    temperature: float | None = Field(default=None, ge=0, le=2)
    """Default: the model's own, or 1. So too for top_p, top_k and min_p, which keep all tokens."""
    top_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: Annotated[
        list[str], FailFast(), BeforeValidator(_listed, json_schema_input_type=str | list[str])
    ] = Field(default=[])
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    """How many answers to write for each prompt. Each is a task of its own."""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = None
    """Requests share cached prompts only if their salts are equal."""
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    logit_bias: dict[str, Any] | None = None
    """From token ids to numbers between -100 and 100."""
    response_format: ResponseFormat | None = None
    top_k: int | None = Field(default=None, ge=-1, lt=2**63)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    regex: str | None = None
    """The whole text must match it."""
    reasoning_effort: str | None = Field(default=None, max_length=16)
    """With none, the model does not reason. An effort that it cannot follow is refused."""

    _is_for_generate: bool = False

    def for_handler(self, built_in: str) -> Self:
        """Say which built-in handler serves the queue. Only `generate` has a model's defaults."""
        self._is_for_generate = built_in == "generate"
        return self

    def _sampling(self) -> dict[str, object]:
        chosen = self.model_dump(include={"seed", "stop", "cache_salt"})
        usual = {"temperature": "auto"} if self._is_for_generate else _OPENAI_DEFAULTS
        if self.temperature is not None:
            chosen["temperature"] = self.temperature
        if self.top_p is not None:
            chosen["top_p"] = self.top_p or _LIKELIEST_ONLY
        return {**usual, **chosen, **self._optional()}

    def _optional(self) -> dict[str, object]:
        """Each is sent only if it was given, since a user's own handler need not know them all."""
        names = ("frequency_penalty", "presence_penalty", "repetition_penalty", "top_k", "min_p")
        others = ("logit_bias", "regex", "reasoning_effort")
        fields = {name: getattr(self, name) for name in (*names, *others)}
        fields["json_schema"] = self.response_format and self.response_format.enforced()
        fields["logprobs"] = self.top_count()
        return {name: value for name, value in fields.items() if value is not None}

    def _each_n_times(self, inputs: list[dict[str, object]]) -> list[dict[str, object]]:
        """With a seed, the later choices take the next seeds, or they would all be the same."""
        if self.n == 1:
            return inputs
        count, repeated = len(inputs) * self.n, _size(inputs) * (self.n - 1)
        if count > MAX_TEXTS or repeated > MAX_REPEATED_BYTES:
            message = (
                f"n makes {count} tasks, and {repeated} bytes of copies; "
                f"the limits are {MAX_TEXTS} and {MAX_REPEATED_BYTES}, so ask for fewer at once"
            )
            raise ApiError(400, "invalid_request", message, "n")
        seeds = [
            None if self.seed is None else (self.seed + step + 2**63) % 2**64 - 2**63
            for step in range(self.n)
        ]
        return [value | {"seed": seed} for value in inputs for seed in seeds]

    @abstractmethod
    def top_count(self) -> int | None:
        """How many of the likeliest tokens to report beside each one. None for no logprobs."""


class CompletionRequest(Sampling):
    """A request to continue some prompts."""

    prompt: Texts
    max_tokens: TokenCount = 16
    logprobs: TopCount | None = None

    @model_validator(mode="after")
    def _efforts_need_a_chat(self) -> Self:
        if self.reasoning_effort not in (None, "none"):
            message = "reasoning_effort works through the chat template; use /v1/chat/completions"
            raise ApiError(400, "unsupported_parameter", message, "reasoning_effort")
        return self

    def top_count(self) -> int | None:
        return self.logprobs

    def inputs(self) -> list[dict[str, object]]:
        texts = (*self.stop, self.cache_salt or "")
        each = sum(len(text.encode(errors="replace")) + 1 for text in texts)
        if len(self.prompt) > 1 and (optional := self._optional()):
            each += _size(optional)
        if (repeated := each * (len(self.prompt) - 1)) > MAX_REPEATED_BYTES:
            message = (
                "stop, cache_salt, logit_bias, regex and response_format, "
                f"repeated for each prompt, come to {repeated} bytes; "
                f"the limit is {MAX_REPEATED_BYTES}, so send fewer prompts in one request"
            )
            raise ApiError(400, "invalid_request", message, "stop")
        shared = self._sampling() | {"max_tokens": self.max_tokens}
        return self._each_n_times([shared | {"prompt": prompt} for prompt in self.prompt])


class TextPart(Strict):
    """One part of a message's content."""

    type: Literal["text"]
    text: str


def _parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class Message(Strict):
    """One turn of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[TextPart],
        FailFast(),
        BeforeValidator(_parts, json_schema_input_type=str | list[TextPart]),
    ]
    """An assistant's may be null."""
    name: str | None = None
    """Who speaks. If the chat template has no place for it, it goes before the text."""
    reasoning_content: str | None = None
    """An assistant's reasoning, as an answer had it. The chat template may leave it out."""
    reasoning: str | None = None
    """The same, under the other name that clients use."""
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True)
    """An assistant's."""
    tool_call_id: str | None = None
    """With the role tool, the call whose result this is."""

    @model_validator(mode="before")
    @classmethod
    def _may_be_silent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        _refuse_functions(fields)
        is_silent = fields.get("role") == "assistant" and fields.get("content") is None
        return fields | {"content": ""} if is_silent else fields

    @model_validator(mode="after")
    def _has_one_reasoning(self) -> Self:
        if self.reasoning and self.reasoning_content and self.reasoning != self.reasoning_content:
            raise ValueError("reasoning and reasoning_content differ; send one of them")
        return self

    def plain(self) -> dict[str, object]:
        speaker: dict[str, object] = {"role": "system" if self.role == "developer" else self.role}
        if self.name:
            speaker["name"] = self.name
        if reasoning := self.reasoning_content or self.reasoning:
            speaker["reasoning_content"] = reasoning
        if self.tool_calls:
            speaker["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        if self.tool_call_id is not None:
            speaker["tool_call_id"] = self.tool_call_id
        if len(self.content) == 1:
            return speaker | {"content": self.content[0].text}
        try:  # Joined as a str, one emoji would make every character take four bytes.
            joined = b"\n".join(part.text.encode() for part in self.content)
        except UnicodeError as error:
            raise TaskRejected(f"the input cannot be sent: {error}") from None
        return speaker | {"content": encoded_text(joined)}


class ChatRequest(Sampling):
    """A request for the next turn of a conversation."""

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: TokenCount | None = None
    """Default: all that the model's context leaves."""
    max_tokens: TokenCount | None = None
    """The older name of max_completion_tokens."""
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the model's chat template, such as enable_thinking."""
    tools: list[Tool] = Field(default=[], fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    """With false, an answer has at most one call."""

    @classmethod
    def _is_ignored(cls, name: str, value: object) -> bool:
        return value is None if name == "parallel_tool_calls" else super()._is_ignored(name, value)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_tools(cls, fields: Any) -> Any:
        """Tools that the model may not call ask for nothing."""
        if not isinstance(fields, dict):
            return fields
        for offered, choice in (("tools", "tool_choice"), ("functions", "function_call")):
            if fields.get(choice) == "none":
                fields = fields | {offered: None}
        _refuse_functions(fields)
        return fields

    @model_validator(mode="after")
    def _top_logprobs_need_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs=true")
        return self

    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def inputs(self) -> list[dict[str, object]]:
        most = min(
            limit or NO_TOKEN_LIMIT for limit in (self.max_completion_tokens, self.max_tokens)
        )
        messages = [message.plain() for message in self.messages]
        value = self._sampling() | {"messages": messages, "max_tokens": most}
        value |= offer(self.tools, self.tool_choice, self.parallel_tool_calls)
        if self.chat_template_kwargs:
            value["chat_template_kwargs"] = self.chat_template_kwargs
        if self.stream and self._is_for_generate:
            value["stream_reasoning"] = True
        return self._each_n_times([value])
