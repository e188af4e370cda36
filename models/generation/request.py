"""From a task's input to a request that the model can run. Anything else is a ValueError."""

import math
import secrets
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from ...base.records import Failure
from ...config.built_ins import NO_TOKEN_LIMIT
from .chat.reasoning import Tags
from .chat.template import Chat
from .checkpoint import Checkpoint
from .defaults import Processor
from .logprobs import MAX_TOP
from .structured.grammars import Rule, grammar_of, regex_rule, schema_rule
from .tools.offer import Offer, read_offer
from .tools.planning import Planner
from .tools.reading import NewReader

DEFAULT_MAX_TOKENS = 256
_DEFAULT_WITH_REASONING = 8192
"""A model that reasons would seldom reach its answer within the usual default."""
_MAX_STOPS = 16
_MAX_STOP_LENGTH = 256
_MAX_BIASES = 1024
_KEYS = (
    *("prompt", "messages", "max_tokens", "temperature", "top_p", "top_k", "seed", "stop"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs"),
    *("json_schema", "regex", "require_json", "cache_salt", "min_p"),
    *("chat_template_kwargs", "reasoning_effort", "stream_reasoning"),
    *("tools", "tool_choice", "parallel_tool_calls"),
)


@dataclass(frozen=True)
class Request:
    """A task's input, checked and tokenised, with every default filled in."""

    prompt: list[int]
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    stop: tuple[str, ...] = ()
    cache_salt: str = ""
    top_k: int = 0
    """0 means all tokens."""
    min_p: float = 0.0
    filters: tuple[Processor, ...] = ()
    rules: tuple[Processor, ...] = ()
    """These two come from the checkpoint's `Defaults`."""
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside each one. None reports nothing at all."""
    grammar: str | None = None
    """What the text must match, in llguidance's syntax."""
    require_json: bool = False
    chat: bool = False
    """Whether the prompt was made from messages."""
    tags: Tags | None = None
    """What sets reasoning apart from the answer, if the reply may have any."""
    opened: bool = False
    """Whether the prompt ends inside those tags."""
    stream_reasoning: bool = False
    new_call_reader: NewReader | None = None
    """Makes what finds the calls in the answer, if the request offers tools."""
    open_ended: bool = False
    """Whether the caller set no limit, so that the output will seldom reach `max_tokens`."""
    is_sampled: bool = False
    """Whether it has a temperature, and a seed that the caller did not give."""


class RequestReader:
    """Turns inputs into requests for one checkpoint.

    `max_length` bounds prompt and output together, and `limit` says in words what sets it.
    """

    def __init__(self, checkpoint: Checkpoint, max_length: int, limit: str) -> None:
        self._tokenizer = checkpoint.tokenizer
        self._vocabulary = checkpoint.vocabulary
        self._defaults = checkpoint.defaults
        self._template = checkpoint.template
        self._knows_bytes = checkpoint.token_bytes is not None
        syntax = self._template.tools.syntax
        self._planner = Planner(self._tokenizer, checkpoint.token_bytes, syntax)
        self._max_length = max_length
        self._limit = limit
        self._max_characters = max_length * max(map(len, self._tokenizer.get_vocab()))
        whole, bare = self._encode("a", True), self._encode("a", False)
        self._start = list(takewhile(lambda token: token not in bare, whole))
        """The special tokens that the tokeniser puts before every text."""

    def __call__(self, value: object) -> Request:
        fields, defaults = _fields(value), self._defaults
        temperature = defaults.temperature
        if fields.get("temperature") != "auto":
            temperature = _number(
                "temperature", fields.get("temperature", 0), 0, 100, ', or "auto"'
            )
        top_p = fields.get("top_p", defaults.top_p)
        if "top_p" in fields and (type(top_p) not in (int, float) or not 0 < top_p <= 1):
            raise _wrong("top_p", "a number above 0 and at most 1", top_p)
        top_k = fields.get("top_k", defaults.top_k)
        if type(top_k) is not int or top_k < -1:
            raise _wrong("top_k", "a whole number of at least 1, or 0 or -1 for all tokens", top_k)
        min_p = _number("min_p", fields.get("min_p", defaults.min_p), 0, 1)
        repetition = fields.get("repetition_penalty", defaults.repetition_penalty)
        repetition = _number("repetition_penalty", repetition, 0.01, 100)
        frequency, presence = (
            _number(name, fields.get(name, 0), -2, 2)
            for name in ("frequency_penalty", "presence_penalty")
        )
        logprobs, answer = _logprobs(fields.get("logprobs", False)), _answer_rule(fields)
        offer = read_offer(fields)
        chat = self._chat(fields, offer)
        if offer:
            grammar, new_call_reader = self._planner.plan(offer, answer)
        else:
            grammar, new_call_reader = answer and grammar_of("json_schema", answer), None
        if (grammar or logprobs is not None) and not self._knows_bytes:
            raise ValueError(
                "a required call, json_schema, regex and logprobs need the bytes of each token, "
                "which this model's tokeniser does not give"
            )
        seed = fields.get("seed", secrets.randbits(63))
        if type(seed) is not int:
            raise _wrong("seed", "a whole number", seed)
        salt = fields.get("cache_salt", "")
        if not isinstance(salt, str):
            raise _wrong("cache_salt", "a string", salt)
        stop = _stops(fields.get("stop", [])) + defaults.stop
        biases = _biases(fields.get("logit_bias", {}), self._vocabulary)
        prompt = self._prompt(chat.text if chat else fields["prompt"], chat)
        max_tokens, open_ended = self._max_tokens(fields.get("max_tokens"), chat)
        return Request(
            prompt,
            min(max_tokens, self._max_length - len(prompt)),
            temperature,
            top_p,
            seed,
            stop,
            salt,
            top_k=max(top_k, 0),
            min_p=min_p,
            filters=defaults.filters,
            rules=defaults.rules(len(prompt)),
            repetition_penalty=repetition,
            frequency_penalty=frequency,
            presence_penalty=presence,
            logit_bias=biases | dict.fromkeys(chat.forbidden if chat else (), -math.inf),
            logprobs=logprobs,
            grammar=grammar,
            chat=chat is not None,
            # Under a grammar, looking for reasoning also means allowing it.
            tags=chat.tags if chat and (chat.reasons or not grammar) else None,
            opened=chat is not None and chat.opened,
            stream_reasoning=_switch("stream_reasoning", fields),
            require_json=_switch("require_json", fields),
            new_call_reader=new_call_reader,
            open_ended=open_ended,
            is_sampled=temperature > 0 and "seed" not in fields,
        )

    def _max_tokens(self, given: object, chat: Chat | None) -> tuple[int, bool]:
        """The longest output, and whether it is a bound that the output will seldom reach."""
        bound = self._defaults.max_tokens or NO_TOKEN_LIMIT
        if given is None:
            reasons = bool(chat and chat.reasons)
            return min(_DEFAULT_WITH_REASONING if reasons else DEFAULT_MAX_TOKENS, bound), reasons
        if type(given) is not int or given < 1:
            raise _wrong("max_tokens", "a whole number of at least 1", given)
        return (bound, True) if given == NO_TOKEN_LIMIT else (given, False)

    def _chat(self, fields: dict[str, Any], offer: Offer | None) -> Chat | None:
        if ("prompt" in fields) == ("messages" in fields):
            raise ValueError("the input must have either prompt or messages")
        variables, effort = fields.get("chat_template_kwargs", {}), fields.get("reasoning_effort")
        if "messages" in fields:
            return self._template.render(fields["messages"], variables, effort, offer)
        if offer and not offer.required:
            raise ValueError(
                'tool_choice "auto" works through the chat template; '
                "send messages, not prompt, or require a call"
            )
        is_met = effort is None or (effort == "none" and not self._template.reasons_by_default)
        if variables or not is_met:
            name = "chat_template_kwargs" if variables else "reasoning_effort"
            raise ValueError(f"{name} works through the chat template; send messages, not prompt")
        return None

    def _prompt(self, text: object, chat: Chat | None) -> list[int]:
        if not isinstance(text, str):
            raise _wrong("prompt", "a string", text)
        # The gateway knows a prompt that is too long by the words of the next two errors.
        # Tokenising takes about a second a megabyte, during which no other sequence moves.
        if len(text) > self._max_characters:
            raise ValueError(f"the prompt has {len(text)} characters, but {self._limit}")
        tokens = chat.tokenize() if chat else self._encode(text, add_special_tokens=True)
        # The caller may have rendered a chat template, which writes its own start token.
        if not chat and self._start and tokens[: 2 * len(self._start)] == 2 * self._start:
            tokens = self._encode(text, add_special_tokens=False)
        if not text or not tokens:
            raise ValueError("the prompt is empty; it needs at least 1 token")
        if len(tokens) >= self._max_length:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens and the output needs at least 1, "
                f"but {self._limit}"
            )
        # On a GPU, an index past the embeddings would poison the device.
        if max(tokens) >= self._vocabulary:
            raise ValueError(
                f"the prompt has token {max(tokens)}, but the model knows only {self._vocabulary}"
            )
        return tokens

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        encode = self._tokenizer.encode
        tokens: list[int] = encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return tokens


