"""OUTPUT.resume, the file that an unfinished run keeps beside its output."""

import zlib
from pathlib import Path

import msgspec

from ..base.values import codec
from ..base.version import VERSION
from .rows import Row


class ResumePoint(msgspec.Struct, frozen=True):
    """How far a run has got: the number of rows that it has written, and their inputs' checksum.

    A run may resume another only if it reaches an equal checksum after as many rows. Files of
    earlier versions must still resume, so the stored names and the checksum cannot change.
    """

    origin: str = msgspec.field(name="job")
    """What computes the outputs, in words: the queue and, if known, its handler and model."""
    rows: int = 0
    checksum: int = 0
    version: str = ""
    """The version of jitney that read those rows. It is empty in the files of version 0.2."""

    def after(self, *rows: Row) -> "ResumePoint":
        values = [row.value for row in rows]
        checksum = self.checksum
        for row, value in zip(
            rows, codec.encode_all(values, "msgpack") or map(_encoded, values), strict=True
        ):
            if row.keep:
                value += codec.encode(row.keep)
            if row.file:
                value += row.file.encode()
            checksum = zlib.crc32(b"%b%d" % (value, row.line), checksum)
        return ResumePoint(self.origin, self.rows + len(rows), checksum, VERSION)


def _encoded(value: object) -> bytes:
    try:
        return codec.encode(value)
    except codec.CodecError:  # A bad row counts by its line alone.
        return b""


class ResumeFile:
    """The file that stores an output's latest ResumePoint. A save replaces it atomically."""

    def __init__(self, output: Path) -> None:
        self.path = output.with_name(output.name + ".resume")

    def load(self) -> ResumePoint | None:
        """None if the file is missing or damaged."""
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=ResumePoint)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def save(self, point: ResumePoint) -> None:
        temporary = self.path.with_suffix(".resume-new")
        temporary.write_bytes(msgspec.json.encode(point))
        temporary.replace(self.path)

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)
