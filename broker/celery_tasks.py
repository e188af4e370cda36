"""The calls that take a Celery task in, and its result out again.

Results come back on one private reply stream for each queue, which all bridges share.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from .keys import Keys
from .producer import FINAL
from .scripts import Argument, Call, command, pages, raw, script
from .wire import read_fields

_REPLY = "{celery}"
_BLOCK_MS = 200


class Entrant(NamedTuple):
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


class Admission(NamedTuple):
    room: int
    verdicts: list[str]
    """For each entrant: taken, refused, known (it has come before) or full."""


class Reply(NamedTuple):
    entry_id: bytes
    id: bytes
    fields: dict[str, str]
    output: bytes
    request: bytes | None
    """None once its links have been sent, and for a retried dead letter."""


class Collected(NamedTuple):
    cursor: bytes
    more: bool
    entry_ids: list[bytes]
    replies: list[Reply]


def admit(keys: Keys, entrants: Sequence[Entrant]) -> Call[Admission]:
    args: list[Argument] = [_REPLY]
    for one in entrants:
        options = msgspec.json.encode([*chain.from_iterable(one.options.items())])
        args += one.fingerprint, one.id, one.input, one.request, options
        args += one.eta_ms, one.expires_ms, one.fault.encode(errors="backslashreplace")
    return script(
        "celery_admit",
        keys,
        args,
        lambda reply: Admission(reply[0], [*map(bytes.decode, reply[1])]),
    )


def wait(keys: Keys, cursor: bytes) -> Call[Any]:
    """Block for a moment, or until there is a result after `cursor`."""
    return command("XREAD", "COUNT", 1, "BLOCK", _BLOCK_MS, "STREAMS", keys.results(_REPLY), cursor)


def collect(keys: Keys, bridge: str, lease_s: float, own_again: bool) -> Call[Collected]:
    args = (keys.results(_REPLY), bridge, round(lease_s * 1000), int(own_again))
    return script("celery_collect", keys, args, _collected)


def acknowledge(keys: Keys, entry_ids: Sequence[bytes], ids: Sequence[bytes]) -> Call[None]:
    args: list[Argument] = [keys.results(_REPLY), len(entry_ids), *entry_ids, *ids]
    return script("celery_acknowledge", keys, args, raw)


def store(keys: Keys, ttl_s: float, results: Sequence[tuple[bytes, bytes]]) -> Iterator[Call[None]]:
    """Put (id, JSON) pairs in Celery's result backend."""
    for page in pages(results, lambda result: len(result[1])):
        yield script("celery_store", keys, (round(ttl_s * 1000), *chain.from_iterable(page)), raw)


def remember_revoked(keys: Keys, ids: Sequence[bytes]) -> Call[None]:
    return script("celery_revoke", keys, ids, raw)


def revoked(keys: Keys, most: int) -> Call[list[bytes]]:
    """The ids that were revoked last."""
    return command("ZRANGE", keys.declared[0].removesuffix("state") + "celery:revoked", -most, -1)


def recognize(keys: Keys, ids: Sequence[bytes]) -> Iterator[Call[list[bytes]]]:
    """The answers hold those of the ids that came from Celery."""
    for page in pages(ids, len):
        yield script("celery_recognize", keys, (_REPLY, *page), raw)


def _collected(reply: list[Any]) -> Collected:
    cursor, more, entries = reply
    replies = []
    for entry_id, flat, requests in entries:
        fields = read_fields(flat[0])
        if fields["status"] in FINAL:
            tasks = zip(flat[2::2], flat[3::2], requests, strict=True)
            replies += [Reply(entry_id, id_, fields, *rest) for id_, *rest in tasks]
    return Collected(cursor, bool(more), [entry[0] for entry in entries], replies)
