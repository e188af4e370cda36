"""A large JSON body, parsed in memory that is a small multiple of its size.

As Python objects, JSON can take 30 times its size, and a parser stalls every thread until it is
done. So a task's input, which may hold any number of values, is turned into msgpack a piece at a
time. The rest of the body may hold only a limited number.
"""

import json
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec

from ...base.errors import TaskRejected
from ...base.values import codec
from .. import limits
from ..errors import ApiError
from .outline import Outline

_PIECE_BYTES = 2**16
_MAX_LENIENT_BYTES = 2**21
_TOO_MANY_FIELDS = 100
"""No route has so many, so such a body is not searched for an input."""
_LIST, _OBJECT, _TEXT = b"[]", b"{}", b'""'
_HEADS = {
    _LIST: (0x90, 16, {2: 0xDC, 4: 0xDD}),
    _OBJECT: (0x80, 16, {2: 0xDE, 4: 0xDF}),
    _TEXT: (0xA0, 32, {1: 0xD9, 2: 0xDA, 4: 0xDB}),
}
"""msgpack's first byte for a short value, the length at which that ends, and those for longer."""


class EncodedInput:
    """An input as msgpack. It can be encoded only once, since it then lets go of its bytes."""

    __slots__ = ("_data",)

    def __init__(self, data: bytearray) -> None:
        self._data = data

    def model_dump(self) -> msgspec.Raw:
        """The codec calls this on a value of a type that it does not know."""
        raw = msgspec.Raw(self._data)
        del self._data
        return raw


def parse(text: bytearray, free_form: str | None) -> Any:
    """Parse a body, and overwrite it. `free_form` is `input` or `inputs`, if it has such a field.

    Each input comes as an EncodedInput, or as a TaskRejected if it cannot be sent.
    """
    if (encoding := json.detect_encoding(text)) != "utf-8":
        text[:] = text.decode(encoding).encode()
    encoded = _Transcoder(text).take_out(free_form)
    fields = _decode(text, slice(0, len(text)))
    return fields | encoded if encoded else fields


def encoded_text(utf8: bytes) -> msgspec.Raw:
    return msgspec.Raw(_head(_TEXT, len(utf8)) + utf8)


class _Transcoder:
    """Turns the inputs in one body into the bytes that encoding their parsed values would give."""

    def __init__(self, text: bytearray) -> None:
        self._text = text
        self._outline = Outline(text)

    def take_out(self, name: str | None) -> dict[str, object]:
        """Check the number of other values, encode the field, and leave a 0 in its place."""
        span = self._find(name) if name else None
        before, after = (span.start, span.stop) if span else (0, 0)
        others = map(self._outline.count, (slice(0, before), slice(after, len(self._text))))
        if (count := sum(others)) > limits.MAX_ITEMS:
            message = (
                f"the body has {count} values{f' outside {name}' if name else ''}; "
                f"the limit is {limits.MAX_ITEMS}, so send fewer in one request"
            )
            raise ApiError(400, "invalid_request", message)
        if not (name and span):
            return {}
        encoded = self._input(span, 1) if name == "input" else self._inputs(span)
        self._text[span] = b"0".ljust(after - before)
        return {name: encoded}

    def _find(self, name: str) -> slice | None:
        inside = self._outline.inside(slice(0, len(self._text)), _OBJECT) or slice(0, 0)
        members, found = list(islice(self._outline.items(inside, 1), _TOO_MANY_FIELDS)), None
        for member in members if len(members) < _TOO_MANY_FIELDS else ():
            key, value = self._key_and_value(member)
            if _is_small(key) and self._load(key, _LIST) == [name]:
                found = value
        return found

    def _inputs(self, span: slice) -> list[object] | None:
        if (inside := self._outline.inside(span, _LIST)) is None:
            return None
        items = list(islice(self._outline.items(inside, 2), limits.MAX_INPUTS + 1))
        if len(items) > limits.MAX_INPUTS:
            message = f"inputs: a batch has at most {limits.MAX_INPUTS}; send several batches"
            raise ApiError(400, "invalid_request", message, "inputs")
        return [self._input(item, 2) for item in items]

    def _input(self, span: slice, depth: int) -> EncodedInput | TaskRejected:
        out, reason = bytearray(), f"it is nested deeper than {codec.MAX_DEPTH} levels"
        if not self._outline.reaches(span, depth + codec.MAX_DEPTH + 1):
            try:
                self._encode(span, depth, out)
                return EncodedInput(out)
            except codec.CodecError as error:
                reason = str(error)
        return TaskRejected(f"the input cannot be sent: {reason}")

    def _encode(self, span: slice, depth: int, out: bytearray) -> None:
        """Append one value, which lies inside `depth` lists and objects."""
        if not _is_small(span):
            for brackets in (_LIST, _OBJECT):
                if inside := self._outline.inside(span, brackets):
                    return self._encode_items(inside, brackets, depth + 1, out)
            if self._outline.inside(span, _TEXT) or self._outline.count(span) == 0:
                return out.extend(codec.encode(_decode(self._text, span)))
            raise _not_json("a bracket or a quote has no partner", span.start)
        return out.extend(codec.encode(self._load(span)))

    def _encode_items(self, inside: slice, brackets: bytes, depth: int, out: bytearray) -> None:
        start, count = len(out), 0
        for span in self._outline.items(inside, depth, _PIECE_BYTES):
            if not _is_small(span):
                for part in self._key_and_value(span) if brackets == _OBJECT else [span]:
                    self._encode(part, depth, out)
                count += 1
            elif run := self._load(span, brackets):
                out += codec.encode(run)[len(_head(brackets, len(run))) :]
                count += len(run)
            else:
                raise _not_json("Expecting value", span.stop)
        out[start:start] = _head(brackets, count)

    def _key_and_value(self, member: slice) -> tuple[slice, slice]:
        if pair := self._outline.key_and_value(member):
            return pair
        raise _not_json("Expecting a quoted name and ':'", member.start)

    def _load(self, span: slice, brackets: bytes = b"  ") -> Any:
        """Python's own parser reads pieces, as it does small bodies, since it takes NaN."""
        piece = brackets[:1] + self._text[span] + brackets[1:]
        try:
            return json.loads(piece.decode(errors="surrogatepass"))
        except json.JSONDecodeError as error:
            raise _not_json(error.msg, span.start + error.pos - 1) from None


def _decode(text: bytearray, span: slice) -> Any:
    """msgspec reads what is long, since it makes no wide copy of the text.

    It takes neither NaN nor half a surrogate pair. So Python's parser, which reads small bodies,
    has the last word on a text that is short enough for it to copy.
    """
    view = memoryview(text)[span]
    try:
        return msgspec.json.decode(view)
    except msgspec.DecodeError as error:
        reason = str(error)
    if len(view) <= _MAX_LENIENT_BYTES:
        with suppress(ValueError):
            return json.loads(str(view, "utf-8"))
    where = f", in the value at character {span.start}" if span.start else ""
    raise ApiError(400, "invalid_json", f"the body is not JSON: {reason}{where}")


def _is_small(span: slice) -> bool:
    return bool(span.stop - span.start <= _PIECE_BYTES)


def _head(kind: bytes, length: int) -> bytes:
    short, short_end, longer = _HEADS[kind]
    if length < short_end:
        return bytes([short + length])
    width = min(width for width in longer if length < 256**width)
    return bytes([longer[width]]) + length.to_bytes(width)


def _not_json(reason: str, at: int) -> ApiError:
    return ApiError(400, "invalid_json", f"the body is not JSON: {reason} at character {at}")
