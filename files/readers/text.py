"""Turns a file's bytes into text, and its text into numbered lines."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ..rows import BadFile, BadRow, Line

LONG_LINE = 2**20
"""How many characters of the first line are read to choose a format."""

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
"""A NUL, or what the surrogateescape error handler puts for a byte that it cannot decode."""


class Text:
    """The text of a file from its first line that is not blank, to be read by lines or in pieces.

    Only the start of that line is read at first, since a JSON array may be one line of any length.
    Line ends are left as they are.
    """

    def __init__(self, raw: io.BufferedReader, encoding: str | None) -> None:
        self.first_number, self.first = 0, ""
        self._number = 0
        """The number of the last line that has been read."""
        self._ahead: list[Line] = []
        with self._reading():
            self._file = decoded(raw, encoding)
            while not self.first.strip() and (line := self._file.readline(LONG_LINE)):
                self.first_number = self._number = self._number + 1
                self.first, self.is_first_cut = line.removeprefix("\ufeff"), _is_cut(line)

    def complete_first(self) -> None:
        """Read the rest of the first line."""
        with self._reading():
            self.first += self._file.readline() if self.is_first_cut else ""
        self.is_first_cut = False

    def has_more_lines(self) -> bool:
        """Whether a line that is not blank follows the first, which must not be cut."""
        if not self._ahead:
            for line in self._later_lines():
                self._ahead.append(line)
                if line[1].strip():
                    break
        return any(text.strip() for _, text in self._ahead)

    def lines(self) -> Iterator[Line]:
        self.complete_first()
        yield self.first_number, self.first
        yield from self._ahead
        yield from self._later_lines()

    def pieces(self) -> Iterator[str]:
        yield self.first + "".join(text for _, text in self._ahead)
        with self._reading():
            while piece := self._file.read(2**16):
                self._number += piece.count("\n")
                yield piece

    def _later_lines(self) -> Iterator[Line]:
        with self._reading():
            for line in self._file:
                self._number += 1
                # Each of several joined files may have a BOM.
                yield self._number, line.removeprefix("\ufeff")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (UnicodeError, OSError) as error:
            raise BadFile(f"cannot read the input after line {self._number}: {error}") from None


def decoded(raw: io.BufferedReader, encoding: str | None) -> io.TextIOWrapper:
    """The file as text. A byte that cannot be decoded is left for checked_text to report."""
    encoding = encoding or json.detect_encoding(raw.peek(4)[:4])
    try:
        return io.TextIOWrapper(raw, encoding, errors="surrogateescape", newline="")
    except LookupError:
        raise BadFile(f"--encoding {encoding} is not a known text encoding") from None


def checked_text(text: str) -> str | BadRow:
    """Return the text, or a BadRow if it has a NUL or a byte that could not be decoded."""
    if "\0" in text:
        return BadRow("it holds a NUL byte, which text does not")
    try:
        text.encode()  # This finds such a byte many times faster than a search does.
    except UnicodeEncodeError as error:
        return BadRow(
            f"the byte 0x{ord(text[error.start]) & 0xFF:02x} is not text in this encoding; "
            "name the file's own, as in --encoding cp1252"
        )
    return text


def is_binary(text: str) -> bool:
    """Whether a line shows that its file is not text. A single stray NUL does not."""
    return "\0" in text and len(_NOT_TEXT.findall(text)) > 1


def _is_cut(line: str) -> bool:
    return len(line) == LONG_LINE and not line.endswith("\n")
