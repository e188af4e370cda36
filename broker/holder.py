"""The calls that a worker makes on one queue, under a consumer name that no other run shares."""

import math
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, count, pairwise
from typing import Any, Literal, NamedTuple

import msgspec

from ..base.records import Demand, Failure, HeldTask, Progress
from ..config import QueueSettings, Settings
from .keys import Keys
from .producer import BLOCK_MS
from .roster import Order, Roster
from .scripts import Argument, Call, encode_limits, pages, raw, script
from .wire import read_body

_CHORES = ("reclaim", "reindex", "reroute", "promote", "expire")
_ALONE, _ON_TRIAL = 1, 2
_SIGNALS_KEPT = 32


class Run(msgspec.Struct, frozen=True):
    """The step of an instance in which a task ended."""

    instance: str
    started_at: float
    run_s: float
    batch_size: int


class Ending(msgspec.Struct, gc=False):
    task: HeldTask
    outcome: bytes | Failure
    run: Run | None = None
    usage: dict[str, int] | None = None


class Piece(NamedTuple):
    """A chunk in its place, or with a `seq` of -1, the restart that opens an epoch."""

    task: HeldTask
    epoch: int
    seq: int
    data: bytes = b""
    state: bytes = b""


class Pulled(NamedTuple):
    tasks: list[HeldTask]
    idle_elsewhere: bool
    stopped: Literal["", "drained", "capped", "trial"]
    """Why room was left: nothing else waits, the trip was full, or a trial is next."""


class Beat(NamedTuple):
    lost: set[int]
    """Tickets that this worker no longer holds."""
    order: Order | None
    tally: dict[str, int]


class Published(NamedTuple):
    endings: Sequence[Ending]
    """Those that were not fenced off."""


class Chore(NamedTuple):
    due_in_s: float
    dead_worker: str = ""
    reclaimed: int = 0


class News(NamedTuple):
    cursor: bytes
    kinds: set[str]
    """Any of work, idle, chores and heartbeat."""


