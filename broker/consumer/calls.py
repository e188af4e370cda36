"""The calls with which a worker pulls, starts, finishes and returns the tasks of one queue."""

import math
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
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
from ..keys import Keys
from ..redis.calls import MAX_BYTES, MAX_TASKS, Argument, Call, pages, uncopied
from ..redis.scripts import script
from ..wire import encode_limits, encode_result_fields, encode_tenant_tables, join_outputs
from .addresses import address, ending_runs, ranges_over, task_runs
from .pulls import Pulled, PullReader

_UPKEEP = ("reclaim", "reindex", "unthrottle", "reroute", "promote", "expire")
_ENDED = b"e"


class PlacedChunk(NamedTuple):
    """A chunk with its place in its stream, or with a `seq` of -1, the restart of the stream."""

    task: HeldTask
    epoch: int
    seq: int
    data: bytes = b""
    state: bytes = b""


class TenantSizes(NamedTuple):
    """What rate limits need to know of one tenant's tasks in one worker."""

    tenant: bytes
    unstarted: int
    started: int
    """Since the last pull."""


class Heartbeat(NamedTuple):
    """What Redis answers to a heartbeat."""

    lost: set[int]
    """The entries that this worker no longer holds."""
    order: ScaleOrder | None
    tally: dict[str, int]
    """By status, the results that no worker made since the last heartbeat of any worker."""
    ended_rows: set[int]
    """The tickets of the rows that have ended in packs that this worker still holds."""


class Upkeep(NamedTuple):
    """What one upkeep script did, and when it has more to do."""

    due_in_s: float
    dead_worker: str = ""
    reclaimed: int = 0


class Consumer:
    """Makes the calls of one worker on one queue. The scripts' headers say what each does.

    Its name is the consumer that holds the worker's tasks, and differs in each run of a worker.
    A call that is repeated with the same `trip` number gets the answer of its first run.
    """

    def __init__(self, queue: str, worker: Settings, settings: QueueSettings) -> None:
        self.keys = Keys(queue)
        self.name = f"{worker.name} {time.time_ns() // 10**6:x}{secrets.token_hex(3)}"
        self._lease = (self.name, round(worker.lease_s * 1000))
        self._settings = settings
        self._tenant_tables = encode_tenant_tables(settings)
        self._limits = partial(encode_limits, settings, worker.celery)
        self._pulls = PullReader()

    @property
    def clock_offset(self) -> float:
        """The monotonic clock less Redis's, as the pulls have measured it."""
        return self._pulls.clock_offset

    def pull(
        self, demand: Demand, counts: WorkerCounts, may_try: bool, sizes: Iterable[TenantSizes] = ()
    ) -> Call[Pulled]:
        described = msgspec.json.encode(demand), msgspec.json.encode(counts), int(may_try)
        args: list[Argument] = [*self._lease, self._settings.max_batch_size, *described]
        for tenant, unstarted, started in sizes:
            args += tenant, unstarted, started
        return script("holder/pull", self.keys, args, self._pulls.read)

    def pull_more(self) -> Call[Pulled | None]:
        """Go on with the pull before it in the same trip. The answer is None if that was whole."""
        args = (*self._lease, self._settings.max_batch_size)
        return script(
            "holder/pull", self.keys, args, lambda reply: reply and self._pulls.read(reply)
        )

    def start(self, tasks: Sequence[HeldTask]) -> Iterator[Call[None]]:
        for page in pages(task_runs(tasks), lambda run: 0):
            rows: list[bytes] = []
            by_tenant: dict[bytes, list[bytes]] = {}
            for run in page:
                addresses = rows if run[0].packed else by_tenant.setdefault(run[0].tenant, [])
                addresses.append(address(run[0], len(run)))
            args = [*self._fence([run[0].entry for run in page]), b" ".join(rows)]
            for tenant, tickets in by_tenant.items():
                args += tenant, b" ".join(tickets)
            yield script("holder/start", self.keys, args)

    def finish(
        self, endings: Sequence[Ending], trip: int = 0
    ) -> Iterator[Call[Sequence[Ending] | None]]:
        """The answers hold the endings that were published, and not fenced off."""
        tasks = [ending for ending in endings if not ending.task.packed]
        rows = ending_runs(ending for ending in endings if ending.task.packed)
        calls = chain(
            (self._finish_tasks(page, trip) for page in pages(tasks, lambda e: len(_output(e)))),
            (self._finish_rows(page, trip) for page in pages(rows, _output_bytes)),
        )
        for index, call in enumerate(calls):
            if index:
                yield script("holder/renew", self.keys, self._lease)
            yield call

    def publish_chunks(self, chunks: Sequence[PlacedChunk]) -> Iterator[Call[None]]:
        for page in pages(chunks, lambda chunk: len(chunk.data)):
            args = self._fence([chunk.task.entry for chunk in page])
            for task, epoch, seq, data, state in page:
                args += task.entry, task.id, epoch, seq, uncopied(data), state
            yield script("holder/publish_chunks", self.keys, args)

    def retry(
        self, ending: Ending, delay_s: float | None, trip: int = 0, spends: bool = True
    ) -> Call[Sequence[Ending]]:
        """Try the task again. With no delay it has crashed, and returns to the front."""
        task = ending.task
        delay_ms = -1 if delay_s is None else math.ceil(delay_s * 1000)
        attempts = (
            task.attempts + spends,
            self._settings.max_attempts if spends else task.attempts + 1,
        )
        args: list[Argument] = [
            self.name,
            address(task),
            *attempts,
            delay_ms,
            encode_result_fields(ending),
        ]
        args.append(_receipt(trip, task.key))
        return script("holder/retry", self.keys, args, lambda final: [ending] * len(final))

    def hand_back(self, tasks: Sequence[HeldTask], suspect: bool = False) -> Iterator[Call[None]]:
        for page in pages(task_runs(tasks), _work_to_return):
            args: list[Argument] = [self.name, int(suspect)]
            args += (address(run[0], len(run)) for run in page)
            yield script("holder/hand_back", self.keys, args)

    def heartbeat(
        self, entries: Iterable[int], instances: Mapping[str, bool], ready: bool, trip: int = 0
    ) -> Call[Heartbeat]:
        """`instances` tells for each whether tasks aimed at it should wait for it."""
        states = msgspec.json.encode({id_: "up" if up else "down" for id_, up in instances.items()})
        limits = self._limits(provisional=not ready), self._tenant_tables, int(ready)
        args = (*self._lease, *limits, states, _receipt(trip, "tally"))
        return script("holder/heartbeat", self.keys, chain(args, entries), _heartbeat)

    def state_model(self, state: ModelState) -> Call[tuple[Rival | None, Reload | None]]:
        args = self.name, msgspec.json.encode(state)
        return script("holder/model", self.keys, args, _model_answer)

    def has_backlog(self) -> Call[bool]:
        return script("holder/backlog", self.keys, (), bool)

    def upkeep(self) -> list[Call[Upkeep]]:
        return [script(f"upkeep/{name}", self.keys, (), _upkeep) for name in _UPKEEP]

    def leave(self) -> Call[bool]:
        """The answer is False while more remains to hand back."""
        return script("holder/leave", self.keys, (self.name,), bool)

    def _fence(self, entries: list[int]) -> list[Argument]:
        return [self.name, ranges_over(entries)]

    def _finish_tasks(self, page: Sequence[Ending], trip: int) -> Call[Sequence[Ending] | None]:
        args = self._fence([ending.task.entry for ending in page])
        args.append(_receipt(trip, page[0].task.key))
        previous = None
        for ending in page:
            task, outcome = ending.task, ending.outcome
            output, failure = (outcome, None) if isinstance(outcome, bytes) else (b"", outcome)
            # Neighbours in a batch mostly share their fields, which then travel once.
            # This must name all that `encode_result_fields` reads.
            same = (
                ending.run,
                failure,
                ending.usage,
                ending.exact_output,
                task.admitted_at,
                task.codec,
                task.attempts,
            )
            fields = b"" if same == previous else encode_result_fields(ending)
            args += task.entry, task.id, fields, uncopied(output)
            previous = same
        return script("holder/finish", self.keys, args, partial(_published, page))

    def _finish_rows(
        self, page: Sequence[list[Ending]], trip: int
    ) -> Call[Sequence[Ending] | None]:
        runs = {address(run[0].task, len(run)): run for run in reversed(page)}
        args = self._fence([run[0].task.entry for run in page])
        args.append(_receipt(trip, page[0][0].task.key))
        for where, run in reversed(runs.items()):
            lengths, outputs = join_outputs(list(map(_output, run)))
            args += where, encode_result_fields(run[0]), lengths, uncopied(outputs)

        def published(fenced: list[bytes]) -> Sequence[Ending]:
            rows = [*chain(*(run for where, run in runs.items() if where not in fenced))]
            return [row for row in rows if address(row.task) not in fenced] if fenced else rows

        return script("holder/finish_rows", self.keys, args, published)


