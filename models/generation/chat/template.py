"""From a conversation to a prompt, through the model's chat template.

A template passes over whatever it does not know, and says nothing. So what a request gives it is
checked: it reaches the prompt, or the request is refused with a ValueError.
"""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import jinja2

from ..tools.offer import Offer
from .reasoning import Tags, find_tags, start_of_reply
from .tool_support import ToolSupport

Message = dict[str, Any]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SWITCHES = ("enable_thinking", "thinking")
"""The variables by which templates turn reasoning on and off."""
_KNOWN_KEYS = ("role", "content", "name", "reasoning", "reasoning_content", "tool_call_id")
"""Reasoning is among them though most templates leave out that of earlier turns, by design."""
_QUESTION = [{"role": "user", "content": "How many seats are left if 9 of 14 are taken?"}]
_TRACE = re.compile(r"jitney(content|name)(\d+)x", re.IGNORECASE)


class Chat(NamedTuple):
    """A conversation as the model is to read it."""

    text: str
    tokenize: Callable[[], list[int]]
    tags: Tags | None
    """What sets reasoning apart in the reply, if the model has such tags."""
    opened: bool
    """Whether the prompt ends inside those tags."""
    reasons: bool
    """Whether the reply is expected to begin with reasoning."""
    forbidden: list[int]
    """The tokens that would start reasoning, if the request has turned that off."""


