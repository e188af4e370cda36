"""The keys and values of every cached token: one tensor a layer, and in it one row a slot.

Block b owns the slots from b * block_size. Nothing is cleared, so a slot must be written before
it is read; and on a CPU, a page costs no memory until then.
"""

from torch import Tensor


class Pool:
    """The memory of the cache: for each layer, the keys and values of `slots` tokens."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.layers: list[Tensor] = []

    @property
    def bytes_per_token(self) -> int:
        return sum(layer[0].nbytes for layer in self.layers)

    def layer(self, index: int, k: Tensor, v: Tensor) -> Tensor:
        """The layer for keys and values such as these, as `[slots, heads, key and value]`."""
        # Configurations name these shapes in many ways, so the first pass shows them instead.
        if index == len(self.layers):
            self.layers.append(k.new_empty((self.slots, k.shape[1], k.shape[2] + v.shape[2])))
        return self.layers[index]

    def resized(self, slots: int) -> "Pool":
        """An empty pool for the same model."""
        pool = Pool(slots)
        pool.layers = [layer.new_empty((slots, *layer.shape[1:])) for layer in self.layers]
        return pool
