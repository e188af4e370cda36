"""Refuses the data files of a Delta, Hudi or Iceberg table.

Such a table keeps the files of its earlier versions, and only its log says which rows still count.
The log lies in the table's top folder, which the input need not include: a glob of Parquet files
leaves it out, and so does the folder of one partition. So each folder above the files is searched.
"""

import os
import posixpath
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from .places import Place
from .rows import BadFile

_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
_REQUESTS_AT_ONCE = 16


def refuse(files: Sequence[Place]) -> None:
    """Raise BadFile if any of these files belongs to such a table."""
    parents = {(file.system, _parent(file)) for file in files}
    folders = {(system, above) for system, one in parents for above in _possible_tops(one)}
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        if kind := next(filter(None, pool.map(lambda one: _kind_of(*one), folders)), None):
            raise BadFile(
                f"the input is part of a table in the {kind} format, whose files also have the "
                "rows that were deleted or replaced; export it to Parquet"
            )


def _parent(file: Place) -> str:
    return posixpath.dirname(os.path.abspath(file.path) if file.is_local else file.path)


def _possible_tops(folder: str) -> Iterator[str]:
    """The folder and those above it, less partitions such as `day=1`, which may be thousands."""
    while True:
        above, name = posixpath.split(folder)
        if "=" not in name:
            yield folder
        if above == folder or ("://" in folder and "://" not in above):
            return
        folder = above


def _kind_of(system: Any, folder: str) -> str | None:
    above, name = posixpath.split(folder)
    # The user may lack the right to look above the input, and a hub has no folders above a dataset.
    with suppress(Exception):
        for log, kind in _LOGS.items():
            if system.isdir(posixpath.join(folder, log)):
                return kind
        if name == "data":
            names = system.ls(posixpath.join(above, "metadata"), detail=False)
            if any(".metadata.json" in one for one in names):
                return "Iceberg"
    return None
