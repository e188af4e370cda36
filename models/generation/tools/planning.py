"""Decides how a request's calls are enforced and read."""

import json
import re
from functools import partial
from typing import Any, NamedTuple

from llguidance import LLTokenizer

from ..structured.grammars import Rule, grammar_of, schema_rule
from .offer import Function, Offer
from .reading import FramedCall, NewReader, ParsedCalls
from .syntax import Syntax

_ANY_TEXT = r"/(?s:.+)/"
"""It takes in no special token, so the one that opens a call ends it."""
_OPENS_UP = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")


class Plan(NamedTuple):
    """The grammar of a whole answer, if it has one, and what finds the calls in it."""

    grammar: str | None
    new_reader: NewReader


class Planner:
    """Makes the plans for one checkpoint."""

    def __init__(self, tokenizer: Any, token_bytes: LLTokenizer | None, syntax: Syntax) -> None:
        self._tokenizer = tokenizer
        self._syntax = syntax
        added = tokenizer.get_added_vocab() if token_bytes else {}
        self._special = {
            text: token
            for text, token in added.items()
            if text in "".join(syntax.frame) and token_bytes and token_bytes.is_special_token(token)
        }
        """The frame's tokens that no text in a grammar matches."""

    def plan(self, offer: Offer, answer: Rule | None) -> Plan:
        """`answer` is what a text must match, if the model writes one in place of a call."""
        fields, frame, is_native = self._syntax
        framed = partial(FramedCall, self._tokenizer, frame)
        if offer.required:
            return Plan(grammar_of("tools", Rule("call"), self._call_rules(offer.required)), framed)
        if answer:
            if frame.before.startswith("{"):
                raise ValueError(
                    "this model's calls are plain JSON, which cannot be told from an answer to "
                    "json_schema or regex; leave that out, or set another tool_choice"
                )
            rules = self._call_rules(offer.functions) | {"answer": answer}
            return Plan(grammar_of("tools", Rule("answer | call"), rules), framed)
        assert fields is not None  # Or else the chat template would have refused.
        parsed = partial(ParsedCalls, self._tokenizer, fields, offer)
        is_strict = any(function.strict for function in offer.functions)
        if not (is_strict and is_native and frame.before.startswith(tuple(self._special))):
            return Plan(None, parsed)
        functions = [one if one.strict else _with_any_arguments(one) for one in offer.functions]
        start = rf"{_ANY_TEXT}? (call {self._spelled(frame.after)} /\n/?)*"
        return Plan(grammar_of("tools", Rule(start), self._call_rules(functions)), parsed)

    def _call_rules(self, functions: list[Function]) -> dict[str, Rule]:
        """A `call` ends with its arguments. Each schema is a rule, so that it keeps its `$ref`s."""
        before, between, _ = self._syntax.frame
        rules, calls = {}, []
        for index, function in enumerate(functions):
            try:
                rules[f"arguments_{index}"] = schema_rule(_arguments_schema(function))
            except ValueError as error:
                raise ValueError(
                    f"the parameters of the tool {function.name!r} cannot be enforced: {error}"
                ) from None
            calls.append(f"{self._spelled(before + function.name + between)} arguments_{index}")
        return rules | {"call": Rule(" | ".join(calls))}

    def _spelled(self, text: str) -> str:
        """The text in llguidance's syntax."""
        tags = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True)))
        pieces = re.split(f"({tags})", text) if tags else [text]
        return " ".join(
            f"<[{self._special[piece]}]>"
            if piece in self._special
            else json.dumps(piece, ensure_ascii=False)
            for piece in pieces
            if piece
        )


def _with_any_arguments(function: Function) -> Function:
    return Function(function.name, parameters={"additionalProperties": True})


def _arguments_schema(function: Function) -> dict[str, Any]:
    """A function takes only the arguments that it lists, unless its schema says otherwise."""
    schema: dict[str, Any] = {"type": "object"} | function.described()["parameters"]
    listed, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list)):
        return schema
    is_closed = schema.keys().isdisjoint(_OPENS_UP) and set(map(str, required)) <= listed.keys()
    return schema | {"additionalProperties": False} if is_closed else schema
