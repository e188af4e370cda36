"""Which instance has probably cached the start of a prompt.

The worker never decodes an input, so it compares short pieces of the encoded bytes. Pieces begin
at bytes that text has often, so a header of another length does not shift them. A wrong guess
costs only speed: the instance's own cache decides what is reused.
"""

import re
import zlib

from ..base.records import HeldTask

_PIECE = re.compile(rb"[ \x80\x90\xa0\xb0](?=(.{48}))", re.DOTALL)
_BYTES_READ = 4096
_ONE_IN = 4
_REMEMBERED = 2**15


def fingerprints(task: HeldTask) -> set[int]:
    seed = zlib.crc32(task.tenant)
    hashes = {zlib.crc32(piece, seed) for piece in _PIECE.findall(task.input, 0, _BYTES_READ)}
    return {value for value in hashes if value % _ONE_IN == 0}


class SeenPrompts:
    """The fingerprints of what one instance was given lately."""

    def __init__(self) -> None:
        self._recent: set[int] = set()
        self._older: set[int] = set()

    def overlap(self, prints: set[int]) -> int:
        return len((prints & self._recent) | (prints & self._older))

    def add(self, prints: set[int]) -> None:
        if len(self._recent) > _REMEMBERED // 2:
            self._recent, self._older = set(), self._recent
        self._recent |= prints
