"""The kinds of value that settings have: how each is read from text, and what it may be."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from ..base.names import check_name

_DEVICE = re.compile(r"cpu|mps|(cuda|xpu)(:\d+)?")


def items(value: Any) -> Any:
    """Text holds a list as "a,b" or as JSON."""
    if not isinstance(value, str):
        return [value] if isinstance(value, int) else value
    if value.lstrip().startswith("["):
        return json.loads(value)
    return [item.strip() for item in value.split(",") if item.strip()]


def parse_devices(value: Any) -> tuple[str, ...]:
    devices = items(value)
    if not isinstance(devices, list | tuple):
        raise ValueError("it must list devices, such as cuda:0,cuda:1")
    for device in devices:
        if not isinstance(device, str) or not _DEVICE.fullmatch(device):
            raise ValueError(f"{device!r} is not a device; write cpu, cuda:N, xpu:N or mps")
    if not devices:
        raise ValueError("it must name at least one device")
    return tuple(f"{device}:0" if device in ("cuda", "xpu") else device for device in devices)


def table(value: Any) -> Any:
    """Text holds a table as "a=1,b=2" or as JSON; a list holds one KEY=VALUE in each item."""
    if _is_json_table(value):
        return json.loads(value, object_pairs_hook=_without_repeats)
    if not isinstance(value, str | list):
        return value
    return _without_repeats([(key, _json_or_text(text)) for key, text in _pairs(value)])


def table_of_texts(value: Any) -> Any:
    """A table in which a key has several texts, as a list or by being written several times."""
    if _is_json_table(value):
        pairs = json.loads(value, object_pairs_hook=tuple)
    elif isinstance(value, str | list):
        pairs = [(key, text.strip()) for key, text in _pairs(value)]
    elif isinstance(value, dict):
        pairs = value.items()
    else:
        return value
    texts: dict[str, list[Any]] = {}
    for key, own in pairs:
        texts.setdefault(key, []).extend(own if isinstance(own, list | tuple) else [own])
    return texts


def _is_json_table(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("{")


def _pairs(value: str | list[Any]) -> Iterator[tuple[str, str]]:
    for pair in items(value):
        key, equals, text = str(pair).partition("=")
        if not equals or not key.strip():
            raise ValueError("each entry must be KEY=VALUE")
        yield key.strip(), text


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError:
        return text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values; keep one")
    return found


def lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def number_as_text(value: Any) -> Any:
    """Only a whole number: 1.10 has lost its last digit by now."""
    return str(value) if type(value) is int else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


# The upper bounds keep every figure exact in Lua, whose numbers are doubles.
Count = Annotated[int, Field(ge=1, le=10**12), BeforeValidator(_not_boolean)]
Tokens = Annotated[int, Field(ge=0, le=10**15), BeforeValidator(_not_boolean)]
Amount = Annotated[float, Field(ge=0, le=1e9), BeforeValidator(_not_boolean)]
Positive = Annotated[float, Field(ge=0.001, le=1e9), BeforeValidator(_not_boolean)]
Amounts = Annotated[dict[str, Positive], BeforeValidator(table)]
Version = Annotated[str, AfterValidator(lambda text: check_name(text, "it"))]
