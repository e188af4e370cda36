"""Describes a step to a GPU's attention kernels, as one array of numbers.

The step's attention is cut into tiles of about equal work. A prompt is cut by its tokens. A decode
has only one token, so it is cut by its keys, and the parts are merged afterwards. All lengths reach
the kernels as data, so one CUDA graph serves sequences of any length.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....scheduler.generation import Piece
from ...cuda.graphs import Shape

PROMPT_TOKENS = 64
"""The most tokens in a prompt's tile."""
EXTRA_PARTS = 64
"""The most tiles that cutting adds to a step's decodes, and also the most parts of one decode."""
MIN_PART_KEYS = 256


class Tile(NamedTuple):
    """Some tokens of one sequence, and a range of its keys. A tile of zeros is no work."""

    tokens: int
    place: int
    """Where its first token lies in the packed row."""
    position: int
    """Where that token lies in its sequence."""
    table: int
    """Where the sequence's blocks begin in the step's list of blocks."""
    first_key: int
    end_key: int
    parts: int
    """In a decode's first tile, the number of its tiles, which follow each other. Otherwise 0."""


def exact_shape(pieces: Sequence[Piece]) -> Shape:
    """A shape with as many tokens as sequences has only decodes."""
    return Shape(len(pieces), sum(piece.end - piece.start for piece in pieces))


def describe(pieces: Sequence[Piece], shape: Shape, block_size: int) -> NDArray[np.int64]:
    """All that the device needs to know of a step, in one array, padded to `shape`."""
    decoded_keys = sum(piece.end for piece in pieces if piece.end - piece.start == 1)
    part_keys = max(MIN_PART_KEYS, -(-decoded_keys // EXTRA_PARTS))
    tokens: list[int] = []
    positions: list[int] = []
    written: list[int] = []
    ends: list[int] = []
    blocks: list[int] = []
    decodes: list[Tile] = []
    prompts: list[Tile] = []
    for piece in pieces:
        start, end, own = piece.start, piece.end, piece.sequence.blocks
        place, table = len(tokens), len(blocks)
        if end - start == 1:
            parts = -(-end // part_keys)
            for key in range(0, end, part_keys):
                last = min(key + part_keys, end)
                decodes.append(Tile(1, place, start, table, key, last, 0 if key else parts))
        else:
            for first in range(start, end, PROMPT_TOKENS):
                last = min(first + PROMPT_TOKENS, end)
                prompts.append(Tile(last - first, place + first - start, first, table, 0, last, 0))
        tokens += piece.sequence.tokens[start:end]
        positions += range(start, end)
        written += [
            own[at // block_size] * block_size + at % block_size for at in range(start, end)
        ]
        ends.append(len(tokens) - 1)
        blocks += own
    written += [-1] * (shape.tokens - len(written))  # A spare token is not stored.

    inputs, offset = np.zeros(sum(room_for(shape)) + len(blocks), np.int64), 0
    lists = (tokens, positions, written, ends, [*chain(*decodes)], [*chain(*prompts)], blocks)
    for values, size in zip(lists, [*room_for(shape), len(blocks)], strict=True):
        inputs[offset : offset + len(values)] = values
        offset += size
    return inputs


def room_for(shape: Shape) -> list[int]:
    """The length of each part of a description but the last, which is its list of blocks."""
    sequences, tokens = shape
    decodes = sequences + EXTRA_PARTS
    prompts = 0 if tokens == sequences else tokens // PROMPT_TOKENS + min(sequences, tokens // 2)
    return [tokens, tokens, tokens, sequences, *(n * len(Tile._fields) for n in (decodes, prompts))]
