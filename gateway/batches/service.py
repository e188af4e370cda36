"""Making, finding and freeing one caller's batches.

Reading a whole file takes seconds. So it is done in threads, a step at a time, and each step waits
for its turn among the large bodies of other requests.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Annotated, TypeVar

import msgspec
from fastapi import Depends, Request

from ...base.errors import TaskNotFound
from ...client.gateway import GatewayClient
from ...client.jobs.upload import Upload
from .. import limits
from ..callers import Calling
from ..errors import ApiError
from ..queues import Known
from .batch import BATCH_ID, RESULT_FILE_ID, Batch, Notes, Tally, batch_id
from .inputs import Line, Requests, model_names, read_lines
from .results import ResultLine
from .shapes import BatchRequest, FileObject, not_found
from .stored_files import StoredFiles

T = TypeVar("T")


class Batches:
    """The files and batches that one request's caller may see."""

    def __init__(self, request: Request, queues: Known, caller: Calling) -> None:
        self.files: StoredFiles = request.app.state.files
        self.caller = caller
        self._queues = queues
        self._turns: asyncio.Semaphore = request.app.state.allowance.turns
        self._most_line_bytes: int = request.app.state.max_body_bytes

    async def create(self, body: BatchRequest) -> Batch:
        """Returns once Redis has every row. If it fails or is cancelled, no job is left."""
        file = await asyncio.to_thread(self.files.find, body.input_file_id, self.caller)
        if file is None:
            raise not_found("file", body.input_file_id)

        def lines() -> Iterator[Line]:
            yield from read_lines(self.files.open(file), body.endpoint, self._most_line_bytes)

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
        begun = msgspec.json.encode(notes)
        upload = client.begin_job(self.caller.confine({"result_ttl": ttl_s}), begun)
        try:
            if body.output_expires_after:
                max_s = await asyncio.to_thread(_job_ttl_s, client, upload)
                body.output_expires_after.check("output_expires_after", max_s)
            async for _ in self.in_turns(_send_rows(upload, requests, lines())):
                pass
            notes.total, notes.refused = requests.total, requests.refused
            counted = msgspec.json.encode(notes)
            await asyncio.to_thread(client.jobs.annotate, upload.id, begun, counted)
            await asyncio.to_thread(upload.finish)
            return await self.get(batch_id(model, upload.id))
        except BaseException:
            await asyncio.to_thread(upload.discard)
            raise

    async def get(self, name: str) -> Batch:
        if batch := await self.find(name):
            return batch
        raise not_found("batch", name)

    async def find(self, name: str) -> Batch | None:
        """The batch with this id, or with a result file of it. One that has ended has a summary.

        One that is still running after its window is ended here.
        """
        while batch := await self._look_up(name):
            is_late = batch.expires_at and batch.expires_at < time.time()
            if is_late and batch.job.status["state"] == "running":
                await _expire(batch)
                continue
            if batch.notes.summary or not batch.job.ended_at:
                break
            tally = Tally()
            try:
                async for _ in self.in_turns(map(tally.add, in_steps(batch.lines()))):
                    pass
            except TaskNotFound:
                return None
            await _annotate(batch, msgspec.structs.replace(batch.notes, summary=tally.summary()))
        return batch

    async def ids(self) -> list[str]:
        """Some may be of jobs that are no batches, or that have just expired."""
        found = []
        for queue in await self._queues.names():
            with suppress(ApiError):  # The queue has been deleted.
                client = await self._queues.get(queue, "model")
                jobs = await asyncio.to_thread(client.jobs.ids, self.caller.tenant)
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
            await _annotate(batch, batch.notes, drop_results=not summary.files)

    async def in_turns(self, steps: Iterator[T]) -> AsyncGenerator[T, None]:
        while True:
            async with self._turns:
                step = await asyncio.to_thread(_next_as_list, steps)
            if not step:
                return
            yield step[0]

    async def _look_up(self, name: str) -> Batch | None:
        if not (named := BATCH_ID.fullmatch(name)):
            return None
        queue = bytes.fromhex(named["queue"]).decode(errors="replace")
        try:
            client = await self._queues.get(queue, "model")
            job = await asyncio.to_thread(client.jobs.info, named["job"])
        except (ApiError, TaskNotFound):
            return None
        return Batch.of(client, queue, job) if self.caller.tenant in (None, job.tenant) else None

    async def _first_served(self, names: list[str]) -> tuple[str, GatewayClient]:
        faults = []
        for name in names:
            try:
                return name, await self._queues.get(name, "model")
            except ApiError as fault:
                faults.append(fault)
        raise faults[0]


async def _batches(request: Request, queues: Known, caller: Calling) -> Batches:
    return Batches(request, queues, caller)


Own = Annotated[Batches, Depends(_batches)]


def in_steps(lines: Iterable[ResultLine]) -> Iterator[list[ResultLine]]:
    step, size = [], 0
    for line in lines:
        step.append(line)
        if (size := size + len(line.text)) >= limits.FILE_PAGE_BYTES:
            yield step
            step, size = [], 0
    yield step


def _send_rows(upload: Upload, requests: Requests, lines: Iterator[Line]) -> Iterator[None]:
    """Each step makes one trip."""
    for line in lines:
        for value, kept in requests.rows(line):
            if upload.add(value, kept):
                upload.send()
                yield
    upload.send()


def _job_ttl_s(client: GatewayClient, upload: Upload) -> int:
    """The queue's setting, which is how long a job that has no rows yet is kept."""
    upload.send()
    job = client.jobs.info(upload.id)
    assert job.expires_at
    return round(job.expires_at - job.created_at)


async def _expire(batch: Batch) -> None:
    """Take the next of two steps: note why the job is cancelled, and then cancel it."""
    if not batch.notes.is_overdue:
        await _annotate(batch, msgspec.structs.replace(batch.notes, is_overdue=True))
        return
    with suppress(TaskNotFound):
        await asyncio.to_thread(batch.client.jobs.cancel, batch.job_id)


async def _annotate(batch: Batch, notes: Notes, drop_results: bool = False) -> None:
    """This does nothing if the notes have changed meanwhile, so the caller looks again."""
    old, new = batch.job.metadata, msgspec.json.encode(notes)
    await asyncio.to_thread(batch.client.jobs.annotate, batch.job_id, old, new, drop_results)


def _next_as_list(steps: Iterator[T]) -> list[T]:
    """StopIteration cannot pass from a thread to the event loop."""
    return [*islice(steps, 1)]
