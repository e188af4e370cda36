"""What a chat template does about tools, learnt at load by giving it a call to write."""

import re
from contextlib import suppress
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from ..tools import history
from ..tools.history import Message
from ..tools.offer import Function, Offer
from ..tools.reading import Call, ParsedCalls
from ..tools.syntax import KNOWN_FIELDS, TAGGED, Fields, Frame, Syntax, as_json, declared_fields
from .reasoning import Tags

_NAME, _ID, _ARGUMENTS = "jitney_probe", "jitneyid0", {"place": "jitneyplace"}
_SCHEMA = {
    "type": "object",
    "properties": {"place": {"type": "string", "description": "A place."}},
    "required": ["place"],
}
_OFFER = Offer([Function(_NAME, "Looks a place up.", _SCHEMA)], [], parallel=True)
_ASKED = {"role": "user", "content": "jitneyquestion"}
_REPLY = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "thinking": "Hm."}
_FUNCTION = {"name": _NAME, "arguments": _ARGUMENTS}
_CALLED = _REPLY | {"tool_calls": [{"id": _ID, "type": "function", "function": _FUNCTION}]}
_RESULT = {"role": "tool", "content": "jitneyresult", "tool_call_id": _ID, "name": _NAME}
_TAG = re.compile(r"(<[^>]*>|\[[^\]]*\])\s*")
_INSTEAD = 'set tool_choice to "required" or to one tool, or serve another model'


class _Places(NamedTuple):
    """What a template has a place for, in a chat's history."""

    arguments: Literal["object", "text"] | None
    """The form in which it takes those of a call. None if it leaves calls out."""
    results: bool


class ToolSupport:
    """Fits tools, calls and results to one chat template, and knows the syntax of its calls."""

    def __init__(self, tokenizer: Any, tags: Tags | None, knows_role: bool) -> None:
        """`knows_role` says whether the template names the role tool, or just prints any role."""
        self._tokenizer = tokenizer
        self._offers = _NAME in self._render([_ASKED], True)
        # A tokeniser may have one template for chats with tools, and one for those without.
        self._places = {tools: self._find_places(tools, knows_role) for tools in (False, True)}
        self.syntax = self._find_syntax(tags) if self._offers else Syntax()

    def fit(self, messages: list[Message], offer: Offer | None) -> tuple[list[Message], Message]:
        """The messages in a form that the template shows, and the variables to go with them."""
        if offer and not offer.required:
            self._check_choosing()
        is_offered = offer is not None and self._offers
        places, messages = self._places[is_offered], history.checked_history(messages)
        if not places.results:
            messages = history.with_exchanges_as_text(messages)
        elif places.arguments == "text":
            messages = [*map(history.with_json_arguments, messages)]
        elif places.arguments is None:
            messages = [history.with_calls_as_text(one, self.syntax.frame) for one in messages]
        if offer and not is_offered:
            messages = history.with_tools_as_text(messages, offer, self.syntax.frame)
        return messages, {"tools": offer.tools()} if offer and is_offered else {}

    def _check_choosing(self) -> None:
        if not self._offers:
            raise ValueError(
                "the model's chat template has no tools, so the model cannot choose whether to "
                f'call one, as tool_choice "auto" asks; {_INSTEAD}'
            )
        if self.syntax.fields is None:
            raise ValueError(
                "the model writes calls in a syntax that is not known, and its tokeniser has no "
                f'response_template that reads them, which tool_choice "auto" needs; {_INSTEAD}'
            )

    def _find_places(self, tools: bool, knows_role: bool) -> _Places:
        def shows(word: str, *turns: Message) -> bool:
            return word in self._render([_ASKED, *turns], tools)

        as_text = history.with_json_arguments(_CALLED)
        if shows(_ARGUMENTS["place"], _CALLED) and not shows(repr(_ARGUMENTS), _CALLED):
            return _Places("object", shows(_RESULT["content"], _CALLED, _RESULT))
        if shows(_ARGUMENTS["place"], as_text):
            return _Places("text", shows(_RESULT["content"], as_text, _RESULT))
        spoken = history.with_calls_as_text(_CALLED, Frame())
        return _Places(None, knows_role and shows(_RESULT["content"], spoken, _RESULT))

    def _find_syntax(self, tags: Tags | None) -> Syntax:
        declared = declared_fields(self._tokenizer)
        if (arguments := self._places[True].arguments) is not None:
            called = history.with_json_arguments(_CALLED) if arguments == "text" else _CALLED
            whole = self._render([_ASKED, called], True, prompts=False)
            turn = whole.rpartition(_ASKED["content"])[2]
            if tags and tags.open in turn and tags.close not in turn:
                return Syntax()  # Its calls would be taken for reasoning.
            sample = self._call_in(whole)
        elif "<tool_call>" in self._render(
            [_ASKED], True
        ):  # It only tells the model what to write.
            sample = TAGGED.around(_NAME, _ARGUMENTS)
        else:
            return Syntax(declared)
        readers = (one for one in (declared, *KNOWN_FIELDS) if one and self._reads(one, sample))
        before, _, rest = sample.partition(_NAME)
        between, arguments_text, after = rest.partition(as_json(_ARGUMENTS))
        if arguments_text and _ID not in sample and _NAME not in rest:
            return Syntax(next(readers, None), Frame(before, between, after), is_native=True)
        tag = _TAG.match(sample)
        return Syntax(next(readers, None), Frame((tag[0] if tag else "") + Frame().before))

    def _call_in(self, whole: str) -> str:
        """What a chat that ends in a call has, where another has a plain reply."""
        plain = self._render([_ASKED, _REPLY | {"content": "jitneyreply"}], True, prompts=False)
        ours, other = (
            self._tokenizer.encode(text, add_special_tokens=False) for text in (whole, plain)
        )
        start, end = (_alike(ours[::way], other[::way]) for way in (1, -1))
        own = ours[start : len(ours) - end]
        return str(self._tokenizer.decode(own, clean_up_tokenization_spaces=False)).strip()

    def _reads(self, fields: Fields, sample: str) -> bool:
        with suppress(ValueError):  # A checkpoint's response template may be invalid.
            reader = ParsedCalls(self._tokenizer, fields, _OFFER, ())
            reader.read(sample)
            reader.finish(is_cut=False)
            return reader.calls == [Call(_NAME, as_json(_ARGUMENTS))]
        return False

    def _render(self, messages: list[Message], tools: bool, prompts: bool = True) -> str:
        """Empty if the template refuses, which it can do in any way it likes."""
        with suppress(Exception):
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=_OFFER.tools() if tools else None,
                tokenize=False,
                add_generation_prompt=prompts,
            )
            return text
        return ""


def _alike(one: list[int], other: list[int]) -> int:
    """How many tokens the two begin with in common."""
    return sum(takewhile(bool, map(int.__eq__, one, other)))
