"""Reads the rows of a file that is one JSON object, if they can be found in only one way.

They may be a list under one key, as in {"data": [...]}, or lie in any of pandas' orientations.
All the keys must be seen before a row is sent, so the text is read twice, from a temporary file.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import IO, Any, NamedTuple

from ..places import explaining
from ..rows import BadFile, BadRow, Row, numbered
from .columns import Columns, cells_at, find_path, refuse_joined_names
from .json_arrays import Scanner

_USUAL_KEYS = ("data", "rows", "records", "items", "results", "examples", "instances", "inputs")
_SAMPLED_ITEMS = 100


class _List(NamedTuple):
    """What the first reading keeps of a list, which may be of any length."""

    length: int
    head: list[object]


class _Document:
    """The temporary copy, and the value under each of its keys."""

    def __init__(self, copy: IO[str]) -> None:
        self._copy = copy
        self.members: dict[str, Any] = {}
        scanner = self._scanner()
        try:
            for key in scanner.members():
                if key in self.members:
                    raise BadFile(f"the JSON document has the key {key!r:.100} twice")
                self.members[key] = _outline(scanner)
        except (ValueError, RecursionError) as error:
            raise BadFile(f"the JSON document is broken: {getattr(error, 'msg', error)}") from None
        scanner.end()
        for key, value in self.members.items():
            if isinstance(value, BadRow):
                raise BadFile(f"cannot read {key!r:.100} of the JSON document: {value}")

    def items(self, wanted: str, columns: Columns) -> Iterator[Any]:
        scanner = self._scanner()
        for key in scanner.members():
            if key == wanted:
                break
            _outline(scanner)
        return scanner.items(columns)

    def lists(self) -> list[list[object]]:
        """The items under every key."""
        scanner = self._scanner()
        return [list(scanner.items(Columns())) for _ in scanner.members()]

    def whole(self) -> Iterator[object]:
        yield self._scanner().value(Columns())

    def _scanner(self) -> Scanner:
        self._copy.seek(0)
        return Scanner(iter(partial(self._copy.read, 2**16), ""))


def document_rows(
    pieces: Iterator[str], columns: Columns, may_be_a_line: bool, stack: ExitStack
) -> Iterator[Row]:
    """Each row's whole value. `may_be_a_line` says that the file may be JSON Lines with one row."""
    with explaining("cannot copy the input to a temporary file"):
        copy = stack.enter_context(
            tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogatepass", newline="")  # noqa: SIM115
        )
        copy.writelines(pieces)
    document = _Document(copy)
    readings = dict(_readings(document, columns, may_be_a_line))
    if len(readings) == 1:
        return numbered(readings.popitem()[1]())
    key, names = _likely_rows(document.members)
    seen = f"{f'those under {key!r:.100} have' if key else 'it has'} {names[:20]!r:.400}"
    if readings:
        fault = f"its rows may be {' or '.join([*readings][:4])}"
    elif columns.inputs:
        refuse_joined_names(names, columns.inputs[0])
        fault = f"no table in it has {columns.inputs[0]!r}; {seen}"
    else:
        fault = f"it needs --column to find its rows; {seen}"
    raise BadFile(
        f"the input is one JSON document, and {fault}. Or pipe an array in, as with "
        f"`jq .{key if key.isidentifier() else 'KEY'} FILE | jitney ...`, or give --format jsonl "
        "if each line is an input"
    )


def _outline(scanner: Scanner) -> object:
    if scanner.peek() != "[":
        return scanner.value(Columns())
    items = scanner.items(Columns())
    head = [item for _, item in zip(range(_SAMPLED_ITEMS), items, strict=False)]
    return _List(len(head) + sum(1 for _ in items), head)


