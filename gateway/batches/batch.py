"""One batch: its job, and what the gateway notes about it in that job's metadata."""

import math
import re
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, Self

import msgspec

from ...broker.jobs import JobInfo
from ...client.core.session import Session
from ...client.jobs.control import Jobs
from .. import limits
from ..inference.openai.answers import Json
from .results import ResultLine, ResultLines
from .shapes import Endpoint, FileObject, window_seconds

_NAME = r"(?P<job>[0-9a-z]{1,64})_(?P<queue>(?:[0-9a-f]{2})+)"
BATCH_ID = re.compile(f"batch_{_NAME}")
RESULT_FILE_ID = re.compile(f"file-{_NAME}_(?P<kind>output|error)")
"""Both hold the queue's name in hex, so that any gateway finds the job with no index."""
_ABANDONED = "the gateway stopped while it was creating the batch; create it again"


class _Cached(msgspec.Struct):
    """An answer's `prompt_tokens_details`."""

    cached_tokens: int = 0


class _Reasoning(msgspec.Struct):
    """An answer's `completion_tokens_details`."""

    reasoning_tokens: int = 0


class _Usage(msgspec.Struct):
    """The token counts of one answer, under a chat's names or those of the Responses API."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _Cached | None = None
    completion_tokens_details: _Reasoning | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    input_tokens_details: _Cached | None = None
    output_tokens_details: _Reasoning | None = None


class Summary(msgspec.Struct):
    """What a pass over the results of a batch that has ended found."""

    lines: dict[str, int]
    """The count of each kind, `output` or `error`, that has any."""
    files: dict[str, int]
    """The size of each file that has lines and is not deleted."""
    usage: Json


class Notes(msgspec.Struct, tag="openai_batch"):
    """The metadata of a batch's job. The counts are those of requests, not rows."""

    endpoint: Endpoint
    input_file_id: str
    metadata: dict[str, str] | None
    total: int = 0
    refused: int = 0
    summary: Summary | None = None
    completion_window: str | None = None
    """None for a batch that version 0.2 made, which never expires."""
    is_overdue: bool = False
    """Set just before its job is cancelled because the window has passed."""
    alive_at: float | None = None
    """When the gateway that creates it last renewed its lease. None if version 0.2 made it."""
    is_abandoned: bool = False
    """Set just before its job is cancelled because that lease has lapsed."""


