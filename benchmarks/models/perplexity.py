"""How much worse the default language model predicts real text in a narrower number type."""

import math
import statistics
from collections.abc import Iterator
from typing import Any

from jitney import Queue
from jitney.cli.sample import sentences

from ..figures import Figure, Target
from ..harness import Run, check
from ..machine import has_bfloat16
from .baselines import MODEL, Setup
from .generation import served

_TEXTS, _PROMPT_TOKENS, _SCORED_TOKENS = 8, 64, 192


def in_each_type(run: Run) -> Iterator[Figure]:
    """The perplexity of SmolLM2-135M-Instruct in each type, against that in float32.

    It is measured through a worker, on 8 passages of Python's documentation. The first 64 tokens of
    each are read as a prompt. Each of the next 192 is then forced with `logit_bias` in a step of
    its own, and scored by `logprobs`. So both ways of computing a token count.
    """
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    # In ASCII, no token ends inside a character, so every beginning of a passage is a text.
    tokens = tokenizer.encode(" ".join(sentences(200)).encode("ascii", "ignore").decode())
    length = _PROMPT_TOKENS + _SCORED_TOKENS
    passages = [tokens[first : first + length] for first in range(0, _TEXTS * length, length)]
    steps = [
        [(tokenizer.decode(passage[:at]), passage[at]) for passage in passages]
        for at in range(_PROMPT_TOKENS, length)
    ]

    def perplexity(dtype: str) -> float:
        # With blocks of one token, the cache has all of a prompt but its last token.
        with served(run.url, dtype, Setup(dtype=dtype), "--tokens-per-block", "1") as queue:
            return math.exp(-statistics.fmean(one for step in steps for one in _score(queue, step)))

    exact = perplexity("float32")
    for dtype in ["bfloat16"] * has_bfloat16() + ["int8"]:
        what = f"perplexity in {dtype}, against float32"
        yield Figure(what, [perplexity(dtype)], "", [exact], Target(most=1.05), digits=3)


def _score(queue: Queue, step: list[tuple[str, int]]) -> list[float]:
    """The log probability of each token after its text."""
    tasks = queue.submit_many(
        {"prompt": text, "max_tokens": 1, "logit_bias": {token: 100}, "logprobs": True}
        for text, token in step
    )
    picked = [task.result()["logprobs"][0] for task in tasks]
    check([one["id"] for one in picked] == [token for _, token in step], "logit_bias")
    return [one["logprob"] for one in picked]
