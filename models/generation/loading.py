"""From a queue's settings to an engine: paged if the model passes its self-test, else not."""

from typing import Any

import structlog
import torch

from ...base.devices import raise_if_poisoned
from ...base.errors import first_line
from ...config.settings import QueueSettings
from ...scheduler.generation import BlockCache, StepPolicy
from ..quiet import quiet_libraries
from .checkpoint import Checkpoint, load_checkpoint
from .engine import GenerationEngine, Runner
from .fallback import FallbackRunner
from .fused import fuse
from .linears import store_by_column
from .paged import PagedRunner
from .pool import affordable_bytes
from .probe import Probe
from .request import RequestReader

log = structlog.get_logger()

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DTYPES = ("auto", "float32", "bfloat16", "float16")


def load_engine(settings: QueueSettings, device: str) -> GenerationEngine:
    dtype = _dtype(settings.options, device)
    with quiet_libraries():
        checkpoint = load_checkpoint(settings.model or DEFAULT_MODEL, device, dtype)
        return build_engine(checkpoint, settings, batched=device != "cpu")


@torch.inference_mode()
def build_engine(
    checkpoint: Checkpoint, settings: QueueSettings, batched: bool
) -> GenerationEngine:
    """Takes over the checkpoint's model. `batched` chooses the attention that suits a GPU."""
    model = checkpoint.model
    chosen = log.bind(model=checkpoint.name, device=str(model.device), context=checkpoint.context)
    max_length = checkpoint.context
    limit = f"the model's context is {max_length} tokens"
    probe = Probe(checkpoint)
    runner: Runner
    try:
        pool = probe.switch_to_paged(batched)
    except Exception as error:  # a model can object to paging in any way it likes
        raise_if_poisoned(error, model.device)
        runner = FallbackRunner(checkpoint, settings.max_num_tokens, probe.ignores_padding())
        chosen.warning("generate_path_chosen", path="fallback", reason=first_line(error))
    else:
        fused = fuse(model, lambda: probe.still_right(batched))
        if fused and not probe.still_right(batched):
            raise RuntimeError(f"the model {checkpoint.name!r} fails its self-test once fused")
        blocks = _count_blocks(checkpoint, settings, pool.bytes_per_token)
        tokens = blocks * settings.tokens_per_block
        cache = BlockCache(blocks, settings.tokens_per_block, settings.enable_block_reuse)
        policy = StepPolicy(
            settings.max_batch_size,
            settings.max_num_tokens,
            settings.capacity_policy,
            settings.enable_prefix_aware_scheduling,
        )
        runner = PagedRunner(checkpoint, pool.resized(tokens), cache, policy, batched)
        if tokens < max_length:
            max_length, limit = tokens, f"the cache holds {tokens} tokens (see max_cache_tokens)"
        chosen.info("generate_path_chosen", path="paged", fused=fused, cache_tokens=tokens)
    store_by_column(model)
    read = RequestReader(checkpoint.tokenizer, checkpoint.vocabulary, max_length, limit)
    return GenerationEngine(
        checkpoint, runner, read, settings.max_batch_size, settings.max_output_bytes
    )


def _dtype(options: dict[str, Any], device: str) -> str:
    if unknown := sorted(options.keys() - {"dtype"}):
        raise ValueError(f"generate has no option {unknown[0]!r}; its only option is dtype")
    # Most CPUs have no fast half precision.
    dtype = options.get("dtype", "float32" if device == "cpu" else "auto")
    if dtype not in _DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
    return str(dtype)


def _count_blocks(checkpoint: Checkpoint, settings: QueueSettings, bytes_per_token: int) -> int:
    size, cap, device = (
        settings.tokens_per_block,
        settings.max_cache_tokens,
        checkpoint.model.device,
    )
    if cap is not None and cap < size:
        raise ValueError(f"max_cache_tokens is {cap}, less than one block of {size} tokens")
    sharing = max(1, settings.instances.count(str(device)))
    memory = affordable_bytes(device, capped=cap is not None) // sharing
    if memory < bytes_per_token * size:
        raise MemoryError(
            f"{device} has {memory} bytes to spare for the cache, and one block takes "
            f"{bytes_per_token * size}; use a smaller model or dtype, or fewer instances"
        )
    # Every slot at full length, and as much again for the prefixes of sequences that have ended.
    useful = settings.max_batch_size * -(-checkpoint.context // size)
    if settings.enable_block_reuse:
        useful = cap // size if cap else 2 * useful
    return min(memory // (bytes_per_token * size), useful, cap // size if cap else useful)