def _readings(
    document: _Document, columns: Columns, may_be_a_line: bool
) -> Iterator[tuple[str, Callable[[], Iterable[object]]]]:
    """Each way in which the document holds rows that have the input: in words, and its rows."""
    members = document.members
    lists = {key: value for key, value in members.items() if isinstance(value, _List)}
    if {"columns", "data"} <= lists.keys() == members.keys() <= {"columns", "index", "data"}:
        yield "the table that 'columns' and 'data' make", partial(_split_rows, document)
        return
    filled = {key: value for key, value in lists.items() if value.length}
    if not columns.inputs:
        for key in filled or lists:
            # One chat is an object with a list too.
            if key in _USUAL_KEYS or len(filled) > 1 or (len(members) == 1 and key != "messages"):
                yield f"the list under {key!r:.100}", partial(document.items, key, columns)
        return
    wanted = columns.inputs[0]
    own, rest = find_path(list(members), wanted)
    for key, value in (filled or lists).items():
        is_empty = not value.length and key in _USUAL_KEYS and not own
        if is_empty or any(_has(item, wanted) for item in value.head):
            yield f"the list under {key!r:.100}", partial(document.items, key, columns)
    if own:
        yield from _readings_of_a_key(document, list(members)[own[0]], rest, may_be_a_line)
    has_only_objects = all(isinstance(value, dict) for value in members.values())
    if has_only_objects and any(_has(value, wanted) for value in members.values()):
        yield "the objects under its keys", members.values


def _readings_of_a_key(
    document: _Document, key: str, rest: str | None, may_be_a_line: bool
) -> Iterator[tuple[str, Callable[[], Iterable[object]]]]:
    """The input is under one of the document's own keys, so that is a column or one row's cell."""
    members, cell = document.members, document.members[key]
    if isinstance(cell, dict) and all(label.removeprefix("-").isdecimal() for label in cell):
        yield "in columns", partial(_labelled_rows, members, key)
    elif rest is not None or not isinstance(cell, dict | _List):
        yield "the document itself", document.whole
    elif may_be_a_line:
        raise BadFile(
            f"{key!r:.100} may be a column or the cell of a single row; give --format json if the "
            "file holds a table's columns, or --format jsonl if it is one row"
        )
    elif isinstance(cell, dict):
        if all(isinstance(one, dict) and one.keys() == cell.keys() for one in members.values()):
            yield "in columns", partial(_labelled_rows, members, key)
    elif all(isinstance(one, _List) and one.length == cell.length for one in members.values()):
        yield "in columns", partial(_listed_rows, document)


def _labelled_rows(members: dict[str, Any], key: str) -> Iterator[object]:
    """pandas' default: an object for each column, from a row's label to its cell."""
    table = {name: column for name, column in members.items() if isinstance(column, dict)}
    for label in dict.fromkeys(chain(table[key], *table.values())):
        yield {name: column[label] for name, column in table.items() if label in column}


def _listed_rows(document: _Document) -> Iterator[object]:
    return map(partial(_record, list(document.members)), zip(*document.lists(), strict=True))


def _split_rows(document: _Document) -> Iterator[object]:
    names = [*map(str, document.items("columns", Columns()))]
    if len({*names}) < len(names):
        raise BadFile(f"the JSON document names a column twice among {names[:20]!r:.400}")
    for cells in document.items("data", Columns()):
        if isinstance(cells, list) and len(cells) == len(names):
            yield _record(names, cells)
        else:
            yield cells if isinstance(cells, BadRow) else BadRow("it has no cell for each column")


def _record(names: list[str], cells: Iterable[object]) -> object:
    record = dict(zip(names, cells, strict=True))
    return next((cell for cell in record.values() if isinstance(cell, BadRow)), record)


def _has(value: object, wanted: str) -> bool:
    return isinstance(value, dict) and bool(cells_at(value, wanted))


def _likely_rows(members: dict[str, Any]) -> tuple[str, list[str]]:
    """For a message: the key of what look like rows, if anything does, and their column names."""
    for key, value in members.items():
        if isinstance(value, _List) and value.head and isinstance(value.head[0], dict):
            return key, list(value.head[0])
    first = members.get("0")
    return "", list(first if isinstance(first, dict) else members)
