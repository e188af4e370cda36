"""The calls that a producer makes, and the results that it reads.

These functions do no I/O. Each returns a `Call`, which a connection runs. A script that gets many
ids may answer for only the first of them, so that it does not block Redis for long. `for_each` then
asks again for the rest.
"""

import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec

from ..base.errors import QueueFull, TaskRejected
from ..base.options import Options, decode_options
from ..base.records import WorkerCounts
from .entries import NewEntry, blobs_of, ids_of
from .keys import Keys
from .limits import Limits, decode_limits
from .payloads import Payloads
from .redis.calls import MAX_TASKS, Call, T, command, raw
from .redis.scripts import script
from .results import Result, read_fields, rejection

BLOCK_MS = 1000
RECALL_WAIT_S, RECALL_POLL_S = 1.0, 0.002
"""How long a canceller waits for workers to let go of its tasks, and how often it looks."""
UNSTARTED = {"delayed", "waiting"}
FORWARDED = "forwarded"
"""What a look-up tells of a task that is at a later stage of its chain."""

Refusals = dict[int, TaskRejected]
"""The tasks of one call that were not admitted, by their index among all of its tasks."""


class Range(msgspec.Struct, frozen=True):
    """Neighbouring tasks of an entry."""

    entry: str
    first: int
    count: int


class Arrival(NamedTuple):
    """The results of neighbouring tasks that differ only in their outputs."""

    fields: dict[str, str]
    ids: list[bytes]
    outputs: list[bytes]


class Arrivals(NamedTuple):
    """What one read of a private reply stream brought."""

    cursor: bytes
    results: list[Arrival]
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
    """The outcome of cancelling one task."""

    state: str
    """cancelled, ended (in another way, before) or missing."""
    recalled: list[Range]
    """The task, if a worker holds it unstarted and has yet to let go of it."""


class Stage(NamedTuple):
    """The queue and the id that a task has at a later stage of its chain."""

    queue: str
    id: bytes


class Unended(NamedTuple):
    """What Redis tells of a task that has not ended."""

    options: Options
    """Its `ttl` and `delay` are the times that remain."""
    stage: Stage | None


def stage_name(origin: str, stage: int) -> str:
    """The name of the entry that holds a chain's tasks at a later stage. The offsets stay."""
    return f"{origin}>{stage}"


def read_refusal(refusal: list[bytes]) -> Refusals:
    """Read the reply of a script that admits one thing: nothing, or a code and a message."""
    texts = [text.decode(errors="replace") for text in refusal]
    return {0: rejection(*texts)} if texts else {}


def admit(keys: Keys, entries: Sequence[NewEntry], reply: str, retry_s: float) -> Call[Refusals]:
    """Admit entries, and keep the private stream `reply` open.

    The call may be repeated for `retry_s`, and admits each task once even if it has ended since.
    """
    receipt = {"receipt_ms": round(1000 * retry_s)}
    args = {"keep_open": reply, "entries": [entry.header() | receipt for entry in entries]}
    counts = [entry.inputs.length for entry in entries]
    call = script("producer/admit", keys, args, blobs_of(entries), partial(_refusals, counts))
    return call._replace(if_full=partial(_all_refused, sum(counts)))


def wait_for_replicas(keys: Keys, count: int) -> list[Call[Any]]:
    """Calls to end a round trip with. The last answers how many replicas have its writes."""
    # WAIT covers only this connection's writes, and a task that is sent again makes none.
    write = Call(("HINCRBY", keys.state, "waits", 1), raw, if_full=raw)
    return [write, command("WAIT", count, BLOCK_MS, blocks_s=BLOCK_MS / 1000)]


def look_up(keys: Keys, ids: Sequence[bytes], reply: str = "") -> Call[list[Result | str | None]]:
    """Look up each id: its result if it has ended, else its status, or None if it is unknown.

    The answer may cover only the first ids.
    """
    return script("producer/look_up", keys, {"reply": reply}, ids, _results_or_statuses)


def describe(keys: Keys, task_id: bytes) -> Call[Unended | None]:
    """Fetch a task's options and stage. The answer is None if it has ended or is unknown."""
    return script("producer/describe", keys, None, [task_id], lambda r: r and _unended(*r))


def read_chunks(keys: Keys, task_id: bytes, epoch: int, seq: int) -> Call[ChunkPage | None]:
    """Read a task's chunks from `seq` on. The answer is None if the task does not stream."""

    def parse(reply: list[Any]) -> ChunkPage | None:
        return ChunkPage(reply[0], reply[1].decode(), reply[2], bool(reply[3])) if reply else None

    return script("producer/read_chunks", keys, {"epoch": epoch, "seq": seq}, [task_id], parse)


def cancel(keys: Keys, ids: Sequence[bytes]) -> Call[list[Cancellation]]:
    """Cancel tasks. The answer may cover only the first ids."""
    return script("producer/cancel", keys, None, ids, _cancellations)


def still_held(keys: Keys, ranges: Sequence[Range]) -> Call[int]:
    """Count the cancelled or purged tasks in these ranges that a worker still holds."""
    return script("producer/still_held", keys, {"ranges": ranges})


