"""JSON as jitney writes it for other programs: in files, on standard output and in events."""

import math

from . import codec

_LINE_BREAKS = [(mark.encode(), b"\\u%04x" % ord(mark)) for mark in "\x85\u2028\u2029"]
"""JSON allows these in a text, but `str.splitlines` and other readers of lines split at them."""
_NEVER_INFINITE = {str, int, bool, type(None)}


def json_line(value: object) -> bytes:
    """A value as one line of JSON Lines, with its line end. Raises CodecError."""
    return on_one_line(to_json(value)) + b"\n"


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
    # msgspec writes null for one. Stopping at the last n spares a slow search through a vector.
    if encoded.find(b"null", 0, encoded.rfind(b"n") + 4) >= 0 and _has_infinity(value):
        return codec.encode(_with_named_infinities(value), "json")
    return encoded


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
