"""Decides how large an instance's cache is, and takes the memory for it.

Instances of any queue, worker or container may load on one GPU at the same moment, and they share
no lock. So each looks again once it holds its memory, and starts over if another took some too.
"""

import math
import random
import time
from contextlib import suppress
from pathlib import Path

import torch

from ....base.host.memory import usable_memory
from ....config.settings import QueueSettings
from .pool import Pool

# The rest is for the activations of a step.
_GPU_SHARE = 0.8
# The host's memory also serves other instances, and Redis.
_HOST_SHARE = 0.25
_HOST_DEFAULT_BYTES = 4 * 2**30

_TRIES = 8
_LONGEST_PAUSE_S = 1.0
# Allocations are rounded up, and a busy neighbour's memory is never quite still.
_TOLERANCE = 0.05


def allocate_pool(like: Pool, device: torch.device, context: int, settings: QueueSettings) -> Pool:
    """A pool of whole blocks for the model that wrote `like`, whose context is `context` tokens."""
    size = settings.tokens_per_block
    block_bytes = like.bytes_per_token * size

    def blocks(memory: float) -> int:
        return min(int(memory / block_bytes), useful_blocks(context, settings))

    def allocate(memory: float) -> Pool:
        if not blocks(memory):
            raise MemoryError(
                f"{device} has {int(memory)} bytes to spare for the cache, and one block "
                f"takes {block_bytes}; use a smaller model or dtype, or fewer instances"
            )
        return like.resized(blocks(memory) * size)

    if not _has_own_memory(device):
        return allocate(spare_bytes(device, settings))
    for _ in range(_TRIES - 1):
        with suppress(MemoryError, torch.OutOfMemoryError):
            pool = allocate(spare_bytes(device, settings))
            held = pool.slots // size
            due = blocks(spare_bytes(device, settings, held * block_bytes))
            if math.isclose(held, due, rel_tol=_TOLERANCE):
                return pool
            del pool
        _free_gpu_bytes(device)  # Hands the memory back to the driver, for the other to find.
        time.sleep(random.SystemRandom().uniform(0, _LONGEST_PAUSE_S))
    return allocate(spare_bytes(device, settings))


def spare_bytes(device: torch.device, settings: QueueSettings, held: int = 0) -> float:
    """The memory that one instance's cache may take. It has taken `held` bytes of a GPU already."""
    if _has_own_memory(device):
        memory = (_free_gpu_bytes(device) + held) * _GPU_SHARE
    else:
        share = _free_host_bytes() * _HOST_SHARE
        memory = share if settings.max_cache_tokens else min(share, _HOST_DEFAULT_BYTES)
    return memory / max(1, settings.instances.count(str(device)))


def useful_blocks(context: int, settings: QueueSettings) -> int:
    """The most blocks that the settings allow, or that sequences could fill."""
    size, cap = settings.tokens_per_block, settings.max_cache_tokens
    if cap is not None and cap < size:
        raise ValueError(f"max_cache_tokens is {cap}, less than one block of {size} tokens")
    full_batch = settings.max_batch_size * -(-context // size)
    if not settings.enable_block_reuse:
        return min(full_batch, cap // size) if cap else full_batch
    # As much again, for the prefixes of sequences that have ended.
    return cap // size if cap else 2 * full_batch


def _has_own_memory(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


def _free_gpu_bytes(device: torch.device) -> int:
    """What the driver has free, once torch has given back what it only keeps for later."""
    backend = getattr(torch, device.type)
    backend.empty_cache()
    return int(backend.mem_get_info(device)[0])


def _free_host_bytes() -> int:
    bounds = [usable_memory()]
    with suppress(OSError, IndexError):
        available = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2]
        bounds.append(int(available.split()[0]) * 1024)
    return min(bounds)
