"""Makes a pipeline's outputs fit to send, and finds those that are not numbers."""

import io
import math
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from ..precision import Overflow


def overflow() -> Overflow:
    """The error for an input that the model gave NaN or infinity for."""
    return Overflow(
        "the model's output for this input is not finite; if the model runs in float16, "
        "set dtype to bfloat16 or float32"
    )


def require_finite_logits(_: nn.Module, __: Any, output: Any) -> None:
    """A forward hook. A pipeline would turn NaN into no entity, no object or the first label.

    Minus infinity is let through, since models use it for what they rule out.
    """
    if output[0].numel() and not output[0].max().isfinite():
        raise overflow()


def is_finite(output: Any) -> bool:
    if isinstance(output, dict):
        return all(map(is_finite, output.values()))
    if isinstance(output, Tensor):
        return bool(output.isfinite().all())
    if isinstance(output, list | tuple):
        if output and type(output[0]) is float and None not in output:  # Vectors are long.
            return math.isfinite(sum(output))
        return all(map(is_finite, output))
    return not isinstance(output, float | np.floating) or math.isfinite(output)


def with_images_as_png(output: Any) -> Any:
    """A pipeline's output, with bytes in the place of each image, such as a mask."""
    if isinstance(output, Image.Image):
        output.save(file := io.BytesIO(), "png")
        return file.getvalue()
    if isinstance(output, dict):
        return {name: with_images_as_png(value) for name, value in output.items()}
    if isinstance(output, list) and output and isinstance(output[0], dict):
        return list(map(with_images_as_png, output))
    return output
