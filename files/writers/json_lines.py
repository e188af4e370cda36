"""Output to JSON Lines, and to a JSON array of the same records."""

import shutil
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import msgspec

from ...base.values.json_lines import json_lines
from ..rows import BadFile
from .staged import StagedFormat
from .writer import ExistingRecord, RecordWriter

_RECORD_START = b'{"line":'


class _Record(msgspec.Struct):
    """The fields of a written record that are needed to resume after it."""

    line: int
    file: str | None = None
    error: str | None = None
    model_version: str = ""


class JsonLinesWriter(RecordWriter):
    """Writes one JSON object a line, with a row's line number and its output or its error."""

    _UNFIT = "its output has no JSON form"

    def read_existing(self) -> Iterator[ExistingRecord]:
        end = 0
        for number, text in enumerate(self._file, 1):
            if not text.endswith(b"\n") and begins_a_record(text):
                break
            record = _existing(number, text)
            end += len(text)
            yield record
        self._file.seek(end)

    def _encode(self, records: Sequence[dict[str, object]]) -> bytes:
        return json_lines(records)


def begins_a_record(text: bytes) -> bool:
    """Whether this is the start of a record, however short. A power cut may pad it with NULs."""
    return _RECORD_START.startswith(text[: len(_RECORD_START)].rstrip(b"\0"))


def _existing(number: int, text: bytes) -> ExistingRecord:
    try:
        record = msgspec.json.decode(text, type=_Record)
    except (msgspec.DecodeError, UnicodeError):
        raise BadFile(f"line {number} of the output is not from jitney map") from None
    return ExistingRecord(record.line, record.error is not None, record.model_version, record.file)


def _read_lines(file: BinaryIO) -> Iterator[ExistingRecord]:
    return JsonLinesWriter(file).read_existing()


def _write_array(partial: BinaryIO, file: BinaryIO) -> None:
    """Each item has a line of its own, so that the array can be read back a record at a time."""
    file.write(b"[")
    for number, text in enumerate(partial):
        file.write((b",\n" if number else b"\n") + text[:-1])
    file.write(b"\n]\n")


def _read_array(file: BinaryIO) -> Iterator[ExistingRecord]:
    if file.readline(2) != b"[\n":
        raise BadFile("the output is not a JSON array from jitney map")
    for number, text in enumerate(file, 2):
        if text != b"]\n":
            yield _existing(number, text.rstrip(b",\n"))


JSON_LINES = StagedFormat(JsonLinesWriter, shutil.copyfileobj, _read_lines)
"""Plain JSON Lines can be appended to, so this is only for a compressed file."""
JSON_ARRAY = StagedFormat(JsonLinesWriter, _write_array, _read_array)
