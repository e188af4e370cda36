"""Output to a NumPy .npy file."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ..rows import BadFile, BadRow, Row
from .writer import ExistingRecord


class VectorWriter:
    """Writes outputs as the rows of one array: row N is the Nth input's, or all NaN if it failed.

    The file's header counts only rows that have reached the disk, so it loads at any moment.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._nan_row: NDArray[Any] | None = None
        """What a failed input gets. The first output decides its shape and type."""
        self._early_failures = 0
        """How many inputs failed before the first output, when no row could be written yet."""
        self._data_start = 0

    def read_existing(self) -> Iterator[ExistingRecord]:
        if not os.fstat(self._file.fileno()).st_size:
            return
        try:
            npy.read_magic(self._file)
            (count, *shape), by_column, dtype = npy.read_array_header_1_0(self._file)
            if by_column or dtype.kind != "f":
                raise ValueError("it is not rows of floats")
        except ValueError as error:
            raise BadFile(f"the output is not a .npy file from jitney map: {error}") from None
        if not math.prod(shape):  # Every row failed, so none had a shape.
            self._file.seek(0)
            return
        self._nan_row, self._data_start = np.full(shape, np.nan, dtype), self._file.tell()
        nan_row = self._nan_row.tobytes()
        for _ in range(count):
            data = self._file.read(len(nan_row))
            if len(data) < len(nan_row):
                self._file.seek(-len(data), os.SEEK_CUR)
                return
            yield ExistingRecord(None, data == nan_row)

    def write(self, row: Row, output: object, model_version: str) -> None:
        if self._nan_row is None and isinstance(output, list) and output:
            _refuse_objects(row, output[0])
        array = None
        with suppress(ValueError):  # Ragged lists.
            array = np.asarray(output)
        if array is None or array.dtype.kind not in "biuf" or not array.size:
            raise BadRow("its output is not an array of numbers, which a .npy file needs")
        nan_row = self._begin(array) if self._nan_row is None else self._nan_row
        if array.shape != nan_row.shape:
            raise BadRow(f"its output has the shape {array.shape}, the first had {nan_row.shape}")
        self._file.write(_exactly_as(array, nan_row.dtype).tobytes())

    def write_together(self, rows: list[Row], outputs: list[object], model_version: str) -> bool:
        return False

    def write_failure(self, row: Row, error: str, code: str, model_version: str) -> None:
        if self._nan_row is None:
            self._early_failures += 1
        else:
            self._file.write(self._nan_row.tobytes())

    def flush(self, finished: bool) -> None:
        if self._nan_row is not None:
            self._file.flush()
            os.fsync(self._file.fileno())
            count = (self._file.seek(0, os.SEEK_END) - self._data_start) // self._nan_row.nbytes
            self._write_header(count, self._nan_row)
        elif finished:
            self._write_header(self._early_failures, np.empty(0, np.float32))

    def _begin(self, first: NDArray[Any]) -> NDArray[Any]:
        nan_row = np.full(first.shape, np.nan, first.dtype if first.dtype.kind == "f" else float)
        self._write_header(0, nan_row)
        self._data_start, self._nan_row = self._file.tell(), nan_row
        for _ in range(self._early_failures):
            self._file.write(nan_row.tobytes())
        return nan_row

    def _write_header(self, count: int, row: NDArray[Any]) -> None:
        # NumPy pads a header so that its length stays the same as the first axis grows.
        header = {"descr": row.dtype.str, "fortran_order": False, "shape": (count, *row.shape)}
        self._file.seek(0)
        npy.write_array_header_1_0(self._file, header)
        self._file.flush()
        self._file.seek(0, os.SEEK_END)


def _refuse_objects(row: Row, item: object) -> None:
    """Stop a run whose outputs are lists of objects, since every row would run only to fail."""
    if isinstance(item, dict):
        raise BadFile(
            f"the output for line {row.line} is a list of objects with the keys "
            f"{list(item)[:20]!r:.400}, but a .npy file holds one array of numbers for each row; "
            "write .parquet or .jsonl"
        )


def _exactly_as(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The array in the file's type. Raises BadRow if that would change one of its numbers."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        stored = array.astype(dtype)
        if not np.array_equal(stored.astype(array.dtype), array, equal_nan=True):
            raise BadRow(
                f"the file holds {dtype}, which would round its output of {array.dtype}; "
                "write .parquet or .jsonl"
            )
    return stored
