"""Turns a column of Parquet or Arrow into Python's values, with each date and time as exact text.

Python's own types have no nanoseconds, so times are taken from Arrow as integers. A cell with a
date outside the years 1 to 9999 is a BadRow, since few programs could read its text.
"""

import re
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import cache, partial
from typing import Any

import msgspec
import pyarrow as pa

from ..rows import BadRow

_Convert = Callable[[Any], object]
_EPOCH = datetime(1970, 1, 1)
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_IN_RANGE = re.compile(r"(?!0000)\d{4}-|\d\d:")
_MAX_ARROW_SECONDS = 2**38
"""Some years past 9999. Far beyond that, the years in Arrow's text for a time zone wrap around."""
_MAX_NS_SECONDS = 2**63 // 10**9
"""How far from 1970 a timestamp of nanoseconds can be."""


def cells_of(name: str, column: "pa.Array[Any]", in_ms: "pa.Array[Any] | None") -> list[Any]:
    """`in_ms` is the same column with its INT96 timestamps in milliseconds, if it has any."""
    try:
        return _cells(column, in_ms)
    except (OverflowError, ValueError) as error:
        if len(column) > 1:
            ones = (slice(at, at + 1) for at in range(len(column)))
            return [cells_of(name, column[one], in_ms and in_ms[one])[0] for one in ones]
        is_time = isinstance(error, OverflowError)
        reason = "it has a date outside the years 1 to 9999, or a time out of range"
        return [BadRow(f"its cell in {name!r} cannot be read: {reason if is_time else error}")]


def _cells(column: "pa.Array[Any]", in_ms: "pa.Array[Any] | None") -> list[Any]:
    kind = column.type
    if in_ms is not None and pa.types.is_timestamp(kind) and _is_within(in_ms, _MAX_NS_SECONDS):
        in_ms = None
    if in_ms is None and pa.types.is_temporal(kind) and not pa.types.is_duration(kind):
        return _as_arrow_text(column)
    as_integers, convert = _plan(kind)
    if convert is None:
        return column.to_pylist()
    cells = column.view(as_integers).to_pylist()
    if in_ms is not None:
        cells = _unwrapped(cells, in_ms.view(as_integers).to_pylist())
    if pa.types.is_timestamp(kind):
        convert = _int96_text
    return _each(convert, cells)


def _as_arrow_text(column: "pa.Array[Any]") -> list[Any]:
    texts = column.cast(pa.string()).to_pylist()
    has_wrapped = getattr(column.type, "tz", None) and not _is_within(column, _MAX_ARROW_SECONDS)
    if has_wrapped or not all(map(_IN_RANGE.match, filter(None, texts))):
        raise OverflowError
    return texts


def _is_within(timestamps: "pa.Array[Any]", seconds: int) -> bool:
    """Whether each of them is so near to 1970."""
    limit = seconds * 10**9 // _NANOSECONDS[timestamps.type.unit]
    counts = timestamps.view(pa.int64()).to_pylist()
    return max(map(abs, filter(None, counts)), default=0) <= limit


def _unwrapped(fine: Any, coarse: Any) -> Any:
    """A value in nanoseconds, whose times wrap around at 64 bits, set right by its milliseconds."""
    if isinstance(fine, int) and fine != coarse:
        rough = coarse * 10**6
        return rough + (fine - rough + 2**63) % 2**64 - 2**63
    if isinstance(fine, dict):
        return dict(zip(fine, map(_unwrapped, fine.values(), coarse.values()), strict=True))
    return [*map(_unwrapped, fine, coarse)] if isinstance(fine, list | tuple) else fine


@cache
def _plan(kind: Any) -> tuple[Any, _Convert | None]:
    """The type with integers in place of its times, and what makes a cell of such a value.

    That is None if the type has no times.
    """
    if pa.types.is_temporal(kind):
        return pa.int32() if kind.bit_width == 32 else pa.int64(), _time_converter(kind)
    if pa.types.is_map(kind):
        (keys, key), (items, item) = _plan(kind.key_type), _plan(kind.item_type)
        convert = partial(_each, lambda pair: [_maybe(key, pair[0]), _maybe(item, pair[1])])
        return pa.map_(keys, items), convert if key or item else None
    if pa.types.is_struct(kind):
        plans = {field.name: _plan(field.type) for field in kind}
        converters = {name: convert for name, (_, convert) in plans.items() if convert}
        fields = [field.with_type(_plan(field.type)[0]) for field in kind]
        return pa.struct(fields), partial(_each_field, converters) if converters else None
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        items, item = _plan(kind.value_type)
        size = getattr(kind, "list_size", -1)
        lists = pa.large_list(items) if pa.types.is_large_list(kind) else pa.list_(items, size)
        return lists, partial(_each, item) if item else None
    return kind, None


def _maybe(convert: _Convert | None, value: object) -> object:
    return value if value is None or convert is None else convert(value)


def _each(convert: _Convert, values: list[Any]) -> list[Any]:
    return [None if value is None else convert(value) for value in values]


def _each_field(converters: dict[str, _Convert], value: dict[str, Any]) -> dict[str, Any]:
    return value | {name: _maybe(convert, value[name]) for name, convert in converters.items()}


def _time_converter(kind: Any) -> _Convert:
    if pa.types.is_date(kind):
        per_day = 1 if kind.bit_width == 32 else 86_400_000
        return lambda count: (date(1970, 1, 1) + timedelta(count // per_day)).isoformat()
    unit = _NANOSECONDS[kind.unit]
    if pa.types.is_duration(kind):
        return lambda count: _duration_text(count * unit)
    if pa.types.is_time(kind):
        return lambda count: _time_text(count * unit)
    zone = pa.scalar(0, pa.timestamp("s", kind.tz)).as_py().tzinfo
    return lambda count: _timestamp_text(count * unit, zone)


def _timestamp_text(nanoseconds: int, zone: tzinfo | None) -> str:
    seconds, fraction = divmod(nanoseconds, 10**9)
    moment = _EPOCH + timedelta(seconds=seconds)
    text = msgspec.to_builtins(moment.replace(tzinfo=UTC).astimezone(zone) if zone else moment)
    return f"{text[:19]}{_fraction(fraction)}{text[19:]}"


def _int96_text(nanoseconds: int) -> str:
    """As Arrow writes a timestamp of nanoseconds that is a whole cell."""
    seconds, fraction = divmod(nanoseconds, 10**9)
    return f"{_EPOCH + timedelta(seconds=seconds)}.{fraction:09}"


def _time_text(nanoseconds: int) -> str:
    seconds, fraction = divmod(nanoseconds, 10**9)
    if not 0 <= seconds < 86_400:
        raise OverflowError
    return f"{time(*divmod(seconds // 60, 60), seconds % 60)}{_fraction(fraction)}"


def _duration_text(nanoseconds: int) -> str:
    """As in ISO 8601, such as P1DT0.5S."""
    days, rest = divmod(abs(nanoseconds), 86_400 * 10**9)
    seconds, fraction = divmod(rest, 10**9)
    day_part = f"{days}D" if days or not rest else ""
    time_part = f"T{seconds}{_fraction(fraction).rstrip('0')}S" if rest else ""
    return f"{'-' if nanoseconds < 0 else ''}P{day_part}{time_part}"


def _fraction(nanoseconds: int) -> str:
    """The digits after the seconds: none, six or nine."""
    return f".{nanoseconds:09}".removesuffix("000") if nanoseconds else ""
