"""Inputs and outputs as short text, at a cost that does not grow with their size."""

import reprlib
from typing import Any

from ..base.values import codec

MAX_CHARACTERS = 200
_MAX_DECODED_BYTES = 64 * 1024


class _Brief(reprlib.Repr):
    """A repr that shows only the start of each part of a value."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 3, 120, 60

    def repr_ndarray(self, array: Any, level: int) -> str:
        first = ", ".join(f"{number:.4g}" for number in array.flat[:4].tolist())
        return f"array([{first}{', ...' * (array.size > 4)}], shape={array.shape})"


_brief = _Brief().repr


def shorten(text: str) -> str:
    short = text if len(text) <= MAX_CHARACTERS else text[: MAX_CHARACTERS - 3] + "..."
    return short if short.isascii() else short.encode(errors="replace").decode()


def preview(data: bytes, codec_name: str) -> str:
    if codec_name == "json":
        return shorten(data[: 4 * MAX_CHARACTERS].decode(errors="replace"))
    if len(data) <= _MAX_DECODED_BYTES:
        try:
            value = codec.decode(data, codec_name)
        except codec.CodecError:
            pass
        else:
            return shorten(repr(value[:MAX_CHARACTERS]) if type(value) is str else _brief(value))
    return size_of(data)


def size_of(data: bytes) -> str:
    return f"<{len(data):,} bytes>"
