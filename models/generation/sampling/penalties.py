"""Changes each sequence's logits as its request asks, before a token is picked from them.

A change depends only on the request and the sequence's tokens, so a resumed stream gets the same.
The whole batch takes one set of operations for each change, since each is a kernel launch on a GPU.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ...cuda.transfer import upload
from ..completion import Completion
from ..request import invalid_input

_Amounts = dict[int, tuple[Collection[int], Iterable[float] | float]]
"""For some rows: tokens, and an amount for each or one for all."""


def penalise(completions: Sequence[Completion], logits: Tensor) -> Tensor:
    """The logits, a row for each completion, after rules, biases, penalties and grammars.

    A completion that asks for logprobs is left its row as it came. One whose grammar cannot go on
    is failed. Every change is arithmetic, so that none can hide a logit that has overflowed.
    """
    biases: _Amounts = {}
    repetitions: _Amounts = {}
    frequencies: _Amounts = {}
    allowed: dict[int, bytes] = {}
    for row, one in enumerate(completions):
        request = one.request
        if request.logprobs is not None:
            one.model_logits = logits[row]
        if request.logit_bias:
            biases[row] = request.logit_bias.keys(), request.logit_bias.values()
        if request.repetition_penalty != 1:
            repetitions[row] = one.seen, request.repetition_penalty
        if request.frequency_penalty or request.presence_penalty:
            counts = np.fromiter(one.counts.values(), np.float32)
            amounts = counts * request.frequency_penalty + request.presence_penalty
            frequencies[row] = one.counts.keys(), amounts
        try:
            if bits := one.allowed():
                allowed[row] = bits
        except ValueError as error:
            one.failure = invalid_input(error)
    logits = _follow_rules(completions, logits)
    logits = _change(logits, biases, torch.add)
    logits = _change(logits, repetitions, lambda old, by: torch.where(old < 0, old * by, old / by))
    logits = _change(logits, frequencies, torch.sub)
    return _restrict(logits, allowed)


def _follow_rules(completions: Sequence[Completion], logits: Tensor) -> Tensor:
    """Apply the checkpoint's rules, a row at a time as transformers has them. Few have any."""
    if not any(one.request.rules for one in completions):
        return logits
    changes = torch.zeros_like(logits, dtype=torch.float32)
    for row, one in enumerate(completions):
        tokens = upload(np.array([one.request.prompt + one.output]), logits.device)
        for rule in one.request.rules:
            changes[row] = rule(tokens, changes[row, None])[0]
    return logits + changes


def _change(logits: Tensor, amounts: _Amounts, rule: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    if not amounts:
        return logits
    width = logits.shape[1]
    cells, values = [], []
    for row, (tokens, amount) in amounts.items():
        ids = np.fromiter(tokens, np.int64)
        each = np.fromiter(amount, float) if isinstance(amount, Iterable) else amount
        writable = ids < width  # A few models read more tokens than they can write.
        cells.append(row * width + ids[writable])
        values.append(np.full(len(ids), each, np.float32)[writable])
    places, by = (upload(np.concatenate(parts), logits.device) for parts in (cells, values))
    flat = logits.float().flatten()  # As in generate(), whatever the model's precision.
    return flat.index_copy(0, places, rule(flat[places], by)).view(logits.shape)


def _restrict(logits: Tensor, allowed: dict[int, bytes]) -> Tensor:
    """Rule out the tokens whose bits are clear.

    llguidance's own function writes over the logits, so it would hide one that has overflowed, and
    change the rows that logprobs are read from. It also needs `torch.compile`, and so a compiler.
    """
    if not allowed:
        return logits
    height, width = logits.shape
    packed = np.full((height, (width + 7) // 8), 0xFF, np.uint8)
    for row, bits in allowed.items():
        packed[row] = np.frombuffer(bits, np.uint8, packed.shape[1])
    mask = upload(np.unpackbits(packed, 1, width, "little").view(np.bool_), logits.device)
    return logits.where(mask, logits - torch.inf)
