"""Where the items of a JSON text begin and end, found without building them.

Two libraries come close, and were measured on 8 MiB lists of empty objects or numbers. msgspec's
Raw makes an object for every item of a list, and took 18 to 28 times the text's size in memory,
where the bound is 10 and this takes 3 to 6. ijson keeps the bound, but took 2 to 5 times as long,
and refuses NaN and integers from 2**63, which a small body may hold.
"""

import re
from collections.abc import Iterator

import numpy as np

_BLOCK_BYTES = 2**16
_OPENS, _DEEPEST, _COLON = 128, 126, 255
_IS_SYNTAX = bytes(byte in b'"[]{},:' for byte in range(256))
_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_BLANK = re.compile(rb"[ \t\n\r]*")


class Outline:
    """A JSON text, with a mark for each comma, colon and opening bracket outside its strings.

    A comma's mark is its depth, so a search for one byte finds the end of an item. The outline
    does not check the text: whoever cuts the text by it must parse every part.
    """

    def __init__(self, text: bytearray) -> None:
        self._text = text
        self._marks = bytearray(len(text))
        marks = np.frombuffer(self._marks, np.uint8)
        at = depth = quotes = 0
        while block := text[at : at + _BLOCK_BYTES].replace(b"\\\\", b"..").replace(b'\\"', b".."):
            places = np.frombuffer(block.translate(_IS_SYNTAX), np.bool_).nonzero()[0]
            found = np.frombuffer(block, np.uint8)[places]
            is_quote = found == ord('"')
            found[np.logical_xor.accumulate(is_quote) ^ bool(quotes % 2)] = 0
            steps = _STEP.take(found)
            depths = (steps.cumsum(dtype=np.int32) + depth).clip(1, _DEEPEST).astype(np.uint8)
            marks[at + places] = (
                (found == ord(",")) * depths
                + (steps == 1) * (depths + _OPENS)
                + (found == ord(":")) * np.uint8(_COLON)
            )
            depth += int(steps.sum())
            quotes += int(np.count_nonzero(is_quote))
            at += len(block) + block.endswith(b"\\")  # The byte after that is escaped.

    def count(self, span: slice) -> int:
        """How many values lie inside the span, at any depth. An empty list or object adds one."""
        unmarked = self._marks.count(0, span.start, span.stop)
        return int(span.stop - span.start - unmarked - self._marks.count(_COLON, *_ends(span)))

    def reaches(self, span: slice, depth: int) -> bool:
        return self._marks.find(_OPENS + depth, *_ends(span)) >= 0

    def inside(self, span: slice, brackets: bytes) -> slice | None:
        """What lies between these brackets, if the span has nothing but blanks around them."""
        first, last = self.skip_blanks(span.start), self._text.rfind(brackets[1], *_ends(span))
        if first < last and self._text[first] == brackets[0]:
            return slice(first + 1, last) if self.skip_blanks(last + 1) >= span.stop else None
        return None

    def items(self, inside: slice, depth: int, run_bytes: int = 0) -> Iterator[slice]:
        """Each item of a list or object. Neighbours that fit in `run_bytes` come as one span."""
        start, stop = _ends(inside)
        if self.skip_blanks(start) >= stop:
            return
        while stop - start > run_bytes:
            comma = self._marks.rfind(depth, start, start + run_bytes)
            if comma < 0 and (comma := self._marks.find(depth, start, stop)) < 0:
                break
            yield slice(start, comma)
            start = comma + 1
        yield slice(start, stop)

    def key_and_value(self, member: slice) -> tuple[slice, slice] | None:
        colon = self._marks.find(_COLON, *_ends(member))
        if colon < 0 or self._text[start := self.skip_blanks(member.start)] != ord('"'):
            return None
        return slice(start, colon), slice(colon + 1, member.stop)

    def skip_blanks(self, at: int) -> int:
        blanks = _BLANK.match(self._text, at)
        return blanks.end() if blanks else at


def _ends(span: slice) -> tuple[int, int]:
    return span.start, span.stop
