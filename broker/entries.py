"""Builds the entries that are sent to Redis, and the ids of their tasks.

An entry is from 1 to 64 tasks that share their options. Redis stores and moves tasks by the entry,
which costs far less than one at a time. A task's id is its entry's name, a dot and its offset,
unless the caller has chosen one. docs/architecture.md has the details.
"""

import base64
import hashlib
import itertools
import secrets
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from ..base.options import Options, as_bytes, encode_options
from .payloads import Payloads, decode_column, encode_column
from .redis.calls import MAX_BYTES, Argument

MAX_ENTRY_TASKS, MAX_ENTRY_BYTES = 64, 2**18
DEFAULT_REPLY = b"{}"
"""The name of the default reply stream, which no user can choose."""

_MAX_ENTRIES_PER_CALL, _MAX_TASKS_PER_CALL = 64, 1024
_SAME_TIME_MS = 10
"""Tasks that reached Redis within this time of each other may share an entry."""
_SUFFIXES = [b".%d" % offset for offset in range(MAX_ENTRY_TASKS)]


class Origin(msgspec.Struct, frozen=True):
    """The entry with which a chain began."""

    queue: str
    name: str


class Route(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where an entry's results go, besides its reply streams. See lua/lib/results/routes.lua."""

    origin: Origin | None = None
    stage: int = 0
    celery: bool = False
    retry_of: str = ""
    job_ended: bool = False
    """Only in an outbox: the message is the notice of a job."""
    of_job: bool = False
    """The chain's tasks are rows of a job."""


class Times(msgspec.Struct, frozen=True, omit_defaults=True):
    """Times in ms on Redis's clock, for tasks that were sent before they are admitted."""

    sent_ms: int = 0
    """Their ttl and delay count from this."""
    starts_ms: int = 0
    expires_ms: int = 0


_NO_ROUTE, _NO_TIMES = Route(), Times()


class NewEntry(msgspec.Struct):
    """Tasks that share their options, in the form that lua/lib/admission.lua takes.

    At a later stage of a chain, an entry may arrive in parts. Each part then has its `first` offset
    and the `total` count of the entry. The columns (`ids`, `traceparents` and `envelopes`) always
    cover the whole entry.
    """

    name: str
    options: Options
    inputs: Payloads
    replies: bytes = b""
    """The names of its reply streams, with spaces between them."""
    digests: bytes = b""
    """Hashes of the inputs, to recognise a resend. Without them, a reused id is a conflict."""
    ids: Sequence[bytes] = ()
    traceparents: Sequence[bytes] = ()
    envelopes: Sequence[bytes] = ()
    route: Route = _NO_ROUTE
    times: Times = _NO_TIMES
    first: int = 0
    total: int = 0
    more: dict[str, Any] = {}
    """Further arguments, for the script that admits it."""

    @property
    def weight(self) -> int:
        """About how many bytes are sent to Redis for this entry."""
        return len(self.inputs.data) + sum(map(len, self.envelopes))

    def task_ids(self) -> Sequence[bytes]:
        return self.ids or ids_of(self.name.encode(), self.first, self.inputs.length)

    def header(self) -> dict[str, Any]:
        total = self.total or self.inputs.length
        header = {"name": self.name, "first": self.first, "total": total, "route": self.route}
        times = {} if self.times is _NO_TIMES else msgspec.to_builtins(self.times)
        return header | times | self.more

    def blobs(self) -> tuple[Argument, ...]:
        """In the order in which lua/lib/admission.lua reads them."""
        columns = map(encode_column, (self.ids, self.traceparents, self.envelopes))
        options = encode_options(self.options)
        return options, self.replies, self.digests, *self.inputs.blobs, *columns


class NewTask(NamedTuple):
    """One task, before it is put in an entry."""

    options: Options
    input: bytes
    id: bytes = b""
    """Empty if jitney is to make one."""
    replies: bytes = b""
    envelope: bytes = b""
    route: Route = _NO_ROUTE
    times: Times = _NO_TIMES


def new_names(prefix: str = "") -> Iterator[str]:
    """Unique names for entries. The iterator runs no Python code, so threads may share it."""
    stem = prefix + base64.b32encode(secrets.token_bytes(10)).decode().lower()
    return map((stem.replace("%", "%%") + "%x").__mod__, itertools.count())


def ids_of(name: bytes, first: int, count: int, chosen: bytes = b"") -> list[bytes]:
    """The ids of `count` tasks of an entry, from the offset `first` on.

    If the caller has chosen the ids, `chosen` is the part of the entry's column that holds them.
    """
    if chosen:
        return decode_column(chosen)
    return list(map(name.__add__, _SUFFIXES[first : first + count]))


def neighbours(ids: Sequence[bytes]) -> Iterator[tuple[bytes, int]]:
    """Compress ids that jitney has made into runs, each as its first id and its length.

    For example, a.0, a.1, a.2 and b.5 become (a.0, 3) and (b.5, 1).
    """
    start = 0
    while start < len(ids):
        name, _, offset = ids[start].rpartition(b".")
        following = ids_of(name, int(offset), len(ids) - start) if offset.isdigit() else []
        found = ids[start : start + len(following)]
        count = len(following)
        if found != following:
            count = [*map(bytes.__eq__, found, following), False].index(False)
        count = max(1, count)
        yield ids[start], count
        start += count


def digests_of(inputs: Iterable[bytes]) -> bytes:
    sha1 = hashlib.sha1
    return b"".join([sha1(payload, usedforsecurity=False).digest()[:8] for payload in inputs])


def reply_names(own: str, options: Options) -> bytes:
    return as_bytes(f"{own} {options.reply_to}".strip(" "))


def split(inputs: Sequence[bytes]) -> Iterator[Sequence[bytes]]:
    """Cut inputs that share their options into parts, each of which fits one entry."""
    start = 0
    while part := inputs[start : start + MAX_ENTRY_TASKS]:
        if sum(map(len, part)) > MAX_ENTRY_BYTES:
            count = bisect_right([*itertools.accumulate(map(len, part))], MAX_ENTRY_BYTES)
            part = part[: max(1, count)]
        yield part
        start += len(part)


def calls_of(entries: Iterable[NewEntry]) -> Iterator[list[NewEntry]]:
    """Group entries into pages, each small enough for one call of a script to admit."""
    page: list[NewEntry] = []
    tasks = weight = 0
    for entry in entries:
        page.append(entry)
        tasks, weight = tasks + entry.inputs.length, weight + entry.weight
        if (
            len(page) == _MAX_ENTRIES_PER_CALL
            or tasks >= _MAX_TASKS_PER_CALL
            or weight >= MAX_BYTES
        ):
            yield page
            page, tasks, weight = [], 0, 0
    if page:
        yield page


def blobs_of(entries: Iterable[NewEntry]) -> list[Argument]:
    return [blob for entry in entries for blob in entry.blobs()]


def group(tasks: Sequence[NewTask], names: Iterator[str]) -> list[tuple[NewEntry, list[int]]]:
    """Put tasks into as few entries as possible, while keeping each tenant's order.

    Returns each entry with the indexes of its tasks in `tasks`. A repeated id goes into a later
    entry than its first use.
    """
    groups: list[list[int]] = []
    filling: dict[tuple[str, str], tuple[list[int], int]] = {}
    ids: set[bytes] = set()
    for index, task in enumerate(tasks):
        if task.id and task.id in ids:
            filling.clear()
        ids.add(task.id)
        lane = task.options.tenant, task.options.priority
        weight = len(task.input) + len(task.id) + len(task.envelope)
        members, used = filling.get(lane) or ([], 0)
        has_room = 0 < len(members) < MAX_ENTRY_TASKS and used + weight <= MAX_ENTRY_BYTES
        if not (has_room and _may_share(tasks[members[0]], task)):
            members, used = [], 0
            groups.append(members)
        members.append(index)
        filling[lane] = members, used + weight
    return [(_entry([tasks[at] for at in members], next(names)), members) for members in groups]


def _untraced(options: Options) -> Options:
    return replace(options, traceparent="") if options.traceparent else options


def _may_share(first: NewTask, task: NewTask) -> bool:
    options, times = first.options, first.times
    if options is not task.options and _untraced(options) != _untraced(task.options):
        return False
    if times != task.times:
        is_timed = options.ttl is not None or options.delay
        is_soon_after = 0 < task.times.sent_ms - times.sent_ms <= _SAME_TIME_MS
        if is_timed or not is_soon_after or replace(task.times, sent_ms=times.sent_ms) != times:
            return False
    return (first.replies, first.route, not first.id) == (task.replies, task.route, not task.id)


def _entry(tasks: list[NewTask], name: str) -> NewEntry:
    first, inputs = tasks[0], [task.input for task in tasks]
    entry = NewEntry(name, first.options, Payloads.of(inputs), first.replies, digests_of(inputs))
    entry.route, entry.times = first.route, first.times
    entry.ids = [task.id for task in tasks] if first.id else ()
    entry.envelopes = [task.envelope for task in tasks]
    if any(task.options.traceparent != first.options.traceparent for task in tasks):
        entry.options = _untraced(first.options)
        entry.traceparents = [task.options.traceparent.encode() for task in tasks]
    return entry
