"""Outputs that cannot be appended to, such as Parquet, CSV and a JSON array.

Their records gather in OUTPUT.partial, which can be resumed as any output can. When the last row
is there, it is converted to OUTPUT and deleted. So OUTPUT is either whole or absent.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ..rows import BadFile, Row
from .writer import ExistingRecord, Writer


class StagedFormat(NamedTuple):
    """How one format's records are gathered, converted, and read from the finished file."""

    partial_writer: Callable[[BinaryIO], Writer]
    convert: Callable[[BinaryIO, BinaryIO], None]
    """Takes the partial file and the file to write."""
    read_finished: Callable[[BinaryIO], Iterator[ExistingRecord]]


def partial_path(output: Path) -> Path:
    return output.with_name(output.name + ".partial")


class StagedWriter:
    """Writes to the open partial file, and makes the output of it when the run finishes."""

    def __init__(self, partial: BinaryIO, output: Path, format: StagedFormat) -> None:
        self._partial, self._output, self._convert = partial, output, format.convert
        self._writer = format.partial_writer(partial)

    def read_existing(self) -> Iterator[ExistingRecord]:
        return self._writer.read_existing()

    def write(self, row: Row, output: object, model_version: str) -> None:
        self._writer.write(row, output, model_version)

    def write_together(self, rows: list[Row], outputs: list[object], model_version: str) -> bool:
        return self._writer.write_together(rows, outputs, model_version)

    def write_failure(self, row: Row, error: str, code: str, model_version: str) -> None:
        self._writer.write_failure(row, error, code, model_version)

    def flush(self, finished: bool) -> None:
        self._partial.flush()
        if not finished:
            self._output.unlink(missing_ok=True)  # It is of an earlier run.
            return
        temporary = self._output.with_name(self._output.name + ".partial-new")
        try:
            with temporary.open("wb") as file:
                self._partial.seek(0)
                self._convert(self._partial, file)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self._output)
        finally:
            temporary.unlink(missing_ok=True)
        partial_path(self._output).unlink()


class FinishedOutput:
    """Stands for an output that is already converted, so that resuming it only checks it."""

    def __init__(self, output: Path, format: StagedFormat) -> None:
        self._output, self._format = output, format

    def read_existing(self) -> Iterator[ExistingRecord]:
        with self._output.open("rb") as file:
            yield from self._format.read_finished(file)

    def write(self, row: Row, output: object, model_version: str) -> None:
        raise self._refusal(row)

    def write_together(self, rows: list[Row], outputs: list[object], model_version: str) -> bool:
        return False

    def write_failure(self, row: Row, error: str, code: str, model_version: str) -> None:
        raise self._refusal(row)

    def flush(self, finished: bool) -> None:
        pass

    def _refusal(self, row: Row) -> BadFile:
        return BadFile(
            f"{self._output} was finished before line {row.line}, and its format cannot be added "
            "to; give --overwrite to start afresh"
        )
