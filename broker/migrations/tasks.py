"""Moves the tasks that have not ended here: those of the streams `line` and `parked`.

What workers held is waiting again. Each task keeps its ticket, and so its place.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..entries import MAX_ENTRY_BYTES, MAX_ENTRY_TASKS, NewEntry, Origin, Route, Times
from ..payloads import Payloads
from ..producer import stage_name
from . import layout_1
from .layout_1 import Chain, Record, Task
from .results import move_chunks, read_logs
from .steps import Steps

_SAME_TIME_MS = 1000
"""Waiting tasks that came so soon after another may count as having come with it."""


class _Stored(NamedTuple):
    """A task or a pack, with all that other keys had of it."""

    ticket: int
    task: Task
    record: Record
    marks: bytes | None
    """The attempts that it has spent, a space, and its suspicion."""
    chain: Chain | None
    request: bytes | None

    @property
    def weight(self) -> int:
        return len(self.task.input) + len(self.task.id) + len(self.request or b"")

    @property
    def is_alone(self) -> bool:
        """Whether it needs an entry of its own."""
        terms, record = self.task.terms, self.record
        if record.ticket != self.ticket or record.replies.job:
            return True
        is_stage = self.chain and self.chain.origin
        return bool(terms.rows or terms.place or terms.options.stream or is_stage)


def move_tasks(steps: Steps) -> None:
    for stream, state in ((b"line", "waiting"), (b"parked", "delayed")):
        for page in steps.stream(stream):
            for mates in _group(_read(steps, page), state):
                first = mates[0]
                if first.task.terms.rows:
                    _move_pack(steps, first)
                elif first.record.ticket == first.ticket:  # Or else it has ended.
                    _move_neighbours(steps, mates, state)
                steps.write("XDEL", steps.key(stream), *(b"%d" % one.ticket for one in mates))
                steps.may_commit()


def entry_for(name: str, task: Task, record: Record, request: bytes | None) -> NewEntry:
    """An entry with one task. The rows of a job have no ids of their own."""
    replies, terms = record.replies, task.terms
    options = replace(terms.options, reply_to=replies.reply_to)
    entry = NewEntry(name, options, Payloads.of([task.input]), replies.public, record.digest)
    entry.times, entry.route = Times(expires_ms=terms.deadline), Route(celery=replies.celery)
    if route := replies.job and layout_1.job_route(task.id):
        entry.more = {"route": route}
    else:
        entry.ids, entry.envelopes = [task.id], [layout_1.envelope_of(request)]
    return entry


def _read(steps: Steps, page: Sequence[tuple[bytes, list[bytes]]]) -> Iterator[_Stored]:
    tickets = [int(stream_id.removesuffix(b"-0")) for stream_id, _ in page]
    tasks = [layout_1.read_task(flat[1]) for _, flat in page]
    ids, prefix = [task.id for task in tasks], steps.key(b"task:")
    records = [
        layout_1.read_record(encoded) if encoded else Record(ticket=ticket)
        for ticket, encoded in zip(
            tickets, steps.read("MGET", *map(prefix.__add__, ids)), strict=True
        )
    ]
    chains = steps.read("HMGET", steps.key(b"routes"), *ids)
    return map(
        _Stored,
        tickets,
        tasks,
        records,
        steps.read("HMGET", steps.key(b"marks"), *tickets),
        [encoded and layout_1.read_chain(encoded) for encoded in chains],
        steps.read("HMGET", steps.key(b"celery:requests"), *ids),
    )


def _group(page: Iterator[_Stored], state: str) -> list[list[_Stored]]:
    """Put together the neighbours of each lane that can share one range."""
    groups: list[list[_Stored]] = []
    filling: dict[tuple[str, str], tuple[list[_Stored], int]] = {}
    for one in page:
        options = one.task.terms.options
        mates, used = filling.pop((options.tenant, options.priority), ([], 0))
        has_room = 0 < len(mates) < MAX_ENTRY_TASKS and used + one.weight <= MAX_ENTRY_BYTES
        is_alone = one.is_alone
        if is_alone or not (has_room and _may_share(mates[0], one, state)):
            mates, used = [], 0
            groups.append(mates)
        mates.append(one)
        if not is_alone:
            filling[options.tenant, options.priority] = mates, used + one.weight
    return groups


def _may_share(first: _Stored, other: _Stored, state: str) -> bool:
    ours, theirs = first.task.terms, other.task.terms
    return (
        0 <= theirs.since - ours.since <= (_SAME_TIME_MS if state == "waiting" else 0)
        and (ours.options, ours.deadline) == (theirs.options, theirs.deadline)
        and (first.marks, first.record.replies) == (other.marks, other.record.replies)
    )


def _move_neighbours(steps: Steps, mates: Sequence[_Stored], state: str) -> None:
    first, ids = mates[0], [one.task.id for one in mates]
    # The bridge tells its own tasks by the names of their entries.
    name = "celery:" * first.record.replies.celery + layout_1.entry_name(steps.queue, first.ticket)
    entry = entry_for(name, first.task, first.record, first.request)
    if first.chain and first.chain.origin:
        chain = first.chain
        origin = Origin(chain.origin, layout_1.chain_name(chain.origin, chain.serial))
        entry.name, entry.ids = stage_name(origin.name, chain.stage), ()
        entry.route = Route(origin, chain.stage)
        steps.reached.add(chain.origin)
    elif len(mates) > 1:
        entry.inputs, entry.ids = Payloads.of([one.task.input for one in mates]), ids
        entry.digests = b"".join([one.record.digest for one in mates])
        entry.envelopes = [layout_1.envelope_of(one.request) for one in mates]
    only = _range(first, state, 0, len(mates))
    if entry.options.stream:
        only |= move_chunks(steps, ids[0], f"{entry.name}.0", *read_logs(steps, ids))
    steps.add_entry(entry, [only])

    steps.write("DEL", *map(steps.key(b"task:").__add__, ids))
    if first.chain:
        steps.write("HDEL", steps.key(b"routes"), *ids)
    if first.request:
        steps.write("HDEL", steps.key(b"celery:requests"), *ids)


def _move_pack(steps: Steps, pack: _Stored) -> None:
    """`packs` had its id, its reply name and more, and last a letter for each row's state."""
    task, count = pack.task, pack.task.terms.rows
    stored = steps.read("HGET", steps.key(b"packs"), pack.ticket)
    if not stored:
        return
    (reply,) = islice(layout_1.read_values(stored), 1, 2)
    record = Record(bytes(8 * count), layout_1.read_replies(reply))
    name = layout_1.entry_name(steps.queue, pack.ticket)
    entry = entry_for(name, task._replace(input=b""), record, None)
    entry.inputs = Payloads.of(layout_1.split_joined(*task.input.split(b"\n", 1)))
    entry.ids, entry.envelopes = entry.ids and layout_1.row_ids(task.id, 0, count), ()
    unended = re.finditer(rb"[wr]+", stored[-count:])
    steps.add_entry(entry, [_range(pack, "waiting", run.start(), len(run[0])) for run in unended])

    steps.write("HDEL", steps.key(b"packs"), pack.ticket)
    if kept_s := task.terms.options.result_ttl:  # Of the rows that have ended.
        steps.write("PEXPIRE", steps.key(b"pack:" + task.id), round(1000 * kept_s))


def _range(stored: _Stored, state: str, first: int, count: int) -> dict[str, Any]:
    terms = stored.task.terms
    attempts, suspicion = map(int, (stored.marks or b"0 0").split())
    fields = {"first": first, "count": count, "state": state, "since": terms.since}
    fields["ticket"] = (terms.place or stored.ticket) + first
    return fields | {"attempts": attempts or None, "suspicion": suspicion or None}
