"""The batches that one instance has been given, and its room for more."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ...base.records import HeldTask
from ..interface import Batch

OVERRUN_S = 0.05
"""A batch has overrun once it has taken twice as long as the one before it, plus this."""


@dataclass(slots=True, eq=False)
class InstanceBatches:
    """An instance has `concurrency` slots. A batch keeps one until the handler is done with it.

    Its tasks may then still be in `postprocess`. Those batches are limited too, so that a slow
    hook holds the device back and outputs do not pile up. A batch that has paused gives up its
    slot as well, and the same limit bounds the memory that such batches hold.
    """

    id: str
    concurrency: int
    batches: dict[int, Batch] = field(default_factory=dict)
    """All that have unfinished tasks, by number, oldest first."""
    staged: Batch | None = None
    """The batch that takes the next free slot."""
    released: int = 0
    """How many of `batches` have given up their slots."""
    exclusive: bool = False
    """The last batch that it was given must be its only one."""
    open: bool = True
    blocked: bool = False
    """It has a batch to start, and waits for its device."""
    began_at: float = 0.0
    """When a slot last changed hands."""
    last_run_s: float = 0.0
    """The time that the last batch took, over the number of slots."""

    @property
    def consumers(self) -> int:
        free = self.open * self.concurrency - len(self.batches) + self.released
        return free if self._takes_more() else min(free, 0)

    @property
    def can_stage(self) -> bool:
        return self.consumers == 0 and self._takes_more()

    @property
    def only_above(self) -> int | None:
        """If paused batches have taken all its room: their top priority. A higher one may pass."""
        batches = self.batches.values()
        if self._takes_more() or self.exclusive or not all(one.paused for one in batches):
            return None
        return min(one.priority for one in batches)

    @property
    def overruns_at(self) -> float:
        return self.began_at + 2 * self.last_run_s + OVERRUN_S

    def take(self, keys: Collection[int]) -> tuple[list[HeldTask], list[Batch]]:
        """Take out these tasks. Returns them, and the batches that they leave empty."""
        tasks: list[HeldTask] = []
        emptied = []
        for batch in self.batches.values():
            if len(tasks) == len(keys):
                break
            tasks += [batch.tasks.pop(key) for key in keys if key in batch.tasks]
            if not batch.tasks:
                emptied.append(batch)
        return tasks, emptied

    def _takes_more(self) -> bool:
        return len(self.batches) <= (0 if self.exclusive else 2 * self.concurrency)
