"""Computes a step in the model's own forward pass, and keeps the model's own caches between steps.

The step scheduler plans as it does for the paged cache, but its blocks only count tokens. So the
limit on memory, priorities and pauses are the same on both paths.
"""

import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....scheduler.generation import Piece, Sequence
from ...cuda.transfer import upload
from .caches import Batch, CacheWithStates, regroup, states_in_layers

MAX_PADDING = 2
"""With its padding, a batch is at most so many times the size of its tokens."""
_REPEAT_TOKENS = 512
"""A sequence whose cache a failed pass has spoiled is read again, so many tokens in a pass."""


class Abilities(NamedTuple):
    """What a model's cache has been seen to do rightly."""

    keeps_cache: bool
    """A later pass can add a token to it."""
    chunks_prompts: bool
    """A later pass can add several."""
    batches: bool
    """Sequences that were read apart can decode together."""


class OwnForward:
    """Returns the logits that follow each piece. Prompts are read alone, and decodes together."""

    def __init__(self, model: Any, abilities: Abilities) -> None:
        self.batches: list[Batch] = []
        self._model = model
        self._can = abilities
        self._accepted = inspect.signature(model.forward).parameters
        self._lends_states = abilities.keeps_cache and bool(states_in_layers(model))

    def __call__(self, pieces: list[Piece]) -> Tensor:
        ends = {one.sequence: one.end for one in pieces if one.samples or self._can.chunks_prompts}
        logits: dict[Sequence, Tensor] = {}
        for batch in self._batches_for(ends):
            rows = self._advance(batch, ends)
            logits.update(zip(batch.lengths, rows, strict=True))
        # A prompt that cannot be read in chunks waits for its last piece. Nothing reads this row.
        unread = next(iter(logits.values()), torch.zeros(1, device=self._model.device))
        return torch.stack([logits.get(piece.sequence, unread) for piece in pieces])

    def _batches_for(self, ends: dict[Sequence, int]) -> list[Batch]:
        """The batches to run. Those that sit out are kept, and rows that are outdated are dropped.

        A row is outdated if its sequence has ended, has been paused, or has a step to repeat.
        """
        held = {
            sequence: length
            for batch in self.batches
            for sequence, length in batch.lengths.items()
            if sequence.computed == length
        }
        decodes = [one for one in held if self._can.batches and ends.get(one) == one.computed + 1]
        groups = _of_similar_length(decodes)
        groups += [[one] for one in held if one in ends and one not in decodes]
        for batch in self.batches:
            if resting := [one for one in batch.lengths if one in held and one not in ends]:
                groups += _of_similar_length(resting)

        kept = [batch for batch in self.batches if list(batch.lengths) in groups]
        changed = [one for one in self.batches if one not in kept and held.keys() & one.lengths]
        self.batches = kept
        if changed:
            settled = [list(batch.lengths) for batch in kept]
            self.batches += regroup(changed, [group for group in groups if group not in settled])
        running = [batch for batch in self.batches if ends.keys() & batch.lengths]
        return running + [Batch({one: 0}) for one in ends if one not in held]

    def _advance(self, batch: Batch, ends: dict[Sequence, int]) -> Tensor:
        # A pass changes its cache in place, so a batch is kept again only once it has succeeded.
        self.batches = [one for one in self.batches if one is not batch]
        first = next(iter(batch.lengths))
        while self._can.chunks_prompts and (lost := first.computed - batch.lengths[first]):
            self._pass(batch, min(lost, _REPEAT_TOKENS))
        logits = self._pass(batch, ends[first] - batch.lengths[first])
        if self._can.keeps_cache:
            self.batches.append(batch)
        return logits

    def _pass(self, batch: Batch, count: int) -> Tensor:
        """Add the next `count` tokens of each sequence to the cache, and return the last logits."""
        starts = np.array(list(batch.lengths.values()))[:, None]
        width = starts.max() + count
        arrays = {
            "input_ids": [one.tokens[at : at + count] for one, at in batch.lengths.items()],
            "attention_mask": np.arange(width) >= starts.max() - starts,
            "position_ids": starts + np.arange(count),
        }
        inputs: dict[str, Any] = {
            name: upload(np.array(array, np.int64), self._model.device)
            for name, array in arrays.items()
            if name in self._accepted
        }
        if "logits_to_keep" in self._accepted:
            inputs["logits_to_keep"] = 1
        inputs |= {"use_cache": self._can.keeps_cache, "is_first_iteration": batch.cache is None}
        if self._lends_states:
            batch.cache = CacheWithStates(self._model) if batch.cache is None else batch.cache
            with batch.cache.lent():
                output = self._run(**inputs, cache=batch.cache)
        else:
            name = "state" if "state" in self._accepted else "cache"  # RWKV has its own word.
            output = self._run(**inputs, **{name: batch.cache})
            batch.cache = output[name] if self._can.keeps_cache else None
        batch.lengths = {one: length + count for one, length in batch.lengths.items()}
        logits: Tensor = output.logits[:, -1].clone()  # A view would keep every token's logits.
        return logits

    def _run(self, **inputs: Any) -> Any:
        return self._model(**self._model.prepare_inputs_for_generation(**inputs))


def _of_similar_length(sequences: list[Sequence]) -> list[list[Sequence]]:
    """Groups within the limit on padding. They seldom change while their sequences grow alike."""
    groups: list[list[Sequence]] = []
    tokens = 0
    for sequence in sorted(sequences, key=lambda one: (-one.computed, one.ticket)):
        tokens += sequence.computed
        if groups and groups[-1][0].computed * (len(groups[-1]) + 1) <= MAX_PADDING * tokens:
            groups[-1].append(sequence)
        else:
            groups.append([sequence])
            tokens = sequence.computed
    return groups
