"""The calls that take results out of a queue's outboxes, and put them in Celery's backend.

A bridge claims a page at a time, so several deliver side by side. What it leaves unacknowledged for
a lease goes to any bridge, so a result may come twice, but is never lost.
"""

import secrets
from collections.abc import Iterator, Sequence
from itertools import count, repeat
from typing import Any, NamedTuple

from ..keys import Keys
from ..outboxes import messages
from ..redis.calls import Call, command, pages
from ..redis.scripts import script

_WAIT_S = 0.2


class Reply(NamedTuple):
    """One task's result, on its way to Celery's backend."""

    serial: int
    entry: str
    offset: int
    id: bytes
    fields: dict[str, str]
    output: bytes
    envelope: bytes
    """Empty for a retried dead letter."""


class Claim(NamedTuple):
    """A page of results, which lies in an outbox of its own."""

    token: str
    outbox: bytes
    replies: list[Reply]


class StoredResult(NamedTuple):
    """A result as Celery's backend holds it."""

    key: bytes
    json: bytes
    kept_s: int
    """0 for ever."""


def outboxes_key(keys: Keys) -> str:
    """It exists while any result has yet to be delivered."""
    return keys.prefix + "outboxes:celery "


def wait(keys: Keys) -> Call[Any]:
    """Block for a moment, or until there are new results. They wake just one bridge."""
    return command("BZPOPMIN", keys.prefix + "celery:due", str(_WAIT_S), blocks_s=_WAIT_S)


def claim(keys: Keys, lease_s: float) -> Call[Claim | None]:
    """The answer is None if no result is due."""
    token = secrets.token_hex(8)

    def parse(reply: list[Any]) -> Claim | None:
        outbox, page, _ = messages.read_page(reply)
        replies = [one for message in page for one in _replies(message)]
        return Claim(token, outbox.name, replies) if outbox and replies else None

    args = {"claim": token, "lease_ms": round(lease_s * 1000)}
    return script("celery/claim", keys, args, parse=parse)


def acknowledge(
    keys: Keys, claimed: Claim, through: int, lease_s: float, puts_off: bool = False
) -> Call[bool]:
    """Remove the results up to a serial, and renew the lease. The answer is whether any are left.

    With `puts_off`, the last of them stays, and comes again when the lease has ended.
    """
    args = {"claim": claimed.token, "through": through, "puts_off": puts_off}
    args["lease_ms"] = round(lease_s * 1000)
    return script("celery/acknowledge", keys, args, [claimed.outbox], bool)


def store(keys: Keys, results: Sequence[StoredResult]) -> Iterator[Call[None]]:
    for page in pages(results, lambda result: len(result.json)):
        blobs = [blob for result in page for blob in (result.key, result.json)]
        yield script("celery/store", keys, {"kept_s": [result.kept_s for result in page]}, blobs)


def _replies(message: messages.Message) -> Iterator[Reply]:
    places = count(message.serial), repeat(message.entry), count(message.first), message.ids
    results = repeat(message.fields()), message.outputs.items(), message.envelopes or repeat(b"")
    return map(Reply, *places, *results)
