"""The calls that a producer makes, and the results that it reads."""

import hashlib
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec

from ..base.errors import QueueFull, TaskRejected
from ..base.records import WorkerCounts
from .keys import Keys
from .redis.calls import MAX_TASKS, Argument, Call, T, command, raw, uncopied
from .redis.scripts import script
from .wire import read_fields, read_private_replies, rejection

Result = tuple[dict[str, str], bytes]
"""A result's fields, which its neighbours may share, and its output."""

WireOptions = tuple[str, ...]
"""The names and values of a task's options, in turn."""

BLOCK_MS = 1000
_RECALL_WAIT_S = 1.0
UNSTARTED = {"delayed", "waiting"}
AWAY = "away"
"""What a look-up tells of a task that is at a later stage of its chain."""
FINAL = {"ok", "error", "rejected", "expired", "cancelled"}


class Admitted(NamedTuple):
    """What became of the tasks of one call."""

    refused: dict[int, TaskRejected]
    """By index."""
    packs: list[tuple[int, int]]
    """For the rows that share an entry: the index of the first, and their count."""


class Arrivals(NamedTuple):
    """What one read of a private reply stream brought."""

    cursor: bytes
    results: list[tuple[bytes, Result]]
    largest_entry: int
    caught_up: bool


class ChunkPage(NamedTuple):
    """Consecutive chunks of a streaming task."""

    epoch: int
    codec: str
    chunks: list[bytes]
    more: bool
    after_end: bool = False
    """The task had ended before this page was read."""


class Cancellation(NamedTuple):
    """What cancelling one task came to."""

    state: str
    """cancelled, ended (in another way, before) or missing."""
    still_held: Call[int] | None
    """Asks whether the worker that held the task unstarted has yet to let go of it."""


def encode_options(options: WireOptions) -> bytes:
    """The options as a script takes them. The Python clients always send msgpack."""
    return msgspec.json.encode(("codec", "msgpack", *options))


def admitted_one(refusal: list[bytes]) -> Admitted:
    """Read the reply of a script that admits one thing: nothing, or a code and a message."""
    texts = [text.decode(errors="replace") for text in refusal]
    return Admitted({0: rejection(*texts)} if texts else {}, [])


def admit(
    keys: Keys, reply: str, options: WireOptions, tasks: Sequence[tuple[bytes, bytes]]
) -> Call[Admitted]:
    """Admit (id, msgpack input) pairs."""
    args: list[Argument] = [reply, encode_options(options)]
    sha1 = hashlib.sha1
    for task_id, payload in tasks:
        args += task_id, sha1(payload, usedforsecurity=False).hexdigest()[:16], uncopied(payload)
    call = script("producer/admit", keys, args, lambda refused: Admitted(_refusals(refused), []))
    return call._replace(if_full=partial(_all_refused, len(tasks)))


def admit_rows(
    keys: Keys, reply: str, options: WireOptions, stem: bytes, inputs: Sequence[bytes]
) -> Call[Admitted]:
    """Admit msgpack inputs under the ids that `row_ids` makes of a stem, which must be new."""
    args: list[Argument] = [reply, encode_options(options), stem + b"/"]
    args += *inputs[:-1], uncopied(inputs[-1])  # Only the last of a page can be large.
    call = script(
        "producer/admit_rows", keys, args, lambda got: Admitted(_refusals(got[0]), got[1])
    )
    return call._replace(if_full=partial(_all_refused, len(inputs)))


def wait_for_replicas(keys: Keys, count: int) -> list[Call[Any]]:
    """The last answer is how many replicas have all that went before it in the trip."""
    # WAIT covers only this connection's writes, and a task that is sent again makes none.
    write = Call(("HINCRBY", keys.state, "waits", 1), raw, if_full=raw)
    return [write, command("WAIT", count, BLOCK_MS, blocks_s=BLOCK_MS / 1000)]


def admit_inbox(keys: Keys) -> Call[int]:
    return script("producer/admit_inbox", keys, (), int)


def look_up(keys: Keys, ids: Sequence[bytes], reply: str = "") -> Call[list[Result | str | None]]:
    """For each id: its result, its status until then, or None. The answer may stop short."""
    return script("producer/look_up", keys, (reply, *ids), _results_or_statuses)


def read_chunks(keys: Keys, task_id: bytes, epoch: int, seq: int) -> Call[ChunkPage | None]:
    """None if the task does not stream."""

    def parse(reply: list[Any]) -> ChunkPage | None:
        return ChunkPage(reply[0], reply[1].decode(), reply[2], bool(reply[3])) if reply else None

    return script("producer/read_chunks", keys, (task_id, epoch, seq), parse)


