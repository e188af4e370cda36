"""Who pays for the time that a device has spent. Redis orders the tenants by these charges.

A pull has charged each tenant its usual cost in advance. Tenants that shared a batch split its time
in the ratio of those estimates. But where one of them may have caused more work than the others,
as by a failure, the others pay at most their estimates, and that one pays the rest.
"""

import math
from collections.abc import Collection, Iterable

from ..base.records import Charge, HeldTask
from .interface import Batch, Part, parts_of

_UNEXPLAINED_KEPT_S = 600.0


class Ledger:
    """The charges that a worker has yet to report for one queue.

    When a crash has suspects of several tenants, nobody pays at first for the time that it cost,
    for the reload, or for running each of them alone. The task that then crashes alone pays for all
    that. A tenant whose tasks ran by themselves pays at once, since none may ever crash alone.
    """

    def __init__(self) -> None:
        self._charges: dict[tuple[bytes, int, bool], Charge] = {}
        self._unexplained_s, self._unexplained_at = 0.0, -math.inf
        self._reloads: dict[str, tuple[list[tuple[bytes, int]], float]] = {}
        """For each instance that is being replaced: who pays for that, and since when."""

    def __bool__(self) -> bool:
        return bool(self._charges)

    def take(self) -> Collection[Charge]:
        charges, self._charges = self._charges, {}
        return charges.values()

    def refund(self, tasks: Iterable[HeldTask]) -> None:
        """These tasks leave the worker and have not run."""
        for task in tasks:
            self._of(task.tenant, task.priority).estimate += task.size * task.standing.cost_s

    def ran(self, task: HeldTask, seconds: float) -> None:
        """A task has ended whose own time is known, as a sequence's is."""
        (part,) = parts_of([task]).values()
        self._pay(task.tenant, task.priority, part, seconds)

    def failed(self, task: HeldTask, batch: Batch | None = None) -> None:
        self._of(task.tenant, task.priority, has_run=True).failures += 1
        if batch:
            batch.parts[task.tenant].is_failing = True

    def batch_ran(self, batch: Batch, seconds: float, now: float) -> None:
        """The handler is done with a batch. Its failures must have been recorded before."""
        parts = batch.parts
        payers = [name for name, part in parts.items() if part.is_failing]
        if not (payers or batch.has_suspect):
            payers = [name for name in parts if name != batch.filler]
        self._split(batch, seconds, payers, now)

    def crashed(self, instance: str, batches: Collection[Batch], now: float) -> None:
        """An instance has died while it ran these batches."""
        tasks = [task for batch in batches for task in batch.tasks.values()]
        if len(tasks) == 1:
            self.failed(tasks[0], *batches)
            self._of(tasks[0].tenant, tasks[0].priority).seconds += self._take_unexplained(now)
        payers = []
        is_one_tenant = len({name for batch in batches for name in batch.parts}) == 1
        for batch in batches:
            names = [name for name, part in batch.parts.items() if part.is_failing or is_one_tenant]
            payers += [(name, batch.priority) for name in names]
            if not batch.released:
                began = now if batch.started_at is None else batch.started_at
                self._split(batch, now - began, names, now)
        if tasks:
            self._reloads[instance] = payers, now

    def cut_short(self, sequences: Iterable[HeldTask]) -> None:
        """They pay for the steps that they have had, which tell nothing of what a task costs."""
        for task in sequences:
            self._of(task.tenant, task.priority).seconds += task.device_s
            task.device_s = 0

    def sequences_crashed(self, instance: str, tasks: list[HeldTask], step_began: float) -> None:
        """An instance has died with these sequences. Its last step is paid for with the reload."""
        self.refund(tasks)
        alone = [
            Batch(
                *(0, instance, {task.key: task}, "full"),
                released=True,
                priority=task.priority,
                parts=parts_of([task]),
            )
            for task in tasks
        ]
        self.crashed(instance, alone, step_began)

    def reloaded(self, instance: str, now: float) -> None:
        """An instance is ready, or has failed to load."""
        payers, began = self._reloads.pop(instance, ([], now))
        for tenant, priority in payers:
            self._of(tenant, priority).seconds += (now - began) / len(payers)
        if not payers:
            self._add_unexplained(now - began, now)

    def _split(self, batch: Batch, seconds: float, payers: Collection[bytes], now: float) -> None:
        parts, rest_s = batch.parts, seconds
        scale = min(1, seconds / sum(part.estimate_s for part in parts.values()))
        for name in parts.keys() - payers:
            self._pay(name, batch.priority, parts[name], scale * parts[name].estimate_s)
            rest_s -= scale * parts[name].estimate_s
        estimate_s = sum(parts[name].estimate_s for name in payers)
        for name in payers:
            self._pay(
                name, batch.priority, parts[name], rest_s * parts[name].estimate_s / estimate_s
            )
        if not payers:
            self._add_unexplained(rest_s, now)

    def _pay(self, tenant: bytes, priority: int, part: Part, seconds: float) -> None:
        charge = self._of(tenant, priority, has_run=True)
        charge.seconds += max(0, seconds)
        charge.estimate += part.estimate_s
        charge.size += part.size
        charge.tasks += part.tasks

    def _of(self, tenant: bytes, priority: int, has_run: bool = False) -> Charge:
        """What is no run of a task is kept apart, so that it does not count as a task's cost."""
        key = tenant, priority, has_run
        if key not in self._charges:
            self._charges[key] = Charge(tenant, priority)
        return self._charges[key]

    def _add_unexplained(self, seconds: float, now: float) -> None:
        if seconds > 0:
            self._unexplained_s, self._unexplained_at = self._take_unexplained(now) + seconds, now

    def _take_unexplained(self, now: float) -> float:
        seconds, self._unexplained_s = self._unexplained_s, 0.0
        return seconds if now - self._unexplained_at < _UNEXPLAINED_KEPT_S else 0.0
