"""Reads chosen columns of a Parquet or an Arrow file, a few rows at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from types import NoneType
from typing import Any, BinaryIO, Literal, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ..rows import BadFile, BadRow, Row, numbered
from .arrow_cells import cells_of
from .columns import Columns, cells_at, find_path, locate

_BATCH_ROWS, _BATCH_BYTES = 64, 2**20
"""Few rows, since a dictionary can make a large cell that recurs seem small."""
_Batches = Iterator[tuple[pa.RecordBatch, pa.RecordBatch | None]]
"""Some rows, and for Parquet those of their columns that have INT96 times, in milliseconds."""


class _Path(NamedTuple):
    """The way from a file's column to the cells that one --column or --keep names."""

    wanted: str
    column: str
    fields: list[int]
    """The field to take of each struct on the way."""
    rest: str | None
    """The part of the name that leads into a list."""


def parquet_rows(file: BinaryIO, columns: Columns) -> Iterator[Row]:
    """The rows, numbered by their place. Raises BadFile at once if a column is missing."""
    table = _open_parquet(file)
    paths = _paths(table.schema_arrow, columns)
    return _rows(_parquet_batches(file, table, [*{path.column for path in paths}]), paths, columns)


def arrow_rows(file: BinaryIO, columns: Columns) -> Iterator[Row]:
    """The same for Arrow's stream format, and its file format, which is also called Feather."""
    schema, batches = _open_arrow(file)
    return _rows(_slices(batches), _paths(schema, columns), columns)


def count_parquet_rows(file: BinaryIO) -> int:
    return _open_parquet(file).metadata.num_rows


def _open_parquet(
    file: BinaryIO, int96_unit: Literal["ns", "ms"] = "ns", metadata: pq.FileMetaData | None = None
) -> pq.ParquetFile:
    with _reading("Parquet"):
        # Without these options, a whole row group is read at once, and that may be the whole file.
        return pq.ParquetFile(
            file,
            metadata=metadata,
            buffer_size=2**20,
            pre_buffer=False,
            coerce_int96_timestamp_unit=int96_unit,
        )


def _parquet_batches(file: BinaryIO, table: pq.ParquetFile, names: list[str]) -> _Batches:
    # No unit of Arrow's has both the range and the nanoseconds of INT96, so those are read twice.
    coarse = _open_parquet(file, "ms", table.metadata)
    schemas = table.schema_arrow, coarse.schema_arrow
    int96 = [name for name in names if schemas[0].field(name) != schemas[1].field(name)]
    with _reading("Parquet"):
        for at in range(table.num_row_groups):
            group = table.metadata.row_group(at)
            # A cell may hold a whole recording.
            rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
            options: dict[str, Any] = {"row_groups": [at], "use_threads": False}
            options["batch_size"] = min(max(rows, 1), _BATCH_ROWS)
            in_ms = coarse.iter_batches(columns=int96, **options) if int96 else repeat(None)
            yield from zip(table.iter_batches(columns=names, **options), in_ms, strict=False)


def _open_arrow(file: Any) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    with _reading("Arrow"):
        if file.peek(4).startswith(b"FEA1"):
            raise ValueError("it is Feather of version 1; save it again, or as Parquet")
        if file.peek(4).startswith(b"\xff\xff\xff\xff"):
            stream = pa.ipc.open_stream(file)
            return stream.schema, iter(stream)
        table = pa.ipc.open_file(file)
        return table.schema, map(table.get_batch, range(table.num_record_batches))


def _slices(batches: Iterator[pa.RecordBatch]) -> _Batches:
    with _reading("Arrow"):
        for batch in batches:
            batch.validate(full=True)  # Unlike Parquet's reader, this one trusts the file.
            rows = min(max(_BATCH_BYTES * len(batch) // max(batch.nbytes, 1), 1), _BATCH_ROWS)
            yield from ((batch.slice(at, rows), None) for at in range(0, len(batch), rows))


def _paths(schema: pa.Schema, columns: Columns) -> list[_Path]:
    if not columns.inputs:
        names = schema.names[:20]
        raise BadFile(f"name the column to read with --column; the file has {names!r:.400}")
    return [_path(schema, wanted) for wanted in columns.names]


def _path(schema: pa.Schema, wanted: str) -> _Path:
    matches, rest = find_path(schema.names, wanted)
    column = field = schema.field(locate(schema.names, wanted, matches, "the file"))
    fields = []
    while rest is not None and pa.types.is_struct(field.type):
        names, inner = [one.name for one in field.type], rest
        matches, rest = find_path(names, inner)
        fields.append(locate(names, inner, matches, f"the column {field.name!r}"))
        field = field.type.field(fields[-1])
    if rest is not None and not (_is_list(field.type) and rest.partition(".")[0].isdecimal()):
        raise BadFile(f"the column {field.name!r} is of the type {field.type}, so has no {rest!r}")
    return _Path(wanted, column.name, fields, rest)


def _rows(batches: _Batches, paths: list[_Path], columns: Columns) -> Iterator[Row]:
    first, split = 1, len(columns.inputs)
    for batch, in_ms in batches:
        by_column = [_cells(path, batch, in_ms, at < split) for at, path in enumerate(paths)]
        if len(paths) == 1 and {NoneType, BadRow}.isdisjoint(map(type, by_column[0])):
            yield from numbered(by_column[0], first)  # What `_row` would come to, but sooner.
        else:
            for number, cells in enumerate(zip(*by_column, strict=True), first):
                yield _row(number, cells[:split], cells[split:], columns, paths[0].column)
        first += len(batch)


def _cells(
    path: _Path, batch: pa.RecordBatch, in_ms: pa.RecordBatch | None, is_input: bool
) -> list[Any]:
    def column_of(rows: pa.RecordBatch) -> Any:
        column: Any = rows[path.column]
        for at in path.fields:
            column = column.flatten()[at]
        return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column

    column = column_of(batch)
    has_int96 = in_ms is not None and path.column in in_ms.schema.names
    cells = cells_of(path.wanted, column, column_of(in_ms) if in_ms and has_int96 else None)
    if path.rest is not None:
        cells = [
            cell if isinstance(cell, BadRow) else next(iter(cells_at(cell, path.rest)), None)
            for cell in cells
        ]
    kind = column.type.value_type if _is_list(column.type) else column.type
    is_media = pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}
    return [*map(_media_bytes, cells)] if is_media and is_input else cells


def _media_bytes(cell: Any) -> object:
    """Hugging Face keeps a picture or a sound as {bytes, path}. A row may not name a file."""
    if isinstance(cell, list):
        items = [*map(_media_bytes, cell)]
        return next((item for item in items if isinstance(item, BadRow)), items)
    if not isinstance(cell, dict):
        return cell
    if cell["bytes"] is None and cell["path"]:
        return BadRow(
            f"it has no bytes, only the path {cell['path']!r:.200}, and jitney opens no file that "
            "a row names; give the folder of those files as the input"
        )
    return cell["bytes"]


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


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
def _reading(format: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        raise BadFile(f"cannot read the input as {format}: {error}") from None
