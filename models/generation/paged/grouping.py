"""Which pieces of a step share an attention call. Every piece is in exactly one group."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ....scheduler.generation import Piece

# Bounds the copy of keys and values that one call makes.
_CALL_KEYS = 65536
# On a CPU, one more call costs about as much as this many keys of padding.
_CPU_CALL_COST = 256
# Each member of a family also scores the others' own keys, only to mask them.
_FAMILY_SIZE = 8


def first_key(piece: Piece, window: int | None) -> int:
    """The earliest position that any token of the piece attends to."""
    return 0 if window is None else max(0, piece.start - window + 1)


def families(pieces: Sequence[Piece], block_size: int) -> Iterator[list[Piece]]:
    """Decodes that share at least half their blocks, so that reading those once pays."""
    by_root: dict[int, list[Piece]] = defaultdict(list)
    for piece in pieces:
        if piece.end - piece.start == 1:
            by_root[piece.sequence.blocks[0]].append(piece)
    for related in by_root.values():
        for start in range(0, len(related) - 1, _FAMILY_SIZE):
            family = related[start : start + _FAMILY_SIZE]
            distinct = {block for piece in family for block in piece.sequence.blocks}
            if 2 * len(distinct) * block_size <= sum(piece.end for piece in family):
                yield family


def by_shape(pieces: Sequence[Piece], window: int | None, batched: bool) -> Iterator[list[Piece]]:
    """Pieces that can be padded to one shape.

    `batched` is for GPUs, where each call is a kernel launch: it groups by powers of two.
    A CPU pays in full for padding, so there only pieces of equal width are grouped.
    """

    def keys(piece: Piece) -> int:
        return piece.end - first_key(piece, window)

    buckets: dict[tuple[int, int], list[Piece]] = defaultdict(list)
    for piece in sorted(pieces, key=keys, reverse=True):
        width = piece.end - piece.start
        powers = ((width - 1).bit_length(), (keys(piece) - 1).bit_length())
        buckets[powers if batched else (width, 0)].append(piece)
    for bucket in buckets.values():
        group = bucket[:1]
        for place, piece in enumerate(bucket[1:], start=1):
            padding = (keys(group[0]) - keys(piece)) * (len(bucket) - place)
            wasteful = padding > _CPU_CALL_COST and not batched
            if wasteful or keys(group[0]) * (len(group) + 1) > _CALL_KEYS:
                yield group
                group = []
            group.append(piece)
        yield group
