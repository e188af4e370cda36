"""JSON as jitney writes it for other programs: in files, on standard output and in events."""

import math
from collections.abc import Sequence

from . import codec

_LINE_BREAKS = [(mark.encode(), b"\\u%04x" % ord(mark)) for mark in "\x85\u2028\u2029"]
"""JSON allows these in a text, but `str.splitlines` and other readers of lines split at them."""
_NEVER_INFINITE = {str, int, bool, type(None)}


def json_line(value: object) -> bytes:
    """A value as one line of JSON Lines, with its line end. Raises CodecError."""
    return on_one_line(to_json(value)) + b"\n"


def json_lines(values: Sequence[object]) -> bytes:
    """`json_line` for many values, at a fraction of the cost."""
    lines = codec.encode_all(values, "json") or [*map(to_json, values)]
    if _has_null(joined := b"\n".join(lines)) and _has_infinity(list(values)):
        joined = b"\n".join(map(to_json, values))
    return on_one_line(joined) + b"\n"


def on_one_line(encoded: bytes) -> bytes:
    """Compact JSON, with an escape for each character that some reader takes for a line's end."""
    if not encoded.isascii():
        for mark, escape in _LINE_BREAKS:
            if mark[-1] in encoded:  # A search for one byte is many times faster.
                encoded = encoded.replace(mark, escape)
    return encoded


def to_json(value: object) -> bytes:
    """A value as compact JSON. Raises CodecError.

    JSON has no number for NaN or an infinity. NaN, which stands for a missing number, is null.
    An infinity is the text "Infinity" or "-Infinity", which most languages can parse as a float.
    """
    encoded = codec.encode(value, "json")
    if _has_null(encoded) and _has_infinity(value):
        return codec.encode(_with_named_infinities(value), "json")
    return encoded


def _has_null(encoded: bytes) -> bool:
    """msgspec writes null for an infinity. Stopping at the last n spares a search of a vector."""
    return encoded.find(b"null", 0, encoded.rfind(b"n") + 4) >= 0


def _has_infinity(value: object) -> bool:
    level = [value]
    for item in level:
        if type(item) in _NEVER_INFINITE:
            continue
        if isinstance(item, dict):
            level += item.values()
        elif isinstance(item, list):
            level += item
        elif isinstance(item, float):
            if math.isinf(item):
                return True
        elif hasattr(item, "tolist"):
            level.append(item.tolist())
    return False


def _with_named_infinities(value: object) -> object:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _with_named_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_with_named_infinities, value)]
    if isinstance(value, float) and math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    return value
