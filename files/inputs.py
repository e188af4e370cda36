"""Reads a file, a folder or standard input as rows."""

import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, cast

from .readers import folders
from .readers.columns import Columns
from .readers.formats import Format, choose_format, is_unclosed_json, not_an_array, refuse_archives
from .readers.json_arrays import array_items
from .readers.json_values import json_lines, select_keys
from .readers.records import Quoting
from .readers.tables import table_rows
from .readers.text import Text, checked_text, is_binary, unzipped
from .rows import BadFile, Row, needing_pyarrow

__all__ = ["Format", "InputFile", "Quoting"]

_PARQUET = b"PAR1\x15"


class InputFile(NamedTuple):
    """A file of inputs, with the options for reading it. It is read lazily, so it may be any size.

    An option that is None is worked out from the file's name and its first lines.
    """

    file: str
    """The path of a file or a folder, or - for standard input."""
    format: Format | None = None
    column: str | Sequence[str] | None = None
    """One name gives that cell as the input, and several give an object."""
    encoding: str | None = None
    header_line: int | None = None
    keep: Sequence[str] | None = None
    quoting: Quoting | None = None

    @property
    def is_folder(self) -> bool:
        return self.file != "-" and os.path.isdir(self.file)

    @contextmanager
    def rows(self) -> Iterator[Iterator[Row]]:
        """Open the file and give its rows. Entering raises BadFile if its start is unusable."""
        if self.is_folder:
            yield self._folder_rows()
            return
        with self._open() as raw:
            yield self._parquet_rows(raw) if self._is_parquet(raw) else self._text_rows(raw)

    def count_lines(self) -> int | None:
        """The most that a row's `line` can be, or None for a pipe, which can be read only once."""
        if self.is_folder:
            return sum(1 for _ in folders.list_files(Path(self.file)))
        if self.file == "-" or not os.path.isfile(self.file):
            return None
        with self._open() as raw:
            if self._is_parquet(raw):
                from .readers.parquet import count_rows

                return count_rows(raw)
            text = self._text(raw)
            if not text.first.strip():
                return 0
            if self._format_of(text) is Format.JSON:
                return sum(1 for _ in array_items(text.pieces(), self._columns))
            return max(number for number, _ in text.lines())

    @property
    def _suffix(self) -> str:
        return Path(self.file.lower().removesuffix(".gz")).suffix

    @property
    def _columns(self) -> Columns:
        inputs = [self.column] if isinstance(self.column, str) else self.column or []
        if "" in inputs:
            raise BadFile("--column is given an empty name")
        return Columns(list(dict.fromkeys(inputs)), self.keep or [])

    def _open(self) -> io.BufferedReader:
        if self.file == "-":
            return cast(io.BufferedReader, sys.stdin.buffer)
        try:
            return Path(self.file).open("rb")
        except OSError as error:
            raise BadFile(f"cannot read {self.file}: {error.strerror}") from None

    def _folder_rows(self) -> Iterator[Row]:
        is_table = self._columns.inputs or self.header_line or self.quoting
        if is_table or self.format not in (None, Format.TEXT):
            raise BadFile(
                f"{self.file} is a folder, so each file in it is one input, as bytes or with "
                "--format text; to read the rows of a file, name that file"
            )
        if other := {*self._columns.kept} - {folders.NAME}:
            raise BadFile(f"a folder has no {min(other)!r} to keep; it keeps {folders.NAME!r}")
        as_text = bool(self.format or self.encoding)
        return folders.folder_rows(Path(self.file), as_text, self.encoding)

    def _is_parquet(self, raw: io.BufferedReader) -> bool:
        if self.format:
            return self.format is Format.PARQUET
        return self.file.lower().endswith(".parquet") or raw.peek(8).startswith(_PARQUET)

    def _parquet_rows(self, raw: io.BufferedReader) -> Iterator[Row]:
        self._refuse_options(
            Format.PARQUET,
            header_line=self.header_line,
            quoting=self.quoting,
            encoding=self.encoding,
        )
        with needing_pyarrow():
            from .readers.parquet import parquet_rows
        return parquet_rows(raw, self._columns)

    def _text(self, raw: io.BufferedReader) -> Text:
        refuse_archives(raw.peek(8), self._suffix)
        return Text(unzipped(raw), self.encoding)

    def _format_of(self, text: Text) -> Format:
        return self.format or choose_format(text, self._suffix, self._columns)

    def _text_rows(self, raw: io.BufferedReader) -> Iterator[Row]:
        text, columns = self._text(raw), self._columns
        if not text.first.strip():
            return iter(())
        if is_binary(text.first):
            raise BadFile(
                f"line {text.first_number} is binary, not text; unpack an archive, save a "
                "spreadsheet as CSV, or name the encoding with --encoding"
            )
        kind = self._format_of(text)
        if kind is Format.CSV:
            is_named_tsv = self._suffix == ".tsv"
            return table_rows(text.lines(), columns, self.header_line, self.quoting, is_named_tsv)
        self._refuse_options(kind, header_line=self.header_line, quoting=self.quoting)
        if kind is Format.TEXT:
            self._refuse_options(kind, column=columns.inputs, keep=columns.kept)
            lines = (line for line in text.lines() if line[1].strip())
            return (Row(number, checked_text(line.rstrip("\r\n"))) for number, line in lines)
        if kind is Format.JSON:
            if not text.first.lstrip().startswith("["):
                raise not_an_array(text)
            return select_keys(array_items(text.pieces(), columns), columns)
        if text.first.strip() in ("[", "{", "[{") or (
            text.first.lstrip().startswith("[") and is_unclosed_json(text.first)
        ):
            raise BadFile(
                f"the JSON on line {text.first_number} goes on over several lines, but JSON Lines "
                "has one value on each; give --format json for an array, or convert it with `jq -c`"
            )
        return select_keys(json_lines(text.lines(), columns), columns)

    @staticmethod
    def _refuse_options(kind: Format, **options: object) -> None:
        for name, value in options.items():
            if value:
                option = name.replace("_", "-")
                raise BadFile(f"--{option} does not apply to a file that is read as {kind}")
