"""How layout 1 stored its values, and what each of them is in the present layout."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import msgspec

from ...base.options import PRIORITIES, Options, as_bytes, as_text
from ...base.values.codec import WITH_TIMES
from ..entries import DEFAULT_REPLY

JOBS_REPLY = b"{open}jobs"
_CELERY_REPLY = b"{celery}"
_UNPINNED = "{rows}"
"""Packs and chains were pinned to this instance, which no worker had."""
_JOB_ROW = re.compile(rb"(\w+)\.(\d+)/(\d+)")
_STRING_HEADS = {0xD9: 2, 0xDA: 3, 0xDB: 5}
_FALSE = 0xC2


class Terms(NamedTuple):
    """What was stored with a task's input. Times are ms on Redis's clock."""

    options: Options
    since: int
    deadline: int
    rows: int
    """The count of a pack's rows, or 0 for a task."""
    place: int
    """The ticket that a row had in the pack which it has left, or 0."""


class Task(NamedTuple):
    """An entry of `line`, `parked` or `dead`. A pack's input is all those of its rows."""

    terms: Terms
    id: bytes
    input: bytes


class Replies(NamedTuple):
    """Who had asked for a task's result. Clients' private streams are left out."""

    public: bytes = b""
    celery: bool = False
    job: bool = False

    @property
    def reply_to(self) -> str:
        return as_text(self.public.partition(b" ")[0].removeprefix(DEFAULT_REPLY))


class Record(NamedTuple):
    """The key `task:ID`. It has a ticket until the task ends, and then a result."""

    digest: bytes = bytes(8)
    replies: Replies = Replies()
    ticket: int = 0
    result_ttl: float | None = None
    fields: bytes = b""
    output: bytes = b""


class Chain(NamedTuple):
    """A field of `routes`, for a task with `then` or `notify`, or for a later stage."""

    options: Options
    serial: int
    stage: int
    """0 until its first handover."""
    origin: str
    """Empty unless it is a later stage."""


def terms_of(values: Sequence[Any]) -> Terms:
    """The list may end after 9 items, and has false for what is not set."""
    since, codec, priority, tenant, size, batch_key, instance, deadline, stream, *rest = values
    padded: list[Any] = [*rest, *[False] * 7]
    kept_ms, traceparent, rows, place, then, notify, keeps_times = padded[:7]
    options = Options(
        codec=WITH_TIMES if keeps_times else codec,
        priority=PRIORITIES[priority],
        tenant=tenant,
        size=int(size) // (rows or 1),
        batch_key=batch_key,
        instance="" if instance == _UNPINNED else instance,
        result_ttl=kept_ms / 1000 if kept_ms else None,
        stream=bool(stream),
        traceparent=traceparent or "",
        then=queues_named(then or ""),
        notify=queue_named(notify or ""),
    )
    return Terms(options, since, deadline, int(rows), int(place))


def read_task(body: bytes) -> Task:
    """Its terms as JSON, a newline, the length of its id in two bytes, its id, and its input."""
    newline = body.index(b"\n")
    id_end = newline + 3 + 256 * body[newline + 1] + body[newline + 2]
    return Task(_read_terms(body[:newline]), body[newline + 3 : id_end], body[id_end:])


@lru_cache(maxsize=256)
def _read_terms(encoded: bytes) -> Terms:
    return terms_of(json.loads(as_text(encoded)))


@lru_cache(maxsize=256)
def read_replies(joined: bytes) -> Replies:
    names = joined.split()
    public = [name for name in names if name == DEFAULT_REPLY or not name.startswith(b"{")]
    return Replies(b" ".join(public), _CELERY_REPLY in names, JOBS_REPLY in names)


def read_record(encoded: bytes) -> Record:
    padded: list[Any] = [*read_values(encoded), None]
    hex_digest, names, ticket, fields, last = padded[:5]
    digest, replies = bytes.fromhex(hex_digest.decode()) or bytes(8), read_replies(names)
    if ticket:
        return Record(digest, replies, int(ticket), last and last / 1000)
    return Record(digest, replies, 0, None, *present_result(fields, last or b""))


