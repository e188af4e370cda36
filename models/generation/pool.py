"""The keys and values of every cached token: one tensor a layer, and in it one row a slot.

Block b owns the slots from b * block_size. Nothing is cleared, so a slot must be written before
it is read; and on a CPU, a page costs no memory until then.
"""

import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

# The rest is for the activations of a step.
_GPU_SHARE = 0.8
# The host's memory also serves other instances, and Redis.
_HOST_SHARE = 0.25
_HOST_DEFAULT_BYTES = 4 * 2**30


class Pool:
    def __init__(self, slots: int) -> None:
        self._slots = slots
        self.layers: list[Tensor] = []

    @property
    def bytes_per_token(self) -> int:
        return sum(layer[0].nbytes for layer in self.layers)

    def write(self, layer: int, slots: Tensor, rows: Tensor) -> Tensor:
        """Store `[tokens, heads, key and value]`, and return the whole layer."""
        # Configurations name these shapes in many ways, so the first pass shows them instead.
        if layer == len(self.layers):
            self.layers.append(rows.new_empty((self._slots, *rows.shape[1:])))
        return self.layers[layer].index_copy_(0, slots, rows)

    def resized(self, slots: int) -> "Pool":
        """An empty pool for the same model."""
        pool = Pool(slots)
        pool.layers = [layer.new_empty((slots, *layer.shape[1:])) for layer in self.layers]
        return pool


def affordable_bytes(device: torch.device, capped: bool) -> int:
    """What the pools on a device may take. A cap set by the user replaces the CPU's default one."""
    if device.type in ("cuda", "xpu"):
        backend = getattr(torch, device.type)
        backend.empty_cache()
        return int(backend.mem_get_info(device)[0] * _GPU_SHARE)
    share = int(_free_host_bytes() * _HOST_SHARE)
    return share if capped else min(share, _HOST_DEFAULT_BYTES)


def _free_host_bytes() -> int:
    bounds = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, IndexError):
        available = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2]
        bounds.append(int(available.split()[0]) * 1024)
    for container_limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            bounds.append(int(Path("/sys/fs/cgroup", container_limit).read_text()))
    return min(bounds)
