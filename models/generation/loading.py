"""From a queue's settings to an engine: paged if the model passes its self-test, else not."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import structlog
import torch
from torch import Tensor

from ...base.host.allocator import return_freed_memory
from ...config.built_ins import BUILT_INS
from ...config.settings import QueueSettings
from ...scheduler.generation import BlockCache, Piece, StepPolicy
from .. import linears
from ..attention import CannotPack, replace_attention
from ..cuda import speed_ups
from ..cuda.graphs import Graphs, Shape, check_cuda_graphs
from ..precision import check_dtype, cpu_has_bfloat16
from ..quiet import quiet_libraries
from .checkpoint import Checkpoint, load_checkpoint
from .engine import GenerationEngine
from .fallback.loading import load_fallback
from .paged.ahead import AheadRunner
from .paged.fixed import FixedStep
from .paged.forward import Forward
from .paged.fused import fuse
from .paged.grouped import Grouped
from .paged.layout import LayoutKind
from .paged.runner import PagedRunner
from .paged.sizing import allocate_pool
from .paged.tiled import Tiled
from .probe import Probe
from .request import RequestReader

log = structlog.get_logger()

DEFAULT_MODEL = BUILT_INS["generate"].default_model
_OPTIONS = ("dtype", "cuda_graphs", "generation_config")
_NO_INT8 = "dtype int8 is for Llama, Mistral, Qwen2 and Qwen3 models; set it to float32 for {!r}"


def load_engine(settings: QueueSettings, device: str) -> GenerationEngine:
    options = settings.built_in_options
    if unknown := sorted(options.keys() - set(_OPTIONS)):
        raise ValueError(f"generate has no option {unknown[0]!r}, only {', '.join(_OPTIONS)}")
    batched = speed_ups.is_accelerator(torch.device(device))
    dtype = check_dtype(options.get("dtype", "auto"))
    cuda_graphs = check_cuda_graphs(options.get("cuda_graphs", True))
    name = settings.model or DEFAULT_MODEL
    with quiet_libraries():
        checkpoint = load_checkpoint(name, device, dtype, options.get("generation_config"))
        return build_engine(checkpoint, settings, batched, cuda_graphs, dtype == "int8")


@torch.inference_mode()
def build_engine(
    checkpoint: Checkpoint,
    settings: QueueSettings,
    batched: bool,
    cuda_graphs: bool = True,
    in_int8: bool = False,
) -> GenerationEngine:
    """Takes over the checkpoint's model. `batched` tries the ways to run it that suit a GPU."""
    model = checkpoint.model
    chosen = log.bind(
        model=checkpoint.name,
        device=str(model.device),
        dtype="int8" if in_int8 else str(model.dtype).removeprefix("torch."),
        context=checkpoint.context,
    )
    probe = Probe(checkpoint)
    layout: LayoutKind = partial(Grouped, batched=batched)

    def speed_up(path: _PagedPath | None) -> dict[str, int]:
        return (
            speed_ups.speed_up(path, "paged_attention", model.device, cuda_graphs)
            if batched
            else {}
        )

    try:
        like = replace_attention(model, partial(probe.run_paged, layout))
    except CannotPack as refusal:
        probe.require_causal()
        if in_int8:
            raise ValueError(_NO_INT8.format(checkpoint.name)) from None
        runner, abilities = load_fallback(checkpoint, probe, settings, _policy(settings))
        tokens = runner.cache.total * settings.tokens_per_block
        chosen = chosen.bind(**speed_up(None), **abilities._asdict(), cache_tokens=tokens)
        chosen.warning("generate_path_chosen", path="fallback", reason=str(refusal))
    else:
        is_native = model.dtype == torch.bfloat16 and not batched and cpu_has_bfloat16()
        narrow = "int8" if in_int8 else "bfloat16" if is_native else None
        fused = fuse(model, partial(probe.still_right, layout), narrow)
        if in_int8:
            if not fused:
                raise ValueError(_NO_INT8.format(checkpoint.name))
            probe.precision = torch.bfloat16  # int8 keeps about as many digits.
        if fused and not probe.still_right(layout):
            if in_int8:
                raise ValueError("set dtype to float32, since int8 moves this model's logits")
            raise RuntimeError(f"the model {checkpoint.name!r} fails its self-test once fused")
        if fused and narrow == "bfloat16":
            like = probe.run_paged(layout)  # Its keys and values are now in float32.
        pool = allocate_pool(like, model.device, checkpoint.context, settings)
        tokens, size = pool.slots, settings.tokens_per_block
        max_length = min(tokens, checkpoint.context)
        path = _PagedPath(Forward(model, pool, size, layout), probe, settings, max_length)
        chosen = chosen.bind(**speed_up(path))
        cache = BlockCache(tokens // size, size, settings.enable_block_reuse)
        runner = path.runner(checkpoint, cache)
        chosen.info("generate_path_chosen", path="paged", fused=fused, cache_tokens=tokens)
    linears.store_by_column(model)
    return_freed_memory()  # That of the weights which were replaced.
    limit = f"the model's context is {checkpoint.context} tokens"
    if tokens < checkpoint.context:
        limit = f"the cache holds {tokens} tokens (see max_cache_tokens)"
    read = RequestReader(checkpoint, min(tokens, checkpoint.context), limit)
    return GenerationEngine(
        checkpoint, runner, read, settings.max_batch_size, settings.max_output_bytes
    )


class _PagedPath:
    """The fastest way to compute a step that has passed its check so far."""

    graph_count = 0

    def __init__(
        self, forward: Forward, probe: Probe, settings: QueueSettings, max_length: int
    ) -> None:
        self._run: Callable[[list[Piece]], Tensor] = forward
        self._forward = forward
        self._probe = probe
        self._policy = _policy(settings)
        self._max_length = max_length

    def use_attention_kernel(self) -> None:
        forward = self._forward
        self._probe.require_same_attention(Tiled.of, forward.layout, forward.block_size)
        rows, device = self._policy.max_batch_size, forward.model.device
        picked = torch.zeros(rows, dtype=torch.int64, device=device)
        self._run = self._forward = replace(forward, layout=Tiled.of, picked=picked)

    def use_cuda_graphs(self) -> None:
        forward, model = self._forward, self._forward.model
        largest = Shape(self._policy.max_batch_size, self._policy.max_num_tokens)
        fixed = FixedStep(forward, largest, self._max_length, self._probe.text)
        graphs = Graphs(fixed, forward, model.device, model.dtype)
        self._run, self.graph_count = graphs, graphs.count

    def runner(self, checkpoint: Checkpoint, cache: BlockCache) -> PagedRunner:
        parts, picked = (checkpoint, self._run, cache, self._policy), self._forward.picked
        return PagedRunner(*parts) if picked is None else AheadRunner(*parts, picked)


def _policy(settings: QueueSettings) -> StepPolicy:
    return StepPolicy(
        settings.max_batch_size,
        settings.max_num_tokens,
        settings.capacity_policy,
        settings.enable_prefix_aware_scheduling,
    )
