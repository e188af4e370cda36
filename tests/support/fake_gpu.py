"""CPU stand-ins for the things that only CUDA has, with the real ones' main rules.

Everything above them is the shipped code, and torch's own `varlen_attn`.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from jitney.models.generation.paged.tiles import EXTRA_PARTS, PROMPT_TOKENS, Tile

_WAITING = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal", "repeat_interleave"}
_WAITING |= {"bincount"}


def flash_attention(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **options):
    """`aten::_flash_attention_forward` for packs. It also takes float32, so tests can be exact."""
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert cu_q.is_contiguous()
    assert cu_k.is_contiguous()
    assert q.dtype == k.dtype == v.dtype
    assert q.stride(2) == k.stride(2) == v.stride(2) == 1
    assert q.shape[2] == k.shape[2] == v.shape[2]
    assert q.shape[2] % 8 == 0
    assert q.shape[1] % k.shape[1] == 0
    assert options.get("block_table") is None, "it reads only pages of a multiple of 256 tokens"
    left, right = options["window_size_left"], 0 if causal else options["window_size_right"]
    output = torch.full(q.shape, torch.nan, dtype=q.dtype)  # It writes only within the bounds.
    for (a, b), (c, d) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        assert 0 <= b - a <= max_q
        assert 0 <= d - c <= max_k
        if a < b:
            # The last query is level with the last key.
            ahead = torch.arange(d - c) - torch.arange(d - c - (b - a), d - c)[:, None]
            seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
            heads = (x.transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d]))
            output[a:b] = scaled_dot_product_attention(
                *heads, seen, scale=options.get("scale"), enable_gqa=True
            ).transpose(0, 1)
    return output, *(torch.empty(0) for _ in range(4))


@torch.library.custom_op("fake_gpu::store", mutates_args=["layer"])
def store(k: Tensor, v: Tensor, layer: Tensor, slots: Tensor) -> None:
    """As in `paged.kernels`. An operator may read values while a graph is recorded."""
    layer[slots[slots >= 0]] = torch.cat((k, v), dim=2)[slots >= 0]


@torch.library.custom_op("fake_gpu::attend", mutates_args=[])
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
    """As in `paged.kernels`, it knows only what the tiles say."""
    output = torch.full((*q.shape[:2], layer.shape[2] - q.shape[2]), torch.nan, dtype=q.dtype)
    cut = [Tile(*row) for row in decodes.tolist()]
    groups = [cut[n : n + tile.parts] for n, tile in enumerate(cut) if tile.parts]
    for parts in groups + [[Tile(*row)] for row in prompts.tolist() if row[0]]:
        tile = parts[0]
        assert len(parts) <= EXTRA_PARTS
        assert tile.tokens <= PROMPT_TOKENS
        at = torch.cat([torch.arange(part.first_key, part.end_key) for part in parts])
        slots = blocks[tile.table + at // block_size] * block_size + at % block_size
        behind = tile.position + torch.arange(tile.tokens)[:, None] - at
        seen = (behind >= 0) & (behind < (window or 2**30))
        rows = slice(tile.place, tile.place + tile.tokens)
        heads = (x.transpose(0, 1) for x in (q[rows], *layer[slots].tensor_split([q.shape[2]], 2)))
        output[rows] = scaled_dot_product_attention(
            *heads, seen, scale=scale, enable_gqa=True
        ).transpose(0, 1)
    return output


class Recorder:
    """As with a CUDA graph, a replay repeats the operations on the same memory, and no Python."""

    def __init__(self, device):
        self.replays = 0

    def record(self, run):
        run()
        with _Tape() as tape:
            run()

        def replay():
            self.replays += 1
            now = {}
            for operation, arguments, results in tape.calls:
                args, kwargs = tree_map(lambda x: now.get(id(x), x), arguments)
                for old, new in zip(results, tree_leaves(operation(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor):
                        now[id(old)] = new

        return replay


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if name in _WAITING and operation._overloadname != "self_int":
            raise RuntimeError(f"called a synchronizing CUDA operation: {name}")
        result = operation(*args, **kwargs or {})
        self.calls.append((operation, (args, kwargs or {}), tree_leaves(result)))
        return result
