"""Finding, retrying and deleting a queue's dead letters.

lua/lib/results/dead_letters.lua writes them.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from ...base.errors import TaskNotFound, TaskRejected
from ...base.options import Options, as_bytes, decode_options
from .. import entries
from ..entries import NewEntry, Route
from ..keys import Keys
from ..payloads import Payloads
from ..producer import read_refusal
from ..redis.calls import MAX_TASKS, Call, command
from ..redis.scripts import script
from ..results import read_fields


class Head(NamedTuple):
    """What is read of every dead letter to choose among them."""

    serial: int
    id: str
    tenant: bytes
    code: str
    error_type: str
    error: str
    """The start of its message."""

    @property
    def died_at(self) -> float:
        """In seconds on Redis's clock, to the millisecond."""
        return self.serial // 1000 / 1000


class Selection(NamedTuple):
    """Which dead letters are meant. They must match all that is given."""

    ids: Collection[str] = ()
    tenant: str | None = None
    error_type: str | None = None
    """Or a code, since a crash has no type."""
    since: float = 0
    """A time in seconds on Redis's clock."""

    def matches(self, head: Head) -> bool:
        return (
            (not self.ids or head.id in self.ids)
            and (self.tenant is None or head.tenant == as_bytes(self.tenant))
            and self.error_type in (None, head.error_type, head.code)
        )


class Source(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a dead letter's task was part of."""

    celery: bool = False
    job: str = ""
    row: int | None = None
    first_queue: str = ""
    """That of its chain, if it was a later stage."""
    retry_of: str = ""
    """The id that it first had, if it is a dead letter that was retried and has failed again."""


class DeadLetter(NamedTuple):
    """A task that has failed, with the result that it ended in."""

    head: Head
    input: bytes
    options: Options
    result: dict[str, str]
    replies: bytes
    source: Source

    @property
    def id(self) -> str:
        return self.head.id

    @property
    def codec(self) -> str:
        return self.options.codec

    @property
    def tenant(self) -> str:
        return self.head.tenant.decode(errors="replace")


_ALL = Selection()


class DeadLetters:
    """The dead letters of one queue. `call` sends a call to its server."""

    def __init__(self, keys: Keys, call: Callable[[Call[Any]], Any]) -> None:
        self._keys, self._call = keys, call

    def heads(self, selection: Selection = _ALL) -> Iterator[Head]:
        """Those there now, oldest first. One that is retried and dies again is not met twice."""
        after, last = str(round(selection.since * 1e6)), ""
        while after != last:
            reply = self._call(script("dead/heads", self._keys, {"after": after, "last": last}))
            after, last = reply[0].decode(), reply[1].decode()
            yield from filter(selection.matches, (_head(*values) for values in reply[2]))

    def read(self, heads: Iterable[Head]) -> Iterator[DeadLetter]:
        """The whole letters, but for those that have gone meanwhile."""
        for head in heads:
            if values := self._call(command("LRANGE", self._keys.dead_letter(head.serial), 5, -1)):
                yield _letter(head, *values)

    def revive(self, letter: DeadLetter) -> str:
        """Admit the letter's task with fresh attempts, delete the letter, and return the new id.

        It keeps its other options and its reply streams, but no ttl or delay. Raises TaskRejected,
        or TaskNotFound if the letter has gone.
        """
        if letter.head.code == "invalid_task":
            raise TaskRejected("it is a malformed message; send it again mended, and purge it")
        entry = NewEntry(
            next(entries.new_names()),
            replace(letter.options, ttl=None, delay=0),
            Payloads.of([letter.input]),
            letter.replies,
            entries.digests_of([letter.input]),
            route=Route(celery=letter.source.celery, retry_of=letter.source.retry_of or letter.id),
        )
        args = {"serial": str(letter.head.serial), "entry": entry.header()}
        call = script("dead/revive", self._keys, args, entry.blobs(), read_refusal)
        for refusal in self._call(call).values():
            raise TaskNotFound(str(refusal)) if refusal.code == "not_found" else refusal
        return entry.task_ids()[0].decode()

    def delete(self, serials: Iterable[int]) -> int:
        """Returns how many there were."""
        deleted, rest = 0, iter(serials)
        while page := [*islice(rest, MAX_TASKS)]:
            deleted += self._call(script("dead/delete", self._keys, None, page))
        return deleted


def _head(serial: bytes, task_id: bytes, tenant: bytes, *failure: bytes) -> Head:
    code, error_type, error = (text.decode(errors="ignore") for text in failure)
    return Head(int(serial), task_id.decode(errors="replace"), tenant, code, error_type, error)


def _letter(head: Head, *values: bytes) -> DeadLetter:
    result, encoded_options, traceparent, replies, source, payload = values
    options = decode_options(encoded_options)
    return DeadLetter(
        head,
        payload,
        replace(options, traceparent=traceparent.decode() or options.traceparent),
        read_fields(result),
        replies,
        msgspec.convert(msgspec.msgpack.decode(source) or {}, Source),
    )
