"""The calls that a producer makes, and the results that it reads."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from ..base.errors import QueueFull, TaskRejected
from .keys import Keys
from .scripts import Argument, Call, command, raw, script

Fields = list[bytes]
"""A result as Redis gives it: names and values in turn."""

BLOCK_MS = 1000
_FINAL = {b"ok", b"error", b"rejected", b"expired", b"cancelled"}


class Cancellation(NamedTuple):
    state: str
    """cancelled, ended (in another way, before) or missing."""
    still_held: Call[int] | None
    """Asks whether the worker that held the task unstarted has yet to let go of it."""


def admit(
    keys: Keys, reply: str, options: Mapping[str, str], tasks: Sequence[tuple[bytes, bytes]]
) -> Call[dict[int, TaskRejected]]:
    """Admit (id, msgpack input) pairs. The answer holds the refusals, by index."""
    fields = [text for pair in options.items() for text in pair]
    args: list[Argument] = [reply, msgspec.json.encode(["codec", "msgpack", *fields])]
    sha1 = hashlib.sha1
    for task_id, payload in tasks:
        args += task_id, sha1(payload, usedforsecurity=False).hexdigest()[:20], payload
    return script("admit", keys, args, _refusals)


def wait_for_replicas(keys: Keys, count: int) -> list[Call[Any]]:
    """The last answer is how many replicas have all that went before it in the trip."""
    # WAIT covers only this connection's writes, and a task that is sent again makes none.
    return [command("HINCRBY", keys.declared[0], "waits", 1), command("WAIT", count, BLOCK_MS)]


def admit_inbox(keys: Keys) -> Call[int]:
    return script("admit_inbox", keys, (), int)


def look_up(keys: Keys, ids: Sequence[bytes], reply: str = "") -> Call[list[Fields | bytes | None]]:
    """The answer may stop short of the last id, but never of the first."""
    return script("look_up", keys, (reply, *ids), raw)


def cancel(keys: Keys, ids: Sequence[bytes]) -> Call[list[Cancellation]]:
    return script("cancel", keys, ids, _cancellations)


def forget(keys: Keys, ids: Sequence[bytes]) -> Call[Any]:
    """Drop the records of tasks that have ended."""
    return command("UNLINK", *map(keys.record, ids))


def read_results(keys: Keys, reply: str, after: bytes, count: int) -> list[Call[Any]]:
    """Drop what was read from a private reply stream, and wait for more.

    The last answer is a list of (entry id, fields). Fields start with id, any output, and status.
    """
    stream = keys.results(reply)
    time, _, sequence = after.partition(b"-")
    read = ("XREAD", "COUNT", count, "BLOCK", BLOCK_MS, "STREAMS", stream, after)
    return [
        command("XTRIM", stream, "MINID", b"%s-%d" % (time, int(sequence) + 1)),
        Call(read, lambda streams: streams[0][1] if streams else []),
    ]


def final_results(entries: list[Any]) -> Iterator[tuple[bytes, Fields]]:
    """Task ids and results. Other statuses are skipped: a newer worker may publish them."""
    for _, fields in entries:
        if fields[5 if fields[2] == b"output" else 3] in _FINAL:
            yield fields[1], fields


def drop_results(keys: Keys, reply: str) -> Call[Any]:
    return command("UNLINK", keys.results(reply))


def pairs(fields: Fields) -> Iterator[tuple[bytes, bytes]]:
    alternating = iter(fields)
    return zip(alternating, alternating, strict=True)


def rejection(code: bytes, message: bytes) -> TaskRejected:
    kind = QueueFull if code == b"queue_full" else TaskRejected
    return kind(message.decode(errors="replace"), code.decode())


def _refusals(reply: list[Any]) -> dict[int, TaskRejected]:
    return {index: rejection(code, message) for index, code, message in reply}


def _cancellations(reply: list[list[bytes]]) -> list[Cancellation]:
    return [
        Cancellation(state.decode(), command("SISMEMBER", *recall) if recall else None)
        for state, *recall in reply
    ]
