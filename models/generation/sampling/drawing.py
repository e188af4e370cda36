"""Draws a token for each row of a batch, from its logits, its seed and its position alone.

No generator carries state from token to token, so neither batch mates nor a resume can shift it.
Rows share their operations, and one with a `top_k` leaves the rest of the vocabulary behind first.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from hashlib import sha256

import numpy as np
import torch
from torch import Tensor

from ...cuda.transfer import take_rows, upload
from ..request import Request

# Below this, dividing by the temperature can overflow, and the outcome is greedy anyway.
_MIN_TEMPERATURE = 1e-5
_MIN_CANDIDATES = 128
# The constants of the generator SplitMix64, as signed numbers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MIXING = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def draw(
    logits: Tensor, requests: Sequence[Request], positions: Sequence[int], best: Tensor
) -> Tensor:
    """A token for each row. A greedy request gets its token from `best`."""
    groups: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for row, request in enumerate(requests):
        if request.temperature >= _MIN_TEMPERATURE:
            candidates = _candidates(request.top_k, logits.shape[1])
            groups[candidates, bool(candidates) or request.top_p < 1].append(row)
    for (candidates, ranks), rows in groups.items():
        own = [requests[row] for row in rows]
        weights, tokens = _weigh(take_rows(logits, rows), own, candidates, ranks)
        drawn = _race(weights, tokens, [f"{requests[row].seed} {positions[row]}" for row in rows])
        if len(rows) == len(requests):
            return drawn
        best = best.index_copy(0, upload(np.array(rows), logits.device), drawn)
    return best


def _candidates(top_k: int, vocabulary: int) -> int:
    """How many of the likeliest tokens a row looks at, or 0 for all.

    It leaves room for tokens that tie with the last of the top k, since those count too.
    """
    if not 0 < top_k < vocabulary:
        return 0
    return min(vocabulary, max(_MIN_CANDIDATES, 2 << (top_k - 1).bit_length()))


def _weigh(
    logits: Tensor, requests: list[Request], candidates: int, ranks: bool
) -> tuple[Tensor, Tensor]:
    """The weights that are left after each filter, in the order of transformers, and their tokens.

    A filter keeps all the tokens that tie with the last one that it needs.
    """
    device = logits.device
    settings = [(r.temperature, r.top_p if r.top_p < 1 else math.inf, r.min_p) for r in requests]
    temperature, top_p, min_p = upload(np.array(settings, np.float32), device).chunk(3, dim=1)
    if candidates:
        logits, tokens = logits.topk(candidates)
        last = upload(np.array([[request.top_k - 1] for request in requests]), device)
        logits = logits.masked_fill(logits < logits.gather(1, last), -torch.inf)
    else:
        tokens = torch.arange(logits.shape[1], device=device).expand_as(logits)
    weights = torch.softmax(logits / temperature, dim=1)
    if ranks and any(request.top_p < 1 for request in requests):
        ranked = weights if candidates else _descending(weights, top_p)
        last = torch.searchsorted(ranked[:, :-1].cumsum(dim=1), top_p.contiguous())
        weights = weights.masked_fill(weights < ranked.gather(1, last), 0)
    if any(request.min_p for request in requests):
        weights = weights.masked_fill(weights < min_p * weights.amax(dim=1, keepdim=True), 0)
    for narrow in requests[0].filters:  # These are the checkpoint's, so all rows have the same.
        weights = narrow(None, weights.log()).softmax(dim=1)
    return weights, tokens


def _descending(weights: Tensor, top_p: Tensor) -> Tensor:
    """The largest weights of each row, and enough of them to reach its `top_p`."""
    if not weights.is_cpu:
        return weights.sort(descending=True).values
    # Sorting a vocabulary is slow on a CPU. All the tokens below this weight fall short of
    # 1 - top_p together, so none of them counts. A GPU would have to stop to count the rest.
    is_needed = weights >= 0.5 * (1 - top_p) / weights.shape[1]
    needed = max(int(np.count_nonzero(row)) for row in is_needed.numpy())
    return weights.topk(max(1, needed)).values


def _race(weights: Tensor, tokens: Tensor, seeds: list[str]) -> Tensor:
    """Each token takes an exponential time that is hashed from it, divided by its weight.

    Logits differ in their last bits from batch to batch. That changes the winner of a race only
    in a near tie, whereas it would move every boundary of a cumulative distribution.
    """
    digests = bytearray().join(sha256(seed.encode()).digest()[:8] for seed in seeds)
    keys = upload(np.frombuffer(digests, np.int64)[:, None], weights.device)
    bits = keys.add(tokens, alpha=_INCREMENT)
    for shift, factor in _MIXING:
        bits.bitwise_xor_(bits >> shift).mul_(factor)
    # The logarithm of a uniform number, which is never 0. It is minus the time.
    logarithms = bits.float().abs_().mul_(-(1 - 2**-23) / 2**63).log1p_()
    return tokens.gather(1, (weights / logarithms).argmin(dim=1, keepdim=True))[:, 0]
