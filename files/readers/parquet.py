"""Reads chosen columns of a Parquet file, a few rows at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count, repeat
from typing import BinaryIO, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from ..rows import BadFile, BadRow, Row
from .columns import Columns
from .parquet_cells import cells_of

_BATCH_ROWS = 64
"""Few, since a cell may hold a whole recording."""


def parquet_rows(file: BinaryIO, columns: Columns) -> Iterator[Row]:
    """The rows, numbered by their place. Raises BadFile at once if a column is missing."""
    table = _open(file)
    names = table.schema_arrow.names
    if not columns.inputs:
        raise BadFile(f"name the column to read with --column; the file has {names[:20]!r:.400}")
    inputs, kept = columns.locate(names, "the file")
    return _rows(file, table, columns, [names[at] for at in inputs + kept])


def count_rows(file: BinaryIO) -> int:
    return _open(file).metadata.num_rows


def _open(file: BinaryIO, int96_unit: Literal["ns", "ms"] = "ns") -> pq.ParquetFile:
    if not file.seekable():
        raise BadFile("Parquet cannot be read from a pipe; name the file")
    with _reading():
        # Without these options, a whole row group is read at once, and that may be the whole file.
        return pq.ParquetFile(
            file, buffer_size=2**20, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit
        )


def _rows(
    file: BinaryIO, table: pq.ParquetFile, columns: Columns, names: list[str]
) -> Iterator[Row]:
    # No unit of Arrow's has both the range and the nanoseconds of INT96, so those are read twice.
    coarse = _open(file, "ms")
    schemas = table.schema_arrow, coarse.schema_arrow
    int96 = [name for name in names if schemas[0].field(name) != schemas[1].field(name)]
    numbers, split = count(1), len(columns.inputs)
    with _reading():
        coarse_batches = _batches(coarse, int96) if int96 else repeat(None)
        for batch, in_ms in zip(_batches(table, names), coarse_batches, strict=False):
            by_column = [
                cells_of(name, batch[name], in_ms[name] if in_ms and name in int96 else None)
                for name in names
            ]
            for cells in zip(*by_column, strict=True):
                yield _row(next(numbers), cells[:split], cells[split:], columns, names[0])


def _batches(table: pq.ParquetFile, names: list[str]) -> Iterator[pa.RecordBatch]:
    return table.iter_batches(_BATCH_ROWS, columns=list({*names}), use_threads=False)


def _row(
    number: int, inputs: Sequence[object], kept: Sequence[object], columns: Columns, name: str
) -> Row:
    value, is_null = columns.input_of(inputs), True
    for cell in inputs:
        is_null = is_null and cell is None
        if isinstance(cell, BadRow):
            value = cell
    if is_null:
        value = BadRow(f"its cell in the column {name!r} is null")
    for cell in kept:
        if isinstance(cell, BadRow):
            others = [None if isinstance(one, BadRow) else one for one in kept]
            return Row(number, cell, columns.kept_of(others))
    return Row(number, value, columns.kept_of(kept))


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        raise BadFile(f"cannot read the input as Parquet: {error}") from None
