"""Reads the items of one JSON array, holding only one of them in memory at a time."""

import json
import re
from collections.abc import Iterator
from itertools import count

from ..rows import BadFile, BadRow, Row
from .columns import Columns
from .json_values import repeated_key
from .text import checked_text

_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()
_LONGEST_TOKEN = 16
"""An error this near the end of what has been read may be a word or an escape that is cut off."""


def array_items(pieces: Iterator[str], columns: Columns) -> Iterator[Row]:
    """Each item's whole value, numbered by its place. Broken JSON raises BadFile when reached."""
    scanner = _Scanner(pieces)
    scanner.take("[")
    if not scanner.take("]"):
        for number in count(1):
            try:
                yield Row(number, scanner.value(columns))
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise BadFile(f"item {number} of the JSON array is broken: {reason}") from None
            if scanner.take("]"):
                break
            if not scanner.take(","):
                raise BadFile(f"the JSON array has neither , nor ] after item {number}")
    if scanner.peek():
        raise BadFile("more follows the JSON array; give --format jsonl if each line is an input")


class _Scanner:
    """A position in text that arrives in pieces. What lies before the position is dropped."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._text, self._at = pieces, "", 0

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            spaces = _SPACE.match(self._text, self._at)
            assert spaces
            self._at = spaces.end()
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def value(self, columns: Columns) -> object:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = self._is_near_end(error.pos) or error.msg.startswith("Unterminated")
                if may_be_cut and self._read_more():
                    continue
                raise
            if not (self._is_near_end(end) and self._read_more()):  # A number may go on.
                text, self._at = checked_text(self._text[self._at : end]), end
                if isinstance(text, BadRow):
                    return text
                return repeated_key(text, value, columns) or value

    def _is_near_end(self, position: int) -> bool:
        return position > len(self._text) - _LONGEST_TOKEN

    def _read_more(self) -> bool:
        """Double the unread text, so that a long item is parsed only a few times."""
        more, wanted = [], len(self._text) - self._at
        for piece in self._pieces:
            more.append(piece)
            if (wanted := wanted - len(piece)) < 0:
                break
        if more:
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(more)
