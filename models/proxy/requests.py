"""From a task's input to a request for the server. Anything else is a ValueError."""

import hashlib
import re
from typing import Any, NamedTuple, Self

from ...base.values import codec
from ...config.built_ins import NO_TOKEN_LIMIT
from .media import refuse_media_urls
from .stored import refuse_stored_state

_SAY_OK = [{"role": "user", "content": "Say OK."}]
_CANARIES: dict[str, dict[str, object]] = {
    "/chat/completions": {"messages": _SAY_OK, "max_completion_tokens": 16},
    "/completions": {"prompt": "OK", "max_tokens": 1},
    "/embeddings": {"input": "OK"},
    "/responses": {"input": "Say OK.", "max_output_tokens": 16, "store": False},
    "/messages": {"messages": _SAY_OK, "max_tokens": 16},
    "/messages/count_tokens": {"messages": _SAY_OK},
}
"""Each path that a task may ask for, with the least request that any working server takes there."""
_DEFAULTS = {"max_tokens": 256, "temperature": 0}
"""The defaults of `generate`, which are sent because a server has others."""
_GENERATE_KEYS = (
    *("prompt", "messages", "max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias"),
    *("json_schema", "require_json", "cache_salt", "chat_template_kwargs", "reasoning_effort"),
    *("tools", "tool_choice", "parallel_tool_calls"),
)
_NO_COMMON_SHAPE = ("regex", "logprobs")
_OPERATORS_FIELDS = (
    *("models", "fallbacks", "lora", "lora_path", "api_base", "api_key"),
    *("kv_transfer_params", "id_slot"),
)
"""With these, some servers let a request choose another model or host, or another's cache."""
_HEADERS = ("anthropic-version", "anthropic-beta")
_HEADER_VALUE = re.compile(r"[ -~]{1,2048}")
_NOT_SAMPLED = ("/embeddings", "/messages/count_tokens")


class Request(NamedTuple):
    """What is posted for one task."""

    path: str
    body: bytes
    streams: bool
    is_whole: bool
    """The task gave the body, and gets the server's JSON. Else it speaks as to `generate`."""
    salt: str = ""
    """What keeps a tenant's prompts apart in the server's cache. `body` does not hold it."""
    model: object = None
    """The one that `body` names, if it names any."""
    is_sampled: bool = False
    """Whether the server may draw its answer at random, with a seed of its own."""
    require_json: bool = False
    headers: tuple[tuple[str, str], ...] = ()
    """The task's own."""

    @property
    def is_anthropics(self) -> bool:
        return self.path.startswith("/messages")

    def canary(self) -> "Request":
        """A trivial request for the same path and model, which holds nothing of the task's."""
        model = {} if self.model is None else {"model": self.model}
        return Request(self.path, codec.encode(_CANARIES[self.path] | model, "json"), False, True)

    def salted(self, reuses_prompts: bool = True) -> Self:
        """A server that would ignore the salt must be told to reuse no cached prompt at all."""
        added = {"cache_salt": self.salt} | ({} if reuses_prompts else {"cache_prompt": False})
        comma = b"," if self.body != b"{}" else b""
        return self._replace(body=self.body[:-1] + comma + codec.encode(added, "json")[1:])


class RequestReader(NamedTuple):
    """Makes the requests of one queue, under its operator's settings."""

    queue: str
    model: str | None
    allow_media_urls: bool

    def read(self, value: object, tenant: bytes, streams: bool) -> Request:
        fields = {"prompt": value} if isinstance(value, str) else value
        if not isinstance(fields, dict):
            raise ValueError(
                "the input must be a string, or an object with path and body, prompt or messages; "
                f"not {type(value).__name__}"
            )
        is_whole = "path" in fields or "body" in fields
        path, body = _whole(fields) if is_whole else _as_for_generate(fields, streams)
        refuse_stored_state(path, body)
        if not self.allow_media_urls:
            refuse_media_urls(body)
        if self.model is not None:
            body = _without(body, "model") | {"model": self.model}
        salt = ""
        if tenant:
            self._refuse_operators_choices(body)
            salt = hashlib.sha256(codec.encode([tenant, body.get("cache_salt")])).hexdigest()
            body = _without(_without(body, "cache_salt"), "cache_prompt")
        encoded, model = codec.encode(body, "json"), body.get("model")
        streams = bool(body.get("stream"))
        is_sampled, require_json = _is_sampled(path, body), bool(fields.get("require_json"))
        request = Request(path, encoded, streams, is_whole, salt, model, is_sampled, require_json)
        return request._replace(headers=_headers(fields.get("headers")))

    def _refuse_operators_choices(self, body: dict[Any, Any]) -> None:
        for key, value in body.items():
            name = str(key).casefold()
            if name == "model" and value not in (self.model, self.queue):
                raise ValueError(
                    f"only the operator picks the model, so {key} must be the queue's name, "
                    f"{self.queue!r}, and not {value!r:.50}"
                )
            if name in _OPERATORS_FIELDS and value is not None:
                raise ValueError(f"a tenant's request may not have {key}; only the operator's may")


