"""The calls with which a worker serves one queue."""

import itertools
import math
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec

from ...base.records import (
    Demand,
    Ending,
    HeldTask,
    ModelState,
    Reload,
    Rival,
    ScaleOrder,
    WorkerCounts,
)
from ...config import QueueSettings, Settings
from ..entries import MAX_ENTRY_TASKS
from ..keys import Keys
from ..limits import encode_tenant_settings, limits_of
from ..redis.calls import MAX_BYTES, MAX_TASKS, Call
from ..redis.scripts import script
from .pulls import Pulled, PullReader
from .steps import Step

_MAX_TASKS_PER_REPORT = 1024
_MAX_SPLIT_ENTRIES_PER_REPORT = 16
"""An entry is split if a step starts in its middle. It is costly, since it may have 64 ranges."""
_HELD, _PURGED, _NOT_HELD = b"hp-"


class TenantSizes(NamedTuple):
    """The total sizes of one tenant's tasks in one worker, which Redis needs for rate limits."""

    tenant: bytes
    unstarted: int
    started: int
    """Since the last pull."""


class Heartbeat(NamedTuple):
    """What Redis answers to a heartbeat."""

    lost: set[HeldTask]
    """The tasks that this worker no longer holds."""
    purged: set[HeldTask]
    """The tasks that a purge has asked for. It must hand back those that have not started."""
    order: ScaleOrder | None
    tally: dict[str, int]
    """By status, how many tasks Redis has ended by itself since any worker's last heartbeat."""
    pulled_s_ago: list[float]
    """For each priority, the time since any worker pulled one of its tasks."""


class Upkeep(NamedTuple):
    """What one call of upkeep did, and when there is more to do."""

    due_in_s: float
    has_routes: bool
    """Whether this queue or one of its neighbours may have results for another queue."""
    dead_worker: str
    reclaimed: int


class Consumer:
    """Builds the calls of one worker on one queue. Each script's header says what its call does.

    The worker holds tasks under `name`, which is new each time that the worker starts. Some calls
    take a `round_trip` number. If a reply is lost and such a call is repeated, Redis recognises the
    number and gives the answer of the first run.
    """

    def __init__(self, queue: str, worker: Settings, settings: QueueSettings) -> None:
        self.keys = Keys(queue)
        self.name = f"{worker.name} {time.time_ns() // 10**6:x}{secrets.token_hex(3)}"
        self._lease = {"worker": self.name, "lease_ms": round(worker.lease_s * 1000)}
        self._pull = self._lease | {"max_batch_size": settings.max_batch_size}
        self._tenant_settings = encode_tenant_settings(settings)
        self._limits = {
            is_ready: msgspec.json.encode(limits_of(settings, worker.celery, not is_ready))
            for is_ready in (False, True)
        }
        self._pulls = PullReader()
        self._report_numbers = itertools.count()

    @property
    def clock_offset(self) -> float:
        """This process's monotonic clock minus Redis's clock, as measured by the pulls."""
        return self._pulls.clock_offset

    def pull(
        self, demand: Demand, counts: WorkerCounts, may_try: bool, sizes: Sequence[TenantSizes] = ()
    ) -> Call[Pulled]:
        tenant_sizes = [{"unstarted": one.unstarted, "started": one.started} for one in sizes]
        args = self._pull | {"demand": demand, "may_try": may_try, "tenant_sizes": tenant_sizes}
        blobs = [msgspec.json.encode(counts), *(one.tenant for one in sizes)]
        return script("worker/pull", self.keys, args, blobs, self._pulls.read)

    def pull_more(self) -> Call[Pulled | None]:
        """Continue this round trip's previous pull, if that stopped at the cap on one call.

        The answer is None if there was nothing to continue.
        """
        return script("worker/pull", self.keys, self._pull, (), lambda r: r and self._pulls.read(r))

    def report(self, steps: Iterable[Step], round_trip: int = 0) -> Iterator[Call[list[Ending]]]:
        """Report what has happened to tasks, in as many calls as that takes.

        Each answer lists the endings that Redis has published. It leaves out those of tasks that
        this worker no longer holds.
        """
        for index, page in enumerate(_pages(steps)):
            args: dict[str, object] = dict(self._lease) if index else {"worker": self.name}
            args["steps"] = [step.args for step in page]
            args["receipt"] = _receipt(round_trip, next(self._report_numbers))
            blobs = [blob for step in page for blob in step.blobs]
            yield script("worker/report", self.keys, args, blobs, partial(_published, page))

    def heartbeat(
        self,
        held: Sequence[HeldTask],
        instances: Mapping[str, bool],
        is_ready: bool,
        round_trip: int = 0,
    ) -> Call[Heartbeat]:
        """Renew the lease, and check with Redis that this worker holds the tasks in `held`.

        `instances` maps each instance's id to whether tasks that are pinned to it should wait for
        it.
        """
        believed: dict[str, bytearray] = {}
        for task in held:
            if task.entry not in believed:
                believed[task.entry] = bytearray([_NOT_HELD] * MAX_ENTRY_TASKS)
            believed[task.entry][task.offset] = _HELD
        args = self._lease | {
            "believed": {name: letters.decode().rstrip("-") for name, letters in believed.items()},
            "instances": instances,
            "is_ready": is_ready,
            "receipt": _receipt(round_trip, "tally"),
        }
        blobs = self._limits[is_ready], self._tenant_settings
        return script("worker/heartbeat", self.keys, args, blobs, partial(_heartbeat, held))

    def rest(self) -> Call[bool]:
        """Renew the lease of an idle queue. The answer is False if a heartbeat is needed."""
        return script("worker/rest", self.keys, self._lease, parse=bool)

    def state_model(self, state: ModelState) -> Call[tuple[Rival | None, Reload | None]]:
        args = {"worker": self.name, "state": state}
        return script("worker/model", self.keys, args, parse=_model_answer)

    def has_backlog(self) -> Call[bool]:
        return script("worker/has_backlog", self.keys, parse=bool)

    def upkeep(self) -> Call[Upkeep]:
        return script("worker/upkeep", self.keys, parse=_upkeep)

    def leave(self) -> Call[bool]:
        """Hand back all that this worker holds. If the answer is False, call it again."""
        return script("worker/leave", self.keys, {"worker": self.name}, parse=bool)


