"""Whether a contender's outputs are the right ones, all of them, and in order."""

from collections.abc import Mapping
from typing import Any

import numpy


def echoed(inputs: list[Any], outputs: list[Any]) -> bool:
    return inputs == outputs


def embedded(
    reference: Mapping[str, Any], tolerance: float, texts: list[str], outputs: list[Any]
) -> bool:
    return len(texts) == len(outputs) and all(
        _close(_vector(output), _vector(reference[text]), tolerance)
        for text, output in zip(texts, outputs, strict=True)
    )


def _vector(output: Any) -> numpy.ndarray:
    return numpy.frombuffer(output, "float32") if isinstance(output, bytes) else output


def _close(got: numpy.ndarray, wanted: numpy.ndarray, tolerance: float) -> bool:
    """By relative distance, so that one tolerance suits normalised vectors and others."""
    norm = numpy.linalg.norm
    return numpy.shape(got) == wanted.shape and norm(got - wanted) <= tolerance * norm(wanted)
