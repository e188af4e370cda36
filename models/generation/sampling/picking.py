"""Picks each sequence's next token from its logits, its seed and its position, and nothing else.

No generator carries state from token to token, so neither batch mates nor a resume can shift it.
"""

import math
from collections.abc import Sequence
from hashlib import sha256

import torch
from torch import Tensor

from ....base.devices import raise_if_poisoned
from ....base.records import Failure
from ..completion import Completion
from ..logprobs import score
from ..request import Request

# Below this, dividing by the temperature can overflow, and the outcome is greedy anyway.
_MIN_TEMPERATURE = 1e-5
OVERFLOW = "the model's logits are not finite for this input; set dtype to bfloat16 or float32"
_NO_TOKEN = (
    "no token can come next: the model's generation config forbids all that the json_schema "
    "or regex allows, or else its logits have overflowed"
)


def advance(completions: Sequence[Completion], logits: Tensor) -> None:
    """Give each completion a token from its row of `logits`, or else a failure of its own."""
    peaks, tokens = logits.max(dim=1)
    for row, completion in enumerate(completions):
        if completion.request.temperature >= _MIN_TEMPERATURE:
            try:
                tokens[row] = draw(logits[row], completion.request, len(completion.output))
            except Exception as error:
                raise_if_poisoned(error, logits.device)
                completion.failure = Failure.of(error)
    _score(completions, tokens)
    # Read once for the whole batch, since each read waits for the device.
    for completion, peak, token in zip(completions, peaks.tolist(), tokens.tolist(), strict=True):
        try:
            if not math.isfinite(peak):
                raise FloatingPointError(_NO_TOKEN if peak == -math.inf else OVERFLOW)
            if not completion.ended:
                completion.push(token)
        except Exception as error:
            completion.failure = Failure.of(error)


def _score(completions: Sequence[Completion], tokens: Tensor) -> None:
    """Record the logprobs of the picked tokens, for the completions that ask for them."""
    asking, rows, logits = [], [], []
    for row, completion in enumerate(completions):
        if completion.model_logits is not None:
            asking.append(completion)
            rows.append(row)
            logits.append(completion.model_logits)
            completion.model_logits = None
    if not asking:
        return
    try:
        tops = [completion.request.logprobs or 0 for completion in asking]
        scored = score(torch.stack(logits), tokens[rows], tops)
        for completion, scores in zip(asking, scored, strict=True):
            completion.scores.append(scores)
    except Exception as error:
        raise_if_poisoned(error, tokens.device)
        for completion in asking:
            completion.failure = Failure.of(error)


def draw(logits: Tensor, request: Request, position: int) -> Tensor:
    """Sample by a race of exponentials.

    Logits differ in their last bits from batch to batch. That changes the winner of a race only
    in a near tie, whereas it would move every boundary of a cumulative distribution.
    """
    if 0 < request.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(request.top_k).values[-1], -torch.inf)
    weights = torch.softmax(logits.float() / request.temperature, dim=0)
    if request.top_p < 1:
        weights = _nucleus(weights, request.top_p)
    if request.min_p:
        weights = weights.masked_fill(weights < request.min_p * weights.max(), 0)
    for narrow in request.filters:
        weights = narrow(None, weights.log()[None])[0].softmax(dim=0)
    digest = sha256(f"{request.seed} {position}".encode()).digest()
    generator = torch.Generator(logits.device).manual_seed(int.from_bytes(digest[:8]))
    times = torch.empty_like(weights).exponential_(generator=generator)
    return (weights / times.clamp_(min=1e-30)).argmax()


def _nucleus(weights: Tensor, top_p: float) -> Tensor:
    """The weights of the likeliest tokens that together reach `top_p`, and 0 for the others."""
    if weights.is_cpu:
        # Sorting a vocabulary is slow here. All the tokens below this weight fall short of
        # 1 - top_p together, so none of them counts. A GPU would have to stop to list the rest.
        [candidates] = (~(weights < 0.5 * (1 - top_p) / len(weights))).nonzero(as_tuple=True)
        ranked, order = weights[candidates].sort(descending=True, stable=True)
        order = candidates[order]
    else:
        ranked, order = weights.sort(descending=True, stable=True)
    beyond = ranked.cumsum(0) - ranked >= top_p
    beyond[0] = False
    return torch.zeros_like(weights).scatter_(0, order, ranked.masked_fill(beyond, 0))
