"""The order of the tasks that a worker holds and has given to no instance."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import accumulate, groupby
from operator import attrgetter

from ..base.records import HeldTask

SHARED = ""
_PRIORITY, _SIZE = attrgetter("priority"), attrgetter("size")
_KIND = attrgetter("instance", "priority", "alone")


class LocalQueue:
    """Held tasks by priority, and within that in Redis's order. Within a tenant, tickets decide."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._tasks: list[HeldTask] = []
        self._totals: defaultdict[str, int] = defaultdict(int)
        self.by_priority = [0, 0, 0]
        """The room that the tasks of each priority take, pinned or not."""

    def __iter__(self) -> Iterator[HeldTask]:
        return iter(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)

    def total(self, instance: str = SHARED) -> int:
        """The room that the tasks pinned to `instance` take. One that runs alone takes a batch."""
        return self._totals.get(instance, 0)

    def next_deadline(self) -> float:
        return min(map(attrgetter("deadline"), self._tasks), default=math.inf)

    def top_priority(self, *instances: str) -> float:
        """The highest of the tasks that these may use. It is infinite if there are none."""
        return next((task.priority for task in self._tasks if task.instance in instances), math.inf)

    def below(self, priority: int) -> list[HeldTask]:
        """The tasks of lower priorities than this."""
        return self._tasks[bisect_left(self._tasks, priority + 1, key=_PRIORITY) :]

    def usable_by(self, *instances: str) -> list[HeldTask]:
        return [task for task in self._tasks if task.instance in instances]

    def add(self, tasks: list[HeldTask], instances: Collection[str]) -> None:
        """A task that is pinned to none of `instances` is shared."""
        for task in tasks:
            if task.instance and task.instance not in instances:
                task.instance = SHARED
        self._tasks += tasks
        self._arrived(tasks)

    def defer(self, tasks: list[HeldTask]) -> None:
        """Put tasks that could not run back at the front."""
        self._tasks[:0] = tasks
        self._arrived(tasks)

    def take(self, tasks: list[HeldTask]) -> None:
        """Remove tasks that leave as a batch."""
        if self._tasks[: len(tasks)] == tasks:
            del self._tasks[: len(tasks)]
            self._count(tasks, -1)
        else:
            self.remove(set(tasks).__contains__)

    def remove(self, unwanted: Callable[[HeldTask], bool]) -> list[HeldTask]:
        removed = [task for task in self._tasks if unwanted(task)]
        self._tasks = [task for task in self._tasks if not unwanted(task)]
        self._count(removed, -1)
        return removed

    def trim(self, size: int) -> list[HeldTask]:
        """Remove the shared tasks that come after the first `size` of them."""
        shared = self.usable_by(SHARED)
        kept = bisect_left(list(accumulate(task.size for task in shared)), size) + 1
        return self.remove(set(shared[kept:]).__contains__)

    def share(self, instance: str) -> None:
        """Let any instance run the tasks that were pinned to this one."""
        for task in self.usable_by(instance):
            task.instance = SHARED
        self._totals[SHARED] += self._totals.pop(instance, 0)

    def _arrived(self, tasks: list[HeldTask]) -> None:
        self._count(tasks, +1)
        if max(self.by_priority) < sum(self.by_priority):
            self._tasks.sort(key=_PRIORITY)
        tickets = [task.ticket for task in self._tasks]
        if tickets == sorted(tickets):
            return
        # Each tenant and priority keeps its places, and fills them by ticket.
        lanes: defaultdict[tuple[bytes, int], list[HeldTask]] = defaultdict(list)
        for task in sorted(self._tasks, key=attrgetter("ticket"), reverse=True):
            lanes[task.tenant, task.priority].append(task)
        self._tasks = [lanes[task.tenant, task.priority].pop() for task in self._tasks]

    def _count(self, tasks: Iterable[HeldTask], sign: int) -> None:
        for (instance, priority, is_alone), run in groupby(tasks, _KIND):
            sizes = map(_SIZE, run)
            room = sum(max(self._batch_size, size) for size in sizes) if is_alone else sum(sizes)
            self._totals[instance] += sign * room
            self.by_priority[priority] += sign * room