def _receipt(round_trip: int, call: object) -> dict[str, str] | None:
    return {"round_trip": str(round_trip), "call": str(call)} if round_trip else None


def _pages(steps: Iterable[Step]) -> Iterator[list[Step]]:
    page: list[Step] = []
    split: set[str] = set()
    tasks = weight = 0
    for step in steps:
        page.append(step)
        if step.args.get("first"):  # A charge names no tasks.
            split.add(step.args["entry"])
        tasks, weight = tasks + step.args["count"], weight + step.weight
        if (
            len(page) == MAX_TASKS
            or len(split) == _MAX_SPLIT_ENTRIES_PER_REPORT
            or tasks >= _MAX_TASKS_PER_REPORT
            or weight >= MAX_BYTES
        ):
            yield page
            page, split, tasks, weight = [], set(), 0, 0
    if page:
        yield page


def _published(page: list[Step], reply: list[list[int]]) -> list[Ending]:
    published: list[Ending] = []
    for index, first, count in reply:
        start = first - page[index].args["first"]
        published += page[index].endings[start : start + count]
    return published


def _heartbeat(believed: Sequence[HeldTask], reply: list[Any]) -> Heartbeat:
    held, order, tally, pulled_ms_ago = reply
    letters = {name.decode(): of_entry for name, of_entry in held}

    def letter(task: HeldTask) -> int:
        return int(letters[task.entry][task.offset]) if task.entry in letters else _NOT_HELD

    return Heartbeat(
        {task for task in believed if letter(task) == _NOT_HELD},
        {task for task in believed if letter(task) == _PURGED},
        msgspec.json.decode(order, type=ScaleOrder) if order else None,
        {status.decode(): count for status, count in tally},
        [ms / 1000 for ms in pulled_ms_ago],
    )


def _model_answer(reply: list[Any]) -> tuple[Rival | None, Reload | None]:
    rival, reload = reply
    return (
        Rival(*map(bytes.decode, rival)) if rival else None,
        msgspec.json.decode(reload, type=Reload) if reload else None,
    )


def _upkeep(reply: list[Any]) -> Upkeep:
    due_in_ms, has_routes, dead_worker, reclaimed = reply
    due_in_s = math.inf if due_in_ms < 0 else due_in_ms / 1000
    return Upkeep(due_in_s, bool(has_routes), dead_worker.decode().partition(" ")[0], reclaimed)
