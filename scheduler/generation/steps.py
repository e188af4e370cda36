"""Plans each step by priority. Within one, running sequences go first, then waiting ones in order.

A step never computes more than its budget. A sequence that waits for blocks is passed only by a
higher priority, or by a lower one that is owed a turn.
A piece that is planned and not recorded is simply planned again.
"""

from bisect import insort
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal

from ..priorities import LEVELS
from .blocks import BlockCache
from .sequence import Sequence
from .turns import Turns, Use

CapacityPolicy = Literal["guaranteed_no_evict", "max_utilization", "static_batch"]

_RANK = attrgetter("priority", "ticket")
_SHELTER = 2
"""A sequence that repeats tokens in a turn then keeps its blocks for so many times as long."""
_SHORT_STEPS = 3
"""When a sequence ends, the next of its priority may be on its way, so these steps stay short."""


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
    repeated: int = 0
    """How many of its tokens were computed before, and lost in a pause."""
    is_owed: bool = False
    """Its step is the turn of a lower priority."""

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def samples(self) -> bool:
        """Whether it closes the gap, and so yields the next token."""
        return self.end == len(self.sequence.tokens)


@dataclass(slots=True)
class _Step:
    """A step that is being planned."""

    left: int
    """What remains of its budget."""
    is_owed: bool = False
    seated: int = 0
    """The running sequences of the priorities that it has served, which may exceed the slots."""
    pieces: list[Piece] = field(default_factory=list)

    def add(self, sequence: Sequence, charged: int) -> None:
        start = sequence.computed
        end = min(start + charged, len(sequence.tokens))
        repeated = max(0, min(end, sequence.reached) - start)
        self.pieces.append(Piece(sequence, start, end, charged, repeated, self.is_owed))
        self.left -= charged


