"""Linear layers that multiply in 8 bits, on a CPU.

Each output column has a scale of its own, and so has each row of an input. Nothing is shared
between rows, so a result does not depend on its batch mates.
"""

import math
import warnings
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor, nn

from .linears import HAS_ONEDNN, Product

_TINY = 1e-12
_MIXED = 64
"""So many neighbouring values share an outlier. With half as many, the error grows by a third."""
_SMALL = 2**21
"""For one row and a weight of up to so many values, starting oneDNN's operator takes as long as
the product. Such a weight has a second, plain copy for torch's, which adds the same integers."""
_DIGIT = 63
"""The largest size of a signed digit in 7 bits."""


def for_encoders(weight: Tensor, bias: Tensor | None) -> Product:
    """The 256 steps of a row span its own least and greatest value, since most are lopsided."""
    return _by_onednn(weight, bias, in_pairs=not _adds_in_32_bits())


def for_decoders(weight: Tensor, bias: Tensor | None, has_outliers: bool = True) -> Product:
    """Also suits a single row, and rows whose few huge values would leave the rest few steps.

    A rotation spreads each value over its neighbours. The weight is rotated alike, which undoes it.
    """
    if not (HAS_ONEDNN and _adds_in_32_bits()):
        if torch.cpu._is_avx2_supported():
            with suppress(AttributeError, RuntimeError):  # A later torch may lack FBGEMM's product.
                return _in_two_digits(weight, bias)
        return _with_wide_rows(weight, bias)
    size = math.gcd(weight.shape[1], _MIXED)
    rotation = _hadamard(size)

    def rotated(rows: Tensor) -> Tensor:
        return rows.reshape(-1, size).mm(rotation).view_as(rows)

    weight = rotated(weight) if has_outliers else weight
    # An older torch's own product takes no unsigned rows.
    plain_copy = weight.numel() <= _SMALL and torch.__version__ >= "2.13"
    product = _by_onednn(weight, bias, in_pairs=False, plain_copy=plain_copy)
    return (lambda rows: product(rotated(rows))) if has_outliers else product


@cache
def _hadamard(size: int) -> Tensor:
    """An orthogonal matrix whose values differ only in sign. `size` is a power of two."""
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1, 1], [1, -1]]) * 0.5**0.5, _hadamard(size // 2))


def _adds_in_32_bits() -> bool:
    """Without VNNI, two neighbouring products are added in 16 bits, where they may saturate.

    The CPU's flag is not enough, since ONEDNN_MAX_CPU_ISA may keep oneDNN from using VNNI.
    """
    if not torch.cpu._is_vnni_supported():
        return False
    ones = torch.ones(64, 64)
    rows = ones.triu(1)  # Each one rounds to 255, as it would not in a row with no zero.
    return torch.allclose(_by_onednn(ones, None, in_pairs=False)(rows), rows @ ones, rtol=1e-3)


def _by_onednn(
    weight: Tensor, bias: Tensor | None, in_pairs: bool, plain_copy: bool = False
) -> Product:
    values, scales = _rounded(weight, in_pairs)
    gap = -weight.shape[1] % 4
    padded = nn.functional.pad(values, (0, gap + 8))
    try:
        # This ends each row with its step and its least value, as two floats. Weights of zero meet
        # those bytes, so that the row needs no copy without them.
        round_rows = torch.ops.quantized.embedding_bag_byte_prepack.default
        prepared = torch.ops.onednn.qlinear_prepack(padded, None)
    except (AttributeError, RuntimeError) as error:
        raise ValueError(
            "dtype int8 needs oneDNN's operators, which this build of torch lacks; "
            "set it to float32"
        ) from error
    plain = padded.t() if plain_copy else None
    parts = (padded.shape[1] // 4 - 2, 1, 1)
    zero_points = torch.zeros(len(values), dtype=torch.long)
    # A row is `least + step * unsigned`, so `least` adds the sum of each output's weights.
    sums = values.sum(dim=1) * scales
    operator = torch.ops.onednn.qlinear_pointwise.default
    as_float32: tuple[object, ...] = (None, 1.0, 0, torch.float32, "none", [], "")
    row_of_scales = scales[None, None]

    def product(rows: Tensor) -> Tensor:
        if gap:  # The floats must begin at a multiple of 4.
            rows = torch.cat([rows, *[rows[..., :1]] * gap], dim=-1)
        unsigned = round_rows(rows.contiguous())
        _, step, least = unsigned.view(torch.float32).split_with_sizes(parts, -1)
        if plain is not None and step.shape == (1, 1, 1):
            output = torch._int_mm(unsigned[0], plain) * row_of_scales
        else:
            output = operator(unsigned, 1.0, 0, prepared, scales, zero_points, *as_float32)
        if bias is None:
            return output.mul_(step).addcmul_(least, sums)
        return torch.addcmul(bias, output, step, out=output).addcmul_(least, sums)

    return product


def _in_two_digits(weight: Tensor, bias: Tensor | None) -> Product:
    """For AVX2, where sums would saturate unless the rows or the weight gave up a bit.

    Each row becomes a coarse row and its remainder, of 7 bits each, so the weight keeps all 8.
    The product is FBGEMM's, which there takes half the time of oneDNN's for a few rows.
    """
    values, scales = _rounded(weight)
    zero_points = torch.zeros(len(values), dtype=torch.long)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*quantized tensor creation")
        quantised = torch._make_per_channel_quantized_tensor(values, scales, zero_points, 0)
    prepared = torch.ops.quantized.linear_prepack(quantised, None)
    operator = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default

    def product(rows: Tensor) -> Tensor:
        step = rows.abs().amax(-1, True).div_(_DIGIT).add_(_TINY)
        scaled = rows / step
        coarse = scaled.round()
        digits = torch.stack([coarse, scaled.sub_(coarse).mul_(2 * _DIGIT)])
        high, low = operator(digits, 1.0, _DIGIT, prepared).unbind()
        output: Tensor = high.add(low, alpha=0.5 / _DIGIT).mul_(step)
        return output if bias is None else output.add_(bias)

    product(torch.zeros(1, weight.shape[1]))
    return product


def _with_wide_rows(weight: Tensor, bias: Tensor | None) -> Product:
    """Rounds only the weight, and is fast only for a few rows. For other CPUs, such as ARM's."""
    padding = (0, -weight.shape[1] % 16)  # The kernel reads 16 values at a time.
    values, scales = _rounded(nn.functional.pad(weight, padding))
    ones = torch.ones(len(values), dtype=torch.bfloat16)

    def product(rows: Tensor) -> Tensor:
        padded = nn.functional.pad(rows.flatten(0, -2).bfloat16(), padding)
        output = torch._weight_int8pack_mm(padded, values, ones)
        scaled = output * scales if bias is None else torch.addcmul(bias, output, scales)
        return scaled.view(*rows.shape[:-1], len(values))

    return product


def _rounded(weight: Tensor, in_pairs: bool = False) -> tuple[Tensor, Tensor]:
    """The weight in 8 bits, and the scale of each output.

    With `in_pairs`, the sum of any two neighbours is at most 128 too, so 255 times it fits 16 bits.
    """
    weight = weight.contiguous()  # A checkpoint may store it by column, which oneDNN would misread.
    largest = weight.abs().amax(dim=1)
    if in_pairs:
        largest = largest.maximum((weight + weight.roll(1, dims=1)).abs_().amax(dim=1))
    scales = largest / 127 + _TINY
    return (weight / scales[:, None]).round_().to(torch.int8), scales
