"""Rows, which every input format is read into and every output format is written from."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count, repeat
from typing import NamedTuple

from ..base.errors import JitneyError

Line = tuple[int, str]
"""A line of a file: its number, from 1, and its text with the line end."""

Kept = dict[str, object] | None
"""The cells that go from a row to its record, by name. Both codecs can encode them."""


class BadRow(JitneyError):
    """One row cannot be read, or its output cannot be written. The other rows still run."""

    code = "bad_row"


class BadFile(JitneyError):
    """An input or output file cannot be used as a whole, so the run stops."""


class Row(NamedTuple):
    """One input from a file. A row that cannot be read keeps its place, and holds the error."""

    line: int
    """The line on which it starts or, in a format without lines, its place. Both count from 1."""
    value: object
    """The task's input, or a BadRow."""
    keep: Kept = None
    is_short: bool = False
    """It lacks a table's last cells. The resume files of version 0.2 count it as a bad row."""
    file: str | None = None
    """The name of the file that it is in, if the input has several."""


new_row: Callable[[tuple[int, object, Kept, bool, str | None]], Row] = partial(tuple.__new__, Row)
"""A row from all its fields. It takes half the time of `Row(...)`, which runs Python code."""


def numbered(values: Iterable[object], first: int = 1) -> Iterator[Row]:
    """Rows with no kept cells, numbered by their place."""
    return map(new_row, zip(count(first), values, repeat(None), repeat(False), repeat(None)))


def describe_place(row: Row) -> str:
    return f"line {row.line} of {row.file!r}" if row.file else f"line {row.line}"


def describe_failure(row: Row, reason: str) -> str:
    """One line for people, which names the row by its line and its kept cells."""
    kept = f" {row.keep!r:.200}" if row.keep else ""
    return f"{describe_place(row)}{kept}: {' '.join(reason.splitlines())}"


@contextmanager
def needing_extra(extra: str, what: str) -> Iterator[None]:
    """Wrap the import of a format's module, to say what to install if that fails."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise BadFile(
            f"{what} needs {error.name}; install jitney with its [{extra}] extra"
        ) from None
