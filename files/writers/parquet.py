"""Output to Parquet, with the columns line, file, keep, output, error, code and model_version.

A column's type must suit all its values, so the records are read twice: first to find the types,
and then to write them, a row group at a time. Values that share no type are stored as JSON text.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...base.values import codec
from ...base.values.json_lines import to_json
from ..rows import BadFile
from .journal import JournalWriter, read_journal
from .staged import StagedFormat
from .writer import ExistingRecord

_GROUP_BYTES, _GROUP_ROWS = 8 * 2**20, 20_000
_MAX_FIELDS = 1000
"""Objects with more keys than this between them are data, such as word counts, not records."""
_MISFIT = (pa.ArrowException, OverflowError, TypeError, ValueError)
_COERCED = {bool, bytes, datetime}
"""Arrow would merge these with other types, as by turning True into 1.0, or text into bytes."""
_VECTOR_HEAD = 32
_JSON = pa.json_()
_Record = dict[str, Any]


class _Column:
    """The output, or one kept cell, of all records. Its type widens to suit what it is shown."""

    def __init__(self) -> None:
        self.type: pa.DataType = pa.null()
        self._seen = defaultdict[tuple[object, ...], set[type]](set)
        """The Python types that have been found at each path into the values."""

    def widen(self, values: list[Any]) -> None:
        if self.type == _JSON:
            return
        try:
            types = self.type, pa.array([*map(_for_arrow, values)]).type
            schemas = [pa.schema([("cell", one)]) for one in types]
            self.type = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except _MISFIT:
            self.type = _JSON
        if self.type.num_fields > _MAX_FIELDS or (self.type != _JSON and self._is_mixed(values)):
            self.type = _JSON

    def settle(self) -> None:
        """Call this after the last `widen`, since later values may fill an empty object's type."""
        if _has_empty_struct(self.type):  # Parquet cannot store one.
            self.type = _JSON

    def array(self, values: list[Any]) -> "pa.Array[Any]":
        if self.type == _JSON:
            return pa.array([None if one is None else _as_json(one) for one in values], _JSON)
        try:
            return pa.array([_for_arrow(value) for value in values], self.type)
        except _MISFIT:  # As for an integer that the floats of other row groups cannot hold.
            self.type = _JSON
            raise _TypeChanged from None

    def _is_mixed(self, values: list[Any], path: tuple[object, ...] = ()) -> bool:
        """Whether some place in the values holds types that only JSON can keep apart."""
        seen = self._seen[path]
        seen |= {*map(type, values)} - {type(None)}
        if len(seen) > 1 and seen & _COERCED:
            return True
        if dict in seen:
            objects = [value for value in values if isinstance(value, dict)]
            keys = {*chain.from_iterable(objects)}
            return any(self._is_mixed([o.get(key) for o in objects], (*path, key)) for key in keys)
        if list in seen:
            lists = [value for value in values if isinstance(value, list) and value]
            # The first items stand for a vector, since a look at all would slow the writing.
            heads = (one[:_VECTOR_HEAD] if isinstance(one[0], float) else one for one in lists)
            return self._is_mixed([*chain.from_iterable(heads)], (*path, list))
        return False


class _TypeChanged(Exception):
    """A column has fallen back to JSON, so the file must be written again from its start."""


def parquet_format(example: object = None) -> StagedFormat:
    """The outputs' column has at least the fields and the types of `example`."""
    return StagedFormat(JournalWriter, partial(_convert, example), _read_finished)


def _convert(example: object, journal: BinaryIO, file: BinaryIO) -> None:
    output, kept = _Column(), dict[str, _Column]()
    output.widen([example])
    texts = ["error", "code"]
    for group in _groups(journal):
        if "file" not in texts and "file" in group[0]:
            texts.append("file")
        if "model_version" not in texts and any("model_version" in record for record in group):
            texts.append("model_version")
        output.widen([record.get("output") for record in group])
        for name in {name: None for record in group for name in record.get("keep", ())}:
            kept.setdefault(name, _Column()).widen(_kept_cells(group, name))
    for column in (output, *kept.values()):
        column.settle()
    while True:
        try:
            with pq.ParquetWriter(file, _table([], output, kept, texts).schema) as writer:
                for group in _groups(journal):
                    writer.write_table(_table(group, output, kept, texts))
            return
        except _TypeChanged:
            file.truncate(file.seek(0))


def _groups(journal: BinaryIO) -> Iterator[list[_Record]]:
    group, group_bytes = [], 0
    for record, size in read_journal(journal):
        group.append(record)
        group_bytes += size
        if group_bytes >= _GROUP_BYTES or len(group) == _GROUP_ROWS:
            yield group
            group, group_bytes = [], 0
    if group:
        yield group


def _table(
    group: list[_Record], output: _Column, kept: dict[str, _Column], texts: list[str]
) -> pa.Table:
    arrays: dict[str, Any] = {"line": pa.array([record["line"] for record in group], pa.int64())}
    cells_of_text = {
        name: pa.array([one.get(name) for one in group], pa.string()) for name in texts
    }
    if "file" in texts:
        arrays["file"] = cells_of_text.pop("file")
    if kept:
        cells = [column.array(_kept_cells(group, name)) for name, column in kept.items()]
        arrays["keep"] = pa.StructArray.from_arrays(cells, list(kept))
    arrays["output"] = output.array([record.get("output") for record in group])
    return pa.table(arrays | cells_of_text)


def _kept_cells(group: list[_Record], name: str) -> list[Any]:
    return [record.get("keep", {}).get(name) for record in group]


def _for_arrow(value: Any) -> Any:
    """The value with each array as lists of its rows, since Arrow takes only those of one axis."""
    if isinstance(value, np.ndarray):
        return value if value.ndim == 1 else [*map(_for_arrow, value)] if value.ndim else value[()]
    if isinstance(value, dict):
        return {key: _for_arrow(item) for key, item in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], int | float | str):
        return [*map(_for_arrow, value)]
    return value


def _as_json(value: object) -> str:
    try:
        return to_json(value).decode()
    except codec.CodecError:  # As for complex numbers, or a key that is None.
        with np.printoptions(threshold=sys.maxsize, floatmode="unique"):  # So that none is cut.
            return _as_json(repr(value))


def _has_empty_struct(kind: pa.DataType) -> bool:
    children = [kind.field(at).type for at in range(kind.num_fields)]
    return any(map(_has_empty_struct, children)) if children else pa.types.is_struct(kind)


def _read_finished(file: BinaryIO) -> Iterator[ExistingRecord]:
    try:
        with pq.ParquetFile(file) as table:
            for batch in table.iter_batches(columns=["line", "file", "code"]):
                for record in batch.to_pylist():
                    failed = record["code"] is not None
                    yield ExistingRecord(record["line"], failed, file=record.get("file"))
    except (pa.ArrowException, OSError, KeyError):
        raise BadFile("the output is not a Parquet file from jitney map") from None
