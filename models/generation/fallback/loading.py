"""Finds out at load what a model's own cache can do, and how much of it fits in memory."""

from dataclasses import replace
from typing import Any

from ....base.host.devices import raise_if_poisoned
from ....config.settings import QueueSettings
from ....scheduler.generation import BlockCache, Piece, Sequence, StepPolicy
from ..checkpoint import Checkpoint
from ..paged.runner import PagedRunner
from ..paged.sizing import spare_bytes, useful_blocks
from ..probe import Probe
from .caches import cache_bytes
from .forward import MAX_PADDING, Abilities, OwnForward

_BEST_FIRST = [
    Abilities(keeps_cache=True, chunks_prompts=chunks, batches=batches)
    for batches in (True, False)
    for chunks in (True, False)
]


def load_fallback(
    checkpoint: Checkpoint, probe: Probe, settings: QueueSettings, policy: StepPolicy
) -> tuple[PagedRunner, Abilities]:
    """A runner whose blocks only count the tokens in the model's own caches."""
    abilities = _abilities(checkpoint.model, probe)
    # Blocks that hold nothing cannot be shared, or kept for a later prompt.
    settings = settings.model_copy(update={"enable_block_reuse": False})
    blocks, sequences = _room(checkpoint, abilities, probe.text, settings)
    cache = BlockCache(blocks, settings.tokens_per_block, reuse=False)
    forward = OwnForward(checkpoint.model, abilities)
    policy = replace(policy, max_batch_size=sequences)
    return PagedRunner(checkpoint, forward, cache, policy), abilities


def _abilities(model: Any, probe: Probe) -> Abilities:
    """The most with which the model gives its plain logits."""
    for abilities in _BEST_FIRST:
        try:
            probe.require_same_steps(OwnForward(model, abilities))
        except Exception as error:  # a model can object in any way it likes
            raise_if_poisoned(error, model.device)
        else:
            return abilities
    return Abilities(keeps_cache=False, chunks_prompts=False, batches=False)


def _room(
    checkpoint: Checkpoint, abilities: Abilities, text: list[int], settings: QueueSettings
) -> tuple[int, int]:
    """The blocks and the sequences that fit in memory together.

    A cache grows with its tokens, and a recurrent layer also has a state for each sequence.
    """
    model, context = checkpoint.model, checkpoint.context

    def size(tokens: int) -> int:
        forward = OwnForward(model, abilities)
        forward([Piece(Sequence(0, text[:tokens], tokens + 1), 0, tokens, tokens)])
        return sum(cache_bytes(batch.cache) for batch in forward.batches)

    # Two and three tokens, since a sliding window would stop the growth of longer texts.
    short, longer = size(2), size(3)
    token_bytes = max(1, longer - short)
    # Twice, since a sequence that has lost its slot to a higher priority keeps its state.
    state_bytes = max(1, 2 * (short - 2 * token_bytes))
    memory = spare_bytes(model.device, settings)
    sequences = max(1, min(settings.max_batch_size, int(memory / 2 / state_bytes)))
    tokens = (memory - sequences * state_bytes) / token_bytes / MAX_PADDING
    blocks = min(int(tokens / settings.tokens_per_block), useful_blocks(context, settings))
    if blocks < 1:
        raise MemoryError(
            f"{model.device} has {int(memory)} bytes to spare for the cache, which is too little "
            "for one sequence; use a smaller model or dtype, or fewer instances"
        )
    return blocks, sequences
