"""Inputs and outputs as bytes: msgpack or JSON, with arrays, and never pickle.

NumPy and pydantic are imported only when one of their values turns up, and torch never.
"""

import struct
import sys
from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta
from typing import Any

import msgspec

from . import tabular

MAX_DEPTH = 100
WITH_TIMES = "msgpack with times"
"""Plain msgpack turns a datetime to UTC, and a date, a time or a datetime with no zone to text.

This keeps them as they are. It is for Celery's tasks; any msgpack is decoded with them.
"""
INPUT = "msgpack, with the times and secrets of pydantic models"
"""For the Python client's inputs, which no public stream shows. They are sent as "msgpack"."""
_ARRAY_EXTENSION, _TIME_EXTENSION, _SECRET_EXTENSION = 1, 2, 3
_HIDDEN = "**********"
_TIMES: dict[str, Any] = {"datetime": datetime, "date": date, "time": time}
_BINARY = (bytes, bytearray, memoryview, msgspec.Raw, msgspec.msgpack.Ext)
_SCALARS = {str, int, float, bool, type(None), *_BINARY}
_BIN_32, _EXT_32 = 0xC6, 0xC9
_ARRAY_KINDS = "biufc"
_CONTAINERS = (list, tuple, dict, set, frozenset)
_COMMON = {*_SCALARS, *_CONTAINERS}
_TOO_DEEP = f"it is nested deeper than {MAX_DEPTH} levels"


class CodecError(ValueError):
    """A value cannot be encoded, or bytes cannot be decoded."""


class _Dumped:
    """Wraps a pydantic dataclass, so that msgspec asks us to encode it."""

    def __init__(self, model: object) -> None:
        self.model = model


def label(codec: str) -> str:
    """The name under which readers know a codec."""
    return "msgpack" if codec == WITH_TIMES else codec


def encode(value: object, codec: str = "msgpack") -> bytes:
    try:
        if _is_pydantic_dataclass(type(value)):  # msgspec would take it for a plain dataclass.
            value = _Dumped(value)
        return _large_array(value, codec) or _ENCODE[codec](value)
    except RecursionError:
        raise CodecError(_TOO_DEEP) from None
    except (TypeError, ValueError, OverflowError, msgspec.EncodeError) as error:
        raise CodecError(str(error)) from None


def decode(data: bytes, codec: str = "msgpack", with_secrets: bool = False) -> Any:
    """Only a handler gets an input's secrets. Whatever shows an input gets asterisks for them."""
    try:
        return (_DECODE_WITH_SECRETS if with_secrets else _DECODE)[codec](data)
    except RecursionError:
        raise CodecError(_TOO_DEEP) from None
    except (TypeError, ValueError, OverflowError, msgspec.DecodeError) as error:
        raise CodecError(str(error)) from None


def decode_input(data: bytes, codec: str) -> Any:
    value = decode(data, codec, with_secrets=True)
    check_depth(value, data)
    return value


def decode_all(inputs: list[bytes], codec: str) -> list[Any] | None:
    """decode_input for a whole batch, at a fraction of the cost. None if any input is bad."""
    try:
        values = list(map(_DECODE_WITH_SECRETS[codec], inputs))
        if max(map(len, inputs)) > MAX_DEPTH:
            for value, data in zip(values, inputs, strict=True):
                check_depth(value, data)
    except Exception:
        return None
    return values


def encode_all(outputs: Sequence[object], codec: str) -> list[bytes] | None:
    """encode for a whole batch. None if any output cannot be encoded."""
    try:
        if _is_large(outputs[0]) or any(map(_is_pydantic_dataclass, set(map(type, outputs)))):
            return [encode(output, codec) for output in outputs]
        return list(map(_ENCODE[codec], outputs))
    except Exception:
        return None


def check_depth(value: object, encoded: bytes) -> None:
    """Refuse a value that is nested too deep. Each level takes at least a byte of `encoded`."""
    if len(encoded) <= MAX_DEPTH or not isinstance(value, _CONTAINERS):
        return
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
            if isinstance(item, _CONTAINERS)
        ]
        if not level:
            return
    raise CodecError(_TOO_DEEP)


