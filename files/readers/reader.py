"""Reads the rows of one file, in whichever format it is."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ..places import Place, explaining
from ..rows import BadFile, Row, needing_extra
from .columns import Columns
from .formats import Format, binary_format, choose_format, is_media, is_unclosed_json
from .json_arrays import array_items
from .json_documents import document_rows
from .json_values import json_lines, select_keys
from .tables.delimited import table_rows
from .tables.records import Quoting
from .text import Text, checked_text, is_binary
from .unpacking import seekable, unpacked

_BINARY = (Format.PARQUET, Format.ARROW, Format.EXCEL)


class Reader(NamedTuple):
    """The options for reading a file. One that is None is worked out from the file itself."""

    format: Format | None
    columns: Columns
    encoding: str | None
    header_line: int | None
    quoting: Quoting | None
    sheet: str | None

    @contextmanager
    def rows(self, place: Place) -> Iterator[Iterator[Row]]:
        """Open the file and give its rows. Entering raises BadFile if its start is unusable."""
        with ExitStack() as stack:
            file, suffix, kind = self._open(place, stack)
            if kind:
                yield self._binary_rows(file, kind)
            else:
                yield self._text_rows(Text(file, self.encoding), suffix, stack)

    def count_lines(self, place: Place) -> int:
        """The most that a row's `line` can be."""
        with ExitStack() as stack:
            file, suffix, kind = self._open(place, stack)
            if kind is Format.PARQUET:
                from .arrow import count_parquet_rows

                return count_parquet_rows(file)
            if not kind:
                text = Text(file, self.encoding)
                if not text.first.strip():
                    return 0
                if (self.format or choose_format(text, suffix, self.columns)) is not Format.JSON:
                    return max(number for number, _ in text.lines())
        with self.rows(place) as rows:
            return max((row.line for row in rows), default=0)

    def _open(self, place: Place, stack: ExitStack) -> tuple[io.BufferedReader, str, Format | None]:
        """The unpacked file, the ending of its name, and its format unless it is text."""
        if is_media(place.name):
            raise BadFile(
                "it is a picture, a sound or the like, and has no rows; choose the files to read "
                "with --include, or give --format bytes to send each file whole"
            )
        stored = stack.enter_context(place.open())
        file, suffix = unpacked(stored, place.name, stack)
        with explaining("cannot read the input"):
            kind = self.format or binary_format(file.peek(8), suffix)
        if kind not in _BINARY:
            return file, suffix, None
        return seekable(file, file is stored, stack), suffix, kind

    def _binary_rows(self, file: io.BufferedReader, kind: Format) -> Iterator[Row]:
        _refuse_options(kind, quoting=self.quoting, encoding=self.encoding)
        if kind is Format.EXCEL:
            with needing_extra("excel", "a spreadsheet"):
                from .tables.spreadsheets import sheet_rows
            return sheet_rows(file, self.columns, self.sheet, self.header_line)
        _refuse_options(kind, header_line=self.header_line, sheet=self.sheet)
        with needing_extra("parquet", kind.title()):
            from .arrow import arrow_rows, parquet_rows
        return (parquet_rows if kind is Format.PARQUET else arrow_rows)(file, self.columns)

    def _text_rows(self, text: Text, suffix: str, stack: ExitStack) -> Iterator[Row]:
        if not text.first.strip():
            return iter(())
        if is_binary(text.first):
            raise BadFile(
                f"line {text.first_number} is binary, and not of a format that jitney reads; "
                "unpack an archive, or give --format bytes to send the file whole"
            )
        columns = self.columns
        kind = self.format or choose_format(text, suffix, columns)
        _refuse_options(kind, sheet=self.sheet)
        if kind is Format.CSV:
            lines = text.lines()
            try:
                return table_rows(lines, columns, self.header_line, self.quoting, suffix == ".tsv")
            except BadFile as error:
                if (
                    self.format
                    or suffix not in (".txt", ".md", "")
                    or "text" not in columns.required
                ):
                    raise
                raise BadFile(f"{error}. If it is plain text, give --format text") from None
        _refuse_options(kind, header_line=self.header_line, quoting=self.quoting)
        if kind is Format.TEXT:
            _refuse_options(kind, column=columns.inputs, keep=columns.kept)
            lines = (line for line in text.lines() if line[1].strip())
            return (Row(number, checked_text(line.rstrip("\r\n"))) for number, line in lines)
        return select_keys(self._json_values(text, kind, stack), columns)

    def _json_values(self, text: Text, kind: Format, stack: ExitStack) -> Iterator[Row]:
        first = text.first.strip()
        if kind is Format.JSONL:
            if first in ("[", "{", "[{") or (first[0] == "[" and is_unclosed_json(first)):
                raise BadFile(
                    f"the JSON on line {text.first_number} goes on over several lines, but JSON "
                    "Lines has one value on each; give --format json, or convert it with `jq -c`"
                )
            return json_lines(text.lines(), self.columns)
        if first[0] == "[":
            return array_items(text.pieces(), self.columns)
        if first[0] != "{":
            raise BadFile(f"the input begins with {first[:40]!r}, so is no JSON array or object")
        may_be_a_line = not (self.format or text.is_first_cut or is_unclosed_json(first))
        return document_rows(text.pieces(), self.columns, may_be_a_line, stack)


def _refuse_options(kind: Format, **options: object) -> None:
    for name, value in options.items():
        if value:
            option = name.replace("_", "-")
            raise BadFile(f"--{option} does not apply to a file that is read as {kind}")
