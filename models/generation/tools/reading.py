"""Parts the calls in an answer from its text, as the answer is written. Both only ever grow."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import regex  # type: ignore[import-untyped]
from transformers.utils.chat_parsing import ResponseParser

from ..text import TextDecoder
from .offer import NAME, Offer
from .syntax import Fields, Frame, as_json

_UNREADABLE = (ValueError, LookupError, TypeError, RecursionError)


class Call(NamedTuple):
    """A function's name, and its arguments as the text of a JSON object."""

    name: str
    arguments: str


class CallReader(ABC):
    """Reads an answer that still has its special tokens. Stop strings concern its text alone."""

    def __init__(self, tokenizer: Any, stops: tuple[str, ...]) -> None:
        self.calls: list[Call] = []
        self._text = TextDecoder(tokenizer, [], stops)
        self._special = _special_tokens(tokenizer)
        self._seen = 0

    @property
    def text(self) -> str:
        return self._text.settled

    @property
    def stopped(self) -> bool:
        return self._text.stopped

    def read(self, answer: str) -> None:
        """Takes the whole answer so far."""
        new, self._seen = answer[self._seen :], len(answer)
        if new and not self.stopped:
            self._take(new)

    def finish(self, is_cut: bool) -> None:
        """Nothing follows. If the answer `is_cut`, the model had more to write."""
        if not self.stopped:
            self._end(is_cut)
        self._text.finish()

    def _write(self, text: str) -> None:
        if not self._text.stopped:
            self._text.write(self._special.sub("", text))

    @abstractmethod
    def _take(self, new: str) -> None: ...

    @abstractmethod
    def _end(self, is_cut: bool) -> None: ...


NewReader = Callable[[tuple[str, ...]], CallReader]
"""Makes a request's reader, given its stop strings."""


class FramedCall(CallReader):
    """For an answer that a grammar holds to one call, or else to a text that begins otherwise.

    The arguments grow with each token.
    """

    def __init__(self, tokenizer: Any, frame: Frame, stops: tuple[str, ...]) -> None:
        super().__init__(tokenizer, stops)
        self._head = regex.compile(rf"{_loose(frame.before)}({NAME}){_loose(frame.between)}(?=\{{)")
        self._held: str | None = ""
        """The answer, for as long as it may be the start of a call."""

    def _take(self, new: str) -> None:
        if self.calls:
            self.calls[0] = Call(self.calls[0].name, self.calls[0].arguments + new)
        elif self._held is None:
            self._write(new)
        elif not (head := self._head.match(held := self._held + new, partial=True)):
            self._held = None
            self._write(held)
        elif head.partial:
            self._held = held
        else:
            self._held = None
            self.calls.append(Call(head[1], held[head.end() :]))

    def _end(self, is_cut: bool) -> None:
        if self._held and not is_cut:
            self._write(self._held)


class ParsedCalls(CallReader):
    """For an answer in the model's own syntax. Each call appears once it is whole.

    What only looks like a call of an offered function is text, and so is all that follows it.
    """

    def __init__(
        self, tokenizer: Any, fields: Fields, offer: Offer, stops: tuple[str, ...]
    ) -> None:
        super().__init__(tokenizer, stops)
        template = {"start_anchor_pattern": r"\Z", "fields": {"content": {}} | fields}
        self._parser: ResponseParser | None = ResponseParser(template, "", tools=[*offer.tools()])
        self._offer = offer
        self._unread = ""
        """What the parser has taken, and not yet given back as text or as a call."""
        self._space = ""
        """Space at the end of the text, which is dropped if a call or nothing else follows."""

    @property
    def stopped(self) -> bool:
        return super().stopped or (bool(self.calls) and not self._offer.parallel)

    def _take(self, new: str) -> None:
        self._unread += new
        self._follow(lambda parser: parser.feed(new))

    def _end(self, is_cut: bool) -> None:
        if is_cut:  # In some syntaxes, half a call would pass for one with fewer arguments.
            self._parser = None
        self._follow(lambda parser: parser.finalize()[1])
        if not self.calls:
            self._write(self._space)

    def _follow(self, step: Callable[[ResponseParser], list[dict[str, Any]]]) -> None:
        try:
            for event in step(self._parser) if self._parser else ():
                self._note(event)
        except _UNREADABLE:
            self._parser = None
        if self._parser is None:
            self._add_text(self._unread)

    def _note(self, event: dict[str, Any]) -> None:
        match event:
            case {"type": "region_chunk", "field": "content", "text": text} if not self.stopped:
                self._add_text(text)
            case {"type": "region_close", "field": "tool_calls", "value": it} if not self.stopped:
                calls = [*map(self._checked, it if isinstance(it, list) else [it])]
                self.calls += calls if self._offer.parallel else calls[:1]
                self._unread = ""

    def _add_text(self, text: str) -> None:
        if text:
            self._unread = self._unread.partition(text)[2]
        text = self._space + self._special.sub("", text)
        kept = text.rstrip()
        self._space = text[len(kept) :]
        self._write(kept if self.text else kept.lstrip("\r\n"))

    def _checked(self, call: Any) -> Call:
        match call:
            case {"function": {"name": str(name), **rest}} if (
                rest.keys() & {"arguments"} or not rest
            ):
                given = rest.get("arguments") or {}
                arguments = json.loads(given) if isinstance(given, str) else given
                is_offered = any(one.name == name for one in self._offer.functions)
                if is_offered and isinstance(arguments, dict):
                    return Call(name, as_json(arguments))
        raise ValueError("not a call of an offered function")


def _loose(text: str) -> str:
    """A pattern for the text with any spacing, since decoding may put spaces around a token."""
    return r"\s*".join(["", *map(re.escape, "".join(text.split())), ""])


@cache
def _special_tokens(tokenizer: Any) -> re.Pattern[str]:
    tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))
