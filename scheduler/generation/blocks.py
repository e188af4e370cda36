"""The cache's blocks: each is free, held by sequences, or unused but kept for its content.

Whoever holds a named block also holds all the blocks before it, and lets go of the last first.
So a block never becomes unused before its children, and the least recently used is a leaf.
"""

from collections import OrderedDict

from .sequence import Sequence


class BlockCache:
    """Allots the blocks of the KV cache to sequences, and finds cached prefixes by their digests.

    It deals only in block numbers. A block that any sequence holds is never evicted.
    """

    def __init__(self, blocks: int, block_size: int, reuse: bool = True) -> None:
        self.total = blocks
        self.block_size = block_size
        self.reuse = reuse
        # A stack, so that memory that was touched before is taken before memory that was not.
        self._free = list(reversed(range(blocks)))
        self._unused: OrderedDict[int, None] = OrderedDict()
        self._ref_counts: dict[int, int] = {}
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        """The blocks that nobody holds."""
        return len(self._free) + len(self._unused)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def reusable(self, sequence: Sequence) -> int:
        """How many blocks could come from the cache. The last token must yield logits."""
        return (len(sequence.tokens) - 1) // self.block_size

    def look_up(self, sequence: Sequence) -> tuple[int, int]:
        """How many blocks `attach` would find, and how many of those are held. Changes nothing."""
        found = self.prefix(sequence)
        return len(found), sum(block in self._ref_counts for block in found)

    def attach(self, sequence: Sequence) -> None:
        """Start a sequence after the longest prefix of it that is cached."""
        sequence.blocks = self.prefix(sequence)
        sequence.computed = len(sequence.blocks) * self.block_size
        for block in sequence.blocks:
            self._hold(block)

    def missing(self, sequence: Sequence) -> int:
        """The blocks that it lacks for the tokens that it knows."""
        return self.blocks_for(len(sequence.tokens)) - len(sequence.blocks)

    def grow(self, sequence: Sequence) -> None:
        """Give it the blocks that are `missing`. They must be available."""
        for _ in range(self.missing(sequence)):
            block = self._free.pop() if self._free else self._evict()
            self._hold(block)
            sequence.blocks.append(block)

    def publish(self, sequence: Sequence, index: int) -> None:
        """Offer a block that has just been filled to later sequences."""
        if not self.reuse:
            return
        own, digest = sequence.blocks[index], sequence.digest(index, self.block_size)
        first = self._block_of.setdefault(digest, own)
        if first == own:
            self._digest_of[own] = digest
        else:
            # Two copies would leave this sequence's later blocks with a parent it does not hold.
            self._hold(first)
            self._drop(own)
            sequence.blocks[index] = first

    def release(self, sequence: Sequence) -> None:
        for block in reversed(sequence.blocks):
            self._drop(block)
        sequence.blocks, sequence.computed = [], 0

    def prefix(self, sequence: Sequence) -> list[int]:
        """The cached blocks that it begins with."""
        found = []
        for index in range(self.reusable(sequence) if self.reuse else 0):
            block = self._block_of.get(sequence.digest(index, self.block_size))
            if block is None:
                break
            found.append(block)
        return found

    def _hold(self, block: int) -> None:
        self._unused.pop(block, None)
        self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def _drop(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if self._ref_counts[block]:
            return
        del self._ref_counts[block]
        if block in self._digest_of:
            self._unused[block] = None
        else:
            self._free.append(block)

    def _evict(self) -> int:
        block, _ = self._unused.popitem(last=False)
        del self._block_of[self._digest_of.pop(block)]
        return block
