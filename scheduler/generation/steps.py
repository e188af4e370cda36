"""Plans each step: running sequences first, then waiting ones in ticket order.

A step never computes more than its budget, and a sequence that waits for blocks is never passed.
A piece that is planned and not recorded is simply planned again.
"""

from bisect import insort
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

from .blocks import BlockCache
from .sequence import Sequence

CapacityPolicy = Literal["guaranteed_no_evict", "max_utilization", "static_batch"]

_TICKET = attrgetter("ticket")


@dataclass(frozen=True)
class StepPolicy:
    """A queue's settings for how much one step computes, and for when a sequence may start."""

    max_batch_size: int
    max_num_tokens: int
    capacity: CapacityPolicy = "guaranteed_no_evict"
    prefix_aware: bool = True


@dataclass(frozen=True, slots=True)
class Piece:
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    charged: int
    """What it took of the budget: its length, or more where cached tokens get no credit."""

    @property
    def samples(self) -> bool:
        """Whether it closes the gap, and so yields the next token."""
        return self.end == len(self.sequence.tokens)


class StepScheduler:
    """Chooses which tokens of which sequences each step computes, and gives them cache blocks.

    A sequence either has a reservation, or may be paused. Reservations together never exceed the
    cache, so pausing the others always makes room for them. The others may borrow reserved blocks
    to grow, but no sequence starts on blocks that are reserved, or that others would have to give
    up. So one that is paused resumes before any newer one starts, and then gains a token.
    """

    def __init__(self, policy: StepPolicy, cache: BlockCache) -> None:
        self._policy = policy
        self._cache = cache
        self._aware = policy.prefix_aware and cache.reuse
        self._static = policy.capacity == "static_batch"
        self._reserves = policy.capacity != "max_utilization"
        self._tickets = 0
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        """Put it at the back of the queue."""
        if not 0 < len(sequence.tokens) < sequence.max_length:
            raise ValueError("a sequence needs a prompt, and room for one more token")
        if (blocks := self._max_blocks(sequence)) > self._cache.total:
            raise ValueError(f"the sequence needs {blocks} blocks of {self._cache.total}")
        sequence.ticket = self._tickets
        self._tickets += 1
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """It has ended, for whatever reason."""
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._cache.release(sequence)

    def schedule(self, budget: int | None = None) -> list[Piece]:
        """Plan a step, and see that its blocks are there. `budget` may lower max_num_tokens."""
        left = min(budget or self._policy.max_num_tokens, self._policy.max_num_tokens)
        self._grow_or_pause()
        pieces = []
        # Decodes go first, so that a long prompt never stalls them.
        for sequence in sorted(self.running, key=lambda sequence: sequence.gap > 1):
            if count := min(sequence.gap, left):
                pieces.append(Piece(sequence, sequence.computed, sequence.computed + count, count))
                left -= count
        if self.waiting and not (self._static and self.running):
            self._admit(pieces, left)
        return pieces

    def record(self, piece: Piece, token: int | None = None) -> None:
        """The piece has been computed, and has yielded `token` if it samples."""
        piece.sequence.computed = piece.end
        for index in self._filled(piece):
            self._cache.publish(piece.sequence, index)
        if token is not None:
            piece.sequence.tokens.append(token)

    def _grow_or_pause(self) -> None:
        """Oldest first, give each running sequence room for its next token."""
        served = 0
        while served < len(self.running):
            if self._cache.missing(self.running[served]) <= self._cache.available:
                self._cache.grow(self.running[served])
                served += 1
            else:
                place = max(n for n, one in enumerate(self.running) if not self._reserved(one))
                newest = self.running.pop(place)
                self._cache.release(newest)
                insort(self.waiting, newest, key=_TICKET)
                served -= place < served

    def _admit(self, pieces: list[Piece], left: int) -> None:
        holds = self._aware and not self._static
        coming = {digest for piece in pieces for digest in self._digests(piece)} if holds else set()
        for sequence in list(self.waiting):
            # A static batch gets no second chance to fill, so it takes members beyond the budget.
            if len(self.running) == self._policy.max_batch_size or not (left or self._static):
                return
            found, shared = self._cache.look_up(sequence) if self._aware else (0, 0)
            if holds and self._first_missing(sequence, found) in coming:
                continue
            if not self._fits(sequence, shared):
                return
            charged = min(len(sequence.tokens) - found * self._cache.block_size, left)
            self._start(sequence)
            if charged:
                end = min(sequence.computed + charged, len(sequence.tokens))
                pieces.append(Piece(sequence, sequence.computed, end, charged))
                left -= charged
                if holds:
                    coming.update(self._digests(pieces[-1]))

    def _fits(self, sequence: Sequence, shared: int) -> bool:
        reserved = sum(map(self._claim, filter(self._reserved, self.running)))
        return self._claim(sequence) - shared <= self._cache.available - reserved

    def _reserved(self, sequence: Sequence) -> bool:
        return self._reserves and not sequence.open_ended

    def _claim(self, sequence: Sequence) -> int:
        """The blocks that must be there for it, besides those that it holds."""
        if self._reserved(sequence):
            return self._max_blocks(sequence) - len(sequence.blocks)
        # Starting with less than it already knows would only get it paused again.
        return self._cache.missing(sequence)

    def _start(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_TICKET)
        self._cache.attach(sequence)
        self._cache.grow(sequence)
        if sequence.cached is None:
            sequence.cached = sequence.computed

    def _max_blocks(self, sequence: Sequence) -> int:
        return self._cache.blocks_for(sequence.max_length - 1)

    def _first_missing(self, sequence: Sequence, found: int) -> bytes | None:
        if found == self._cache.reusable(sequence):
            return None
        return sequence.digest(found, self._cache.block_size)

    def _filled(self, piece: Piece) -> range:
        return range(piece.start // self._cache.block_size, piece.end // self._cache.block_size)

    def _digests(self, piece: Piece) -> list[bytes]:
        size = self._cache.block_size
        return [piece.sequence.digest(index, size) for index in self._filled(piece)]
