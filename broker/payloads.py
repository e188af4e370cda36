"""A list of strings in the form that scripts can cut without a loop. See lua/lib/payloads.lua."""

import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Self

from .redis.calls import Argument, uncopied

_WIDTH = 4


class Payloads(NamedTuple):
    """The strings joined, and where each of them starts and the last one ends."""

    offsets: bytes
    data: bytes

    @classmethod
    def of(cls, items: Sequence[bytes]) -> Self:
        offsets = accumulate(map(len, items), initial=0)
        return cls(struct.pack(f">{len(items) + 1}I", *offsets), b"".join(items))

    @classmethod
    def decode(cls, encoded: bytes) -> tuple[Self, bytes]:
        """A list that was stored as one string, and its label."""
        count, label, rest = encoded.split(b"\n", 2)
        data_start = _WIDTH * (int(count) + 1)
        return cls(rest[:data_start], rest[data_start:]), label

    @property
    def length(self) -> int:
        return len(self.offsets) // _WIDTH - 1

    @property
    def blobs(self) -> tuple[Argument, Argument]:
        return self.offsets, uncopied(self.data)

    def encode(self, label: bytes = b"") -> bytes:
        return b"%d\n%s\n%s%s" % (self.length, label, self.offsets, self.data)

    def items(self) -> list[bytes]:
        bounds, data = self._bounds(), self.data
        return [data[start:end] for start, end in zip(bounds, bounds[1:], strict=False)]  # noqa: RUF007

    def slice(self, first: int, count: int) -> "Payloads":
        bounds = self._bounds()
        offsets = self.offsets[_WIDTH * first : _WIDTH * (first + count + 1)]
        return Payloads(offsets, self.data[bounds[first] : bounds[first + count]])

    def _bounds(self) -> Sequence[int]:
        offsets = struct.unpack(f">{self.length + 1}I", self.offsets)
        return [offset - offsets[0] for offset in offsets] if offsets[0] else offsets


def encode_column(values: Sequence[bytes]) -> bytes:
    """What differs among the tasks of an entry. A column with no values is empty."""
    return Payloads.of(values).encode() if any(values) else b""


def decode_column(encoded: bytes) -> list[bytes]:
    return Payloads.decode(encoded)[0].items() if encoded else []