def for_each(items: Sequence[Any], ask: Callable[[Sequence[Any]], list[T]]) -> Iterator[T]:
    """Yield an answer for every item. `ask` is called again for those that it leaves out."""
    done = 0
    while done < len(items):
        answers = ask(items[done : done + MAX_TASKS])
        done += len(answers)
        yield from answers


def forget(keys: Keys, runs: Sequence[tuple[bytes, int]], cancel: bool = False) -> Call[list[None]]:
    """Free the tasks that have ended. With `cancel`, the others are cancelled first.

    Each run is a first id and a count, as `entries.neighbours` makes them. The answer has a None
    for each run that was done, and may cover only the first runs.
    """
    args = {"counts": [count for _, count in runs], "cancel": cancel}
    ids = [task_id for task_id, _ in runs]
    return script("producer/forget", keys, args, ids, lambda done: [None] * done)


def limits(keys: Keys) -> Call[Limits]:
    return script("producer/limits", keys, parse=decode_limits)


def count_running(keys: Keys) -> Call[int]:
    return Call(("HGET", keys.state, "running"), lambda count: int(count or 0))


def workers(keys: Keys) -> Call[tuple[list[WorkerCounts], bool]]:
    """The live workers, and whether the queue is paused."""

    def parse(reply: list[Any]) -> tuple[list[WorkerCounts], bool]:
        live = [msgspec.json.decode(counts, type=WorkerCounts) for _, counts in reply[0]]
        return live, bool(reply[1])

    return script("producer/workers", keys, parse=parse)


def private_reply_name() -> str:
    return f"{{client}}{secrets.token_urlsafe(9)}"


def read_results(keys: Keys, reply: str, after: bytes, count: int) -> Call[Arrivals]:
    """Wait for entries on a private reply stream."""

    def arrivals(streams: list[Any] | None) -> Arrivals:
        found = streams[0][1] if streams else []
        results = [_arrival(*flat[1::2]) for _, flat in found]
        largest = max((sum(map(len, flat)) for _, flat in found), default=0)
        return Arrivals(found[-1][0] if found else after, results, largest, len(found) < count)

    read = ("XREAD", "COUNT", count, "BLOCK", BLOCK_MS, "STREAMS", keys.results(reply), after)
    return Call(read, arrivals, blocks_s=BLOCK_MS / 1000)


def trim_results(keys: Keys, reply: str, read_to: bytes) -> Call[Any]:
    ms, _, sequence = read_to.partition(b"-")
    return command("XTRIM", keys.results(reply), "MINID", b"%s-%d" % (ms, int(sequence) + 1))


def mark_results(keys: Keys, reply: str, marker: bytes) -> Call[Any]:
    """Put a result with the id `marker` at the stream's end. The answer is None if it is closed."""
    offsets = Payloads.of([b""]).offsets
    entry = (
        "fields",
        '["status","ok"]',
        "address",
        marker,
        "ids",
        "",
        "offsets",
        offsets,
        "data",
        "",
    )
    return Call(("XADD", keys.results(reply), "NOMKSTREAM", "*", *entry), raw, lambda _: None)


def drop_results(keys: Keys, reply: str) -> Call[Any]:
    return command("UNLINK", keys.results(reply))


def _arrival(fields: bytes, address: bytes, chosen: bytes, offsets: bytes, data: bytes) -> Arrival:
    name, _, first = address.rpartition(b".")
    outputs = Payloads(offsets, data).items()
    return Arrival(read_fields(fields), ids_of(name, int(first), len(outputs), chosen), outputs)


def _unended(
    name: bytes, offset: int, stage: int, stored: bytes, trace: bytes, delay_ms: int, ttl_ms: int
) -> Unended:
    options = decode_options(stored)
    options = msgspec.structs.replace(
        options,
        traceparent=trace.decode() or options.traceparent,
        delay=delay_ms / 1000,
        ttl=None if ttl_ms is None else ttl_ms / 1000,
    )
    if not stage:
        return Unended(options, None)
    (task_id,) = ids_of(stage_name(name.decode(), stage).encode(), offset, 1)
    return Unended(options, Stage(options.then[stage - 1], task_id))


def _results_or_statuses(reply: list[Any]) -> list[Result | str | None]:
    return [
        (read_fields(one[0]), one[1]) if isinstance(one, list) else one and one.decode()
        for one in reply
    ]


def _refusals(counts: list[int], reply: list[Any]) -> Refusals:
    return {
        sum(counts[:entry]) + offset: rejection(code.decode(), message.decode(errors="replace"))
        for entry, first, count, code, message in reply
        for offset in range(first, first + count)
    }


def _all_refused(count: int, full: QueueFull) -> Refusals:
    return {index: QueueFull(str(full), full.code) for index in range(count)}


def _cancellations(reply: list[list[Any]]) -> list[Cancellation]:
    return [
        Cancellation(state.decode(), [Range(held[0].decode(), held[1], 1)] if held else [])
        for state, *held in reply
    ]
