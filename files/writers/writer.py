"""The interface that each output format implements, and the part that two of them share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import BinaryIO, NamedTuple, Protocol

from ...base.values import codec
from ..rows import BadRow, Row


class ExistingRecord(NamedTuple):
    """A complete record that an earlier run left in the output file."""

    line: int | None
    """The input line that it belongs to, or None if the format does not store that."""
    failed: bool
    model_version: str = ""
    """Only a format that can be added to needs to tell it."""
    file: str | None = None


class Writer(Protocol):
    """Appends records to an output file in one format: exactly one for each row, in order."""

    def read_existing(self) -> Iterator[ExistingRecord]:
        """Yield the file's complete records, and leave its position at the end of the last."""

    def write(self, row: Row, output: object, model_version: str) -> None:
        """Raises BadRow, having written nothing, if the output does not fit the format."""

    def write_together(self, rows: list[Row], outputs: list[object], model_version: str) -> bool:
        """A quicker `write` for many rows. False, with nothing written, if each needs its own."""

    def write_failure(self, row: Row, error: str, code: str, model_version: str) -> None: ...

    def flush(self, finished: bool) -> None:
        """Make the file readable as it stands. `finished` says that no more rows will come."""


class RecordWriter(ABC):
    """The writing half of a format that stores each record by itself, as one encoded object.

    Records are flushed as they are written, so a crash can leave only the last one incomplete.
    """

    _UNFIT: str
    """What a row's error says if the format cannot encode its output."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, row: Row, output: object, model_version: str) -> None:
        try:
            self._append(_record_of(row, model_version, "output", output))
        except codec.CodecError as error:
            raise BadRow(f"{self._UNFIT}: {error}") from None

    def write_together(self, rows: list[Row], outputs: list[object], model_version: str) -> bool:
        try:
            self._append(*map(_record_of, rows, repeat(model_version), repeat("output"), outputs))
        except codec.CodecError:
            return False
        return True

    def write_failure(self, row: Row, error: str, code: str, model_version: str) -> None:
        self._append(_record_of(row, model_version, "error", error, code))

    def flush(self, finished: bool) -> None:
        self._file.flush()

    @abstractmethod
    def _encode(self, records: Sequence[dict[str, object]]) -> bytes:
        """The records' bytes, each with whatever marks its end."""

    def _append(self, *records: dict[str, object]) -> None:
        self._file.write(self._encode(records))
        self._file.flush()  # The next row may be long in coming.


def _record_of(
    row: Row, model_version: str, key: str, outcome: object, code: str = ""
) -> dict[str, object]:
    """A row's record: its line, any file and kept cells, and its output or its error."""
    record: dict[str, object] = {"line": row.line}
    if row.file:
        record["file"] = row.file
    if row.keep:
        record["keep"] = row.keep
    record[key] = outcome
    if code:
        record["code"] = code
    if model_version:
        record["model_version"] = model_version
    return record
