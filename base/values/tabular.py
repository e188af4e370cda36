"""What NumPy, pandas, polars, Arrow and SciPy hold, as plain values. None is imported here."""

import sys
from collections.abc import Sequence
from typing import Any

_MISSING = ("NAType", "NaTType")
_NAMED_BY_TEXT = ("Interval", "Period")


def rows(value: Any) -> Sequence[Any] | None:
    """The rows of a table, a column or a matrix, by position. None for anything else.

    A row with named columns is a dict, and one of a sparse matrix a dense array.
    """
    numpy, pandas, sparse = map(sys.modules.get, ("numpy", "pandas", "scipy.sparse"))
    if numpy and isinstance(value, numpy.ndarray) and value.ndim:
        return [plain(row) for row in value] if value.dtype.names else _array_as_lists(value)
    if pandas and isinstance(value, pandas.DataFrame):
        names = _distinct(value.columns)
        return [dict(zip(names, row, strict=True)) for row in value.to_numpy(object).tolist()]
    if pandas and isinstance(value, (pandas.Series, pandas.Index, _extension_array(pandas))):
        return list(value.tolist())
    if (polars := sys.modules.get("polars")) and isinstance(
        value, polars.Series | polars.DataFrame
    ):
        return list(value.to_list() if isinstance(value, polars.Series) else value.to_dicts())
    if sparse and sparse.issparse(value):
        return list(value.toarray())
    return None


def plain(value: Any) -> Any:
    """A value of one of those libraries, made of Python's own types. Others come back as they are.

    Only its outermost layer is sure to be plain.
    """
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if numpy and isinstance(value, numpy.generic | numpy.ndarray) and not value.ndim:
        if names := value.dtype.names:
            return {name: value[name] for name in names}
        is_float = value.dtype.kind == "f" and not is_masked(value)
        return float(value) if is_float else _array_as_lists(value)
    if pandas and type(value).__module__.startswith("pandas"):
        if type(value).__name__ in _MISSING:
            return None
        if type(value).__name__ in _NAMED_BY_TEXT:
            return str(value)
        if isinstance(value, pandas.Timestamp):
            return value.to_pydatetime(warn=False)
        if isinstance(value, pandas.Timedelta):
            return value.to_pytimedelta()
    if pandas and isinstance(value, pandas.Series) and _has_labels(value.index):
        return dict(zip(_distinct(value.index), value.tolist(), strict=True))
    if pandas and isinstance(value, pandas.DataFrame) and _has_labels(value.index):
        kept = [name for name in value.index.names if name in value.columns]
        return rows(value.reset_index(drop=len(kept) == value.index.nlevels))
    if (pyarrow := sys.modules.get("pyarrow")) and isinstance(value, pyarrow.Scalar):
        return value.as_py()
    found = rows(value)
    return value if found is None else found


def is_masked(array: Any) -> bool:
    """Whether it is a masked array, which goes as lists with None in each masked place."""
    return hasattr(array, "mask")


def _has_labels(index: Any) -> bool:
    """Whether an index says more than a row's number, as that of a groupby does."""
    return index.dtype.kind not in "iu" or index.name is not None


def _array_as_lists(array: Any) -> Any:
    if array.dtype.kind in "mM" and array.dtype.name.endswith("[ns]"):
        array = array.astype(f"{array.dtype.kind}8[us]")  # Python would get bare numbers.
    return array.tolist()


def _extension_array(pandas: Any) -> Any:
    return pandas.api.extensions.ExtensionArray


def _distinct(labels: Any) -> list[Any]:
    if labels.has_duplicates:
        twice = labels[labels.duplicated()][0]
        raise ValueError(f"a row becomes a dict, so the label {twice!r:.50} cannot be there twice")
    return list(labels)