def read_chain(encoded: bytes) -> Chain:
    stored = msgspec.msgpack.decode(encoded, type=dict[str, msgspec.Raw])
    values = {name: next(read_values(bytes(raw))) for name, raw in stored.items()}
    texts = {name: as_text(value) for name, value in values.items() if isinstance(value, bytes)}
    options = Options(
        priority=PRIORITIES[values["priority"]],
        tenant=texts["tenant"],
        traceparent=texts["traceparent"],
        then=queues_named(texts.get("queues", "")),
        notify=queue_named(texts.get("notify", "")),
    )
    serial, stage = int(values.get("serial", 0)), values.get("stage", 0)
    return Chain(options, serial, stage, texts.get("home", ""))


def read_values(encoded: bytes) -> Iterator[Any]:
    """Lua's msgpack values in a row. Its strings may be any bytes, which msgspec does not read.

    Only the last value may be other than a string or false.
    """
    at = 0
    while at < len(encoded):
        kind = encoded[at]
        if 0xA0 <= kind < 0xC0:
            start, length = at + 1, kind - 0xA0
        elif kind in _STRING_HEADS:
            start = at + _STRING_HEADS[kind]
            length = int.from_bytes(encoded[at + 1 : start])
        elif kind == _FALSE:
            start, length = at + 1, 0
        else:
            yield msgspec.msgpack.decode(encoded[at:])
            return
        at = start + length
        yield kind != _FALSE and encoded[start:at]


def split_joined(lengths: bytes, joined: bytes) -> list[bytes]:
    """Inputs and outputs of rows were joined, with a JSON list of their lengths."""
    bounds = pairwise(accumulate(json.loads(lengths), initial=0))
    return [joined[start:end] for start, end in bounds]


def row_ids(first_id: bytes, skipped: int, count: int) -> list[bytes]:
    """The id of a row was a stem, a slash and a number."""
    stem, _, number = first_id.rpartition(b"/")
    return [b"%s/%d" % (stem, int(number) + skipped + offset) for offset in range(count)]


def job_route(row_id: bytes) -> dict[str, Any] | None:
    """The job and the row's number in it. None for a row's dead letter that was sent again."""
    found = _JOB_ROW.fullmatch(row_id)
    return {"job": found[1].decode(), "row": int(found[2]) + int(found[3])} if found else None


def read_fields(encoded: bytes) -> dict[str, str]:
    """A result's fields, in a form from which `encode_fields` gets the same bytes back."""
    flat = json.loads(as_text(encoded))
    return dict(zip(flat[::2], flat[1::2], strict=True))


def encode_fields(fields: dict[str, str]) -> bytes:
    flat = [word for pair in fields.items() for word in pair]
    return as_bytes(json.dumps(flat, ensure_ascii=False, separators=(",", ":")))


def present_result(encoded: bytes, output: bytes) -> tuple[bytes, bytes]:
    """A result's fields and output. Celery's had a second output, which kept its times."""
    if b'"exact_output"' not in encoded:
        return encoded, output
    fields = read_fields(encoded)
    exact = base64.b64decode(fields.pop("exact_output", ""))
    return encode_fields(fields), exact or output


def envelope_of(request: bytes | None) -> bytes:
    """A Celery request had the task's call in its first error callback."""
    if not request or b'"jitney_call"' not in request:
        return request or b""
    fields = json.loads(request)
    if fields.get("errbacks"):
        call = fields["errbacks"][0].pop("jitney_call", None)
        fields["call"] = call if isinstance(call, dict) else None  # A producer could set it too.
    return json.dumps(fields).encode()


def queue_named(name: str) -> str:
    """Scripts let some names through that no queue can have. They were mended on delivery."""
    return re.sub(r"\s", "\ufffd", as_bytes(name).decode(errors="replace"))


def queues_named(names: str) -> tuple[str, ...]:
    return tuple(queue_named(name) for name in names.split(" ") if name)


def entry_name(queue: str, ticket: int) -> str:
    """Later stages are named after it, so it must differ from all names of other queues."""
    return f"{_digest(queue)}t{ticket}"


def chain_name(origin: str, serial: int | str) -> str:
    """The entry of a chain that has left its origin. Each queue on its way knows its serial."""
    return f"{_digest(origin)}c{serial}"


@lru_cache(maxsize=256)
def _digest(queue: str) -> str:
    return hashlib.sha1(queue.encode(), usedforsecurity=False).hexdigest()[:12]
