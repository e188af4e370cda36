"""Carries out the swap policy of each device, over all the queues of a worker."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Protocol

from ...config import Settings
from ...scheduler.swapping import InstanceState, SwapPolicy


class Swappable(Protocol):
    """What the swapper needs from the placements of one queue."""

    def states(self) -> Iterable[tuple[str, InstanceState]]:
        """Each instance's device and state."""

    def count_on(self, device: str) -> int:
        """How many instances it has there when all are loaded, and none is being replaced."""

    def load(self, id_: str, cpu_sharers: int) -> None: ...
    def unload(self, ids: Sequence[str], is_swap: bool) -> None: ...


class Swapper:
    """Starts every load and unload in a worker. With no `max_loaded`, nothing waits for room."""

    def __init__(self, settings: Settings) -> None:
        self._queues: dict[Swappable, int] = {}
        """Each with its place in the order, which breaks ties."""
        self._active: set[Swappable] = set()
        """Those that have room, want it, or have changed. The others cost a busy queue nothing."""
        self._max_loaded = settings.max_loaded or math.inf
        self._policies: defaultdict[str, SwapPolicy] = defaultdict(
            partial(SwapPolicy, self._max_loaded, settings.max_swap_wait_s)
        )
        self._timer: asyncio.TimerHandle | None = None

    def add(self, queue: Swappable) -> None:
        self._queues[queue] = len(self._queues)

    def wake(self, changed: Swappable) -> None:
        """Have the policies asked once the caller's own changes are complete."""
        self._active.add(changed)
        self._advance_at(0.0)

    def has_room(self, device: str) -> bool:
        """Whether one more instance could load there at once."""
        instances = _by_device(self._queues)[device]
        return sum(_wants_room(state) for _, state in instances) < self._max_loaded

    def _advance_at(self, at: float) -> None:
        if self._timer and self._timer.when() <= at:
            return
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_at(at, self._advance)

    def _advance(self) -> None:
        self._timer, now = None, asyncio.get_running_loop().time()
        by_device = _by_device(sorted(self._active, key=self._queues.__getitem__))
        self._active = {q for some in by_device.values() for q, one in some if _wants_room(one)}
        for device, instances in by_device.items():
            plan = self._policies[device].plan([state for _, state in instances], now)
            for places, is_swap in ((plan.unload, False), (plan.swap_out, True)):
                for queue, state in (instances[at] for at in places):
                    queue.unload([state.id], is_swap)
            for queue, state in (instances[at] for at in plan.load):
                queue.load(state.id, self._cpu_sharers() if device == "cpu" else 1)
            if plan.wake_at < math.inf:
                self._advance_at(plan.wake_at)

    def _cpu_sharers(self) -> int:
        return int(min(sum(queue.count_on("cpu") for queue in self._queues), self._max_loaded))


def _by_device(
    queues: Iterable[Swappable],
) -> defaultdict[str, list[tuple[Swappable, InstanceState]]]:
    by_device: defaultdict[str, list[tuple[Swappable, InstanceState]]] = defaultdict(list)
    for queue in queues:
        for device, state in queue.states():
            by_device[device].append((queue, state))
    return by_device


def _wants_room(state: InstanceState) -> bool:
    return state.state != "unloaded" or state.has_work