def invalid_input(error: ValueError) -> Failure:
    return Failure("error", "invalid_input", str(error), "ValueError")


def _fields(value: object) -> dict[str, Any]:
    if isinstance(value, str):
        return {"prompt": value}
    if not isinstance(value, dict):
        raise _wrong("the input", "a string, or an object with prompt or messages", value)
    for key in value:
        if key not in _KEYS:
            raise ValueError(f"the key {key!r:.50} is unknown; the keys are {', '.join(_KEYS)}")
    return {key: item for key, item in value.items() if item is not None}


def _number(name: str, value: Any, minimum: float, maximum: float, or_else: str = "") -> float:
    if type(value) not in (int, float) or not minimum <= value <= maximum:
        raise _wrong(name, f"a number from {minimum} to {maximum}{or_else}", value)
    return float(value)


def _biases(value: object, vocabulary: int) -> dict[int, float]:
    if not isinstance(value, dict):
        raise _wrong("logit_bias", "an object from token ids to numbers", value)
    if len(value) > _MAX_BIASES:
        raise ValueError(f"logit_bias has {len(value)} tokens; the limit is {_MAX_BIASES}")
    biases = {}
    for key, bias in value.items():
        # JSON's keys are strings.
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        if type(token) is not int or not 0 <= token < vocabulary:
            raise _wrong("each key of logit_bias", f"a token id from 0 to {vocabulary - 1}", token)
        biases[token] = _number("each value of logit_bias", bias, -100, 100)
    return biases


