"""Moves what is kept of tasks that have ended: results, chunks and dead letters."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from ...base.options import Options, encode_options
from ..entries import NewEntry, Route, new_names
from ..payloads import Payloads
from ..redis.calls import pages
from ..results import read_fields
from . import layout_1
from .layout_1 import Record
from .steps import Steps

_MAX_RESULTS_PER_ENTRY = 8
"""Each is a range of its own, and a look-up reads all the ranges of an entry."""
_LETTER_COST = 8
_names = new_names()


def read_logs(steps: Steps, ids: Sequence[bytes]) -> list[bytes | None]:
    """The first item of each task's list of chunks, which had its epoch, a space and its codec."""
    return steps.read_each("LINDEX", [steps.key(b"chunks:" + one) for one in ids], 0)


def move_chunks(steps: Steps, task_id: bytes, address: str, log: bytes | None) -> dict[str, Any]:
    """Returns what the task's range needs to know of them."""
    if not log:
        return {}
    steps.write("LPOP", steps.key(b"chunks:" + task_id))
    steps.rename(b"chunks:" + task_id, f"chunks:{address}".encode())
    steps.rename(b"states:" + task_id, f"resume:{address}".encode())
    return {"epoch": int(log.split()[0]) or None}


def streaming(options: Options, log: bytes | None) -> Options:
    """Only its chunks tell whether a task streams whose options are gone."""
    return replace(options, stream=True, codec=log.split()[1].decode()) if log else options


def move_records(steps: Steps, ids: Sequence[bytes]) -> None:
    """Move the results in the keys `task:ID`. Those of jobs' rows are with their jobs by now."""
    keys = {task_id: steps.key(b"task:" + task_id) for task_id in ids}
    sizes = dict(zip(ids, steps.read_each("STRLEN", [*keys.values()]), strict=True))
    for page in pages(ids, sizes.__getitem__):
        own = [keys[task_id] for task_id in page]
        found = steps.read("MGET", *own), steps.read_each("PEXPIRETIME", own)
        alike: dict[Any, list[tuple[bytes, Record, int]]] = defaultdict(list)
        for task_id, encoded, expires, log in zip(
            page, *found, read_logs(steps, page), strict=True
        ):
            record = encoded and layout_1.read_record(encoded)
            if record and record.fields and expires > 0 and not _is_jobs(task_id, record):
                alike[record.replies, log].append((task_id, record, expires))
            else:
                steps.write("UNLINK", keys[task_id])
                steps.may_commit()
        for (_, log), ended in alike.items():
            for start in range(0, len(ended), _MAX_RESULTS_PER_ENTRY):
                _move_results(steps, ended[start : start + _MAX_RESULTS_PER_ENTRY], log)


def move_pack_results(steps: Steps, pack_id: bytes, default_expiry: int) -> None:
    """The hash had two fields for each run of rows: their fields and lengths, and their outputs."""
    key = steps.key(b"pack:" + pack_id)
    expires = steps.read("PEXPIRETIME", key)
    for first in filter(bytes.isdigit, steps.read("HKEYS", key)):
        head, joined = steps.read("HMGET", key, first, first + b":outputs")
        if head:
            fields, _, lengths = head.rpartition(b"\n")
            outputs = layout_1.split_joined(lengths, joined)
            ids = layout_1.row_ids(pack_id, int(first), len(outputs))
            entry = NewEntry(next(_names), Options(), Payloads.of(outputs), ids=ids)
            only = _ended(0, len(ids), fields, expires if expires > 0 else default_expiry)
            steps.add_entry(entry, [only], [fields])
            steps.write("HDEL", key, first, first + b":outputs")
            steps.may_commit()
    steps.write("UNLINK", key)


def move_dead_letters(steps: Steps) -> None:
    """They keep the times in their stream ids, from which dead_ttl_s counts."""
    for page in steps.stream(b"dead"):
        for stream_id, (_, body, _, names, _, result) in page:
            task, replies = layout_1.read_task(body), layout_1.read_replies(names)
            options = encode_options(replace(task.terms.options, reply_to=replies.reply_to))
            died_ms = int(stream_id.partition(b"-")[0])
            letter: dict[str, Any] = {"kind": "dead_letter", "died_ms": died_ms}
            letter["source"] = {"celery": replies.celery} | (layout_1.job_route(task.id) or {})
            steps.add(letter, (task.id, task.input, options, replies.public, result), _LETTER_COST)
            steps.write("XDEL", steps.key(b"dead"), stream_id)
            steps.may_commit()


def _is_jobs(task_id: bytes, record: Record) -> bool:
    return record.replies.job and bool(layout_1.job_route(task_id))


def _move_results(
    steps: Steps, ended: Sequence[tuple[bytes, Record, int]], log: bytes | None
) -> None:
    ids, records, _ = zip(*ended, strict=True)
    replies, ranges = records[0].replies, []
    entry = NewEntry(
        next(_names),
        streaming(Options(), log),
        Payloads.of([record.output for record in records]),
        replies.public,
        b"".join([record.digest for record in records]),
        ids,
        route=Route(celery=replies.celery),
    )
    for offset, (task_id, record, expires) in enumerate(ended):
        chunks = move_chunks(steps, task_id, f"{entry.name}.{offset}", log)
        ranges.append(_ended(offset, 1, record.fields, expires) | chunks)
    steps.add_entry(entry, ranges, [record.fields for record in records])
    steps.write("UNLINK", *(steps.key(b"task:" + task_id) for task_id in ids))
    steps.may_commit()


def _ended(first: int, count: int, fields: bytes, expires: int) -> dict[str, Any]:
    status = read_fields(fields)["status"]
    place = {"first": first, "count": count, "run": first}
    return place | {"state": "ended", "status": status, "expires": expires}
