"""An answer's calls in OpenAI's shapes: whole for the output, and in pieces for a stream."""

import secrets
import string
import zlib
from typing import Any

from .reading import CallReader

Json = dict[str, Any]

_ID_LENGTH = 9
"""Mistral's chat templates take no other id than nine letters and digits."""


class ToolCalls:
    """Gives an id to each call that `reader` finds, and knows how much of them is published."""

    def __init__(self, reader: CallReader) -> None:
        self.reader = reader
        self.ids: list[str] = []
        self.checksum = 0
        """Of the names and the arguments that have been published."""
        self._published: list[int] = []
        """How many characters of each call's arguments."""

    def whole(self) -> list[Json]:
        return [self._whole(index) for index in range(len(self.reader.calls))]

    def unpublished(self) -> list[Json]:
        """The first piece of a call has its id and its name. Later ones add to its arguments."""
        pieces = []
        for index, call in enumerate(self.reader.calls):
            if index >= len(self._published):
                pieces.append({"index": index} | self._whole(index))
            elif rest := call.arguments[self._published[index] :]:
                pieces.append({"index": index, "function": {"arguments": rest}})
        return pieces

    def mark_published(self) -> None:
        for piece in self.unpublished():
            text = "".join(piece["function"].values())
            self.checksum = zlib.crc32(text.encode(), self.checksum)
        self._published = [len(call.arguments) for call in self.reader.calls]

    def _whole(self, index: int) -> Json:
        while len(self.ids) <= index:
            characters = string.ascii_letters + string.digits
            self.ids.append("".join(secrets.choice(characters) for _ in range(_ID_LENGTH)))
        function = self.reader.calls[index]._asdict()
        return {"id": self.ids[index], "type": "function", "function": function}
