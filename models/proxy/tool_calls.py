"""Tells a stream's tool calls apart, though some servers give all of them the index 0, or none."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec


@dataclass
class _Call:
    """A tool call, as far as it has been streamed."""

    index: int
    id: object
    arguments: list[str] = field(default_factory=list)

    def is_whole(self) -> bool:
        with suppress(ValueError, RecursionError):
            return isinstance(msgspec.json.decode("".join(self.arguments)), dict)
        return False


class ToolCallNumbers:
    """Gives each tool call of one answer an index of its own, which clients join its pieces by."""

    def __init__(self) -> None:
        self._current: dict[tuple[str, str], _Call] = {}
        """The last call that came under each choice and index."""
        self._counts: dict[str, int] = {}

    def correct(self, choice: str, pieces: object) -> None:
        """`pieces` is what one event has for one choice, under `tool_calls`."""
        for piece in pieces if isinstance(pieces, list) else ():
            if isinstance(piece, dict):
                piece["index"] = self._index_of(choice, piece)

    def _index_of(self, choice: str, piece: dict[str, Any]) -> int:
        function = piece.get("function") if isinstance(piece.get("function"), dict) else None
        name, arguments = (
            (function.get("name"), function.get("arguments")) if function else ("", "")
        )
        place, id_ = (choice, str(piece.get("index"))), piece.get("id")
        call = self._current.get(place)
        if call is None or (name and (id_ != call.id if id_ else arguments and call.is_whole())):
            index = self._counts.get(choice, 0)
            self._counts[choice] = index + 1
            call = self._current[place] = _Call(index, id_)
        if isinstance(arguments, str):
            call.arguments.append(arguments)
        return call.index
