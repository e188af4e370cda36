"""Which instances are loaded on one device, when it has room for only some.

A queue that has work and nothing on the device waits, and the longest waiter comes in first. It
takes free room, or that of an idle instance, or once it has waited `max_wait_s`, that of a busy
one. A queue's further instances on the device never displace a busy one.

Let n queues share the device, let a load take at most L and a batch at most B, and let S be the
longest `stay_s`. Then a queue is loaded within max(`max_wait_s`, L + S) + B + L of its first task,
and B + L + S later for each of the at most n - 2 queues that were waiting before it.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

MIN_STAY_S = 0.5
"""However quickly an instance has loaded, it gets the time to pull a batch."""
_LINGER = 0.1
"""An idle instance keeps its room for this part of its load time, as its caller may be back."""
_EXIT = 0.2
"""A busy one leaves this part of its load time early, since its process takes a while to end."""

State = Literal["unloaded", "loading", "loaded", "unloading"]


class InstanceState(NamedTuple):
    """What the policy needs to know of one instance. Only an unloaded one takes no room."""

    queue: str
    id: str
    state: State
    has_work: bool
    """It is loaded and its queue is busy, or it is unloaded and wanted."""
    load_s: float = 0.0
    batch_wait_s: float = 0.0
    idle_unload_s: float = math.inf

    @property
    def key(self) -> tuple[str, str]:
        return self.queue, self.id

    @property
    def stay_s(self) -> float:
        """A busy instance serves for at least as long as its load took."""
        return self.batch_wait_s + max(self.load_s, MIN_STAY_S)


@dataclass
class SwapPlan:
    """What to do now, by the instances' places in the list, and when to ask again."""

    load: list[int] = field(default_factory=list)
    unload: list[int] = field(default_factory=list)
    """These have been idle for their `idle_unload_s`."""
    swap_out: list[int] = field(default_factory=list)
    """These make room for others."""
    wake_at: float = math.inf


class SwapPolicy:
    """Decides the loads and unloads of one device. It must be asked after every change."""

    def __init__(self, max_loaded: float, max_wait_s: float) -> None:
        self._max_loaded = max_loaded
        self._max_wait_s = max_wait_s
        self._waiting_since: dict[str, float] = {}
        self._loaded_at: dict[tuple[str, str], float] = {}
        self._idle_since: dict[tuple[str, str], float] = {}

    def plan(self, instances: Sequence[InstanceState], now: float) -> SwapPlan:
        present = Counter(one.queue for one in instances if one.state != "unloaded")
        loaded = {at: one for at, one in enumerate(instances) if one.state == "loaded"}
        self._keep_time(instances, present, now)
        plan = SwapPlan()
        for at, one in list(loaded.items()):
            due = self._idle_since.get(one.key, math.inf) + one.idle_unload_s
            if due <= now:
                plan.unload.append(at)
                del loaded[at]
            else:
                plan.wake_at = min(plan.wake_at, due)

        room = self._max_loaded - present.total()
        room_soon = len(plan.unload) + sum(one.state == "unloading" for one in instances)
        for at, patient_until in self._waiters(instances):
            if room > 0:
                room -= 1
                plan.load.append(at)
            elif room_soon:
                room_soon -= 1
            elif loaded:
                ranks = {
                    at: self._rank(one, patient_until, present, now) for at, one in loaded.items()
                }
                leaving = min(ranks, key=ranks.__getitem__)
                if (due := ranks[leaving][0]) > now:
                    plan.wake_at = min(plan.wake_at, due)
                    break
                plan.swap_out.append(leaving)
                present[loaded.pop(leaving).queue] -= 1
        return plan

    def _keep_time(
        self, instances: Sequence[InstanceState], present: Counter[str], now: float
    ) -> None:
        loaded = [one for one in instances if one.state == "loaded"]
        waiting = (one.queue for one in instances if one.has_work and not present[one.queue])
        self._waiting_since = {queue: self._waiting_since.get(queue, now) for queue in waiting}
        self._loaded_at = {one.key: self._loaded_at.get(one.key, now) for one in loaded}
        self._idle_since = {
            one.key: self._idle_since.get(one.key, now) for one in loaded if not one.has_work
        }

    def _waiters(self, instances: Sequence[InstanceState]) -> list[tuple[int, float]]:
        """Those that want to load, in turn, each with the time when it may displace a busy one."""
        since = dict(self._waiting_since)
        waiters = [
            (at, since.pop(one.queue, math.inf) + self._max_wait_s)
            for at, one in enumerate(instances)
            if one.state == "unloaded" and one.has_work
        ]
        return sorted(waiters, key=lambda waiter: waiter[1])

    def _rank(
        self, one: InstanceState, patient_until: float, present: Counter[str], now: float
    ) -> tuple[float, ...]:
        """When it may be swapped out. Ties go to the longest idle, a spare, then the oldest."""
        idle_since, loaded_at = self._idle_since.get(one.key, math.inf), self._loaded_at[one.key]
        busy_until = max(patient_until - _EXIT * one.load_s, loaded_at + one.stay_s)
        due = min(idle_since + _LINGER * one.load_s, busy_until)
        return max(due, now), idle_since, -present[one.queue], loaded_at