class Holder:
    def __init__(self, queue: str, worker: Settings, settings: QueueSettings) -> None:
        self.keys = Keys(queue)
        self.name = f"{worker.name} {time.time_ns() // 10**6:x}{secrets.token_hex(3)}"
        self._lease_ms = round(worker.lease_s * 1000)
        self._settings = settings
        weights = [str(part) for pair in settings.tenant_weights.items() for part in pair]
        self._limits = (encode_limits(settings, worker.celery), msgspec.json.encode(weights))
        self._task_keys = count()
        self._puller = self.name, self._lease_ms, settings.max_batch_size
        self._standing = self.keys.standing(self.name)

    def pull(self, demand: Demand, roster: Roster, may_try: bool) -> Call[Pulled]:
        described = msgspec.json.encode(demand), msgspec.json.encode(roster), int(may_try)
        return script("pull", self.keys, (*self._puller, *described), self._pulled)

    def stand(self, demand: Demand) -> Call[object]:
        """Leave a demand for the next standing pull. A full Redis costs only that saving."""
        words = ("SET", self._standing, msgspec.json.encode(demand), "PX", self._lease_ms)
        return Call(words, raw, if_full=raw)

    def standing_pull(self) -> Call[Pulled | None]:
        """The answer is None if no demand stood."""
        return script("pull", self.keys, self._puller, lambda reply: reply and self._pulled(reply))

    def stand_down(self) -> Call[bool]:
        """Withdraw the demand. The answer is whether a standing pull had used it."""
        return Call(("GETDEL", self._standing), lambda demand: demand == b"")

    def start(self, tasks: Sequence[HeldTask]) -> Iterator[Call[None]]:
        for page in pages(tasks, lambda task: 0):
            by_tenant: dict[bytes, list[int]] = {}
            for task in page:
                by_tenant.setdefault(task.tenant, []).append(task.ticket)
            args = self._fence([task.ticket for task in page])
            for tenant, tickets in by_tenant.items():
                args += tenant, " ".join(map(str, tickets))
            yield script("start", self.keys, args, raw)

    def finish(self, endings: Sequence[Ending]) -> Iterator[Call[Published | None]]:
        for page in pages(endings, lambda e: len(e.outcome) if type(e.outcome) is bytes else 0):
            if page[0] is not endings[0]:
                yield script("renew", self.keys, (self.name, self._lease_ms), raw)
            args = self._fence([ending.task.ticket for ending in page])
            previous = None
            for ending in page:
                task, outcome = ending.task, ending.outcome
                output, failure = (outcome, None) if isinstance(outcome, bytes) else (b"", outcome)
                # Neighbours in a batch mostly share their fields, which then travel once.
                same = (
                    ending.run,
                    failure,
                    task.admitted_at,
                    task.codec,
                    task.attempts,
                    ending.usage,
                )
                args += task.ticket, task.id, b"" if same == previous else _fields(ending), output
                previous = same
            yield script("finish", self.keys, args, partial(_published, page))

    def publish(self, pieces: Sequence[Piece]) -> Iterator[Call[None]]:
        for page in pages(pieces, lambda piece: len(piece.data)):
            args = self._fence([piece.task.ticket for piece in page])
            for task, epoch, seq, data, state in page:
                args += task.ticket, task.id, epoch, seq, data, state
            yield script("publish_chunks", self.keys, args, raw)

    def retry(self, ending: Ending, delay_s: float | None) -> Call[Published]:
        """Charge an attempt. With no delay the task crashed, and returns to the front."""
        task = ending.task
        delay_ms = -1 if delay_s is None else math.ceil(delay_s * 1000)
        attempts = task.attempts + 1, self._settings.max_attempts
        args: list[Argument] = [self.name, task.ticket, *attempts, delay_ms, _fields(ending)]
        return script("retry", self.keys, args, lambda final: Published([ending] * final))

    def hand_back(self, tasks: Sequence[HeldTask], suspect: bool = False) -> Iterator[Call[None]]:
        for page in pages(tasks, lambda task: len(task.input)):
            args: list[Argument] = [self.name, int(suspect), *(task.ticket for task in page)]
            yield script("hand_back", self.keys, args, raw)

    def heartbeat(
        self, tickets: Iterable[int], instances: Mapping[str, bool], publish_limits: bool
    ) -> Call[Beat]:
        """`instances` tells for each whether tasks aimed at it should wait for it."""
        states = msgspec.json.encode({id_: "up" if up else "down" for id_, up in instances.items()})
        args = (self.name, self._lease_ms, *self._limits, int(publish_limits), states)
        return script("heartbeat", self.keys, chain(args, tickets), _beat)

    def chores(self) -> list[Call[Chore]]:
        return [script(name, self.keys, (), _chore) for name in _CHORES]

    def leave(self) -> Call[bool]:
        """The answer is False while more remains to hand back."""
        return script("leave", self.keys, (self.name,), bool)

    def watch(self, cursor: bytes) -> list[Call[Any]]:
        """Block until the inbox has an entry, or a signal comes after `cursor`.

        The answers are whether the inbox has one, and the News.
        """
        inbox, signals = self.keys.inbox.encode(), self.keys.signals

        def news(entries: list[Any]) -> News:
            kinds = {fields[1].decode() for _, fields in entries}
            if len(entries) >= _SIGNALS_KEPT:
                kinds |= {"chores", "heartbeat"}
            return News(entries[-1][0] if entries else cursor, kinds)

        # COUNT 1 keeps the inbox's payloads out of the reply, so the signals are read apart.
        wait = ("XREAD", "COUNT", 1, "BLOCK", 2 * BLOCK_MS, "STREAMS", signals, inbox, cursor, 0)
        return [
            Call(wait, lambda streams: inbox in dict(streams or ())),
            Call(("XRANGE", signals, b"(" + cursor, "+"), news),
        ]

    def _fence(self, tickets: list[int]) -> list[Argument]:
        """Redis reads all that we hold within the ranges, so runs of neighbours are told apart."""
        tickets.sort()
        ranges = [tickets[0], tickets[-1]]
        if tickets[-1] - tickets[0] >= len(tickets):
            gaps = [pair for pair in pairwise(tickets) if pair[1] - pair[0] > 1]
            ranges[1:1] = chain(*gaps) if 4 * len(gaps) <= len(tickets) else ()
        return [self.name, " ".join(map(str, ranges))]

    def _pulled(self, reply: list[Any]) -> Pulled:
        redis_us, idle_elsewhere, stopped, flat, marks, streams = reply
        offset = time.monotonic() - redis_us / 1e6
        tasks, keys, each = [], self._task_keys, iter(flat)
        for entry_id, body in zip(each, each, strict=True):
            terms, task_id, payload = read_body(body)
            since, expires, ticket = terms[0] + offset, terms[1] + offset, int(entry_id[:-2])
            tasks.append(HeldTask(next(keys), ticket, task_id, payload, since, expires, *terms[2:]))
        if marks:
            marked = {int(ticket): (attempts, suspicion) for ticket, attempts, suspicion in marks}
            for task in tasks:
                task.attempts, suspicion = marked.get(task.ticket, (0, 0))
                task.alone, task.on_trial = suspicion >= _ALONE, suspicion == _ON_TRIAL
        if streams:
            logs = {int(ticket): (header, states) for ticket, header, states in streams}
            for task in (task for task in tasks if task.ticket in logs):
                header, states = logs[task.ticket]
                task.progress = Progress(int(header.split()[0]), len(states), states)
        return Pulled(tasks, bool(idle_elsewhere), stopped.decode())


def _fields(ending: Ending) -> bytes:
    """A result's fields but for its id and output, as a flat JSON list. The status is first."""
    task, outcome, run = ending.task, ending.outcome, ending.run
    if isinstance(outcome, bytes):
        fields = ["status", "ok", "codec", task.codec]
    else:
        fields = ["status", outcome.status, "code", outcome.code, "error", outcome.error]
        if outcome.error_type:
            fields += "error_type", outcome.error_type, "traceback", outcome.traceback
    if run and fields[1] in ("ok", "error"):
        queued_s = max(0.0, run.started_at - task.admitted_at)
        fields += "attempts", str(task.attempts + 1), "instance", run.instance
        fields += "queued_ms", str(round(queued_s * 1000)), "run_ms", str(round(run.run_s * 1000))
        fields += "batch_size", str(run.batch_size)
    if ending.usage:
        fields += "usage", msgspec.json.encode(ending.usage).decode()
    return msgspec.json.encode(fields)


def _published(sent: Sequence[Ending], fenced: list[bytes]) -> Published:
    tickets = set(map(int, fenced))
    return Published([e for e in sent if e.task.ticket not in tickets] if tickets else sent)


def _beat(reply: list[Any]) -> Beat:
    lost, order, tally = reply
    return Beat(
        set(map(int, lost)),
        msgspec.json.decode(order, type=Order) if order else None,
        {status.decode(): int(n) for status, n in zip(tally[::2], tally[1::2], strict=True)},
    )


def _chore(reply: list[Any]) -> Chore:
    due_in_s = math.inf if reply[0] < 0 else reply[0] / 1000
    if len(reply) == 1:
        return Chore(due_in_s)
    return Chore(due_in_s, reply[1].decode().partition(" ")[0], reply[2])
