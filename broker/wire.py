"""How tasks and results lie in Redis, as lua/lib/queue.lua and lua/lib/results.lua write them."""

import math
from functools import lru_cache
from typing import NamedTuple

import msgspec

from ..base.errors import QueueFull, TaskRejected


class Terms(NamedTuple):
    """A task's options. Times are seconds on Redis's clock."""

    since: float
    expires: float
    codec: str
    priority: int
    tenant: bytes
    size: int
    batch_key: bytes
    instance: str


def read_body(body: bytes) -> tuple[Terms, bytes, bytes]:
    """A stored task's terms, id and input."""
    newline = body.index(b"\n")
    id_end = newline + 3 + 256 * body[newline + 1] + body[newline + 2]
    return _read_terms(body[:newline]), body[newline + 3 : id_end], body[id_end:]


@lru_cache(maxsize=256)
def _read_terms(encoded: bytes) -> Terms:
    # Latin-1 carries any bytes through JSON unchanged.
    values = msgspec.json.decode(encoded.decode("latin-1"))
    since, codec, priority, tenant, size, batch_key, instance, expires, *_ = values
    return Terms(
        since / 1000,
        expires / 1000 if expires else math.inf,
        codec,
        priority,
        tenant.encode("latin-1"),
        int(size),
        batch_key.encode("latin-1"),
        instance.encode("latin-1").decode(),
    )


def read_fields(encoded: bytes) -> dict[str, str]:
    """A result's fields, but for its id and output."""
    flat = msgspec.json.decode(encoded.decode(errors="replace"))
    return dict(zip(flat[::2], flat[1::2], strict=True))


def rejection(code: str, message: str) -> TaskRejected:
    return (QueueFull if code == "queue_full" else TaskRejected)(message, code)
