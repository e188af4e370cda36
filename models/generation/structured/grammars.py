"""From a request's JSON schema or regular expression to a compiled grammar."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from ....base.values import codec
from .constraint import check
from .schemas import check_schema
from .trial import CPU_SECONDS, build_matcher, compiles_quickly

_MAX_BYTES = 256 * 2**10
_MAX_PATTERN_CHARACTERS = 8192
"""llguidance can spend the square of a pattern's length on one token before it gives up."""
_KEPT = 32
_THREADS = 4
# With forcing, llguidance spells out all the text that must come next, and a{1000000000} takes
# all memory.
_HEAD = '%llguidance {"no_forcing": true}\n'


class Rule(NamedTuple):
    """A part of a grammar, in llguidance's syntax. If it is a schema, its size and its regexes."""

    text: str
    size: int = 0
    patterns: frozenset[str] = frozenset()


def schema_rule(schema: dict[str, object]) -> Rule:
    try:
        text = codec.encode(schema | {"x-guidance": {"whitespace_flexible": False}}, "json")
    except codec.CodecError as error:
        raise ValueError(f"json_schema is not JSON: {error}") from None
    _check_size("json_schema", len(text), "bytes", _MAX_BYTES)
    check_schema(schema)
    return Rule(f"%json {text.decode()}", len(text), frozenset(_patterns(schema)))


def regex_rule(regex: str) -> Rule:
    _check_size("regex", len(regex), "characters", _MAX_PATTERN_CHARACTERS)
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it.
        raise ValueError("the regex ends in a backslash that escapes nothing; double it")
    # As in a schema's pattern, \d and \w stand for ASCII characters.
    return Rule(f"/{regex_to_lark(regex, 'dw')}/")


def grammar_of(name: str, start: Rule, rules: dict[str, Rule] | None = None) -> str:
    """A grammar whose `start` may use other `rules`. An error calls it by `name`."""
    rules = {"start": start, **(rules or {})}
    _check_size(name, sum(rule.size for rule in rules.values()), "bytes", _MAX_BYTES)
    length = sum(map(len, {pattern for rule in rules.values() for pattern in rule.patterns}))
    _check_size(name, length, "characters of patterns", _MAX_PATTERN_CHARACTERS)
    return _HEAD + "\n".join(f"{key}: {rule.text}" for key, rule in rules.items())


def _patterns(value: object) -> Iterator[str]:
    """The regular expressions in a schema, at any depth."""
    if isinstance(value, dict):
        if isinstance(pattern := value.get("pattern"), str):
            yield pattern
        if isinstance(by_pattern := value.get("patternProperties"), dict):
            yield from map(str, by_pattern)
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _patterns(item)


def _check_size(name: str, size: int, unit: str, maximum: int) -> None:
    if size > maximum:
        raise ValueError(f"{name} has {size} {unit}; the limit is {maximum}")


class Grammars:
    """Compiles grammars on other threads, so that steps go on, and keeps the latest outcomes."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._threads = ThreadPoolExecutor(_THREADS, "jitney-grammar")
        self._start_once = lru_cache(_KEPT)(self._start)

    def compile(self, grammar: str) -> Future[LLMatcher]:
        """A matcher that must be copied before use, or a ValueError if the grammar is refused."""
        kept = self._start_once(grammar)
        if kept.done() and not isinstance(kept.exception(), ValueError | None):
            self._start_once.cache_clear()  # The fault was not the grammar's, so it is tried again.
            return self._start_once(grammar)
        return kept

    def _start(self, grammar: str) -> Future[LLMatcher]:
        return self._threads.submit(self._compile, grammar)

    def _compile(self, grammar: str) -> LLMatcher:
        if not compiles_quickly(grammar):
            raise ValueError(
                f"the json_schema, regex or schema of the tools takes more than {CPU_SECONDS} s to "
                "compile; make it smaller, with fewer optional parts and no large multipleOf"
            )
        matcher = build_matcher(self._tokenizer, grammar)
        check(matcher)
        return matcher