def _receipt(trip: int, call: object) -> str:
    return f"{trip} {call}" if trip else ""


def _output(ending: Ending) -> bytes:
    return ending.outcome if type(ending.outcome) is bytes else b""


def _output_bytes(run: list[Ending]) -> int:
    return sum(map(len, map(_output, run)))


def _work_to_return(run: list[HeldTask]) -> int:
    """In bytes copied. A row may have to be unpacked, so it counts as a task does in a page."""
    return sum(max(len(task.input), task.packed * MAX_BYTES // MAX_TASKS) for task in run)


def _published(sent: Sequence[Ending], fenced: list[bytes]) -> Sequence[Ending]:
    tickets = set(map(int, fenced))
    return [one for one in sent if one.task.entry not in tickets] if tickets else sent


def _heartbeat(reply: list[Any]) -> Heartbeat:
    lost, order, tally, shrunk = reply
    return Heartbeat(
        set(map(int, lost)),
        msgspec.json.decode(order, type=ScaleOrder) if order else None,
        {status.decode(): int(n) for status, n in zip(tally[::2], tally[1::2], strict=True)},
        {
            ticket
            for entry, states in shrunk
            for ticket, state in enumerate(states, int(entry))
            if state in _ENDED
        },
    )


def _model_answer(reply: list[Any]) -> tuple[Rival | None, Reload | None]:
    rival, reload = reply
    return (
        Rival(*map(bytes.decode, rival)) if rival else None,
        msgspec.json.decode(reload, type=Reload) if reload else None,
    )


def _upkeep(reply: list[Any]) -> Upkeep:
    due_in_s = math.inf if reply[0] < 0 else reply[0] / 1000
    if len(reply) == 1:
        return Upkeep(due_in_s)
    return Upkeep(due_in_s, reply[1].decode().partition(" ")[0], reply[2])
