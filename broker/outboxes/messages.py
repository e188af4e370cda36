"""The calls on a queue's outboxes, and the messages in them. See lua/lib/results/outboxes.lua."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import msgspec

from ...base.options import Options, decode_options
from ..entries import Route, ids_of
from ..keys import Keys
from ..payloads import Payloads, decode_column
from ..redis.calls import Call, command, scan_all
from ..redis.scripts import script
from ..results import read_fields

CELERY = "celery "
"""The destination of the results that go to Celery's backend."""


class Outbox(NamedTuple):
    """What the name of an outbox says of all its messages."""

    name: bytes
    kind: str
    """stage, result, cancel, notice or celery."""
    queue: str
    tenant: bytes

    @classmethod
    def named(cls, name: bytes) -> Self:
        kind, queue, _, tenant = name.split(b" ", 3)
        return cls(name, kind.decode(), queue.decode(), tenant)


class Message(NamedTuple):
    """The result of neighbouring tasks, with what its destination needs to know of their entry."""

    serial: int
    """That of its first task. The others' follow on."""
    entry: str
    total: int
    first: int
    options: Options
    route: Route
    encoded_fields: bytes
    outputs: Payloads
    ids: list[bytes]
    envelopes: list[bytes]
    traceparents: list[bytes]
    """This column is that of the whole entry."""

    @property
    def length(self) -> int:
        return self.outputs.length

    @property
    def last_serial(self) -> int:
        return self.serial + self.length - 1

    def fields(self) -> dict[str, str]:
        return read_fields(self.encoded_fields)

    def part(self, first: int, count: int) -> "Message":
        """The message for `count` of its tasks, from the entry's offset `first`."""
        if count == self.length:
            return self
        skipped = first - self.first
        return self._replace(
            serial=self.serial + skipped,
            first=first,
            outputs=self.outputs.slice(skipped, count),
            ids=self.ids[skipped : skipped + count],
            envelopes=self.envelopes[skipped : skipped + count],
        )


class Page(NamedTuple):
    """The first messages of an outbox that has been leased, or else when one is due."""

    outbox: Outbox | None
    messages: list[Message]
    due_in_s: float = 0.0


def take(keys: Keys, lease_s: float, destination: str | None = None) -> Call[Page]:
    """Lease the outbox that is due next, of one destination or else of any queue.

    What is not acknowledged within the lease goes to the next caller, so it is never lost.
    """
    args = {"lease_ms": round(lease_s * 1000), "destination": destination}
    return script("outbox/take", keys, args, parse=read_page)


def acknowledge(
    keys: Keys, outbox: Outbox, through: int, pause_s: float = 0, pauses_all: bool = False
) -> Call[None]:
    """Remove the tasks up to a serial, and end the lease.

    The outbox is due again after `pause_s`, as are all of its destination if it `pauses_all`.
    """
    pause_ms = math.ceil(pause_s * 1000)
    args = {"through": through, "pause_ms": pause_ms, "neighbour": outbox.queue or None}
    args["destination_pause_ms"] = pause_ms if pauses_all else 0
    return script("outbox/acknowledge", keys, args, [outbox.name])


def read(keys: Keys, outbox: Outbox, index: int, with_outputs: bool) -> Call[list[Message]]:
    """A page of messages from an index on, with no lease."""
    args = {"index": index, "with_data": with_outputs}
    return script("outbox/read", keys, args, [outbox.name], lambda r: [_message(*m) for m in r])


def purge(keys: Keys, outbox: Outbox, through: int) -> Call[tuple[int, bool]]:
    """The answer is how many tasks were dropped, and whether more are left up to that serial."""
    args = {"through": through}
    return script("outbox/purge", keys, args, [outbox.name], lambda r: (r[0], bool(r[1])))


def neighbours(keys: Keys) -> Call[list[str]]:
    return script("outbox/neighbours", keys, parse=lambda names: [*map(bytes.decode, names)])


def all_outboxes(keys: Keys, call: Callable[[Call[Any]], Any]) -> Iterator[Outbox]:
    def members(key: str | bytes) -> set[bytes]:
        pages = scan_all(lambda at: call(command("ZSCAN", key, at, "COUNT", 1000)))
        return {member for page in pages for member in page[::2]}

    for destination in sorted(members(keys.outboxes) | {CELERY.encode()}):
        yield from map(Outbox.named, sorted(members(keys.outboxes_for(destination))))


def read_page(reply: list[Any]) -> Page:
    name, found = reply
    if name is None:
        return Page(None, [], math.inf if found < 0 else found / 1000)
    return Page(Outbox.named(name), [_message(*message) for message in found])


def _message(
    serial: int, delivered: int, name: bytes, total: int, first: int, *rest: Any
) -> Message:
    options, route, fields, ids, traceparents, envelopes, offsets, data = rest
    outputs = Payloads(offsets, data)
    whole = Message(
        *(serial, name.decode(), total, first, decode_options(options)),
        route=msgspec.convert(msgspec.msgpack.decode(route) or {}, Route),
        encoded_fields=fields,
        outputs=outputs,
        ids=ids_of(name, first, outputs.length, ids),
        envelopes=decode_column(envelopes),
        traceparents=decode_column(traceparents),
    )
    return whole.part(first + delivered, outputs.length - delivered)
