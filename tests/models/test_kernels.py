"""The calls to torch's attention suit each version of torch, and keep away from cuDNN."""

import pytest
import torch
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention

from jitney.models.cuda import kernels
from jitney.models.cuda.kernels import Bounds, varlen_attention
from jitney.models.precision import emulates_bfloat16

REAL = varlen.varlen_attn


@pytest.fixture
def as_torch(monkeypatch):
    """Puts another version's `varlen_attn` in the place of this one's."""
    kernels._varlen_attn.cache_clear()
    yield lambda function: monkeypatch.setattr(varlen, "varlen_attn", function)
    kernels._varlen_attn.cache_clear()


def check(causal=False, device="cpu", dtype=torch.float32):
    """Two sequences, of 9 and 5 tokens, each attend to themselves."""
    lengths = [9, 5]
    qkv = torch.randn(3, sum(lengths), 4, 8, generator=torch.Generator().manual_seed(0))
    mask = torch.block_diag(*(torch.ones(n, n) for n in lengths)).bool()
    expected = scaled_dot_product_attention(
        *qkv.transpose(1, 2), mask.tril() if causal else mask, scale=0.3
    ).transpose(0, 1)

    bounds = Bounds.of(lengths, torch.device(device))
    output = varlen_attention(*qkv.to(device, dtype), bounds, 0.3, causal)
    atol = 1e-5 if dtype == torch.float32 else 1e-2
    torch.testing.assert_close(output.float().cpu(), expected, atol=atol, rtol=0)


@pytest.mark.parametrize("causal", [False, True])
def test_a_pack_attends_on_this_torch(gpu, causal):
    check(causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.gpu
def test_a_pack_attends_on_cuda(ampere, causal):
    check(causal, "cuda:0", torch.float16)


def test_torch_2_11_is_not_given_a_keyword_that_it_lacks(gpu, as_torch):
    def varlen_attn(q, k, v, cu_q, cu_k, max_q, max_k, *, return_aux=None, scale, window_size):
        return REAL(q, k, v, cu_q, cu_k, max_q, max_k, scale=scale, window_size=window_size)

    as_torch(varlen_attn)
    check()


def test_torch_2_14_is_given_what_keeps_it_from_cudnn(gpu, as_torch):
    def varlen_attn(*arguments, enable_gqa=False, **options):
        assert enable_gqa, "with equal heads and no window, it would take cuDNN on an H100"
        return REAL(*arguments, **options)

    as_torch(varlen_attn)
    check()


@pytest.mark.gpu
def test_bfloat16_is_native_from_ampere_on():
    old = not torch.version.hip and torch.cuda.get_device_capability(0) < (8, 0)
    assert emulates_bfloat16(torch.device("cuda:0")) == old
