"""From a queue's settings to an engine: paged if the model passes its self-test, else not."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import structlog
import torch
from torch import Tensor

from ...base.devices import raise_if_poisoned
from ...base.errors import first_line
from ...config.settings import QueueSettings
from ...scheduler.generation import BlockCache, Piece, StepPolicy
from ..graphs import Graphs, Shape, check_cuda_graphs
from ..precision import check_dtype
from ..quiet import quiet_libraries
from ..speed_ups import attempt, is_accelerator
from .attention import Forward
from .checkpoint import Checkpoint, load_checkpoint
from .engine import GenerationEngine, Runner
from .fallback import FallbackRunner
from .fixed import FixedDecode
from .fused import fuse
from .grouped import Grouped
from .layout import LayoutKind
from .linears import store_by_column
from .paged import PagedRunner
from .pool import affordable_bytes
from .probe import Probe
from .request import RequestReader
from .varlen import Varlen

log = structlog.get_logger()

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OPTIONS = ("dtype", "cuda_graphs")


def load_engine(settings: QueueSettings, device: str) -> GenerationEngine:
    options = settings.built_in_options
    if unknown := sorted(options.keys() - set(_OPTIONS)):
        raise ValueError(f"generate has no option {unknown[0]!r}, only {' and '.join(_OPTIONS)}")
    batched = is_accelerator(torch.device(device))
    # Most CPUs have no fast half precision.
    dtype = check_dtype(options.get("dtype", "auto" if batched else "float32"))
    cuda_graphs = check_cuda_graphs(options.get("cuda_graphs", True))
    with quiet_libraries():
        checkpoint = load_checkpoint(settings.model or DEFAULT_MODEL, device, dtype)
        return build_engine(checkpoint, settings, batched, cuda_graphs)


@torch.inference_mode()
def build_engine(
    checkpoint: Checkpoint, settings: QueueSettings, batched: bool, cuda_graphs: bool = True
) -> GenerationEngine:
    """Takes over the checkpoint's model. `batched` tries the ways to run it that suit a GPU."""
    model = checkpoint.model
    chosen = log.bind(
        model=checkpoint.name,
        device=str(model.device),
        dtype=str(model.dtype).removeprefix("torch."),
        context=checkpoint.context,
    )
    max_length = checkpoint.context
    limit = f"the model's context is {max_length} tokens"
    probe = Probe(checkpoint)
    layout: LayoutKind = partial(Grouped, batched=batched)
    runner: Runner
    try:
        pool = probe.switch_to_paged(layout)
    except Exception as error:  # a model can object to paging in any way it likes
        raise_if_poisoned(error, model.device)
        runner = FallbackRunner(checkpoint, settings.max_num_tokens, probe.ignores_padding())
        chosen.warning("generate_path_chosen", path="fallback", reason=first_line(error))
    else:
        fused = fuse(model, partial(probe.still_right, layout))
        if fused and not probe.still_right(layout):
            raise RuntimeError(f"the model {checkpoint.name!r} fails its self-test once fused")
        blocks = _count_blocks(checkpoint, settings, pool.bytes_per_token)
        tokens = blocks * settings.tokens_per_block
        if tokens < max_length:
            max_length, limit = tokens, f"the cache holds {tokens} tokens (see max_cache_tokens)"
        plain = Forward(model, pool.resized(tokens), settings.tokens_per_block, layout)
        forward: Callable[[list[Piece]], Tensor] = plain
        if batched:
            largest = Shape(settings.max_batch_size, max_length) if cuda_graphs else None
            forward, speed_ups = _speed_up(plain, probe, largest)
            chosen = chosen.bind(**speed_ups)
        cache = BlockCache(blocks, settings.tokens_per_block, settings.enable_block_reuse)
        runner = PagedRunner(checkpoint, forward, cache, _policy(settings))
        chosen.info("generate_path_chosen", path="paged", fused=fused, cache_tokens=tokens)
    store_by_column(model)
    read = RequestReader(checkpoint.tokenizer, checkpoint.vocabulary, max_length, limit)
    return GenerationEngine(
        checkpoint, runner, read, settings.max_batch_size, settings.max_output_bytes
    )


def _speed_up(
    forward: Forward, probe: Probe, largest: Shape | None
) -> tuple[Callable[[list[Piece]], Tensor], dict[str, Any]]:
    """`largest` is the largest step of decoding that may get a CUDA graph, if any may."""
    device, dtype = forward.model.device, forward.model.dtype
    check = partial(probe.require_same_attention, Varlen, forward.layout)
    if varlen := bool(attempt("varlen_attention", device, check)):
        forward = replace(forward, layout=Varlen)

    def record(largest: Shape) -> Graphs[list[Piece]]:
        return Graphs(FixedDecode(forward, largest, probe.text), forward, device, dtype)

    graphs = attempt("cuda_graphs", device, partial(record, largest)) if largest else None
    count = graphs.count if graphs else 0
    return graphs or forward, {"varlen_attention": varlen, "cuda_graphs": count}


def _policy(settings: QueueSettings) -> StepPolicy:
    return StepPolicy(
        settings.max_batch_size,
        settings.max_num_tokens,
        settings.capacity_policy,
        settings.enable_prefix_aware_scheduling,
    )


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
