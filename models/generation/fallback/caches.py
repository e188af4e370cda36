"""Moves sequences between transformers' own caches, so that they can join and leave a batch.

transformers can select rows of one cache, but cannot put rows of several caches together.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import cache_utils

from ....scheduler.generation import Sequence

_KNOWN_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}
"""By name, so that a version of transformers which lacks one can still run the paged path."""


@dataclass(eq=False)
class Batch:
    """One cache, with a row for each of some sequences. Shorter rows are padded on the left."""

    lengths: dict[Sequence, int]
    """How many tokens of each sequence it holds, in the order of its rows."""
    cache: Any = None


class CacheWithStates(cache_utils.DynamicCache):
    """For a model that keeps its recurrent states in its layers, as RecurrentGemma does.

    Between passes they are kept here, so that each sequence has its own.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(config=model.config)
        self._states: dict[tuple[nn.Module, str], Tensor | None]
        self._states = dict.fromkeys(states_in_layers(model))

    @contextmanager
    def lent(self) -> Iterator[None]:
        """The layers have these states during the block, and what they leave is kept."""
        for (module, name), state in self._states.items():
            setattr(module, name, state)
        yield
        self._states = {place: getattr(*place) for place in self._states}


def states_in_layers(model: nn.Module) -> list[tuple[nn.Module, str]]:
    names = ("conv1d_state", "recurrent_states")
    return [(module, name) for module in model.modules() for name in names if name in vars(module)]


class _Row(NamedTuple):
    cache: Any
    place: int
    length: int


def regroup(batches: list[Batch], groups: list[list[Sequence]]) -> list[Batch]:
    """A new batch for each group of these batches' sequences. The old batches are used up.

    It copies and frees one layer at a time, so it needs little more memory than they hold.
    """
    rows = {
        sequence: _Row(batch.cache, place, length)
        for batch in batches
        for place, (sequence, length) in enumerate(batch.lengths.items())
    }
    like = batches[0].cache
    if type(like) is not cache_utils.DynamicCache:
        raise NotImplementedError(f"its cache is a {type(like).__name__}")
    made = [Batch({one: rows[one].length for one in group}, copy(like)) for group in groups]
    for batch in made:
        batch.cache.layers = []
    for index in range(len(like.layers)):
        for batch in made:
            batch.cache.layers.append(_layer([rows[one] for one in batch.lengths], index))
        for batch in batches:
            batch.cache.layers[index] = None
    return made


def cache_bytes(cache: Any) -> int:
    return sum(tensor.nbytes for tensor in _tensors(cache, set()))


def _layer(rows: list[_Row], index: int) -> Any:
    """One layer of a new cache, from that layer of each row's present cache."""
    sources = [row.cache.layers[index] for row in rows]
    layer, longest = copy(sources[0]), max(row.length for row in rows)
    if type(layer).__name__ not in _KNOWN_LAYERS:
        raise NotImplementedError(f"its cache has a {type(layer).__name__}")
    pairs = list(zip(sources, rows, strict=True))
    if isinstance(layer, cache_utils.DynamicLayer) and layer.is_initialized:
        layer.keys = _padded([old.keys[row.place, :, -row.length :] for old, row in pairs])
        layer.values = _padded([old.values[row.place, :, -row.length :] for old, row in pairs])
    if isinstance(layer, cache_utils.DynamicSlidingWindowLayer):
        layer.cumulative_length = longest
    if isinstance(layer, cache_utils.LinearAttentionLayer):
        layer.cumulative_length_linear = torch.full_like(layer.cumulative_length_linear, longest)
        for name in ("conv_states", "recurrent_states"):
            states = dict(getattr(layer, name))
            for key in (key for key, state in states.items() if state is not None):
                parts = [getattr(old, name)[key][row.place] for old, row in pairs]
                states[key] = torch.stack(parts)
            setattr(layer, name, states)
    return layer


def _padded(rows: list[Tensor]) -> Tensor:
    """From rows of `[heads, tokens, dim]`, one tensor in which they all end at the same place."""
    heads, _, dim = rows[0].shape
    padded = rows[0].new_zeros(len(rows), heads, max(row.shape[1] for row in rows), dim)
    for target, row in zip(padded, rows, strict=True):
        target[:, -row.shape[1] :] = row
    return padded


def _tensors(value: Any, seen: set[int]) -> Iterator[Tensor]:
    """Every tensor in a cache, whatever its class is."""
    if id(value) in seen or isinstance(value, type):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
        return
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    for part in value if isinstance(value, list | tuple) else fields.values():
        yield from _tensors(part, seen)
