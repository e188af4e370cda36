"""Calls: Redis commands as values, so that several can travel in one trip."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, Generic, NamedTuple, Self, TypeVar

import msgspec
from redis.exceptions import NoScriptError

from ..base.errors import QueueFull
from ..config import QueueSettings
from . import bundle
from .connection import Command
from .keys import LAYOUT, Keys

T = TypeVar("T")
Argument = bytes | str | int

MOST_TASKS = 128
MOST_BYTES = 8 * 2**20
"""What one call carries at most, so that no script blocks Redis for long."""


class Call(NamedTuple, Generic[T]):
    command: tuple[Argument, ...]
    parse: Callable[[Any], T]
    if_full: Callable[[QueueFull], T] | None = None
    """The answer if Redis is at its maxmemory. Without one, that fails the whole trip."""


class Reload(NamedTuple):
    """What must be sent when Redis has forgotten the scripts, as it does at every restart."""

    commands: list[Command]
    replies: list[Any]
    places: list[int]

    @classmethod
    def needed(cls, commands: list[Command], replies: list[Any]) -> Self | None:
        if NoScriptError not in map(type, replies):
            return None
        missing = [at for at, reply in enumerate(replies) if type(reply) is NoScriptError]
        # Plain commands, such as WAIT, must follow the scripts that they came after.
        later = range(missing[0], len(commands))
        places = [at for at in later if at in missing or commands[at][0] != "EVALSHA"]
        loads = [("SCRIPT", "LOAD", source(name)) for name in bundle.names()]
        return cls(loads + [commands[at] for at in places], replies, places)

    def mend(self, again: list[Any]) -> None:
        """Put the replies to `commands` in the places of those that were missed."""
        for at, reply in zip(self.places, again[-len(self.places) :], strict=True):
            self.replies[at] = again[0] if isinstance(again[0], Exception) else reply


def raw(reply: Any) -> Any:
    return reply


def command(*words: Argument) -> Call[Any]:
    return Call(words, raw)


def script(name: str, keys: Keys, args: Iterable[Argument], parse: Callable[[Any], T]) -> Call[T]:
    return Call(("EVALSHA", digest(name), "2", *keys.declared, *args), parse)


def pages(items: Sequence[T], weigh: Callable[[T], int]) -> Iterator[Sequence[T]]:
    """Cut items into runs that fit one call. An item over the byte cap ends its run."""
    for first in range(0, len(items), MOST_TASKS):
        page = items[first : first + MOST_TASKS]
        start = weight = 0
        if sum(map(weigh, page)) > MOST_BYTES:
            for end, item in enumerate(page[:-1], 1):
                weight += weigh(item)
                if weight >= MOST_BYTES:
                    yield page[start:end]
                    start, weight = end, 0
        yield page[start:]


def encode_limits(settings: QueueSettings, celery: bool = False) -> bytes:
    """The settings that scripts apply, whoever calls them."""
    return msgspec.json.encode(
        {
            "max_queue_size": settings.max_queue_size,
            "max_tenant_share": settings.max_tenant_share,
            "max_batch_size": settings.max_batch_size,
            "max_input_bytes": settings.max_input_bytes,
            "max_attempts": settings.max_attempts,
            "result_ttl_ms": round(settings.result_ttl_s * 1000),
            "dead_ttl_ms": round(settings.dead_ttl_s * 1000),
            "celery": celery,
            "weighted": bool(settings.tenant_weights),
        }
    )


@cache
def source(name: str) -> str:
    defaults = encode_limits(QueueSettings()).decode()
    return bundle.bundle(name, f"local LAYOUT, DEFAULT_LIMITS = {LAYOUT}, '{defaults}'")


@cache
def digest(name: str) -> str:
    return hashlib.sha1(source(name).encode(), usedforsecurity=False).hexdigest()
