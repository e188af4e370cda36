"""Reads JSON Lines, and makes rows of the JSON values of any file."""

import json
from collections.abc import Iterator
from itertools import chain, islice

from ...base import codec
from ..rows import BadFile, BadRow, Line, Row
from .columns import Columns, find_name, refuse_joined_names
from .text import checked_text

_HEAD_ROWS = 100


def json_lines(lines: Iterator[Line]) -> Iterator[Row]:
    """The whole value of each line that is not blank."""
    return (parse_line(number, text) for number, text in lines if text.strip())


def parse_line(number: int, text: str) -> Row:
    if isinstance(fault := checked_text(text), BadRow):
        return Row(number, fault)
    try:
        return Row(number, codec.decode(text.encode(), "json"))
    except codec.CodecError as error:
        fault = BadRow(f"it is not one JSON value: {error}")
    try:  # Python also writes NaN, Infinity and halves of surrogate pairs.
        return Row(number, json.loads(text))
    except (ValueError, RecursionError):
        return Row(number, fault)


def select_keys(values: Iterator[Row], columns: Columns) -> Iterator[Row]:
    """Narrow whole values to the chosen keys. Raises BadFile at once if a key seems mistyped."""
    if not columns.names:
        return values
    head, unseen, names = [], list(columns.kept), None
    for row in islice(values, _HEAD_ROWS):
        head.append(row)
        if isinstance(row.value, dict):
            names = list(row.value)
            for wanted in columns.names:
                if not find_name(names, wanted):
                    refuse_joined_names(names, wanted)
            unseen = [wanted for wanted in unseen if not find_name(names, wanted)]
        if not unseen:
            break
    if unseen:
        seen = f"; one has {names[:20]!r:.400}" if names else ""
        raise BadFile(f"none of the first {len(head)} rows has a key {unseen[0]!r} to keep{seen}")
    return (_select(row, columns) for row in chain(head, values))


def _select(row: Row, columns: Columns) -> Row:
    if isinstance(row.value, BadRow):
        return row
    if not isinstance(row.value, dict):
        fault = BadRow(f"it is not an object, so it has no key {columns.names[0]!r}")
        return Row(row.line, fault)
    names, cells = list(row.value), list(row.value.values())
    found = [find_name(names, wanted) for wanted in columns.kept]
    kept = columns.kept_of([cells[at[0]] if at else None for at in found])
    inputs = []
    for wanted in columns.inputs:
        at = find_name(names, wanted)
        if len(at) != 1:
            fault = BadRow(f"it has {len(at) or 'no'} keys named {wanted!r} among {names[:20]}")
            return Row(row.line, fault, kept)
        inputs.append(cells[at[0]])
    return Row(row.line, columns.input_of(inputs) if inputs else row.value, kept)
