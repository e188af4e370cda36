"""Waiting for a job, and reading its results. Both ask Redis again and again, at a falling rate."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ...base.backoff import Backoff
from ...base.errors import JitneyError, TaskNotFound
from ...base.values.converters import Converter
from ...broker import jobs
from ...broker.jobs import JobStatus, ResultPage
from ..core.session import Session
from ..core.tracked import output_of
from ..drivers import block
from ..waiting import Wait
from .control import Jobs, check_complete, check_id, not_found

_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.01, 0.25
_KEPT_PAGES_A_CALL = 8


class RowResult(NamedTuple):
    """How one row of a job has ended."""

    row: int
    """Its place among the inputs, from 0."""
    fields: dict[str, str]
    """Those of a task's result, such as status, code and usage. Its neighbours may share them."""
    output: bytes
    kept: bytes = b""

    def outcome(self) -> Any:
        """Its decoded output, or its error."""
        try:
            return output_of(self.fields, self.output)
        except JitneyError as error:
            return error


class JobResults:
    """One pass over a job's results, in order. Each `fetch` pauses, and brings some more.

    Unless it is to `wait`, it leaves out the rows that have not ended. With a session that blocks,
    iterating over it does the fetching.
    """

    def __init__(
        self,
        session: Session,
        job_id: str,
        wait: bool = True,
        with_kept: bool = False,
        patient: bool = True,
        timeout: float | None = None,
    ) -> None:
        check_id(session.keys.queue, job_id)
        self.has_more = True
        self.pause_s = 0.0
        self._backoff = Backoff(_FIRST_PAUSE_S, _MAX_PAUSE_S)
        self._session = session
        self._id = job_id
        self._wait = wait
        self._patient = patient
        self._next_row = Wait(session, timeout)
        self._row = self._kept_pages = 0
        self._kept: dict[int, bytes] | None = {} if with_kept else None

    def __iter__(self) -> Iterator[list[RowResult]]:
        while self.has_more:
            yield block(self.fetch())

    async def fetch(self) -> list[RowResult]:
        keys = self._session.keys
        await self._session.driver.sleep(self.pause_s)
        page = await self._session.call(
            jobs.read_results(keys, self._id, self._row, not self._wait), self._patient
        )
        if page is None:
            raise not_found(keys.queue, self._id)
        check_complete(page.status)
        results = [
            RowResult(row, fields, output)
            for first, fields, outputs in page.runs
            for row, output in enumerate(outputs, first)
        ]
        if page.status["state"] == "cancelled":
            results = self._with_cancelled(results, page)
        elif page.status["state"] == "done" and len(results) < page.end - self._row:
            raise TaskNotFound(f"the job {self._id!r} is a batch whose result files were deleted")
        if self._kept is not None:
            kept = await self._take_kept(self._kept, page)
            results = [RowResult(*result[:3], kept[result.row]) for result in results]
        self.pause_s = self._backoff.reset() if self._is_behind(page) else self._backoff.next_s()
        self._row, self.has_more = page.end, page.end < page.status["total"]
        if results:
            self._next_row.restart()
        elif self.has_more and self._wait:
            await self._next_row.check(f"the job {self._id!r} has no next output")
            self.pause_s = self._next_row.left_s(self.pause_s)
        return results

    def _is_behind(self, page: ResultPage) -> bool:
        """Whether more can be read at once. A reader that keeps up leaves Redis to the workers."""
        ended = page.status["ok"] + page.status["failed"]
        return not self._wait or self._row < page.end < ended

    def _with_cancelled(self, results: list[RowResult], page: ResultPage) -> list[RowResult]:
        reason = page.status.get("error")
        message = f"the job was stopped: {reason}" if reason else "the job was cancelled"
        fields = {"status": "cancelled", "code": "cancelled", "error": message}
        ended = {result.row: result for result in results}
        return [ended.get(row) or RowResult(row, fields, b"") for row in range(self._row, page.end)]

    async def _take_kept(self, read: dict[int, bytes], page: ResultPage) -> dict[int, bytes]:
        while self._kept_pages < page.kept_pages and next(reversed(read), -1) < page.end - 1:
            pages = range(self._kept_pages, self._kept_pages + _KEPT_PAGES_A_CALL)
            more = await self._session.call(
                jobs.read_kept(self._session.keys, self._id, pages), self._patient
            )
            if not more:
                raise not_found(self._session.keys.queue, self._id)
            read |= more
            self._kept_pages = pages.stop
        return {row: read.pop(row, b"") for row in range(self._row, page.end)}


async def wait_for_end(session: Session, job_id: str, timeout: float | None) -> JobStatus:
    """The job's final status. Raises TimeoutError once the time is up."""
    backoff, wait = Backoff(_FIRST_PAUSE_S, _MAX_PAUSE_S), Wait(session, timeout)
    while not (info := await Jobs(session).info(job_id, patient=timeout is None)).ended_at:
        status = info.status
        ended = f", with {status['ok'] + status['failed']} of {status['total']} rows ended"
        await wait.check(f"the job {job_id!r} is still {status['state']}", progress=ended)
        await session.driver.sleep(wait.left_s(backoff.next_s()))
    return info.status


def outputs(
    results: Iterable[RowResult], return_exceptions: bool, convert: Converter | None
) -> Iterator[Any]:
    """The results' outputs. An error is raised, or else yielded in its row's place."""
    for _, fields, encoded, _ in results:
        try:
            output = output_of(fields, encoded, convert)
        except JitneyError as error:
            if not return_exceptions:
                raise
            output = error
        yield output
