"""Picks each sequence's next token on the device, and hands it to its completion."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ....base.host.devices import raise_if_poisoned
from ....base.records import Failure
from ...cuda.transfer import download
from ..completion import Completion
from ..logprobs import score
from .drawing import draw

OVERFLOW = "the model's logits are not finite for this input; set dtype to bfloat16 or float32"
_NO_TOKEN = (
    "no token can come next: the model's generation config forbids all that the json_schema "
    "or regex allows, or else its logits have overflowed"
)


class Picks:
    """A token for each completion, from its row of `logits`. Only logprobs wait for the device."""

    def __init__(self, completions: Sequence[Completion], logits: Tensor) -> None:
        self._completions = completions
        peaks, best = logits.max(dim=1)
        requests = [one.request for one in completions]
        self.tokens = draw(logits, requests, [len(one.output) for one in completions], best)
        self._read = download(peaks, self.tokens)
        _score(completions, self.tokens)

    def push(self) -> list[int]:
        """Wait for the tokens, and give each completion its own, or else a failure of its own."""
        peaks, tokens = self._read()
        for completion, peak, token in zip(self._completions, peaks, tokens, strict=True):
            try:
                if not math.isfinite(peak):
                    raise FloatingPointError(_NO_TOKEN if peak == -math.inf else OVERFLOW)
                if not completion.ended:
                    completion.push(token)
            except Exception as error:
                completion.failure = Failure.of(error)
        return tokens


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
