"""Draws follow the distribution that temperature and top_p describe."""

import pytest
import torch

from jitney.models.generation.request import Request
from jitney.models.generation.sampling import draw

CHANCES = torch.tensor([0.15, 0.5, 0.05, 0.3])


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (1, 1, CHANCES),
        (0.5, 1, CHANCES**2),
        (1, 0.7, CHANCES * (CHANCES >= 0.3)),
        (1, 1e-300, CHANCES * (CHANCES >= 0.5)),
        (1e-5, 1, CHANCES * (CHANCES >= 0.5)),
    ],
)
def test_frequencies(temperature, top_p, weights):
    request = Request([0], 1, temperature, top_p, seed=2**64 - 1)
    tokens = torch.stack([draw(CHANCES.log(), request, position) for position in range(2000)])
    frequencies = tokens.bincount(minlength=4) / len(tokens)
    torch.testing.assert_close(frequencies, weights / weights.sum(), atol=0.035, rtol=0)
    assert not frequencies[weights == 0].any()
