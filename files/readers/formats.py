"""Chooses a file's format. One that is in doubt is an error, not a guess."""

import json
import re
from enum import StrEnum

from ..rows import BadFile, BadRow
from .columns import Columns, find_name
from .json_values import parse_line
from .text import Text


class Format(StrEnum):
    """The format of an input file: a row is a line of text, a JSON value or a row of a table."""

    TEXT = "text"
    JSONL = "jsonl"
    JSON = "json"
    CSV = "csv"
    PARQUET = "parquet"


_SUFFIXES = {
    ".jsonl": Format.JSONL,
    ".ndjson": Format.JSONL,
    ".csv": Format.CSV,
    ".tsv": Format.CSV,
}
_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_OTHER_COMPRESSION = re.compile(rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf")
_FIRST_LIST = re.compile(r'"(\w+)"\s*:\s*\[')


def refuse_archives(start: bytes, suffix: str) -> None:
    """Raise BadFile if a file's first bytes show a spreadsheet, or compression other than gzip."""
    if start.startswith((_ZIP, _OLD_OFFICE)) and suffix in _SPREADSHEET_SUFFIXES:
        raise BadFile("the input is a spreadsheet; save it as CSV")
    if start.startswith((_ZIP, _OLD_OFFICE)):
        raise BadFile("the input is an archive or a spreadsheet; unpack it, or save it as CSV")
    if _OTHER_COMPRESSION.match(start):
        raise BadFile("the input is compressed, but not with gzip; unpack it, or pipe it in")


def choose_format(text: Text, suffix: str, columns: Columns) -> Format:
    """The format of a file of text, by the end of its name and its first line."""
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    if suffix == ".txt" and not columns.names:
        return Format.TEXT
    value, opening = parse_line(text.first), text.first.lstrip()[0]
    if opening in "[{" and text.is_first_cut and (opening == "[" or suffix == ".json"):
        return Format.JSON
    is_broken_array = suffix == ".json" and opening == "[" and isinstance(value, BadRow)
    if is_broken_array or is_unclosed_json(text.first):
        return Format.JSON
    if columns.names or suffix == ".json":
        if isinstance(value, list) and not text.has_more_lines():
            return Format.JSON
        if isinstance(value, dict):
            is_document = _may_hold_rows(value, columns) and not text.has_more_lines()
            return Format.JSON if is_document else Format.JSONL
        if opening == "{" and text.is_first_cut:
            return Format.JSONL
    if suffix == ".json":
        raise BadFile(
            f"the file begins with {text.first.strip()[:40]!r}, and is not one JSON array; "
            "give --format jsonl if each line is an input"
        )
    if columns.names:
        return Format.CSV
    if isinstance(value, dict | list | str) or (opening == "{" and text.is_first_cut):
        array = ", or --format json if its items are the inputs" if opening == "[" else ""
        raise BadFile(
            f"line {text.first_number} may be JSON or plain text; "
            f"give --format jsonl or --format text{array}"
        )
    return Format.TEXT


def is_unclosed_json(line: str) -> bool:
    """Whether a line is the start of an array or an object that goes on in the next line."""
    try:
        json.loads(line)
    except json.JSONDecodeError as error:
        return line.lstrip()[0] in "[{" and error.pos >= len(line.rstrip())
    except (ValueError, RecursionError):
        pass
    return False


def not_an_array(text: Text) -> BadFile:
    """The error for a JSON document that is no array, such as an object with the rows in a key."""
    pieces = text.pieces()
    found = _FIRST_LIST.search(next(pieces) + next(pieces, ""))
    return BadFile(
        "the input is one JSON document, but not an array of inputs; pipe the array in, as with "
        f"`jq .{found[1] if found else 'data'} FILE | jitney ...`, or put each input on a line "
        "and give --format jsonl"
    )


def _may_hold_rows(value: dict[str, object], columns: Columns) -> bool:
    """Whether an object may be a whole dataset, because what would be its input is nested."""
    names, cells = list(value), list(value.values())
    chosen = [cells[at] for wanted in columns.inputs for at in find_name(names, wanted)]
    return any(isinstance(cell, list | dict) for cell in chosen or cells)
