"""The calls on a queue's dead letters. lua/lib/dead_letters.lua writes them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..base.options import Options, as_bytes, decode_options
from . import entries
from .entries import NewEntry, Route
from .keys import Keys
from .payloads import Payloads
from .producer import Refusals, read_refusal
from .redis.calls import Call, command
from .redis.scripts import script
from .results import read_fields


class DeadLetter(NamedTuple):
    """A task that used up its attempts, with the result that it ended in."""

    entry_id: bytes
    id: str
    input: bytes
    options: Options
    result: dict[str, str]
    replies: bytes
    is_celerys: bool

    @property
    def codec(self) -> str:
        return self.options.codec

    @property
    def tenant(self) -> str:
        return as_bytes(self.options.tenant).decode(errors="replace")


def read_all(keys: Keys, call: Callable[[Call[Any]], Any]) -> Iterator[DeadLetter]:
    """Those there now, oldest first. One that is retried and dies again is not met twice."""
    key, start = keys.dead_letters, b"-"
    newest = call(command("XREVRANGE", key, "+", "-", "COUNT", 1))
    while newest and (found := call(command("XRANGE", key, start, newest[0][0], "COUNT", 16))):
        yield from (_letter(*one) for one in found)
        start = b"(" + found[-1][0]


def revive(keys: Keys, letter: DeadLetter) -> tuple[str, Call[Refusals]]:
    """A new id for the letter's task, and the call that admits it with fresh attempts.

    It keeps its other options and its reply streams, but no ttl or delay.
    """
    entry = NewEntry(
        next(entries.new_names()),
        replace(letter.options, ttl=None, delay=0),
        Payloads.of([letter.input]),
        letter.replies,
        entries.digests_of([letter.input]),
        route=Route(celery=letter.is_celerys),
    )
    args = {"letter": letter.entry_id.decode(), "entry": entry.header()}
    call = script("admin/revive", keys, args, entry.blobs(), read_refusal)
    return entry.task_ids()[0].decode(), call


def delete(keys: Keys, letter: DeadLetter) -> Call[int]:
    return command("XDEL", keys.dead_letters, letter.entry_id)


def _letter(entry_id: bytes, flat: list[bytes]) -> DeadLetter:
    fields = {name.decode(): value for name, value in zip(flat[::2], flat[1::2], strict=True)}
    options = decode_options(fields["options"])
    return DeadLetter(
        entry_id,
        fields["id"].decode(errors="replace"),
        fields["input"],
        replace(options, traceparent=fields["traceparent"].decode() or options.traceparent),
        read_fields(fields["result"]),
        fields["replies"],
        bool(fields["celery"]),
    )
