"""Which cells of a record are the input, and which are kept. All formats with names share this."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from ...base.values import codec
from ..rows import BadFile, Kept


class Columns(NamedTuple):
    """The names that --column and --keep give. Inputs and kept cells use them as they are typed."""

    inputs: Sequence[str] = ()
    kept: Sequence[str] = ()
    required: Sequence[str] = ()
    """JSON has no header, so these keys count as mistyped if none of the first rows has them."""

    @property
    def names(self) -> list[str]:
        return [*self.inputs, *self.kept]

    def input_of(self, cells: Sequence[object]) -> object:
        """One column gives its cell, and several give an object."""
        return cells[0] if len(cells) == 1 else dict(zip(self.inputs, cells, strict=True))

    def kept_of(self, cells: Sequence[object]) -> Kept:
        return dict(zip(self.kept, map(_storable, cells), strict=True)) if self.kept else None

    def locate(self, names: list[str], where: str) -> tuple[list[int], list[int]]:
        """The indexes among `names` of the input's columns, and those of the kept ones."""
        found = [locate(names, wanted, find_name(names, wanted), where) for wanted in self.names]
        return found[: len(self.inputs)], found[len(self.inputs) :]


def locate(names: list[str], wanted: str, matches: list[int], where: str) -> int:
    """The only one of the matches for a name. Raises BadFile if there are none, or several."""
    if not matches:
        refuse_joined_names(names, wanted)
    if len(matches) != 1:
        raise BadFile(
            f"{where} has {len(matches) or 'no'} columns named {wanted!r} among {names[:20]!r:.400}"
        )
    return matches[0]


def is_same_name(name: str, wanted: str) -> bool:
    return name.casefold().split() == wanted.casefold().split()


def find_name(names: list[str], wanted: str) -> list[int]:
    """The indexes of the exact matches or, if there are none, of those in any case and spacing."""
    exact = [at for at, name in enumerate(names) if name == wanted]
    return exact or [at for at, name in enumerate(names) if is_same_name(name, wanted)]


def find_path(names: list[str], wanted: str) -> tuple[list[int], str | None]:
    """The indexes of the names that `wanted` begins with, and what follows the dot, if anything.

    The longest name wins, so a column that is called meta.text comes before meta.
    """
    head = wanted
    while not (found := find_name(names, head)) and "." in head:
        head = head.rpartition(".")[0]
    return found, wanted[len(head) + 1 :] if found and head != wanted else None


def cells_at(value: object, wanted: str | None) -> list[object]:
    """Each cell that a name finds in a value. A dot leads into an object, or to a list's item."""
    if wanted is None:
        return [value]
    if isinstance(value, dict):
        if wanted in value:
            return [value[wanted]]
        cells = list(value.values())
        found, rest = find_path(list(value), wanted)
        return [cell for at in found for cell in cells_at(cells[at], rest)]
    index, dot, rest = wanted.partition(".")
    if isinstance(value, list) and index.isdecimal() and int(index) < len(value):
        return cells_at(value[int(index)], rest if dot else None)
    return []


def refuse_joined_names(names: list[str], wanted: str) -> None:
    """Raise BadFile if `wanted` is a list of several of the names, as in --column id,text."""
    parts = re.split("[,;\t|]", wanted)
    if len(parts) > 1 and all(find_name(names, part) for part in parts):
        raise BadFile(
            f"{wanted!r} names {len(parts)} columns; give --column or --keep once for each"
        )


def _storable(cell: object) -> object:
    """A kept cell as a value that Redis and every output can hold, so all of them show the same.

    Dates and decimals become text. So does an integer of over 64 bits.
    """
    if cell is None or (type(cell) is int and -(2**63) <= cell < 2**64):
        return cell
    if type(cell) is str and cell.isascii():
        return cell
    try:
        plain = msgspec.to_builtins(cell, builtin_types=(bytes,), str_keys=True, enc_hook=str)
        codec.encode(plain)
    except (ValueError, TypeError):
        return json.dumps(cell, default=str)
    return plain