def _is_sampled(path: str, body: dict[Any, Any]) -> bool:
    """Servers sample unless they are told not to, and some take a negative seed for none."""
    has_seed = type(seed := body.get("seed")) is int and seed >= 0
    return not (path in _NOT_SAMPLED or body.get("temperature") == 0 or has_seed)


def _without(body: dict[Any, Any], name: str) -> dict[Any, Any]:
    """A server that is written in Go reads a name in any case, so "Model" must go too."""
    return {key: value for key, value in body.items() if str(key).casefold() != name}


def _whole(fields: dict[Any, Any]) -> tuple[str, dict[Any, Any]]:
    path, body = fields.get("path"), fields.get("body")
    if not isinstance(path, str) or path not in _CANARIES:
        raise ValueError(f"path must be exactly one of {', '.join(_CANARIES)}")
    if not isinstance(body, dict):
        raise ValueError(f"body must be an object, not {type(body).__name__}")
    headers = ("headers",) if path.startswith("/messages") else ()
    _refuse_unknown_keys(fields, ("path", "body", *headers))
    return path, body


def _headers(given: object) -> tuple[tuple[str, str], ...]:
    if given is None:
        return ()
    if not isinstance(given, dict) or not all(name in _HEADERS for name in given):
        raise ValueError(f"headers must be an object with only {' and '.join(_HEADERS)}")
    for name, value in given.items():
        if not (isinstance(value, str) and _HEADER_VALUE.fullmatch(value)):
            raise ValueError(f"the header {name} must be 1 to 2048 printable ASCII characters")
    return tuple(given.items())


def _as_for_generate(fields: dict[Any, Any], streams: bool) -> tuple[str, dict[Any, Any]]:
    for key in _NO_COMMON_SHAPE:
        if fields.get(key) is not None and fields[key] is not False:
            raise ValueError(
                f"proxy does not take {key} in this form, since servers differ on it; "
                "send path and body, in the server's own terms"
            )
    fields = {key: one for key, one in fields.items() if key not in _NO_COMMON_SHAPE}
    _refuse_unknown_keys(fields, _GENERATE_KEYS)
    body: dict[str, Any] = _DEFAULTS | {key: one for key, one in fields.items() if one is not None}
    if not isinstance(body.pop("require_json", False), bool):
        raise ValueError("require_json must be true or false")
    if ("prompt" in body) == ("messages" in body):
        raise ValueError("the input must have either prompt or messages")
    if not isinstance(body.get("prompt", ""), str):
        raise ValueError(f"prompt must be a string, not {type(body['prompt']).__name__}")
    if body["max_tokens"] == NO_TOKEN_LIMIT:
        body["max_tokens"] = None  # Left out, it would be 16 for a prompt.
        if "messages" in body:
            del body["max_tokens"]
    if isinstance(body.get("stop"), str):  # llama.cpp ignores one that is not in a list.
        body["stop"] = [body["stop"]]
    if "json_schema" in body:
        described = {"name": "output", "schema": body.pop("json_schema")}
        body["response_format"] = {"type": "json_schema", "json_schema": described}
    if isinstance(body.get("tool_choice"), dict):
        body |= _only_the_named_tool(body.get("tools"), body["tool_choice"])
    if streams:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return "/completions" if "prompt" in body else "/chat/completions", body


def _only_the_named_tool(tools: object, choice: object) -> dict[str, object]:
    """llama.cpp takes a choice that names a tool for "auto", but it enforces "required"."""

    def name_of(tool: object) -> object:
        match tool:
            case {"function": {"name": name}}:
                return name
        return None

    listed = tools if isinstance(tools, list) else []
    if not (named := [tool for tool in listed if name_of(tool) == name_of(choice)]):
        raise ValueError("tool_choice names no function that is among the tools")
    return {"tools": named, "tool_choice": "required", "parallel_tool_calls": False}


def _refuse_unknown_keys(fields: dict[Any, Any], known: tuple[str, ...]) -> None:
    for key in fields:
        if key not in known:
            raise ValueError(
                f"the key {key!r:.50} is unknown; the keys are {', '.join(known)}. "
                "A server's other parameters go in body, beside path"
            )
