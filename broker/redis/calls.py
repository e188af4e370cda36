"""Redis commands as values, so that several can travel in one round trip."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

from ...base.errors import QueueFull

T = TypeVar("T")
Argument = bytes | memoryview | str | int
Command = tuple[Argument, ...]

MAX_TASKS = 128
MAX_BYTES = 2**20
"""What one call carries at most, so that no script blocks Redis for long."""


class Call(NamedTuple, Generic[T]):
    """One command, and the function that turns its reply into an answer. It is safe to repeat."""

    command: Command
    parse: Callable[[Any], T]
    if_full: Callable[[QueueFull], T] | None = None
    """Makes the answer if Redis is at its maxmemory. If it is None, the whole round trip fails."""
    blocks_s: float = 0
    """How long the command asks Redis to hold back its reply."""


def raw(reply: Any) -> Any:
    return reply


def command(*words: Argument, blocks_s: float = 0) -> Call[Any]:
    return Call(words, raw, None, blocks_s)


def uncopied(payload: bytes) -> bytes | memoryview:
    """Prepare a payload as a command's argument, so that a large one is sent without a copy."""
    return payload if len(payload) < MAX_BYTES else memoryview(payload)


def scan_all(scan_from: Callable[[bytes], tuple[bytes, T]]) -> Iterator[T]:
    """Every page of a SCAN, HSCAN or ZSCAN. `scan_from` returns the next cursor and one page."""
    cursor = None
    while cursor != b"0":
        cursor, page = scan_from(cursor or b"0")
        yield page


def pages(items: Sequence[T], weigh: Callable[[T], int]) -> Iterator[Sequence[T]]:
    """Cut items into pages that each fit one call. An item over the byte cap ends its page."""
    start = 0
    while page := items[start : start + MAX_TASKS]:
        count = bisect_left(list(accumulate(map(weigh, page))), MAX_BYTES) + 1
        yield page[:count]
        start += min(count, len(page))
