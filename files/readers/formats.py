"""Chooses a file's format. One that is in doubt is an error, not a guess."""

import json
from enum import StrEnum

from ..rows import BadFile, BadRow
from .columns import Columns, cells_at
from .json_values import parse_line
from .text import Text
from .unpacking import suffix_of


class Format(StrEnum):
    """The format of an input file: a row is a line of text, a JSON value or a row of a table."""

    TEXT = "text"
    JSONL = "jsonl"
    JSON = "json"
    CSV = "csv"
    PARQUET = "parquet"
    ARROW = "arrow"
    EXCEL = "excel"
    BYTES = "bytes"
    """Each file is one input."""


_SUFFIXES = {
    ".jsonl": Format.JSONL,
    ".ndjson": Format.JSONL,
    ".csv": Format.CSV,
    ".tsv": Format.CSV,
}
_BINARY_SUFFIXES = {
    **dict.fromkeys((".parquet", ".pq"), Format.PARQUET),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), Format.ARROW),
}
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
"""These settle no format, since many programs export plain text under such a name."""
_SIGNATURES = {
    b"PAR1\x15": Format.PARQUET,
    b"ARROW1\0": Format.ARROW,
    b"\xff\xff\xff\xff": Format.ARROW,
    b"\xd0\xcf\x11\xe0": Format.EXCEL,
    b"PK\x03\x04": Format.EXCEL,  # Any other archive has been unpacked.
}
_MEDIA = {
    *(".jpg", ".jpeg", ".png", ".gif", ".webp", ".avif", ".heic", ".bmp", ".tif", ".tiff", ".pdf"),
    *(".wav", ".mp3", ".m4a", ".aac", ".flac", ".ogg", ".opus", ".mp4", ".mov", ".mkv", ".webm"),
}
"""`mimetypes` lacks half of these, or has them only on some machines."""


def is_media(name: str) -> bool:
    return suffix_of(name) in _MEDIA


def is_table(name: str) -> bool:
    """Whether a name says that its file has rows with columns."""
    return suffix_of(name) in (*_SUFFIXES, *_BINARY_SUFFIXES, *_WORKBOOKS, ".json")


def binary_format(start: bytes, suffix: str) -> Format | None:
    """A file's format by its first bytes or the end of its name, or None if it is text."""
    signed = (kind for signature, kind in _SIGNATURES.items() if start.startswith(signature))
    return next(signed, _BINARY_SUFFIXES.get(suffix))


def choose_format(text: Text, suffix: str, columns: Columns) -> Format:
    """The format of a file of text, by the end of its name and its first line."""
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    if suffix == ".txt" and not columns.names:
        return Format.TEXT
    opening = text.first.lstrip()[0]
    if text.is_first_cut and (opening == "[" or (opening == "{" and suffix == ".json")):
        return Format.JSON
    text.complete_first()
    value = parse_line(text.first)
    is_broken_array = suffix == ".json" and opening == "[" and isinstance(value, BadRow)
    if is_broken_array or is_unclosed_json(text.first):
        return Format.JSON
    if suffix == ".json" and opening == "{" and not text.has_more_lines():
        is_row = isinstance(value, dict) and not _may_hold_rows(value, Columns())
        return Format.JSONL if is_row else Format.JSON
    if columns.names or suffix == ".json":
        if isinstance(value, list) and not text.has_more_lines():
            return Format.JSON
        if isinstance(value, dict):
            is_document = _may_hold_rows(value, columns) and not text.has_more_lines()
            return Format.JSON if is_document else Format.JSONL
    if suffix == ".json":
        raise BadFile(
            f"the file begins with {text.first.strip()[:40]!r}, and is not one JSON array; "
            "give --format jsonl if each line is an input"
        )
    if columns.names:
        return Format.CSV
    if isinstance(value, dict | list | str):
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


def _may_hold_rows(value: dict[str, object], columns: Columns) -> bool:
    """Whether an object may be a whole dataset, because what would be its input is nested."""
    chosen = [cell for wanted in columns.inputs for cell in cells_at(value, wanted)]
    return any(isinstance(cell, list | dict) for cell in chosen or value.values())