class ChatTemplate:
    """A tokeniser's chat template, and what it and its model do about reasoning and tools.

    `next_token` gives the model's likeliest token after some others. It is used only at load.
    """

    def __init__(self, tokenizer: Any, next_token: Callable[[list[int]], int]) -> None:
        self._tokenizer = tokenizer
        source, self._names = "", set[str]()
        self._switches: list[str] = []
        usual = ""
        # A template that is missing or broken, or wants another conversation, fails only chats.
        with suppress(ValueError, jinja2.TemplateError):
            source = tokenizer.get_chat_template()
            self._names = _variable_names(source)
            usual = self._apply(_QUESTION, {})
            self._switches = [name for name in _SWITCHES if self._is_switch(name)]
        self._words = set(re.findall(r"\w+", source))
        # These would be taken as arguments, with which a request could bring a template of its own.
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters.keys()
        self._names -= {*arguments, "messages"} - {"documents"}
        self._takes_several_system_messages = self._shows_two_system_messages()
        # Some models, such as Phi-4-mini-reasoning, have their tags only in what they write.
        reply = start_of_reply(tokenizer, self._encode(usual), next_token) if usual else ""
        self._tags = tags = find_tags(tokenizer, source, reply)
        self.reasons_by_default = tags is not None and (
            reply.startswith(tags.open) or usual.rstrip().endswith(tags.open)
        )
        self.tools = ToolSupport(tokenizer, tags, knows_role="tool" in self._words)

    def render(
        self, messages: object, variables: object, effort: object, offer: Offer | None = None
    ) -> Chat:
        """Takes a request's `messages`, `chat_template_kwargs`, `reasoning_effort` and tools."""
        if not self._tokenizer.chat_template:
            raise ValueError("the model has no chat template; send prompt instead of messages")
        given, wanted = self._variables(variables, effort)
        checked = self._checked(messages)
        fitted, tools = self.tools.fit(checked, offer)
        given |= tools
        shown = self._all_shown(fitted, given, len(checked))
        text = self._apply(shown, given)
        if offer and tools and not all(function.name in text for function in offer.functions):
            raise ValueError("the model's chat template would leave the tools out of this chat")
        tags, end = self._tags, text[-256:].rstrip()
        opened = bool(tags and end.endswith(tags.open))
        closed = bool(tags and end.endswith(tags.close))
        is_stuck = self.reasons_by_default and not (closed or self._switches)
        if wanted is False and (opened or is_stuck):
            raise ValueError(
                "this model always reasons, and its chat template cannot turn that off; "
                "leave out reasoning_effort and enable_thinking, or serve another model"
            )
        reasons = opened or (not closed and (self.reasons_by_default if wanted is None else wanted))
        is_one_token = tags is not None and len(tags.open_tokens) == 1
        forbidden = tags.open_tokens if tags and is_one_token and wanted is False else []

        def tokenize() -> list[int]:
            # With this setting, a control token that a user typed stays text.
            if getattr(self._tokenizer, "sanitize_control_tokens", False):
                return list(self._apply(shown, given, tokenize=True))
            return self._encode(text)

        return Chat(text, tokenize, tags, opened, reasons, forbidden)

    def _variables(self, variables: object, effort: object) -> tuple[dict[str, Any], bool | None]:
        """The template's variables, and whether the request wants reasoning, if it says."""
        if not isinstance(variables, dict):
            raise ValueError("chat_template_kwargs must be an object")
        given = {name: value for name, value in variables.items() if value is not None}
        efforts = [one for one in (effort, given.pop("reasoning_effort", None)) if one is not None]
        if any(one not in EFFORTS for one in efforts):
            raise ValueError(f"reasoning_effort must be one of {', '.join(EFFORTS)}")
        wishes = [given.pop(name) for name in _SWITCHES if name in given]
        if not all(isinstance(wish, bool) for wish in wishes):
            raise ValueError("in chat_template_kwargs, enable_thinking and thinking are booleans")
        wishes += [one != "none" for one in efforts]
        if len(set(wishes)) > 1 or len(set(efforts)) > 1:
            raise ValueError("reasoning_effort and chat_template_kwargs disagree; keep one of them")
        for name in given:
            if name not in self._names:
                raise ValueError(
                    f"chat_template_kwargs has {name!r:.50}, which is not a variable of "
                    "the model's chat template that a request can set; leave it out"
                )
        if not wishes:
            return given, None
        return given | self._reasoning_variables(wishes[0], *efforts[:1]), wishes[0]

    def _reasoning_variables(self, wanted: bool, effort: object = None) -> dict[str, object]:
        variables: dict[str, object] = dict.fromkeys(self._switches, wanted)
        # A template that has a switch need not know "none" as a level.
        if effort and "reasoning_effort" in self._names and (wanted or not self._switches):
            return variables | {"reasoning_effort": effort}
        if wanted and effort:
            other = f", or set {self._switches[0]} in chat_template_kwargs" if variables else ""
            raise ValueError(
                f"reasoning_effort {effort!r} cannot be applied, since the model's chat template "
                f"has no levels of effort; leave it out{other}"
            )
        if wanted and not (variables or self.reasons_by_default):
            raise ValueError(
                "chat_template_kwargs turns thinking on, but the model's chat template has no "
                "switch for that; leave out enable_thinking and thinking"
            )
        return variables

    def _checked(self, messages: object) -> list[Message]:
        if not isinstance(messages, list) or not messages or not all(map(_is_message, messages)):
            raise ValueError(
                "messages must be a list of at least 1 object with the strings role and content"
            )
        for index, message in enumerate(messages):
            for key, value in message.items():
                if value and key not in (*_KNOWN_KEYS, "tool_calls") and key not in self._words:
                    raise ValueError(
                        f"message {index} has the key {key!r:.50}, "
                        "which the model's chat template does not read; leave it out"
                    )
                if key in _KNOWN_KEYS and not isinstance(value, str | None):
                    raise ValueError(f"the {key} of message {index} must be a string")
        return [message | {"content": message.get("content") or ""} for message in messages]

    def _all_shown(self, messages: list[Message], variables: Message, count: int) -> list[Message]:
        """The messages in a form of which the template leaves nothing out.

        Templates trim and escape texts, so tracers in their place show what reaches the prompt.
        The request had `count` messages.
        """
        if not self._takes_several_system_messages:
            messages = _with_one_system_message(messages)
        tracers = [
            message
            | {key: f"jitney{key}{index}x" for key in ("content", "name") if message.get(key)}
            for index, message in enumerate(messages)
        ]
        try:
            traced = self._apply(tracers, variables)
        except ValueError:  # The template judges the texts, and may well accept the real ones.
            return messages
        shown = {(key.lower(), int(index)) for key, index in _TRACE.findall(traced)}
        # A lone assistant is the model itself, which would copy its name into the reply.
        assistants = {message.get("name") for message in messages if message["role"] == "assistant"}
        is_alone = len(assistants - {None, ""}) < 2
        complete = []
        for index, message in enumerate(messages):
            role, content, name = message["role"], message["content"], message.get("name")
            # Some models were trained on calls with no text beside them.
            if content and ("content", index) not in shown and "tool_calls" not in message:
                place = index and index + count - len(messages)
                raise ValueError(
                    f"the model's chat template would leave out message {place}, whose role is "
                    f"{role!r:.50}; give it another role, or move its text to another message"
                )
            needs_name = role != "tool" and not (role == "assistant" and is_alone)
            if name and needs_name and ("name", index) not in shown:
                message = message | {"content": f"{name}: {content}"}
            complete.append(message)
        return complete

    def _shows_two_system_messages(self) -> bool:
        both = [{"role": "system", "content": f"jitneycontent{index}x"} for index in range(2)]
        try:
            return len(set(_TRACE.findall(self._apply(both + _QUESTION, {})))) == len(both)
        except ValueError:
            return False

    def _is_switch(self, name: str) -> bool:
        return name in self._names and (
            self._apply(_QUESTION, {name: True}) != self._apply(_QUESTION, {name: False})
        )

    def _apply(self, messages: list[Message], variables: Message, tokenize: bool = False) -> Any:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tokenize=tokenize,
                return_dict=False,
                add_generation_prompt=True,
                **variables,
            )
        except Exception as error:  # a template can object in any way it likes
            raise ValueError(f"the model's chat template refused the messages: {error}") from error

    def _encode(self, text: str) -> list[int]:
        # A chat template writes its own special tokens.
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return tokens


def _variable_names(source: str) -> set[str]:
    """The names in a template's expressions, but for attributes and filters."""
    lexed = jinja2.Environment().lex(source)
    tokens = [(kind, text) for _, kind, text in lexed if kind != "whitespace"]
    return {
        text
        for (_, before), (kind, text) in pairwise(tokens)
        if kind == "name" and before not in (".", "|")
    }


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """Joins the system messages at the start, since agent frameworks often send several."""

    def is_plain_system(message: Message) -> bool:
        keys = {key for key, value in message.items() if value}
        return message["role"] == "system" and keys <= {"role", "content"}

    texts = [message["content"] for message in takewhile(is_plain_system, messages)]
    if len(texts) < 2:
        return messages
    return [{"role": "system", "content": "\n\n".join(texts)}, *messages[len(texts) :]]


def _is_message(value: object) -> bool:
    """One that has calls needs no content."""
    return (
        isinstance(value, dict)
        and isinstance(value.get("role"), str)
        and (isinstance(value.get("content"), str) or bool(value.get("tool_calls")))
    )