class Batch(NamedTuple):
    """A batch as Redis had it at one moment."""

    jobs: Jobs
    blocking: Session
    """For the thread that reads its results."""
    queue: str
    job: JobInfo
    notes: Notes

    @classmethod
    def of(cls, jobs: Jobs, blocking: Session, queue: str, job: JobInfo) -> Self | None:
        """None for a job that is no batch."""
        try:
            return cls(jobs, blocking, queue, job, msgspec.json.decode(job.metadata, type=Notes))
        except msgspec.DecodeError:
            return None

    @property
    def job_id(self) -> str:
        return self.job.status["id"]

    @property
    def id(self) -> str:
        return batch_id(self.queue, self.job_id)

    @property
    def expires_at(self) -> float | None:
        window = self.notes.completion_window
        return self.job.created_at + window_seconds(window) if window else None

    @property
    def has_expired(self) -> bool:
        return self.notes.is_overdue and self._state == "cancelled" and not self._failure

    @property
    def is_late(self) -> bool:
        """Whether it still runs after its window."""
        return self._state == "running" and (self.expires_at or math.inf) < time.time()

    @property
    def has_lapsed(self) -> bool:
        """Whether its gateway has died while creating it, and it has yet to be ended for that."""
        if self.notes.is_abandoned:
            return not self.job.ended_at
        alive_at = self.notes.alive_at or self.job.created_at
        return self._state == "incomplete" and alive_at + limits.UPLOAD_PAUSE_S < time.time()

    @property
    def was_abandoned(self) -> bool:
        return self.notes.is_abandoned and self._state == "cancelled"

    @property
    def needs_summary(self) -> bool:
        return bool(self.job.ended_at) and not self.notes.summary

    @property
    def status(self) -> str:
        """It stays in progress until it has a summary, so that a poll ends with the files' ids."""
        if not self.notes.summary:
            return "validating" if self._state == "incomplete" else "in_progress"
        if self._failure:
            return "failed"
        if self._state == "done":
            return "completed"
        return "expired" if self.has_expired else "cancelled"

    @property
    def _state(self) -> str:
        return self.job.status["state"]

    @property
    def _failure(self) -> str | None:
        return _ABANDONED if self.was_abandoned else self.job.status.get("error")

    async def annotate(self, notes: Notes, drop_results: bool = False) -> None:
        """This does nothing if the notes have changed meanwhile, so the caller looks again."""
        old, new = self.job.metadata, msgspec.json.encode(notes)
        await self.jobs.annotate(self.job_id, old, new, drop_results)

    def lines(self) -> ResultLines:
        return ResultLines(self.blocking, self.job, self.notes.endpoint, self.has_expired)

    def file(self, kind: str) -> FileObject | None:
        sizes = self.notes.summary.files if self.notes.summary else {}
        if kind not in sizes:
            return None
        times = int(self.job.ended_at or 0), int(self.job.expires_at or 0)
        name = f"{self.id}_{kind}.jsonl"
        return FileObject(result_file_id(self.id, kind), sizes[kind], *times, name, "batch_output")

    def shown(self) -> Json:
        """The batch as OpenAI describes one."""
        notes, status = self.notes, self.status
        began, ended = int(self.job.created_at), self.job.ended_at and int(self.job.ended_at)
        has_lines = notes.summary.lines if notes.summary else {}
        stopped = [{"code": "stopped", "message": self._failure, "line": None, "param": None}]
        return {
            "id": self.id,
            "object": "batch",
            "endpoint": notes.endpoint,
            "model": self.queue,
            "input_file_id": notes.input_file_id,
            "completion_window": notes.completion_window or "24h",
            "status": status,
            "errors": {"object": "list", "data": stopped} if status == "failed" else None,
            **{
                f"{kind}_file_id": result_file_id(self.id, kind) if kind in has_lines else None
                for kind in ("output", "error")
            },
            "created_at": began,
            "in_progress_at": began if notes.total else None,
            "expires_at": self.expires_at and int(self.expires_at),
            "finalizing_at": ended if self._state == "done" else None,
            "cancelling_at": ended if status == "cancelled" else None,
            **{
                f"{end}_at": ended if status == end else None
                for end in ("completed", "failed", "expired", "cancelled")
            },
            "request_counts": self._counts(),
            "usage": notes.summary and notes.summary.usage,
            "metadata": notes.metadata,
        }

    def _counts(self) -> Json:
        """Until there is a summary, requests of several rows can be counted only in proportion."""
        notes, status = self.notes, self.job.status
        if notes.summary:
            completed, failed = (notes.summary.lines.get(kind, 0) for kind in ("output", "error"))
            return {"total": completed + failed, "completed": completed, "failed": failed}
        requests, rows = notes.total - notes.refused, max(status["total"] - notes.refused, 1)
        return {
            "total": notes.total,
            "completed": status["ok"] * requests // rows,
            "failed": notes.refused + (status["failed"] - notes.refused) * requests // rows,
        }


class Tally:
    """Adds up the lines of a batch's two files."""

    def __init__(self) -> None:
        self._lines, self._sizes, self._tokens = Counter[str](), Counter[str](), Counter[str]()

    def add(self, lines: Iterable[ResultLine]) -> None:
        for line in lines:
            self._lines[line.kind] += 1
            self._sizes[line.kind] += len(line.text)
            with suppress(msgspec.ValidationError):
                usage = msgspec.convert(line.usage, _Usage)
                cached = usage.prompt_tokens_details or usage.input_tokens_details
                reasoning = usage.completion_tokens_details or usage.output_tokens_details
                self._tokens.update(
                    input=usage.prompt_tokens or usage.input_tokens,
                    output=usage.completion_tokens or usage.output_tokens,
                    cached=(cached or _Cached()).cached_tokens,
                    reasoning=(reasoning or _Reasoning()).reasoning_tokens,
                )

    def summary(self) -> Summary:
        tokens = self._tokens
        usage = {
            "input_tokens": tokens["input"],
            "input_tokens_details": {"cached_tokens": tokens["cached"]},
            "output_tokens": tokens["output"],
            "output_tokens_details": {"reasoning_tokens": tokens["reasoning"]},
            "total_tokens": tokens["input"] + tokens["output"],
        }
        return Summary(dict(self._lines), dict(self._sizes), usage)


def batch_id(queue: str, job_id: str) -> str:
    return f"batch_{job_id}_{queue.encode().hex()}"


def result_file_id(batch: str, kind: str) -> str:
    return f"file-{batch.removeprefix('batch_')}_{kind}"