class StepScheduler:
    """Chooses which tokens of which sequences each step computes, and gives them cache blocks.

    A sequence either has a reservation, or may be paused. Reservations together never exceed the
    cache, so pausing the others always makes room for them. The others may borrow reserved blocks
    to grow, but no sequence starts on blocks that are reserved, or that others would have to give
    up. So one that is paused resumes before any newer one starts, and then gains a token.

    All that holds within a priority. A sequence that loses its slot to a higher one stays in
    `running` with its blocks, and only sits out steps. It is paused if those blocks are needed.
    """

    def __init__(self, policy: StepPolicy, cache: BlockCache) -> None:
        self._policy = policy
        self._cache = cache
        self._aware = policy.prefix_aware and cache.reuse
        self._static = policy.capacity == "static_batch"
        self._reserves = policy.capacity != "max_utilization"
        self._tickets = self._steps = 0
        self._turns = Turns()
        self._short_until = [0 for _ in LEVELS]
        """For each priority, the last step in which it gets no more tokens than there are slots."""
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        """Put it behind the others of its priority."""
        if not 0 < len(sequence.tokens) < sequence.max_length:
            raise ValueError("a sequence needs a prompt, and room for one more token")
        if (blocks := self._max_blocks(sequence)) > self._cache.total:
            raise ValueError(f"the sequence needs {blocks} blocks of {self._cache.total}")
        sequence.ticket = self._tickets
        self._tickets += 1
        insort(self.waiting, sequence, key=_RANK)

    def remove(self, sequence: Sequence) -> None:
        """It has ended, for whatever reason."""
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._cache.release(sequence)
        for level in self._present():
            if level > sequence.priority:
                self._short_until[level] = self._steps + _SHORT_STEPS

    def schedule(self, budget: int | None = None) -> list[Piece]:
        """Plan a step, and see that its blocks are there. `budget` may lower max_num_tokens."""
        left = min(budget or self._policy.max_num_tokens, self._policy.max_num_tokens)
        self._steps += 1
        self._grow_or_pause()
        present, barred = self._present(), set[int]()
        for level in self._turns.owed(present):
            turn = _Step(left, is_owed=True)
            self._serve(turn, level, level not in barred)
            if turn.pieces:
                return turn.pieces
            # It has no blocks, so the priorities that hold them start no more until it has.
            first = next(one for one in self.waiting if one.priority == level)
            barred.update(above for above in range(level) if not self._could_fit(first, above))
        step, may_start = _Step(left), True
        for level in sorted(present):
            if self._steps <= self._short_until[level]:
                step.left = min(step.left, self._policy.max_batch_size)
            may_start = self._serve(step, level, may_start and level not in barred)
        return step.pieces

    def record(self, piece: Piece, token: int | None = None) -> None:
        """The piece has been computed, and has yielded `token` if it samples."""
        sequence = piece.sequence
        sequence.computed, sequence.reached = piece.end, max(piece.end, sequence.reached)
        for index in self._filled(piece):
            self._cache.publish(sequence, index)
        if token is not None:
            sequence.tokens.append(token)

    def record_time(self, pieces: list[Piece], seconds: float) -> None:
        """A step has taken so long.

        Outside its turns, what a priority computes again does not count towards its share. Or it
        could spend all of that on a prompt that it keeps losing.
        """
        token_s, uses = seconds / sum(piece.length for piece in pieces), []
        for piece in pieces:
            sequence = piece.sequence
            again_s, new_s = token_s * piece.repeated, token_s * (piece.length - piece.repeated)
            is_owed = piece.is_owed or sequence.shelter_s > 0
            if is_owed:
                sequence.shelter_s = max(0, sequence.shelter_s + _SHELTER * again_s - new_s)
            uses.append(Use(sequence.priority, new_s + again_s * is_owed, is_owed))
        self._turns.record(seconds, uses, self._present())

    def _present(self) -> set[int]:
        return {sequence.priority for sequence in self.running + self.waiting}

    def _grow_or_pause(self) -> None:
        """In their order, give each running sequence room for its next token."""
        for sequence in list(self.running):
            while sequence.blocks and self._cache.missing(sequence) > self._cache.available:
                self._pause(self._next_to_pause())
            if sequence.blocks:
                self._cache.grow(sequence)

    def _next_to_pause(self) -> Sequence:
        """The newest of the lowest priority. A reservation yields only to a higher priority."""
        unreserved = [one for one in self.running if not self._reserved(one)]
        lower = [one for one in self.running if one.priority > unreserved[0].priority]
        return max(
            unreserved + lower,
            key=lambda one: (not one.shelter_s, one.priority, one in unreserved, one.ticket),
        )

    def _pause(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._cache.release(sequence)
        sequence.shelter_s = 0
        insort(self.waiting, sequence, key=_RANK)

    def _serve(self, step: _Step, level: int, may_start: bool) -> bool:
        """Give one priority what the step has left. Returns whether lower ones may start any."""
        own = [sequence for sequence in self.running if sequence.priority == level]
        slots = max(0, self._policy.max_batch_size - step.seated)
        step.seated += len(own)
        # Decodes go first, so that a long prompt never stalls them.
        for sequence in sorted(own[:slots], key=lambda sequence: sequence.gap > 1):
            if count := min(sequence.gap, step.left):
                step.add(sequence, count)
        if not may_start or (self._static and step.seated):
            return False
        return self._admit(step, [one for one in self.waiting if one.priority == level])

    def _admit(self, step: _Step, waiting: list[Sequence]) -> bool:
        """Start them in their order. Returns False if one has to wait for room."""
        holds = bool(waiting) and self._aware and not self._static
        planned = step.pieces if holds else []
        coming = {digest for piece in planned for digest in self._digests(piece)}
        for sequence in waiting:
            # A static batch gets no second chance to fill, so it takes members beyond the budget.
            if step.seated >= self._policy.max_batch_size or not (step.left or self._static):
                return False
            found, shared = self._look_up(sequence)
            if holds and self._first_missing(sequence, found) in coming:
                continue
            if not (self._fits(sequence, shared) or self._make_room(sequence)):
                return False
            self._start(sequence)
            step.seated += 1
            if charged := min(len(sequence.tokens) - found * self._cache.block_size, step.left):
                step.add(sequence, charged)
                if holds:
                    coming.update(self._digests(step.pieces[-1]))
        return True

    def _look_up(self, sequence: Sequence) -> tuple[int, int]:
        return self._cache.look_up(sequence) if self._aware else (0, 0)

    def _make_room(self, sequence: Sequence) -> bool:
        """Pause as few sequences of lower priorities as let it start, or none if that cannot."""
        lower = [one for one in self.running if _yields(one, sequence.priority)]
        if not (lower and self._could_fit(sequence, sequence.priority)):
            return False
        while not self._fits(sequence, self._look_up(sequence)[1]):
            self._pause(lower.pop())
        return True

    def _fits(self, sequence: Sequence, shared: int) -> bool:
        return self._claim(sequence) - shared <= self._cache.available - self._promised(
            self.running
        )

    def _could_fit(self, sequence: Sequence, level: int) -> bool:
        """Whether it would fit if all were paused that yield to this priority."""
        staying = [one for one in self.running if not _yields(one, level)]
        held = {block for one in staying for block in one.blocks}
        shared = len(held.intersection(self._cache.prefix(sequence))) if self._aware else 0
        unclaimed = self._cache.total - len(held) - self._promised(staying)
        return self._claim(sequence) - shared <= unclaimed

    def _promised(self, running: list[Sequence]) -> int:
        return sum(map(self._claim, filter(self._reserved, running)))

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
        insort(self.running, sequence, key=_RANK)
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


def _yields(sequence: Sequence, level: int) -> bool:
    """Whether it gives up its blocks so that a sequence of this priority can start."""
    return sequence.priority > level and not sequence.shelter_s
