"""The calls on jobs. lua/lib/jobs/jobs.lua describes how they are stored."""

import secrets
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

import msgspec

from ..base.options import Options, decode_options, encode_options
from . import entries
from .keys import Keys
from .payloads import Payloads
from .producer import Refusals, read_refusal
from .redis.calls import Argument, Call, uncopied
from .redis.scripts import script
from .results import read_fields


class JobStatus(TypedDict):
    """Where a job stands. Once it is cancelled, the rows that never ran count as failed."""

    id: str
    """The job's id."""
    state: Literal["incomplete", "running", "done", "cancelled"]
    """It is `incomplete` until Redis has every row, and `done` once every row has ended."""
    total: int
    """The number of rows."""
    ok: int
    """The rows that have succeeded."""
    failed: int
    """The rows that have failed."""
    eta_s: float | None
    """The seconds left at its recent pace. None while that is unknown, or nothing can run."""
    model_version: NotRequired[str]
    """The version of all its outputs so far. It is left out if they have none, or several."""
    error: NotRequired[str]
    """Why jitney has stopped the job, if it has."""
    paused_until: NotRequired[str]
    """While its tenant is over a budget: when the period ends, in ISO 8601."""


class JobInfo(NamedTuple):
    """All that Redis tells of a job but its rows. Times are seconds on Redis's clock."""

    status: JobStatus
    tenant: str
    metadata: bytes
    created_at: float
    ended_at: float | None
    expires_at: float | None
    """None while it runs."""
    options: Options
    retries: int
    """How often its failed rows have been run again."""


class UploadPage(NamedTuple):
    """Neighbouring rows of an upload: encoded inputs, or one row that has failed already."""

    first: int
    inputs: list[bytes]
    kept: list[bytes]
    failure: tuple[str, str] | None = None
    """Its code and message. Its input is then empty."""


class ResultRun(NamedTuple):
    """The results of neighbouring rows, which differ only in their outputs."""

    first: int
    fields: dict[str, str]
    outputs: list[bytes]


class ResultPage(NamedTuple):
    """What one read of a job's results brought."""

    status: JobStatus
    end: int
    """The row at which the next read starts. Those before it that are in no run have no result."""
    runs: list[ResultRun]
    kept_pages: int
    """How many pages of the upload had bytes to keep."""


class Cancelled(NamedTuple):
    """What one call to cancel a job has done."""

    rows: int
    has_more: bool
    """Some of its rows are still under way, and another call would cancel more of them."""


def create(keys: Keys, job_id: str, options: Options, metadata: bytes) -> Call[Refusals]:
    of_rows = msgspec.structs.replace(options, notify="")
    blobs = encode_options(options), encode_options(of_rows), metadata
    return script("job/create", keys, {"id": job_id}, blobs, read_refusal)


def upload(keys: Keys, job_id: str, page: UploadPage) -> Call[Refusals]:
    args = {"id": job_id, "first": page.first, "count": len(page.inputs)}
    args["bytes"] = sum(map(len, page.inputs))
    blobs: list[Argument] = [b"", b""]
    if any(page.kept):
        blobs[0] = msgspec.msgpack.encode((page.first, page.kept))
    if page.failure:
        code, message = page.failure
        blobs[1] = msgspec.json.encode(["status", "rejected", "code", code, "error", message])
    row = page.first
    for inputs in entries.split(page.inputs):
        blobs.append(uncopied(Payloads.of(inputs).encode(b"%d" % row)))
        row += len(inputs)
    return script("job/upload", keys, args, blobs, read_refusal)


def start(keys: Keys, job_id: str, total: int) -> Call[Refusals]:
    return script("job/start", keys, {"id": job_id, "total": total}, parse=read_refusal)


def cancel(keys: Keys, job_id: str, delete: bool = False) -> Call[Cancelled]:
    args = {"id": job_id, "delete": delete}
    return script("job/cancel", keys, args, parse=lambda r: Cancelled(r[0], bool(r[1])))


def retry(keys: Keys, job_id: str) -> Call[int | None]:
    """The answer is how many rows will run again, or None if the job is not done."""
    args = {"id": job_id, "token": secrets.token_hex(8)}
    return script("job/retry", keys, args, parse=lambda count: None if count < 0 else count)


def annotate(keys: Keys, job_id: str, old: bytes, new: bytes, drop_results: bool) -> Call[bool]:
    args = {"id": job_id, "drop_results": drop_results}
    return script("job/annotate", keys, args, (old, new), bool)


def describe(keys: Keys, ids: Sequence[str]) -> Call[list[JobInfo | None]]:
    args = {"ids": ids}
    return script("job/describe", keys, args, parse=lambda r: [one and _info(one) for one in r])


def scan(keys: Keys, cursor: bytes) -> Call[tuple[bytes, dict[str, str]]]:
    return scan_index(keys.jobs, cursor)


def scan_index(key: str, cursor: bytes) -> Call[tuple[bytes, dict[str, str]]]:
    """The next cursor, and some tenants by id. The first and the last cursor is 0."""

    def parse(reply: list[Any]) -> tuple[bytes, dict[str, str]]:
        return reply[0], dict(member.decode().split(" ", 1) for member in reply[1][::2])

    return Call(("ZSCAN", key, cursor, "COUNT", 1000), parse)


def stored_bytes(keys: Keys, tenant: str) -> Call[int]:
    return Call(("HGET", keys.job_bytes, f" {tenant}"), lambda total: int(total or 0))


def read_results(keys: Keys, job_id: str, row: int, skip_unended: bool) -> Call[ResultPage | None]:
    def parse(reply: list[Any] | None) -> ResultPage | None:
        if reply is None:
            return None
        status, end, runs, kept_pages = reply
        return ResultPage(_status(status), end, [_run(*run) for run in runs], kept_pages)

    args = {"id": job_id, "row": row, "skip_unended": skip_unended}
    return script("job/read", keys, args, parse=parse)


def read_kept(keys: Keys, job_id: str, pages: range) -> Call[dict[int, bytes]]:
    """The bytes that were kept with the rows of some pages, by row."""

    def parse(reply: list[bytes | None]) -> dict[int, bytes]:
        found = map(msgspec.msgpack.decode, filter(None, reply))
        return {row: kept for first, page in found for row, kept in enumerate(page, first)}

    return Call(("HMGET", keys.job(job_id), *(f"k{page}" for page in pages)), parse)


def _status(encoded: bytes) -> JobStatus:
    status = msgspec.json.decode(encoded)
    ordered = {name: status[name] for name in JobStatus.__annotations__ if name in status}
    return msgspec.convert(ordered, JobStatus)


def _info(reply: list[Any]) -> JobInfo:
    status, tenant, metadata, created, ended, expires, options, retries = reply
    times = created / 1000, ended and ended / 1000, expires and expires / 1000
    options = decode_options(options)
    return JobInfo(_status(status), tenant.decode(), metadata, *times, options, retries)


def _run(first: int, stored: bytes) -> ResultRun:
    outputs, fields = Payloads.decode(stored)
    return ResultRun(first, read_fields(fields), outputs.items())
