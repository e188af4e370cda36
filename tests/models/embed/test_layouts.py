"""Every layout against masked attention over the whole row."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from jitney.models.embed.layouts import Bucketed, PerSequence, Varlen

CPU = torch.device("cpu")
CUDA = pytest.param("cuda:0", marks=pytest.mark.gpu)
LAYOUTS = pytest.mark.parametrize(
    "layout", [PerSequence, Bucketed, Varlen.of], ids=["per_sequence", "bucketed", "varlen"]
)
pytestmark = pytest.mark.usefixtures("gpu")


def random_qkv(tokens):
    return torch.randn(3, tokens, 2, 8, generator=torch.Generator().manual_seed(0))


@LAYOUTS
@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("lengths", "window"),
    [
        *((lengths, None) for lengths in ([1], [4, 4], [5, 70, 1, 8, 0, 2, 7, 9, 128, 3])),
        *(([5, 300, 0, 6, 257, 4, 128, 129], window) for window in (1, 5, 150)),
    ],
    ids=str,
)
def test_a_token_sees_only_its_own_sequence(layout, device, causal, lengths, window, request):
    half = device != "cpu" and layout == Varlen.of  # The real kernel has no float32.
    if half:
        request.getfixturevalue("ampere")
    qkv = random_qkv(sum(lengths))
    mask = torch.block_diag(*(torch.ones(n, n) for n in lengths)).bool()
    mask = mask.tril() if causal else mask
    mask = mask.tril(window - 1).triu(1 - window) if window else mask
    expected = scaled_dot_product_attention(*qkv.transpose(1, 2), mask, scale=0.3)

    attend = layout(lengths, torch.device(device)).attend
    output = attend(*qkv.to(device, torch.half if half else None), 0.3, window, causal)

    atol = 1e-2 if half else 1e-5
    torch.testing.assert_close(output.float().cpu(), expected.transpose(0, 1), atol=atol, rtol=1e-4)


@LAYOUTS
@pytest.mark.parametrize("window", [None, 2])
def test_a_nan_stays_in_its_sequence(layout, window):
    qkv = random_qkv(7 + 5 + 8)
    qkv[:, :7] = qkv[:, 12:] = torch.nan
    output = layout([7, 5, 8], CPU).attend(*qkv, None, window, causal=False)
    assert output[7:12].isfinite().all()
