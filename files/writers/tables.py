"""Output to CSV or TSV, with the columns line, file, each kept one, output, error and so on.

People open these files in spreadsheets, and anybody may have written the texts in them. So a text
that a spreadsheet would run as a formula gets an apostrophe in front.
"""

import codecs
import csv
import io
import re
import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import BinaryIO

import msgspec

from ..rows import BadFile
from .json_lines import JsonLinesWriter
from .staged import StagedFormat
from .writer import ExistingRecord

_FORMULA = re.compile(r"[\t\r]|[\s\0\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
"""The last four signs are the full-width ones, which spreadsheets in East Asia also take."""
_SIGNED_NUMBER = re.compile(r" *[+-][.,]?[0-9][0-9.,]*([eE][+-]?[0-9]+)?%? *")
_OUTCOME_COLUMNS = ["output", "error", "code"]
_VERSION = "model_version"


class _Record(msgspec.Struct):
    """A record of the partial file. A list or an object stays JSON, since that is its cell."""

    line: int
    file: str = ""
    keep: dict[str, msgspec.Raw] = {}
    output: msgspec.Raw = msgspec.Raw(b"null")
    error: str = ""
    code: str = ""
    model_version: str = ""


def table_format(delimiter: str) -> StagedFormat:
    return StagedFormat(JsonLinesWriter, partial(_convert, delimiter), partial(_read, delimiter))


def _convert(delimiter: str, lines: BinaryIO, file: BinaryIO) -> None:
    decode = msgspec.json.Decoder(_Record).decode
    # A row that could not be read keeps nothing. All others keep the same columns.
    kept = next((list(record.keep) for record in map(decode, lines) if record.keep), [])
    lines.seek(0)
    has_files = any(decode(line).file for line in islice(lines, 1))
    lines.seek(0)
    has_versions = any(decode(line).model_version for line in lines if b'"model_version"' in line)
    lines.seek(0)
    # Every text is quoted, since a spreadsheet may also split a bare cell at a semicolon or a tab.
    table = csv.writer(
        codecs.getwriter("utf-8")(file), delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC
    )
    columns = _OUTCOME_COLUMNS + [_VERSION] * has_versions
    place = ["line", "file"] if has_files else ["line"]
    table.writerow([*place, *map(_inert, headings(kept, place)), *columns])
    for record in map(decode, lines):
        cells = [_cell(record.keep[name]) if name in record.keep else "" for name in kept]
        outcome = _cell(record.output), _inert(record.error), _inert(record.code)
        version = [_inert(record.model_version)] if has_versions else []
        name = [_inert(record.file)] if has_files else []
        table.writerow([record.line, *name, *cells, *outcome, *version])


def headings(kept: list[str], place: list[str]) -> Iterator[str]:
    """A kept column has its own name, or keep.NAME if one of the record's columns has that."""
    own = {*place, *_OUTCOME_COLUMNS, _VERSION}
    for name in kept:
        heading = name
        while heading.lower() in own or (heading != name and heading in kept):
            heading = f"keep.{heading}"
        yield heading


def _cell(encoded: msgspec.Raw) -> str | float:
    text = str(encoded, "utf-8")
    if text[0] in "[{tf":  # A list, an object, true or false.
        return text
    value: str | float | None = msgspec.json.decode(encoded)
    return "" if value is None else _inert(value) if isinstance(value, str) else value


def _inert(text: str) -> str:
    is_formula = _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def _read(delimiter: str, file: BinaryIO) -> Iterator[ExistingRecord]:
    csv.field_size_limit(sys.maxsize)
    try:
        with io.TextIOWrapper(file, "utf-8", newline="") as text:
            rows = csv.reader(text, delimiter=delimiter)
            header = next(rows, [])
            if header[-1:] == [_VERSION]:
                header.pop()
            if header[:1] + header[-len(_OUTCOME_COLUMNS) :] != ["line", *_OUTCOME_COLUMNS]:
                raise ValueError("it has other columns")
            for line, second, *_, code in (row[: len(header)] for row in rows):
                # With one input file, a kept column may be called so.
                name = second if header[1] == "file" else None
                yield ExistingRecord(int(line), bool(code), file=name)
    except (ValueError, csv.Error):
        raise BadFile("the output is not a table from jitney map") from None
