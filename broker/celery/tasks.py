"""The calls that take a Celery task in, and its result out again.

Results come back on one private reply stream for each queue, which all bridges share.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from ..keys import Keys
from ..redis.calls import MAX_TASKS, Argument, Call, command, pages
from ..redis.scripts import script

REPLY = b"{celery}"


class CeleryTask(NamedTuple):
    """A Celery message, in the form in which it is admitted."""

    fingerprint: str
    """Of the whole message."""
    id: str
    input: bytes
    """With a fault: what a dead letter should keep, or nothing."""
    request: bytes
    """Comes back with the result. Empty if the message names no caller."""
    options: Mapping[str, str] = {}
    eta_ms: int = 0
    expires_ms: int = 0
    fault: str = ""
    stamps: Sequence[str] = ()
    """A digest of each stamp that it can be revoked by."""

    @property
    def weight(self) -> int:
        """About how many bytes it takes to Redis."""
        options = sum(len(name) + len(value) for name, value in self.options.items())
        return len(self.input) + len(self.request) + options


class StoredResult(NamedTuple):
    """A result as Celery's backend holds it."""

    key: bytes
    json: bytes
    kept_ms: int
    """0 for ever."""


class Verdicts(NamedTuple):
    """What admission made of some messages, and the room that the queue has left."""

    room: int
    verdicts: list[str]
    """For each task: taken, refused, known (it has come before) or full. It may stop short."""


def admit(keys: Keys, tasks: Sequence[CeleryTask]) -> Call[Verdicts]:
    args: list[Argument] = [REPLY]
    for one in tasks:
        options = msgspec.json.encode([*chain.from_iterable(one.options.items())])
        args += one.fingerprint, one.id, one.input, one.request, options
        args += (
            " ".join(one.stamps),
            one.eta_ms,
            one.expires_ms,
            one.fault.encode(errors="backslashreplace"),
        )
    return script("celery/admit", keys, args, lambda r: Verdicts(r[0], [*map(bytes.decode, r[1])]))


def as_cancelled(task: CeleryTask) -> CeleryTask:
    """What admission ends as cancelled. A faulty message is refused, as it would have been."""
    return task if task.fault else task._replace(input=b"", fault="{cancelled}")


def first_name(keys: Keys, name: str) -> list[Call[Any]]:
    """Remember the queue's first task name, unless it has one. The last reply is that name."""
    field = keys.state, "celery_first_name"
    return [command("HSETNX", *field, name), command("HGET", *field)]


def request_of(keys: Keys, task_id: bytes) -> Call[bytes | None]:
    return command("HGET", keys.prefix + "celery:requests", task_id)


def scan_requests(keys: Keys, cursor: bytes) -> Call[tuple[bytes, dict[bytes, bytes]]]:
    """A page of the requests of tasks whose results have not been delivered, by task id."""
    words = "HSCAN", keys.prefix + "celery:requests", cursor, "COUNT", MAX_TASKS
    return Call(words, lambda r: (r[0], dict(zip(r[1][::2], r[1][1::2], strict=True))))


def store(keys: Keys, results: Sequence[StoredResult]) -> Iterator[Call[None]]:
    for page in pages(results, lambda result: len(result.json)):
        yield script("celery/store", keys, [word for result in page for word in result])


def remember_revoked(keys: Keys, ids: Sequence[bytes]) -> Call[None]:
    return script("celery/revoke", keys, ("celery:revoked", *ids))


def remember_revoked_stamps(keys: Keys, digests: Sequence[str]) -> Call[None]:
    return script("celery/revoke", keys, ("celery:revoked_stamps", *digests))


def revoked(keys: Keys, most: int) -> Call[list[bytes]]:
    """The ids that were revoked last."""
    return command("ZRANGE", keys.prefix + "celery:revoked", -most, -1)


def recognize(keys: Keys, ids: Sequence[bytes]) -> Call[list[int]]:
    """For each id, 1 if it came from Celery. The answer may stop short."""
    return script("celery/recognize", keys, (REPLY, *ids[:MAX_TASKS]))
