"""The calls that admit Celery's messages as tasks, and revoke them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...base.options import DEFAULTS, Options, as_bytes
from .. import entries
from ..entries import NewTask, Route, Times
from ..keys import Keys
from ..redis.calls import Call, command
from ..redis.scripts import script

_ENTRY_PREFIX = "celery:"
_TO_CELERY, _NOWHERE = Route(celery=True), Route()


class CeleryTask(NamedTuple):
    """A Celery message, in the form in which it is admitted."""

    fingerprint: bytes
    """The digest of the whole message. Each sending has its own, whatever its id is."""
    id: str
    input: bytes
    """With a fault: what a dead letter should keep."""
    envelope: bytes
    """Comes back with the result. Empty if the message names no caller."""
    options: Options = DEFAULTS
    times: Times = Times()
    fault: str = ""
    is_kept: bool = False
    """Whether a refusal makes a dead letter of it."""

    @property
    def weight(self) -> int:
        """About how many bytes it takes to Redis."""
        return len(self.input) + len(self.envelope)


class Verdicts(NamedTuple):
    """What admission made of some messages, and the room that the queue has left."""

    room: int
    verdicts: list[str]
    """For each task: taken, refused, known (it has come before) or full."""


def admit(
    keys: Keys, tasks: Sequence[CeleryTask], call: Callable[[Call[Any]], Any], cancel: bool = False
) -> Verdicts:
    """With `cancel` they end as cancelled, but a faulty one is refused as it would have been."""
    grouped = entries.group([*map(_as_new, tasks)], entries.new_names(_ENTRY_PREFIX))
    for entry, indexes in grouped:
        members = [tasks[index] for index in indexes]
        entry.digests = b"".join([one.fingerprint for one in members])
        entry.more = {"faults": [one.fault for one in members]}
        entry.more["kept"] = [one.is_kept for one in members]
    answers: list[bytes] = []
    for some in [*entries.calls_of(entry for entry, _ in grouped)] or [[]]:
        args = {"entries": [entry.header() for entry in some], "cancel": cancel}
        room, more = call(script("celery/admit", keys, args, entries.blobs_of(some)))
        answers += more
    in_order = sorted(zip([i for _, indexes in grouped for i in indexes], answers, strict=True))
    return Verdicts(room, [verdict.decode() for _, verdict in in_order])


def is_of_messages(entry: str) -> bool:
    """Whether an entry was made of Celery's messages. The later stages of a chain are not."""
    return entry.startswith(_ENTRY_PREFIX) and ">" not in entry


def first_name(keys: Keys, name: str) -> list[Call[Any]]:
    """Remember the queue's first task name, unless it has one. The last reply is that name."""
    field = keys.state, "celery_first_name"
    return [command("HSETNX", *field, name), command("HGET", *field)]


def remember_revoked(keys: Keys, ids: Sequence[bytes]) -> Call[bool]:
    """The answer is whether several tasks may have one of these ids. A sweep finds them all."""
    return script("celery/revoke", keys, {"set": "revoked"}, ids, bool)


def remember_revoked_stamps(keys: Keys, digests: Sequence[str]) -> Call[Any]:
    return script("celery/revoke", keys, {"set": "revoked_stamps"}, digests)


def revoked(keys: Keys, limit: int) -> Call[list[bytes]]:
    """The ids that were revoked last."""
    return command("ZRANGE", keys.prefix + "celery:revoked", -limit, -1)


def sweep(
    keys: Keys,
    call: Callable[[Call[Any]], Any],
    terminate: bool,
    ids: Sequence[bytes] = (),
    stamps: Sequence[str] = (),
) -> None:
    """Go through the whole queue, and cancel each Celery task with one of these ids or stamps."""
    args = {"terminate": terminate, "stamps": dict.fromkeys(stamps, True)}
    for status in ("delayed", "waiting", *(("running", "forwarded") if terminate else ())):
        after, last = b"0", b""
        while after != last:
            cursor = {"status": status, "after": after.decode(), "last": last.decode()}
            after, last = call(script("celery/sweep", keys, args | cursor, ids))


def _as_new(task: CeleryTask) -> NewTask:
    replies, route = as_bytes(task.options.reply_to), _TO_CELERY if task.envelope else _NOWHERE
    task_id = task.id.encode()
    return NewTask(task.options, task.input, task_id, replies, task.envelope, route, task.times)