def cancel(keys: Keys, ids: Sequence[bytes]) -> Call[list[Cancellation]]:
    """The answer may stop short."""
    return script("producer/cancel", keys, ids, _cancellations)


def await_recalls(still_held: Iterable[Call[int]], call: Callable[[Call[int]], int]) -> None:
    """Give workers a moment to drop the cancelled tasks that they hold and have not started."""
    give_up_at = time.monotonic() + _RECALL_WAIT_S
    for ask in still_held:
        while time.monotonic() < give_up_at and call(ask):
            time.sleep(0.002)


def for_each(ids: Sequence[bytes], ask: Callable[[Sequence[bytes]], list[T]]) -> Iterator[T]:
    """An answer for every id, from as many calls as it takes of one that may stop short."""
    done = 0
    while done < len(ids):
        answers = ask(ids[done : done + MAX_TASKS])
        done += len(answers)
        yield from answers


def forget(keys: Keys, ids: Sequence[bytes]) -> Call[None]:
    return script("producer/forget", keys, ids)


def drop_records(keys: Keys, ids: Sequence[bytes]) -> Call[Any]:
    """A cheaper `forget`, for tasks that are known to have ended, and to have no chunks."""
    return command("UNLINK", *map(keys.record, ids))


def drop_packs(keys: Keys, ids: Sequence[bytes]) -> Call[Any]:
    """Free the results of all rows that ended in these packs."""
    return command("UNLINK", *map(keys.pack, ids))


def workers(keys: Keys) -> Call[tuple[list[WorkerCounts], bool]]:
    """The live workers, and whether the queue is paused."""

    def parse(reply: list[Any]) -> tuple[list[WorkerCounts], bool]:
        live = [msgspec.json.decode(counts, type=WorkerCounts) for _, counts in reply[0]]
        return live, bool(reply[1])

    return script("producer/workers", keys, (), parse)


def private_reply_name() -> str:
    return f"{{open}}{secrets.token_urlsafe(9)}"


def read_results(keys: Keys, reply: str, after: bytes, count: int) -> Call[Arrivals]:
    """Wait for entries on a private reply stream."""

    def arrivals(streams: list[Any] | None) -> Arrivals:
        entries, largest = streams[0][1] if streams else [], 0
        results: list[tuple[bytes, Result]] = []
        for _, flat in entries:
            fields, outputs = read_private_replies(flat)
            results += [(task_id, (fields, output)) for task_id, output in outputs]
            largest = max(largest, sum(map(len, flat)))
        return Arrivals(
            entries[-1][0] if entries else after, results, largest, len(entries) < count
        )

    read = ("XREAD", "COUNT", count, "BLOCK", BLOCK_MS, "STREAMS", keys.results(reply), after)
    return Call(read, arrivals, blocks_s=BLOCK_MS / 1000)


def trim_results(keys: Keys, reply: str, read_to: bytes) -> Call[Any]:
    ms, _, sequence = read_to.partition(b"-")
    return command("XTRIM", keys.results(reply), "MINID", b"%s-%d" % (ms, int(sequence) + 1))


def mark_results(keys: Keys, reply: str, marker: bytes) -> Call[Any]:
    """Put a result with the id `marker` at the stream's end. The answer is None if it is closed."""
    entry = (b'["status","ok"]', b"", marker, b"")
    return Call(("XADD", keys.results(reply), "NOMKSTREAM", "*", *entry), raw, lambda _: None)


def drop_results(keys: Keys, reply: str) -> Call[Any]:
    return command("UNLINK", keys.results(reply))


def _results_or_statuses(reply: list[Any]) -> list[Result | str | None]:
    return [
        (read_fields(one[0]), one[1]) if isinstance(one, list) else one and one.decode()
        for one in reply
    ]


def _refusals(reply: list[Any]) -> dict[int, TaskRejected]:
    return {
        index: rejection(code.decode(), message.decode(errors="replace"))
        for index, code, message in reply
    }


def _all_refused(count: int, full: QueueFull) -> Admitted:
    return Admitted({index: QueueFull(str(full), full.code) for index in range(count)}, [])


def _cancellations(reply: list[list[bytes]]) -> list[Cancellation]:
    return [
        Cancellation(state.decode(), command("SISMEMBER", *recall) if recall else None)
        for state, *recall in reply
    ]
