"""Making, finding and freeing one caller's batches.

Each step of reading a file waits for its turn among the large bodies of other requests.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress
from typing import Annotated, TypeVar

import msgspec
from fastapi import Depends, Request

from ...base.errors import TaskNotFound
from ...client import AsyncQueue
from ...client.drivers import block
from ...client.jobs.control import Jobs
from ...client.jobs.upload import Upload
from ..auth.callers import caller_of
from ..errors import ApiError
from ..queues import queues_of
from .batch import BATCH_ID, RESULT_FILE_ID, Batch, Notes, Tally, batch_id
from .inputs import Line, Requests, model_names, read_lines
from .lease import Lease
from .shapes import BatchRequest, FileObject, not_found
from .steps import in_turns
from .stored_files import StoredFiles
from .summaries import Summaries

T = TypeVar("T")

_PATIENCE_S = 0.25
"""How long one request waits for summaries in all. It is enough for those of small batches."""


class Batches:
    """The files and batches that one request's caller may see."""

    def __init__(self, request: Request) -> None:
        self.files: StoredFiles = request.app.state.files
        self.caller = caller_of(request)
        self._queues = queues_of(request)
        self._turns: asyncio.Semaphore = request.app.state.allowance.turns
        self._summaries: Summaries = request.app.state.summaries
        self._patience_s = _PATIENCE_S
        self._max_line_bytes: int = request.app.state.max_body_bytes

    async def create(self, body: BatchRequest) -> Batch:
        """Returns once Redis has every row. If it fails or is cancelled, no job is left."""
        file = await asyncio.to_thread(self.files.find, body.input_file_id, self.caller)
        if file is None:
            raise not_found("file", body.input_file_id)

        def lines() -> Iterator[Line]:
            yield from read_lines(self.files.open(file), body.endpoint, self._max_line_bytes)

        async with self._turns:
            names = await asyncio.to_thread(model_names, lines())
        model, client = await self._first_served(names)
        requests = Requests(body.endpoint, model, await self._queues.built_in(model))
        ttl_s = body.output_expires_after and body.output_expires_after.seconds
        notes = Notes(
            body.endpoint,
            body.input_file_id,
            body.metadata,
            completion_window=body.completion_window,
        )
        jobs = Jobs(client.session)
        lease = Lease(jobs, notes)
        options = self.caller.confine({"result_ttl": ttl_s}, priority="low")
        upload = Upload(self._queues.blocking(client), options, lease.metadata)

        async def send_rows() -> None:
            async for _ in self.in_turns(_send_rows(upload, requests, lines())):
                pass
            notes.total, notes.refused = requests.total, requests.refused

        try:
            await asyncio.to_thread(
                lambda: block(upload.send())
            )  # This makes the job, which has no rows yet.
            if body.output_expires_after:
                max_s = await _job_ttl_s(jobs, upload.id)
                body.output_expires_after.check("output_expires_after", max_s)
            await lease.hold(upload.id, send_rows())
            await asyncio.to_thread(lambda: block(upload.finish()))
            return await self.get(batch_id(model, upload.id))
        except BaseException:
            await asyncio.to_thread(lambda: block(upload.discard()))
            raise

    async def get(self, name: str, patient: bool = False) -> Batch:
        if batch := await self.find(name, patient):
            return batch
        raise not_found("batch", name)

    async def find(self, name: str, patient: bool = False) -> Batch | None:
        """The batch with this id. It is ended here if it is late, or its creator has died.

        One that has ended is summed up, but only a patient caller is sure to get the summary.
        """
        while batch := await self._look_up(name):
            if batch.has_lapsed:
                await _stop(batch, msgspec.structs.replace(batch.notes, is_abandoned=True))
            elif batch.is_late:
                await _stop(batch, msgspec.structs.replace(batch.notes, is_overdue=True))
            elif batch.needs_summary and batch.was_abandoned:
                # Its rows are only the start of its file, so it gets no result files.
                empty = msgspec.structs.replace(batch.notes, summary=Tally().summary())
                await batch.annotate(empty, drop_results=True)
            elif batch.needs_summary and (patient or self._patience_s > 0):
                began = time.monotonic()
                try:
                    await self._summaries.wait(batch, None if patient else self._patience_s)
                except TaskNotFound:  # It is gone, or only its files, after another gateway's pass.
                    batch = await self._look_up(name)
                    return batch if batch and batch.notes.summary else None
                self._patience_s -= time.monotonic() - began
            else:
                break
        return batch

    async def ids(self) -> list[str]:
        """Some may be of jobs that are no batches, or that have just expired."""
        found = []
        for queue in await self._queues.served():
            with suppress(ApiError):  # The queue has been deleted.
                client = await self._queues.get(queue)
                jobs = await Jobs(client.session).ids(self.caller.tenant)
                found += [batch_id(queue, job_id) for job_id in jobs]
        return found

    async def result_file(self, file_id: str) -> tuple[Batch, FileObject] | None:
        named = RESULT_FILE_ID.fullmatch(file_id)
        batch = named and await self.find(f"batch_{named['job']}_{named['queue']}")
        file = named and batch and batch.file(named["kind"])
        return (batch, file) if batch and file else None

    async def delete_result_file(self, file_id: str) -> None:
        """The results are freed with the last of the batch's files. The batch itself stays."""
        while found := await self.result_file(file_id):
            batch, summary = found[0], found[0].notes.summary
            assert summary
            summary.files = {
                k: size for k, size in summary.files.items() if not file_id.endswith(k)
            }
            await batch.annotate(batch.notes, drop_results=not summary.files)

    def in_turns(self, steps: Iterator[T]) -> AsyncGenerator[T, None]:
        return in_turns(steps, self._turns)

    async def _look_up(self, name: str) -> Batch | None:
        if not (named := BATCH_ID.fullmatch(name)):
            return None
        queue = bytes.fromhex(named["queue"]).decode(errors="replace")
        try:
            client = await self._queues.get(queue, "model")
            job = await (jobs := Jobs(client.session)).info(named["job"])
        except (ApiError, TaskNotFound):
            return None
        if self.caller.tenant not in (None, job.tenant):
            return None
        return Batch.of(jobs, self._queues.blocking(client), queue, job)

    async def _first_served(self, names: list[str]) -> tuple[str, AsyncQueue]:
        faults = []
        for name in names:
            try:
                return name, await self._queues.get(name, "model")
            except ApiError as fault:
                faults.append(fault)
        raise faults[0]


async def _batches(request: Request) -> Batches:
    return Batches(request)


Own = Annotated[Batches, Depends(_batches)]


def _send_rows(upload: Upload, requests: Requests, lines: Iterator[Line]) -> Iterator[None]:
    """Each step makes one round trip."""
    for line in lines:
        for value, kept in requests.rows(line):
            if upload.add(value, kept):
                block(upload.send())
                yield
    block(upload.send())


async def _job_ttl_s(jobs: Jobs, job_id: str) -> int:
    """The queue's setting, which is how long a job that has no rows yet is kept."""
    job = await jobs.info(job_id)
    assert job.expires_at
    return round(job.expires_at - job.created_at)


async def _stop(batch: Batch, why: Notes) -> None:
    """Take the next of two steps: note why the job is cancelled, and then cancel it."""
    if batch.notes != why:
        await batch.annotate(why)
        return
    with suppress(TaskNotFound):
        await batch.jobs.cancel(batch.job_id)