def _logprobs(value: object) -> int | None:
    if isinstance(value, bool):
        return 0 if value else None
    if not isinstance(value, int) or not 0 <= value <= MAX_TOP:
        raise _wrong("logprobs", f"true, or a whole number from 0 to {MAX_TOP}", value)
    return value


def _answer_rule(fields: dict[str, Any]) -> Rule | None:
    match fields.get("json_schema"), fields.get("regex"):
        case None, None:
            return None
        case dict(schema), None:
            return schema_rule(schema)
        case None, str(regex):
            return regex_rule(regex)
        case schema, None:
            raise _wrong("json_schema", "an object", schema)
        case None, regex:
            raise _wrong("regex", "a string", regex)
    raise ValueError("the input may have json_schema or regex, but not both")


def _stops(value: object) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else value
    if (
        not isinstance(stops, list)
        or len(stops) > _MAX_STOPS
        or not all(isinstance(stop, str) and 0 < len(stop) <= _MAX_STOP_LENGTH for stop in stops)
    ):
        raise ValueError(
            f"stop must be a string or a list of at most {_MAX_STOPS}, "
            f"each of 1 to {_MAX_STOP_LENGTH} characters"
        )
    return tuple(stops)


def _switch(name: str, fields: dict[str, Any]) -> bool:
    if not isinstance(value := fields.get(name, False), bool):
        raise _wrong(name, "true or false", value)
    return value


def _wrong(name: str, wanted: str, value: object) -> ValueError:
    # Errors reach the log, so only numbers are quoted.
    shown = repr(value) if isinstance(value, int | float) else type(value).__name__
    return ValueError(f"{name} must be {wanted}, not {shown}")
