"""Records as msgpack, which unlike JSON keeps bytes and the types of arrays."""

import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from ...base.values import codec
from .writer import ExistingRecord, RecordWriter

_HEAD = struct.Struct("<II")
"""A record's length and checksum. A power cut may leave NULs in place of its last bytes."""


class JournalWriter(RecordWriter):
    """Appends the records of a partial file. Each follows its length and its checksum."""

    _UNFIT = "its output cannot be stored"

    def read_existing(self) -> Iterator[ExistingRecord]:
        for record, _ in read_journal(self._file):
            version = record.get("model_version", "")
            yield ExistingRecord(record["line"], "error" in record, version, record.get("file"))

    def _encode(self, records: Sequence[dict[str, object]]) -> bytes:
        encoded = codec.encode_all(records, "msgpack") or map(codec.encode, records)
        return b"".join([_HEAD.pack(len(data), zlib.crc32(data)) + data for data in encoded])


def read_journal(file: BinaryIO) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield each complete record and its size, and leave the position at the end of the last."""
    end = file.seek(0)
    while len(head := file.read(_HEAD.size)) == _HEAD.size:
        size, checksum = _HEAD.unpack(head)
        data = file.read(size)
        if not data or zlib.crc32(data) != checksum:
            break
        end += _HEAD.size + size
        yield codec.decode(data), size
    file.seek(end)
