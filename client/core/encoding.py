"""Encodes a caller's ids, inputs and options for Redis, and rejects what cannot be sent."""

import base64
import json
import secrets
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache

import pydantic

from ...base.errors import TaskRejected
from ...base.options import DEFAULTS, Options, check_length, read_options
from ...base.tracing.context import current_traceparent
from ...base.values import codec

_TABLE_ROWS = {
    "to_pylist": ".to_pylist()",
    "to_dicts": ".to_dicts()",
    "to_dict": '.to_dict("records")',
}
"""How to get the rows of a table of pyarrow, polars and pandas, by the method that tells which."""


class InvalidInputs(TaskRejected, TypeError):
    """One value was given in the place of many inputs."""


def timed_id() -> str:
    """A random id that begins with the time, so that ids sort by age."""
    random = base64.b32encode(secrets.token_bytes(10)).decode().lower()
    return f"{time.time_ns() // 10**6:011x}{random}"


def encode_id(task_id: object) -> bytes:
    text = _text("id", task_id)
    check_length("id", text)
    return text.encode()


def check_inputs(inputs: object) -> None:
    """Refuse what can be iterated, but yields letters, keys or columns in place of inputs."""
    kind = type(inputs)
    yields_fields = getattr(kind, "__iter__", None) is pydantic.BaseModel.__iter__
    if yields_fields or isinstance(inputs, str | bytes | bytearray | memoryview):
        advice = "put a single input in a list, as in [value]"
    elif isinstance(inputs, Mapping):
        advice = "put a single input in a list, as in [value], or pass its .values()"
    elif hasattr(kind, "columns") and hasattr(kind, "shape"):
        rows = next((call for name, call in _TABLE_ROWS.items() if hasattr(kind, name)), "")
        advice = f"pass the values of one column, or the rows as dicts{rows and ', with '}{rows}"
    else:
        return
    raise InvalidInputs(
        f"the inputs must be an iterable of inputs, not one {kind.__name__}; {advice}"
    )


def encode_input(value: object, payload: bytes = b"") -> bytes:
    """Give the `payload` if the value has been encoded, but not checked."""
    try:
        payload = payload or codec.encode(value, codec.INPUT)
        codec.check_depth(value, payload)
    except codec.CodecError as error:
        raise TaskRejected(f"the input cannot be sent: {error}") from None
    return payload


def encode_inputs(values: Sequence[object]) -> Sequence[bytes | TaskRejected]:
    payloads = codec.encode_all(values, codec.INPUT)
    if payloads and max(map(len, payloads)) <= codec.MAX_DEPTH:
        return payloads
    encoded: list[bytes | TaskRejected] = []
    for index, value in enumerate(values):
        try:
            encoded.append(encode_input(value, payloads[index] if payloads else b""))
        except TaskRejected as error:
            encoded.append(error)
    return encoded


def check_options(options: Mapping[str, object], defaults: Options = DEFAULTS) -> Options:
    """A caller's keywords as options. Raises TaskRejected."""
    return _read_options(_as_fields(options), defaults)


def options_or_refusal(options: Mapping[str, object]) -> Options | TaskRejected:
    """For many inputs, each of which is refused in its place if an option is wrong.

    Only keywords that cannot be a task's fields at all make this raise.
    """
    fields = _as_fields(options)
    try:
        return _read_options(fields, DEFAULTS)
    except TaskRejected as refusal:
        return refusal


def _as_fields(options: Mapping[str, object]) -> tuple[tuple[str, str], ...]:
    """With no `traceparent`, the tasks carry the caller's current trace context, if it has one."""
    if options.get("id") is not None:
        raise TaskRejected("id names one task; to choose ids, call submit for each")
    for name in ("input", "codec"):
        if name in options:
            raise TaskRejected(f"{name} is not an option: the client sets it")
    if options.get("traceparent") is None and (traceparent := current_traceparent()):
        options = {**options, "traceparent": traceparent}
    fields = []
    for name, value in options.items():
        if name == "then" and isinstance(value, list | tuple):
            value = json.dumps(value, ensure_ascii=False, default=repr)
        if name == "notify" and not isinstance(value, str | bytes | None):
            raise TaskRejected(f"notify must be the name of one queue, not {value!r}")
        if name != "id":
            fields.append((name, "" if value is None else _text(name, value)))
    return tuple(fields)


_read_options = lru_cache(maxsize=256)(read_options)


def _text(name: str, value: object) -> str:
    try:
        return (value if isinstance(value, bytes) else str(value).encode()).decode()
    except UnicodeError:
        raise TaskRejected(f"{name} must be valid Unicode text, not {value!r}") from None
