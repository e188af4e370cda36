"""A GPU's tiles and kernels, against plain attention in float64. On a CPU, the tiles alone."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from jitney.models.cuda.graphs import Shape
from jitney.models.generation.paged.tiled import Tiled
from jitney.models.generation.paged.tiles import describe, exact_shape
from jitney.scheduler.generation import Piece, Sequence

# Each is a piece's start and end: decodes that are whole and cut, whole prompts, and a chunk.
SPANS = [(0, 1), (40, 41), (1999, 2000), (0, 2), (0, 150), (300, 429), (255, 256), (256, 257)]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("gpu")
    return torch.device(request.param)


class Step:
    """Random sequences in shuffled blocks. The rest of the pool is NaN, as new memory may be."""

    def __init__(self, spans, dtype=torch.float16, heads=(8, 2), dims=(64, 64), block_size=16):
        torch.manual_seed(0)
        self.block_size, self.key_dim = block_size, dims[0]
        counts = [-(-end // block_size) for _, end in spans]
        self.layer = torch.full((sum(counts) * block_size, heads[1], sum(dims)), torch.nan).to(
            dtype
        )
        self.pieces, self.queries, self.cached = [], [], []
        for (start, end), blocks in zip(
            spans, torch.randperm(sum(counts)).split(counts), strict=True
        ):
            sequence = Sequence(0, [0] * end, end + 1, blocks=blocks.tolist())
            self.pieces.append(Piece(sequence, start, end, 0))
            self.queries.append(torch.randn(end - start, heads[0], dims[0]).to(dtype))
            self.cached.append(torch.randn(end, heads[1], sum(dims)).to(dtype))
            slots = (blocks[:, None] * block_size + torch.arange(block_size)).flatten()
            self.layer[slots[:start]] = self.cached[-1][:start]

    def run(self, device, window=None, shape=None):
        """The outputs of its tokens. Spare tokens, up to `shape`, are NaN."""
        tokens = exact_shape(self.pieces).tokens
        shape = shape or exact_shape(self.pieces)
        new = [rows[piece.start :] for piece, rows in zip(self.pieces, self.cached, strict=True)]
        spare = (0, 0, 0, 0, 0, shape.tokens - tokens)
        q, kv = (
            torch.nn.functional.pad(torch.cat(x), spare, value=torch.nan).to(device)
            for x in (self.queries, new)
        )
        inputs = torch.from_numpy(describe(self.pieces, shape, self.block_size)).to(device)
        layout = Tiled(inputs, shape, self.block_size)
        k, v = kv.tensor_split([self.key_dim], dim=2)
        return layout.attend(q, k, v, self.layer.to(device), 0.2, window)[:tokens].cpu().double()

    def expected(self, window=None):
        outputs = []
        for q, kv in zip(self.queries, self.cached, strict=True):
            seen = torch.ones(len(kv), len(kv)).tril().triu(1 - (window or len(kv)))[-len(q) :]
            qkv = (x.double().transpose(0, 1) for x in (q, *kv.tensor_split([self.key_dim], 2)))
            output = scaled_dot_product_attention(*qkv, seen.bool(), scale=0.2, enable_gqa=True)
            outputs.append(output.transpose(0, 1))
        return torch.cat(outputs)

    def check(self, device, window=None, shape=None):
        atol = TOLERANCES[self.layer.dtype]
        ours = self.run(device, window, shape)
        torch.testing.assert_close(ours, self.expected(window), atol=atol, rtol=0)


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"dtype": torch.bfloat16, "heads": (14, 2), "dims": (128, 128)},
        {"dtype": torch.float32, "heads": (3, 3), "dims": (24, 8), "block_size": 7},
        {"heads": (4, 1), "dims": (256, 256), "block_size": 1},
    ],
    ids=["llama", "qwen", "odd_sizes", "gemma"],
)
@pytest.mark.parametrize("window", [None, 100])
def test_prompts_and_decodes_attend_as_in_plain_attention(device, model, window):
    Step(SPANS, **model).check(device, window)


@pytest.mark.parametrize(
    ("spans", "shape"),
    [(SPANS, Shape(32, 512)), (SPANS[:3], Shape(8, 8))],
    ids=["mixed", "decodes"],
)
def test_spare_tokens_reach_no_sequence(device, spans, shape):
    Step(spans).check(device, shape=shape)


@pytest.mark.parametrize(
    "spans",
    [[(0, 2)] * 9, [(0, 65)] * 9, [(0, 64)] * 3 + [(4, 5)], [(512, 513)] * 40],
    ids=["short_prompts", "long_prompts", "full_tiles", "cut_decodes"],
)
def test_a_shape_has_room_for_the_most_tiles_that_a_step_can_need(device, spans):
    Step(spans).check(device)


@pytest.mark.gpu
@pytest.mark.parametrize("cell", [3, 67], ids=["key", "value"])
def test_an_overflow_reaches_only_the_later_tokens_of_its_own_sequence(cell):
    step = Step([(0, 40), (0, 9)])
    step.cached[0][30, :, cell] = torch.nan if cell < 64 else torch.inf
    is_spoilt = ~step.run(torch.device("cuda:0")).isfinite().all(dim=2).all(dim=1)
    assert is_spoilt.nonzero().flatten().tolist() == list(range(30, 40))
