"""Triton's kernels for `Tiled`: FlashAttention's algorithm, reading keys through a block table.

torch's FlashAttention reads a paged cache only if a block is a multiple of 256 tokens, which would
leave shorter prefixes unshared. These take any size of block, any precision, and sliding windows.
"""

# Triton has no type hints, and gives annotations in a kernel a meaning of its own.
# mypy: disable-error-code="import-not-found, import-untyped, no-untyped-def, untyped-decorator"
# ruff: noqa: N803

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import EXTRA_PARTS, PROMPT_TOKENS, Tile

_FIELDS = tl.constexpr(len(Tile._fields))
_MIN_SIDE = 16
"""The shortest side of a matrix that Triton multiplies."""
_NO_WINDOW = 2**30


def store(k: Tensor, v: Tensor, layer: Tensor, slots: Tensor) -> None:
    """Write each token's keys and values to its slot of the layer, unless that is negative."""
    tokens, heads, key_dim = k.shape
    dims = (key_dim, v.shape[2], _side(max(key_dim, v.shape[2])))
    sizes = (heads, triton.next_power_of_2(heads), *dims)
    _store[(tokens,)](k, v, layer, slots, *k.stride(), *v.stride(), *sizes)


def attend(
    q: Tensor,
    layer: Tensor,
    decodes: Tensor,
    prompts: Tensor,
    blocks: Tensor,
    block_size: int,
    scale: float | None,
    window: int | None,
) -> Tensor:
    """Causal attention for the tokens that have a tile. The output's other rows are not written."""
    tokens, heads, key_dim = q.shape
    key_heads, value_dim = layer.shape[1], layer.shape[2] - key_dim
    output = q.new_empty((tokens, heads, value_dim))
    # For each part of a decode: its weighted sum of values, its highest score and its total weight.
    parts = q.new_empty((len(decodes), heads, value_dim + 2), dtype=torch.float32)
    scale = (key_dim**-0.5 if scale is None else scale) * math.log2(math.e)
    side = _side(max(key_dim, value_dim))
    keys = 64 if side * q.element_size() <= 256 else 32  # They must fit the GPU's shared memory.
    shared = (q, layer, blocks, scale, window or _NO_WINDOW, *q.stride())
    sizes = (heads, key_heads, key_dim, value_dim, side, block_size, keys)
    if len(prompts):
        _attend[(len(prompts), heads)](prompts, output, *shared, *sizes, PROMPT_TOKENS, False)
    rows = _side(heads // key_heads)
    _attend[(len(decodes), key_heads)](decodes, parts, *shared, *sizes, rows, True)
    _merge[(len(decodes), heads)](decodes, parts, output, heads, value_dim, side, EXTRA_PARTS)
    return output


def _side(length: int) -> int:
    return max(_MIN_SIDE, int(triton.next_power_of_2(length)))


# A kernel is compiled again for each alignment of an argument, and these vary from step to step.
@triton.jit(do_not_specialize=["slots"])
def _store(
    k,
    v,
    layer,
    slots,
    k_token_stride,
    k_head_stride,
    k_stride,
    v_token_stride,
    v_head_stride,
    v_stride,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SIDE: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    head, dim = tl.arange(0, ROWS)[:, None], tl.arange(0, SIDE)[None, :]
    is_key = (head < HEADS) & (dim < KEY_DIM)
    is_value = (head < HEADS) & (dim < VALUE_DIM)
    key = tl.load(k + token * k_token_stride + head * k_head_stride + dim * k_stride, is_key, 0)
    value = tl.load(v + token * v_token_stride + head * v_head_stride + dim * v_stride, is_value, 0)
    # A value that has overflowed would spoil earlier tokens too, since a weight of 0 times infinity
    # is NaN. A key's score is masked properly, so the key carries the fault in its place.
    is_sound = tl.min((tl.abs(value.to(tl.float32)) < float("inf")).to(tl.int32), 1)[:, None] == 1
    cells = layer + (slot * HEADS + head) * (KEY_DIM + VALUE_DIM) + dim
    tl.store(cells, tl.where(is_sound, key.to(tl.float32), float("nan")), is_key & (slot >= 0))
    tl.store(cells + KEY_DIM, tl.where(is_sound, value.to(tl.float32), 0), is_value & (slot >= 0))


@triton.jit(do_not_specialize=["tiles", "blocks", "window"])
def _attend(
    tiles,
    output,
    q,
    layer,
    blocks,
    scale,
    window,
    q_token_stride,
    q_head_stride,
    q_stride,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    DECODES: tl.constexpr,
):
    """A prompt's rows are its tokens, for one head. A decode's are the heads that share a key."""
    tile = tiles + tl.program_id(0) * _FIELDS
    tokens, place, table = tl.load(tile), tl.load(tile + 1), tl.load(tile + 3)
    position = tl.load(tile + 2).to(tl.int32)
    first_key = tl.maximum(tl.load(tile + 4).to(tl.int32), position - window + 1)
    end_key = tl.load(tile + 5).to(tl.int32)
    if tokens == 0:
        return
    row, dim = tl.arange(0, ROWS), tl.arange(0, SIDE)[None, :]
    if DECODES:
        key_head = tl.program_id(1)
        token, head = 0 * row, key_head * (HEADS // KEY_HEADS) + row
        is_row = row < HEADS // KEY_HEADS
    else:
        key_head = tl.program_id(1) // (HEADS // KEY_HEADS)
        token, head = row, tl.program_id(1) + 0 * row
        is_row = row < tokens
    queries = q + ((place + token) * q_token_stride + head * q_head_stride)[:, None]
    query = tl.load(queries + dim * q_stride, is_row[:, None] & (dim < KEY_DIM), 0)

    highest = tl.full([ROWS], -1e30, tl.float32)  # Finite, since a row may see none of some keys.
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, SIDE], tl.float32)
    for start in range(first_key, end_key, KEYS):
        at = start + tl.arange(0, KEYS)
        is_key = at < end_key
        slot = tl.load(blocks + table + at // BLOCK_SIZE, is_key, 0) * BLOCK_SIZE + at % BLOCK_SIZE
        cells = layer + ((slot * KEY_HEADS + key_head) * (KEY_DIM + VALUE_DIM))[:, None] + dim
        key = tl.load(cells, is_key[:, None] & (dim < KEY_DIM), 0)
        value = tl.load(cells + KEY_DIM, is_key[:, None] & (dim < VALUE_DIM), 0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        behind = (position + token)[:, None] - at[None, :]
        scores = tl.where(
            is_key[None, :] & (behind >= 0) & (behind < window), scores, -float("inf")
        )
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        total = total * shrink + tl.sum(weights, 1)
        weighted *= shrink[:, None]
        weighted = tl.dot(weights.to(value.dtype), value, weighted, input_precision="ieee")
        highest = higher

    is_cell = is_row[:, None] & (dim < VALUE_DIM)
    if DECODES:
        part = output + (tl.program_id(0) * HEADS + head) * (VALUE_DIM + 2)
        tl.store(part[:, None] + dim, weighted, is_cell)
        tl.store(part + VALUE_DIM, highest, is_row)
        tl.store(part + VALUE_DIM + 1, total, is_row)
    else:
        rows = output + ((place + token) * HEADS + head) * VALUE_DIM
        tl.store(rows[:, None] + dim, weighted / total[:, None], is_cell)


@triton.jit(do_not_specialize=["tiles"])
def _merge(
    tiles,
    parts,
    output,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SIDE: tl.constexpr,
    MAX_PARTS: tl.constexpr,
):
    """One head of a decode's output, from its parts."""
    first, head = tl.program_id(0), tl.program_id(1)
    place, count = tl.load(tiles + first * _FIELDS + 1), tl.load(tiles + first * _FIELDS + 6)
    if count == 0:
        return
    index, dim = tl.arange(0, MAX_PARTS), tl.arange(0, SIDE)
    part = parts + ((first + index) * HEADS + head) * (VALUE_DIM + 2)
    is_part = index < count
    weighted = tl.load(part[:, None] + dim, is_part[:, None] & (dim < VALUE_DIM), 0)
    highest = tl.load(part + VALUE_DIM, is_part, -float("inf"))
    shrink = tl.exp2(highest - tl.max(highest, 0))
    total = tl.sum(tl.load(part + VALUE_DIM + 1, is_part, 0) * shrink, 0)
    merged = tl.sum(weighted * shrink[:, None], 0) / total
    tl.store(output + (place * HEADS + head) * VALUE_DIM + dim, merged, dim < VALUE_DIM)
