import os
import subprocess
import sys

import pytest
import torch

from jitney.models import int8, linears
from jitney.models.precision import cpu_has_bfloat16

needs_avx2 = pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="the CPU lacks AVX2")
DECODERS = pytest.mark.parametrize(
    "make", [int8.for_decoders, pytest.param(int8._in_two_digits, marks=needs_avx2)]
)
MAKERS = [
    (linears.packed, 1e-5),
    (linears.unpacked, 1e-5),
    (int8.for_decoders, 0.015),
    pytest.param(int8._in_two_digits, 0.015, marks=needs_avx2),
    (int8._with_wide_rows, 0.015),
    (int8.for_encoders, 0.02),
    pytest.param(
        linears.in_bfloat16,
        0.008,
        marks=pytest.mark.skipif(not cpu_has_bfloat16(), reason="the CPU lacks bfloat16"),
    ),
]


@pytest.mark.parametrize(("make", "tolerance"), MAKERS)
@pytest.mark.parametrize("width", [64, 50])
@pytest.mark.parametrize("bias", [True, False])
@torch.inference_mode()
def test_a_product_is_close_to_its_layers_whatever_its_other_rows_hold(
    make, tolerance, width, bias
):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(width, 35, bias), torch.nn.Linear(width, 8, bias)]
    layers[0].weight[3] = 0
    rows = torch.randn(1, 100, width) * torch.logspace(-3, 4, 100)[:, None]
    rows[0, 1] = 0
    expected = torch.cat([layer(rows) for layer in layers], dim=2)
    rows[0, -1] = torch.nan

    product = linears.merged(make, *layers)
    together, few = product(rows), product(rows[:, :5])
    for got in (together[:, :-1], few):
        wanted = expected[:, : got.shape[1]]
        assert ((got - wanted).norm(dim=2) <= tolerance * wanted.norm(dim=2) + 1e-9).all()
    assert together[0, -1].isnan().all()
    torch.testing.assert_close(few, together[:, :5])


@pytest.mark.parametrize(("make", "tolerance"), MAKERS)
def test_a_product_takes_a_weight_that_is_stored_by_column(make, tolerance):
    torch.manual_seed(0)
    weight, rows = torch.randn(64, 35).t(), torch.randn(7, 64)
    expected = rows @ weight.t()
    assert (make(weight, None)(rows) - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(("make", "tolerance"), MAKERS)
def test_a_product_takes_rows_that_are_level_huge_or_infinite(make, tolerance):
    torch.manual_seed(0)
    weight, noise = torch.randn(35, 64), torch.randn(64)
    level = [torch.full([64], value) for value in (3.0, -1e5, 1e27)]
    rows = torch.stack([*level, 1000 + noise / 1000, noise * 1e30, noise])
    rows[-1, 3] = torch.inf
    got, expected = make(weight, None)(rows), rows[:-1].double() @ weight.double().t()
    assert ((got[:-1] - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()
    assert not got[-1].isfinite().any()


@DECODERS
@pytest.mark.parametrize("bias", [None, torch.ones(35)], ids=["no bias", "bias"])
def test_int8_gives_a_row_the_same_output_alone_and_among_others(make, bias):
    torch.manual_seed(0)
    product, rows = make(torch.randn(35, 128), bias), torch.randn(1, 9, 128)
    alone = torch.cat([product(row) for row in rows.split(1, dim=1)], dim=1)
    torch.testing.assert_close(alone, product(rows))


@DECODERS
def test_an_outlier_leaves_the_other_values_of_a_decoders_row_their_digits(make):
    torch.manual_seed(0)
    weight, rows = torch.randn(35, 256), torch.randn(20, 256)
    rows[:, 7], weight[:, 7] = 100, 0
    expected = rows @ weight.t()
    assert (make(weight, None)(rows) - expected).norm() <= 0.08 * expected.norm()


def test_int8_does_not_overflow_when_onednn_is_kept_from_the_vnni_of_its_cpu():
    program = """
import itertools, torch
from jitney.models import int8
torch.cpu._is_vnni_supported = lambda: True
torch.manual_seed(0)
for count, width in itertools.product((1, 3, 200), (7, 50, 384)):
    # Each input but one is the largest that 8 bits hold, so a sum that can saturate does.
    rows, weight = torch.ones(count, width), torch.randn(70, width)
    rows[:, -1], weight[0], weight[1] = 0, 1, -1
    product = int8.for_encoders(weight, None)
    output, rounded = product(rows), product(torch.eye(width))
    torch.testing.assert_close(output, rows @ rounded, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(output[:, 0], rows.sum(dim=1), atol=0, rtol=0.01)
    # A decoder's weight keeps all its 8 bits.
    values, scales = int8._rounded(weight)
    output, expected = int8.for_decoders(weight, None)(rows), rows @ values.t().float() * scales
    assert (output - expected).norm() <= 0.003 * expected.norm()
"""
    env = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    env["FBGEMM_ENABLE_INSTRUCTIONS"] = "AVX2"
    subprocess.run([sys.executable, "-c", program], env=env, check=True)


def test_int8_says_what_to_do_where_torch_lacks_onednn(monkeypatch):
    monkeypatch.setattr(torch.ops, "onednn", object())
    with pytest.raises(ValueError, match=r"this build of torch lacks; set it to float32"):
        int8.for_encoders(torch.ones(8, 16), None)


def test_a_decoder_without_vnni_still_runs_where_torch_lacks_fbgemm(monkeypatch):
    monkeypatch.setattr(int8, "_adds_in_32_bits", lambda: False)
    monkeypatch.delattr(torch, "_make_per_channel_quantized_tensor")
    weight, rows = torch.randn(35, 64), torch.randn(7, 64)
    expected = rows @ weight.t()
    assert (int8.for_decoders(weight, None)(rows) - expected).norm() <= 0.015 * expected.norm()
