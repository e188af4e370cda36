"""Linear layers with 8-bit weights, on a CPU. Each output column has a scale of its own.

Nothing is shared between the rows of an input, so a result does not depend on its batch mates.
"""

import torch
from torch import Tensor, nn

from .linears import Product, packed

_TINY = 1e-12


def for_many_rows(weight: Tensor, bias: Tensor | None) -> Product:
    """Also rounds each input row to 8 bits, since arithmetic bounds a pass over whole texts.

    The 256 steps span the row's own least and greatest value, since most rows are lopsided.
    """
    return _by_onednn(weight, bias, in_pairs=not _adds_in_32_bits())


def for_few_rows(weight: Tensor, bias: Tensor | None) -> Product:
    """Rounds only the weights, since a step of decoding is bound by reading them.

    The outliers in a language model's rows would also lose too much in 8 bits.
    """
    if weight.shape[1] % 16:  # The kernel reads 16 values at a time.
        return packed(weight, bias)
    values, scales = _rounded(weight)
    ones = torch.ones(len(values), dtype=torch.bfloat16)

    def product(rows: Tensor) -> Tensor:
        output = torch._weight_int8pack_mm(rows.flatten(0, -2).bfloat16(), values, ones)
        scaled = output * scales if bias is None else torch.addcmul(bias, output, scales)
        return scaled.view(*rows.shape[:-1], len(values))

    return product


def _adds_in_32_bits() -> bool:
    """Without VNNI, two neighbouring products are added in 16 bits, where they may saturate.

    The CPU's flag is not enough, since ONEDNN_MAX_CPU_ISA may keep oneDNN from using VNNI.
    """
    if not torch.cpu._is_vnni_supported():
        return False
    ones = torch.ones(64, 64)
    rows = ones.triu(1)  # Each one rounds to 255, as it would not in a row with no zero.
    return torch.allclose(_by_onednn(ones, None, in_pairs=False)(rows), rows @ ones, rtol=1e-3)


def _by_onednn(weight: Tensor, bias: Tensor | None, in_pairs: bool) -> Product:
    values, scales = _rounded(weight, in_pairs)
    is_aligned = weight.shape[1] % 4 == 0
    try:
        # It ends each row with its step and its least value, as two floats. Weights of zero
        # meet those bytes, so that the row needs no copy without them.
        round_rows = torch.ops.quantized.embedding_bag_byte_prepack.default
        padded = nn.functional.pad(values, (0, -weight.shape[1] % 4 + 8))
        prepared = torch.ops.onednn.qlinear_prepack(padded, None)
    except (AttributeError, RuntimeError) as error:
        raise ValueError(
            "dtype int8 needs oneDNN's operators, which this build of torch lacks; "
            "set it to float32"
        ) from error
    zero_points = torch.zeros(len(values), dtype=torch.long)
    # A row is `least + step * unsigned`, so `least` adds the sum of each output's weights.
    sums = values.sum(dim=1) * scales
    operator = torch.ops.onednn.qlinear_pointwise.default
    as_float32: tuple[object, ...] = (None, 1.0, 0, torch.float32, "none", [], "")

    def product(rows: Tensor) -> Tensor:
        unsigned = round_rows(rows.contiguous() if is_aligned else _aligned(rows))
        floats = unsigned.view(torch.float32)
        step, least = floats[..., -2:-1], floats[..., -1:]
        output: Tensor = operator(unsigned, 1.0, 0, prepared, scales, zero_points, *as_float32)
        if bias is None:
            return output.mul_(step).addcmul_(least, sums)
        return torch.addcmul(bias, output, step, out=output).addcmul_(least, sums)

    return product


def _aligned(rows: Tensor) -> Tensor:
    """Repeats the last value up to a multiple of 4, so that floats can follow the row's bytes."""
    width = rows.shape[-1]
    return rows[..., torch.arange(width + -width % 4).clamp(max=width - 1)].contiguous()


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
