"""Reads the records of a finished output, so exactly that writing them again changes no value."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import msgspec

from .rows import BadFile, Kept, Row
from .writers.formats import format_suffix, is_gzip
from .writers.tables import headings

_CELL = re.compile(r'"((?:[^"]+|"")*+)"|([^",\t\r\n]+)')
"""jitney quotes every cell of a table but the numbers."""


class Record(NamedTuple):
    """What an output has for one row. It has a `code` only if that row has failed."""

    line: int | None
    """None in a .npy file, which has only outputs."""
    file: str | None = None
    keep: Kept = None
    output: object = None
    error: str | None = None
    code: str | None = None
    model_version: str | None = None


class _JsonRecord(msgspec.Struct):
    """Values stay as they were written."""

    line: int
    file: str | None = None
    keep: dict[str, msgspec.Raw] | None = None
    output: msgspec.Raw = msgspec.Raw(b"null")
    error: str | None = None
    code: str | None = None
    model_version: str | None = None


def read_records(path: Path, has_files: bool) -> Iterator[Record]:
    """`has_files` says that the input has several files, which a table does not tell by itself."""
    readers: dict[str, Callable[[BinaryIO], Iterator[Record]]] = {
        ".npy": _read_vectors,
        ".parquet": _read_parquet,
        ".csv": partial(_read_table, has_files),
        ".tsv": partial(_read_table, has_files),
    }
    read = readers.get(format_suffix(path), _read_json)
    try:
        with gzip.open(path) if is_gzip(path) else path.open("rb") as file:
            yield from read(cast(BinaryIO, file))
    except (ValueError, TypeError, KeyError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise BadFile(f"{path} is not a finished output of jitney map: {error}") from None


def as_stored(path: Path, row: Row) -> Row:
    """The row with its kept cells under the names that this output has for them."""
    if not row.keep or format_suffix(path) not in (".csv", ".tsv"):
        return row
    names = headings(list(row.keep), ["line", "file"] if row.file else ["line"])
    return row._replace(keep=dict(zip(names, row.keep.values(), strict=True)))


def _read_json(file: BinaryIO) -> Iterator[Record]:
    """An array has a line for each record too."""
    decode = msgspec.json.Decoder(_JsonRecord).decode
    for text in file:
        if text not in (b"[\n", b"]\n"):
            yield Record(*msgspec.structs.astuple(decode(text.rstrip(b",\n"))))


def _read_table(has_files: bool, file: BinaryIO) -> Iterator[Record]:
    rows = _cells(io.TextIOWrapper(file, "utf-8", newline=""))
    header = next(rows, [])
    start, end = 1 + has_files, header.index("output")
    for cells in rows:
        keep = dict(zip(header[start:end], cells[start:end], strict=True))
        yield Record(int(bytes(cells[0])), cells[1] if has_files else None, keep, *cells[end:])


def _cells(lines: Iterator[str]) -> Iterator[list[Any]]:
    """The csv module would make a float of each number, or else not tell it from a text."""
    parts, quotes = [], 0
    for line in lines:
        parts.append(line)
        quotes += line.count('"')
        if quotes % 2 == 0:
            found = _CELL.findall("".join(parts))
            yield [_number(bare) if bare else text.replace('""', '"') for text, bare in found]
            parts.clear()


def _number(text: str) -> msgspec.Raw:
    float(text)  # A table that a spreadsheet has saved has bare texts.
    return msgspec.Raw(text)


def _read_vectors(file: BinaryIO) -> Iterator[Record]:
    import numpy as np

    for vector in np.load(file.name, mmap_mode="r"):
        if np.isnan(vector).all():
            yield Record(None, error="it has failed", code="failed")
        else:
            yield Record(None, output=np.array(vector))


def _read_parquet(file: BinaryIO) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def value_of(cell: Any) -> object:
        """Numbers that may have come from an array become one again, which keeps their type."""
        if not cell.is_valid:
            return None
        if cell.type == pa.json_():
            return msgspec.json.decode(cell.as_py())
        if pa.types.is_struct(cell.type):
            return {name: value_of(field) for name, field in cell.items()}
        if not pa.types.is_list(cell.type):
            return cell.as_py()
        items, kind = cell.values, cell.type.value_type
        if (pa.types.is_floating(kind) or pa.types.is_integer(kind)) and not items.null_count:
            return items.to_numpy()
        return [*map(value_of, items)]

    with pq.ParquetFile(file) as table:
        for batch in table.iter_batches(256):
            for cells in zip(*batch.columns, strict=True):
                values: Iterator[Any] = map(value_of, cells)
                yield Record(**dict(zip(batch.schema.names, values, strict=True)))
