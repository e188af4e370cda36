"""jitney's outputs against the plain model's, by measures that suit random weights.

Such a model gives every text much the same vector, and its two best tokens are often nearly tied.
So an error is set against the spread of the plain model's own outputs, and only as much of it is
allowed as rounding explains.
"""

from collections.abc import Iterable
from typing import Any

import numpy
import torch
from numpy.typing import ArrayLike
from torch.nn.attention import SDPBackend, sdpa_kernel

from .report import Finding

# In units of the precision's epsilon. With the full-size models on a CPU, rounding moved a vector
# by about 4 and a logit by about 3. Another text's vector, or another prompt's token, is off by 1
# or more outright.
_EPSILONS = {"vectors": 32, "tokens": 64}
_LEAST_TOLERANCE = 1e-3


def judge_vectors(rounds: Iterable[ArrayLike], plain: ArrayLike, dtype: str) -> Finding:
    """The error is a vector's distance from the plain one, over the spread of the plain ones."""
    expected = numpy.asarray(plain, numpy.float32)
    spread = numpy.median(numpy.linalg.norm(expected - expected.mean(axis=0), axis=1))
    errors = [numpy.linalg.norm(numpy.asarray(ours) - expected, axis=1) for ours in rounds]
    return _finding("vectors", numpy.concatenate(errors) / spread, dtype)


def judge_texts(
    answers: Iterable[tuple[str, int, str]], model: Any, tokenizer: Any, dtype: str, top_k: int = 1
) -> Finding:
    """An answer is a prompt, its token limit and the text, in which each word is a token.

    The plain model reads the whole answer. A token's error is how far its logit is below the
    `top_k` best, over the spread of the logits, so one near tie does not condemn all that follows.
    """
    errors = []
    for prompt, limit, text in answers:
        tokens = tokenizer.convert_tokens_to_ids(text.split())
        if len(tokens) > limit:
            return Finding("tokens", f"{len(tokens)} for a limit of {limit}", "FAILED")
        if len(tokens) < limit:  # Then it ended itself, with a token that has no text.
            tokens.append(tokenizer.eos_token_id)
        row = torch.tensor([tokenizer.encode(prompt) + tokens], device=model.device)
        # The plainest attention, which also builds no plan for each new length, as cuDNN's does.
        with torch.inference_mode(), sdpa_kernel(SDPBackend.MATH):
            logits = model(row[:, :-1], logits_to_keep=len(tokens)).logits[0].float()
        ours = logits.gather(1, row[0, -len(tokens) :, None])[:, 0]
        shortfall = (logits.topk(top_k).values[:, -1] - ours).clamp(min=0)
        errors += (shortfall / logits.std(dim=1)).tolist()
    return _finding("tokens", errors, dtype)


def _finding(what: str, errors: ArrayLike, dtype: str) -> Finding:
    worst = numpy.max(errors)
    allowed = max(_LEAST_TOLERANCE, _EPSILONS[what] * torch.finfo(getattr(torch, dtype)).eps)
    result = f"the worst of {numpy.size(errors):,} is off by {worst:.2g}; {allowed:.2g} is allowed"
    # A NaN compares as false, so it fails.
    return Finding(
        f"{what}, against the plain model", result, "ok" if worst <= allowed else "FAILED"
    )
