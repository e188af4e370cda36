"""A task's options. They are defined and checked here for every way in.

Each way in gives them as text, the way the wire protocol has them. Redis stores them as a JSON
object that leaves out the defaults.
"""

import json
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import GenericAlias
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypedDict,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec

from .errors import TaskRejected
from .names import check_name

MAX_TEXT_BYTES, MAX_STAGES, MAX_SECONDS = 1024, 8, 1e9
PRIORITIES = ("high", "normal", "low")
ALIASES = {"streaming": "stream"}
"""Other spellings, each with the option that it stands for."""

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_NUMBER = re.compile(r"[\d.eE+-]+", re.ASCII)
_REPLY_NAME = re.compile(rb"[^{}\x00-\x20\x7f]{1,200}")
_TRACE_CONTEXT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}", re.IGNORECASE)
_A_QUEUE = "a queue's name, of 1 to 200 characters with no braces, spaces or control characters"


class Rule(NamedTuple):
    """How one option is read, and where it applies."""

    read: Callable[[str], Any]
    """Turns text into its value. A ValueError says what the text must be."""
    about: str
    """What the gateway's OpenAPI page, `jitney submit --help` and docs/reference.md say of it."""
    choices: tuple[str, ...] = ()
    """Its only values, for the gateway's schema."""
    max_items: int | None = None
    """For an option that is a list, the most items that it may have."""
    is_wire_only: bool = False
    """The clients set it themselves, so their callers cannot."""
    is_free_text: bool = False
    """The words null and None are values, and do not ask for the default."""
    in_jobs: bool = False
    is_inherited: bool = False
    """The later stages of a chain, and a notice, get it too."""


def as_text(raw: bytes) -> str:
    """Any bytes as text, from which `as_bytes` gets them back."""
    return raw.decode(errors="surrogateescape")


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def quoted(text: str) -> str:
    """A user's text as a message shows it."""
    shown = as_bytes(text).decode(errors="replace")
    return f"'{shown[:60]}...'" if len(shown) > 60 else f"'{shown}'"


