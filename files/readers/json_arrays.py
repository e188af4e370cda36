"""Reads the items of a JSON array of any length, holding only a few in memory at a time.

ijson would stop at NaN, at an integer of over 64 bits and at one byte that is not text, and it
cannot tell of a repeated key. Here each of those is read, or spoils only its own row.
"""

import json
import re
from collections.abc import Iterator

import msgspec

from ..rows import BadFile, BadRow, Row, numbered
from .columns import Columns
from .json_values import has_all_keys, repeated_key
from .text import checked_text

_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()
_LONGEST_TOKEN = 16
"""An error this near the end of what has been read may be a word or an escape that is cut off."""
_RUN_CHARACTERS = 2**15


def array_items(pieces: Iterator[str], columns: Columns) -> Iterator[Row]:
    """Each item's whole value, numbered by its place. Broken JSON raises BadFile when reached."""
    scanner = Scanner(pieces)
    yield from numbered(scanner.items(columns))
    scanner.end()


class Scanner:
    """A position in text that arrives in pieces. What lies before the position is dropped."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._text, self._at = pieces, "", 0
        self._next_run_at = 0
        """Up to here, the items are parsed one by one."""

    def items(self, columns: Columns) -> Iterator[object]:
        """The items of the array that begins here."""
        self.take("[")
        if self.take("]"):
            return
        done = 0
        while True:
            try:
                values = self._run() or [self.value(columns)]
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise BadFile(f"item {done + 1} of the JSON array is broken: {reason}") from None
            yield from values
            done += len(values)
            if self.take("]"):
                return
            if not self.take(","):
                raise BadFile(f"the JSON array has neither , nor ] after item {done}")

    def members(self) -> Iterator[str]:
        """The keys of the object that begins here. After each, the caller must read its value."""
        self.take("{")
        is_first = True
        while not self.take("}"):
            key = self.value(Columns()) if is_first or self.take(",") else None
            if not (isinstance(key, str) and self.take(":")):
                raise ValueError("a key, a colon or a comma is missing")
            is_first = False
            yield key

    def end(self) -> None:
        if self.peek():
            raise BadFile("more follows the JSON; give --format jsonl if each line is an input")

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

    def _run(self) -> list[object]:
        """Many ordinary items in one call of the parser, or none.

        They are cut at a comma that seems to follow an item. If it does not, they fail to parse.
        """
        if self._at < self._next_run_at:
            return []
        closing = {"{": "},", "[": "],", '"': '",'}.get(self.peek(), ",")
        self._next_run_at = self._at + _RUN_CHARACTERS
        end = self._text.rfind(closing, self._at, self._next_run_at) + len(closing) - 1
        text = f"[{self._text[self._at : max(end, self._at)]}]"
        try:
            values: list[object] = msgspec.json.decode(text)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return []
        if not (values and has_all_keys(text, values)):
            return []
        self._at = self._next_run_at = end
        return values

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
            self._text = "".join([self._text[self._at :], *more])
            self._at = self._next_run_at = 0
        return bool(more)
