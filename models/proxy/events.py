"""Server-sent events, read from a body that arrives in any pieces.

A reader that follows the standard would drop llama.cpp's errors, which come in a field of its own.
"""

from typing import NamedTuple


class Event(NamedTuple):
    """The data of one event."""

    data: bytes
    is_error: bool
    """It is named `error`, or its data came in a field of that name, as llama.cpp's has."""


class EventReader:
    """Gives each event that has data. Comments and ids are dropped."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []
        self._is_error = False

    def feed(self, piece: bytes) -> list[Event]:
        events = []
        *ends, rest = piece.split(b"\n")
        for end in ends:
            field, _, value = bytes(self._line + end).removesuffix(b"\r").partition(b":")
            self._line.clear()
            value = value.removeprefix(b" ")
            if field == b"error":
                events.append(Event(value, is_error=True))
            elif field == b"event":
                self._is_error = value == b"error"
            elif field == b"data":
                self._data.append(value)
            elif not (field or value):
                if data := b"\n".join(self._data):
                    events.append(Event(data, self._is_error))
                self._data, self._is_error = [], False
        self._line += rest
        return events