def _one_of(*words: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in words:
            raise ValueError(f"{', '.join(words[:-1])} or {words[-1]}")
        return text.lower()

    return read


def _boolean(text: str) -> bool:
    return _BOOLEANS[_one_of(*_BOOLEANS)(text)]


def _size(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 1 <= int(text) <= 10**12):
        raise ValueError("a whole number from 1 to max_batch_size")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if _NUMBER.fullmatch(text) and 0 <= float(text) <= MAX_SECONDS:
            return float(text)
    except ValueError:
        pass
    raise ValueError("a number of seconds from 0 to 1e9")


def _reply_name(text: str) -> str:
    if not _REPLY_NAME.fullmatch(as_bytes(text)):
        raise ValueError("at most 200 bytes with no braces, spaces or control characters")
    return text


def _trace_context(text: str) -> str:
    if not (found := _TRACE_CONTEXT.match(text)):
        raise ValueError("a W3C trace context, 00-TRACE_ID-SPAN_ID-FLAGS")
    return found[0]


def _queue(text: str) -> str:
    try:
        return check_name(text)
    except ValueError:
        raise ValueError(_A_QUEUE) from None


def _queues(text: str) -> tuple[str, ...]:
    try:
        names = json.loads(text)
    except (ValueError, RecursionError):
        names = None
    if not isinstance(names, list):
        raise ValueError('a list of queues, as in ["embed"]')
    if len(names) > MAX_STAGES:
        raise TaskRejected(f"then has {len(names)} queues; the limit is {MAX_STAGES}")
    try:
        return tuple(map(_queue, names))
    except ValueError:
        message = f"each item of then must be {_A_QUEUE}, but it is {quoted(text)}"
        raise TaskRejected(message) from None


class Options(msgspec.Struct, frozen=True, cache_hash=True):
    """What the tasks of an entry share. docs/wire-protocol.md explains each."""

    codec: Annotated[
        str, Rule(_one_of("json", "msgpack"), "How the input is encoded.", is_wire_only=True)
    ] = "msgpack"
    reply_to: Annotated[
        str,
        Rule(_reply_name, "Also publish the result on this reply stream.", is_free_text=True),
    ] = ""
    priority: Annotated[
        str,
        Rule(
            _one_of(*PRIORITIES),
            "A higher priority goes first: high, then normal, then low. Default: normal.",
            choices=PRIORITIES,
            in_jobs=True,
            is_inherited=True,
        ),
    ] = "normal"
    tenant: Annotated[
        str,
        Rule(
            str,
            "Whom the task is for. Tenants share the device time fairly.",
            is_free_text=True,
            in_jobs=True,
            is_inherited=True,
        ),
    ] = ""
    size: Annotated[
        int, Rule(_size, "How much of max_batch_size the task takes. Default: 1.", in_jobs=True)
    ] = 1
    batch_key: Annotated[
        str,
        Rule(
            str, "Tasks with different keys never share a batch.", is_free_text=True, in_jobs=True
        ),
    ] = ""
    instance: Annotated[str, Rule(str, "Run only on this instance, named as in jitney status.")] = (
        ""
    )
    ttl: Annotated[
        float | None,
        Rule(_seconds, "The task expires if it has not started within this many seconds."),
    ] = None
    delay: Annotated[float, Rule(_seconds, "The task does not start for this many seconds.")] = 0
    result_ttl: Annotated[
        float | None,
        Rule(
            _seconds,
            "Keep the result for this many seconds, if less than result_ttl_s.",
            in_jobs=True,
        ),
    ] = None
    stream: Annotated[
        bool, Rule(_boolean, "Keep chunks as they come, for those who follow the task.")
    ] = False
    traceparent: Annotated[
        str,
        Rule(
            _trace_context,
            "The W3C trace context that is the parent of the task's spans.",
            in_jobs=True,
            is_inherited=True,
        ),
    ] = ""
    then: Annotated[
        tuple[str, ...],
        Rule(
            _queues,
            "Further queues. Each output is the next queue's input, and the last is the result.",
            max_items=MAX_STAGES,
            in_jobs=True,
        ),
    ] = ()
    notify: Annotated[
        str, Rule(_queue, "A queue that gets a notice when the task ends.", in_jobs=True)
    ] = ""

    def given(self) -> dict[str, Any]:
        """The options that do not have their defaults."""
        values = msgspec.structs.asdict(self)
        return {name: value for name, value in values.items() if value != getattr(DEFAULTS, name)}

    def inherited(self, **others: Any) -> "Options":
        """The options of a later stage, or of a notice."""
        kept = {name: getattr(self, name) for name, rule in RULES.items() if rule.is_inherited}
        return Options(**kept | others)


class JobOptions(TypedDict, total=False):
    """The keywords of `submit_job`, for type checkers."""

    priority: Literal["high", "normal", "low"] | None
    tenant: str | None
    size: int | None
    batch_key: str | None
    result_ttl: float | None
    traceparent: str | None
    then: list[str] | tuple[str, ...] | None
    notify: str | None


class BulkOptions(JobOptions, total=False):
    """The keywords of `submit_many` and `map`."""

    reply_to: str | None
    instance: str | None
    ttl: float | None
    delay: float | None
    stream: bool | None
    streaming: bool | None


class TaskOptions(BulkOptions, total=False):
    """The keywords of `submit`."""

    id: str | None


def _as_given(stored: Any) -> Any:
    is_list = get_origin(stored) is tuple
    return (GenericAlias(list, get_args(stored)[0]) if is_list else stored) | None


DEFAULTS = Options()
RULES: dict[str, Rule] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Options, include_extras=True).items()
}
GIVEN_TYPES: dict[str, Any] = {
    name: _as_given(hint)
    for name, hint in get_type_hints(Options).items()
    if not RULES[name].is_wire_only
}
"""The options that a caller may give, each with its type in a JSON body or as a flag."""


def check_length(name: str, text: str) -> None:
    if (length := len(as_bytes(text))) > MAX_TEXT_BYTES:
        raise TaskRejected(f"{name} is {length} bytes long; the limit is {MAX_TEXT_BYTES}")


def read_options(fields: Iterable[tuple[str, str]], defaults: Options = DEFAULTS) -> Options:
    """Options from their names and texts. Raises TaskRejected, which names the first fault."""
    values: dict[str, Any] = {}
    seen: set[str] = set()
    for name, text in fields:
        option = ALIASES.get(name, name)
        if option not in RULES:
            raise TaskRejected(f"unknown field {quoted(name)}")
        if name in seen:
            raise TaskRejected(f"the field {name} is given twice")
        seen.add(name)
        check_length(name, text)
        if text and (RULES[option].is_free_text or text not in ("null", "None")):
            try:
                value = RULES[option].read(text)
            except ValueError as error:
                raise TaskRejected(f"{name} must be {error}, not {quoted(text)}") from None
            values[option] = values.get(option) or value
    return msgspec.structs.replace(defaults, **values)


@lru_cache(maxsize=1024)
def encode_options(options: Options) -> bytes:
    return as_bytes(json.dumps(options.given(), ensure_ascii=False, separators=(",", ":")))


@lru_cache(maxsize=1024)
def decode_options(encoded: bytes) -> Options:
    values = json.loads(as_text(encoded))
    lists = {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    return Options(**values | lists)
