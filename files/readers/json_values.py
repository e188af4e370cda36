"""Reads JSON Lines, and makes rows of the JSON values of any file."""

import json
from collections.abc import Iterator
from itertools import chain, islice

import msgspec

from ...base.values import codec
from ..rows import BadFile, BadRow, Line, Row, new_row
from .columns import Columns, cells_at, find_name, find_path, refuse_joined_names
from .text import checked_text

_HEAD_ROWS = 100
_decode = msgspec.json.Decoder().decode


def json_lines(lines: Iterator[Line], columns: Columns) -> Iterator[Row]:
    """The whole value of each line that is not blank."""
    for number, text in lines:
        try:
            value = _decode(text)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            if not text.strip():
                continue
            value = parse_line(text)
        if type(value) is not dict or text.count(":") != len(value):  # Else it has every key.
            value = repeated_key(text, value, columns) or value
        yield new_row((number, value, None, False, None))


def parse_line(text: str) -> object:
    """A line's value, or a BadRow."""
    try:
        return codec.decode(text.encode(), "json")
    except (codec.CodecError, UnicodeError) as error:
        fault = BadRow(f"it is not one JSON value: {error}")
    if isinstance(not_text := checked_text(text), BadRow):
        return not_text
    try:  # Python also writes NaN, Infinity and halves of surrogate pairs.
        return json.loads(text)
    except (ValueError, RecursionError):
        return fault


def has_all_keys(text: str, value: dict[str, object] | list[object]) -> bool:
    """A quick proof that parsing has dropped no key: each has a colon, and no colon is missing."""
    colons = text.count(":")
    if colons == (len(value) if isinstance(value, dict) else 0):
        return True
    try:
        return colons == codec.encode(value, "json").count(b":")
    except codec.CodecError:
        return False


def repeated_key(text: str, value: object, columns: Columns) -> BadRow | None:
    """An error if the part of `value` that is used has a key twice, with different values.

    `value` was parsed from `text`, and a parser keeps only the last of them.
    """
    if not isinstance(value, dict | list) or has_all_keys(text, value):
        return None
    try:
        parsed = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError):  # It is too deep or too large to be sent, too.
        return None
    if columns.inputs and isinstance(value, dict):
        names = list(value)
        used = {names[at] for wanted in columns.names for at in find_path(names, wanted)[0]}
        parsed = tuple(pair for pair in parsed if pair[0] in used)
    found = [parsed]
    for item in found:
        if isinstance(item, list):
            found += item
        elif isinstance(item, tuple):
            last = dict(item)
            for key, cell in item:
                if cell is not last[key] and cell != last[key]:
                    return BadRow(f"it has the key {key!r:.100} twice, with different values")
            found += last.values()
    return None


def select_keys(values: Iterator[Row], columns: Columns) -> Iterator[Row]:
    """Narrow whole values to the chosen keys. Raises BadFile at once if a key seems mistyped."""
    if not columns.names:
        return values
    head, unseen, names = [], list(columns.required), None
    for row in islice(values, _HEAD_ROWS):
        head.append(row)
        if isinstance(row.value, dict):
            names = list(row.value)
            for wanted in columns.names:
                if not find_name(names, wanted):
                    refuse_joined_names(names, wanted)
            unseen = [wanted for wanted in unseen if not cells_at(row.value, wanted)]
        if not unseen:
            break
    if unseen and not all(isinstance(row.value, BadRow) for row in head):
        seen = f"; one has {names[:20]!r:.400}" if names else ""
        raise BadFile(f"none of the first {len(head)} rows has a key {unseen[0]!r}{seen}")
    return _selected(chain(head, values), columns)


def _selected(values: Iterator[Row], columns: Columns) -> Iterator[Row]:
    """Most rows have the one key just as it was typed, and need no search."""
    key = columns.inputs[0] if len(columns.inputs) == 1 else None
    for row in values:
        value = row.value
        if type(value) is dict and key in value and not columns.kept:
            yield new_row((row.line, value[key], None, False, None))
        else:
            yield _select(row, columns)


def _select(row: Row, columns: Columns) -> Row:
    if isinstance(row.value, BadRow):
        return row
    if not isinstance(row.value, dict):
        fault = BadRow(f"it is not an object, so it has no key {columns.names[0]!r}")
        return Row(row.line, fault)
    kept: list[object] = []
    for wanted in columns.kept:
        found = cells_at(row.value, wanted)
        if len(found) > 1:
            return Row(row.line, _not_one_key(row.value, wanted, len(found)))
        kept.append(found[0] if found else None)
    inputs = []
    for wanted in columns.inputs:
        found = cells_at(row.value, wanted)
        if len(found) != 1:
            return Row(row.line, _not_one_key(row.value, wanted, len(found)), columns.kept_of(kept))
        inputs += found
    return Row(row.line, columns.input_of(inputs) if inputs else row.value, columns.kept_of(kept))


def _not_one_key(value: dict[str, object], wanted: str, count: int) -> BadRow:
    return BadRow(f"it has {count or 'no'} keys named {wanted!r} among {list(value)[:20]}")