def as_array(value: object) -> Any:
    """A NumPy array for an array or a tensor; None for anything else."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy and isinstance(value, numpy.ndarray):
        return value
    if torch and isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return None


def as_rows(outputs: object) -> Sequence[Any] | None:
    """What a handler has returned, as one output for each input. None if it has no rows."""
    if isinstance(outputs, list | tuple):
        return outputs
    array = _as_numbers(outputs)
    if array is None or not array.ndim:
        return tabular.rows(outputs)
    rows: Sequence[Any] = getattr(array, "A", array)  # Each row of a numpy.matrix is a matrix.
    return rows


def _as_numbers(value: object) -> Any:
    """Like as_array, but None also for an array of text, times or objects, which goes as lists."""
    array = as_array(value)
    is_plain = array is not None and array.dtype.kind in _ARRAY_KINDS
    return array if is_plain and not tabular.is_masked(array) else None


def _is_pydantic_dataclass(kind: type) -> bool:
    return kind not in _COMMON and "__is_pydantic_dataclass__" in vars(kind)


def _is_model(value: object) -> bool:
    return isinstance(value, _Dumped) or hasattr(value, "__pydantic_fields_set__")


def _dump(model: object, on_secret: Callable[[Any], object]) -> object:
    from .pydantic_values import dump  # Most handlers need not wait for pydantic.

    return dump(model.model if isinstance(model, _Dumped) else model, on_secret)


def _refuse_secret(_: object) -> object:
    raise TypeError(
        "a pydantic secret is not sent in an output, which others may read; "
        "mark its field exclude=True, or reveal it with a serializer whose when_used is 'always'"
    )


def _as_secret(value: object) -> object:
    return msgspec.msgpack.Ext(_SECRET_EXTENSION, _ENCODE[WITH_TIMES](value))


def _plain(value: Any) -> object:
    """Stand in for a value that msgspec does not know with one that it does."""
    if (plain := tabular.plain(value)) is not value:
        return plain
    if _is_model(value):
        return _dump(value, _refuse_secret)
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if isinstance(value, str):
        return "".join(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise TypeError(
        f"a value of type {type(value).__name__} cannot be sent; "
        "use JSON-like values, bytes or arrays"
    )


def _for_msgpack(value: object) -> object:
    array = _as_numbers(value)
    if array is None:
        return _plain(value)
    array = array.astype(array.dtype.newbyteorder("<"), copy=False)
    body = msgspec.msgpack.encode((array.dtype.str, array.shape, array.tobytes()))
    return msgspec.msgpack.Ext(_ARRAY_EXTENSION, body)


def _for_input(value: object) -> object:
    return _with_times(_dump(value, _as_secret)) if _is_model(value) else _for_msgpack(value)


def _with_times(value: Any) -> object:
    """The value, with an extension in place of each time that plain msgpack would change."""
    kind = type(value)
    if kind in _SCALARS or (kind is datetime and value.utcoffset() == timedelta(0)):
        return value
    if kind in (datetime, date, time):
        return msgspec.msgpack.Ext(_TIME_EXTENSION, f"{kind.__name__} {value.isoformat()}".encode())
    if isinstance(value, dict):
        return {key: _with_times(item) for key, item in value.items()}
    if isinstance(value, _CONTAINERS):
        return value if _SCALARS.issuperset(map(type, value)) else list(map(_with_times, value))
    kept = (*_TIMES.values(), *_BINARY)
    return _with_times(msgspec.to_builtins(value, builtin_types=kept, enc_hook=_for_msgpack))


def _is_large(value: object) -> bool:
    size = getattr(value, "nbytes", None)
    return isinstance(size, int) and 2**20 <= size < 2**31


def _large_array(value: object, codec: str) -> bytes | None:
    """The same bytes as from _for_msgpack, but copied once: msgspec has no Ext made of parts."""
    array = _as_numbers(value) if codec != "json" and _is_large(value) else None
    if array is None:
        return None
    array = array.astype(array.dtype.newbyteorder("<"), order="C", copy=False)
    head = b"\x93" + msgspec.msgpack.encode((array.dtype.str, array.shape))[1:]
    head += struct.pack(">BI", _BIN_32, array.nbytes)
    extension = struct.pack(">BIB", _EXT_32, len(head) + array.nbytes, _ARRAY_EXTENSION)
    return b"".join((extension, head, array))


def _for_json(value: object) -> object:
    array = _as_numbers(value)
    return _plain(value) if array is None else array.tolist()


def _from_extension(code: int, body: memoryview) -> object:
    if code == _TIME_EXTENSION:
        kind, _, text = str(body, "ascii", "replace").partition(" ")
        if kind not in _TIMES:
            raise ValueError("msgpack extension type 2 must hold a datetime, a date or a time")
        return _TIMES[kind].fromisoformat(text)
    if code == _SECRET_EXTENSION:
        return _HIDDEN
    if code != _ARRAY_EXTENSION:
        raise ValueError(f"msgpack extension type {code} is unknown; an array is type 1")
    import numpy

    name, shape, data = _ARRAY_BODY.decode(body)
    dtype = numpy.dtype(name) if name.lstrip("<|").isalnum() else None
    if dtype is None or dtype.kind not in _ARRAY_KINDS:
        raise ValueError(f"an array must hold little-endian numbers or booleans, not {name!r}")
    if any(length < 0 for length in shape):
        raise ValueError(f"an array cannot have the shape {shape}")
    # A bytearray keeps the array writable, which torch.from_numpy expects.
    return numpy.frombuffer(data, dtype).reshape(shape)


def _revealing(code: int, body: memoryview) -> object:
    return _DECODE["msgpack"](body) if code == _SECRET_EXTENSION else _from_extension(code, body)


_ARRAY_BODY = msgspec.msgpack.Decoder(tuple[str, list[int], bytearray])
_ENCODE: dict[str, Callable[[Any], bytes]] = {
    "msgpack": msgspec.msgpack.Encoder(enc_hook=_for_msgpack).encode,
    "json": msgspec.json.Encoder(enc_hook=_for_json).encode,
    INPUT: msgspec.msgpack.Encoder(enc_hook=_for_input).encode,
    WITH_TIMES: lambda value: _ENCODE["msgpack"](_with_times(value)),
}
_DECODE = {
    "msgpack": msgspec.msgpack.Decoder(ext_hook=_from_extension).decode,
    "json": msgspec.json.Decoder().decode,
}
_DECODE[WITH_TIMES] = _DECODE["msgpack"]
_DECODE_WITH_SECRETS = dict.fromkeys(_DECODE, msgspec.msgpack.Decoder(ext_hook=_revealing).decode)
_DECODE_WITH_SECRETS["json"] = _DECODE["json"]
