"""The routes under /v1/files, for uploaded files and for the two that a batch ends with."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from itertools import product
from typing import Annotated, Literal

import structlog
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from ...base.errors import JitneyError
from .. import limits
from ..errors import ApiError, explain
from ..http.form import FileForm
from ..http.responses import CutShort, json_response, note_versions, while_connected
from ..http.uploads import Allowance, timed_chunks
from .batch import Batch, result_file_id
from .routes import list_page, wait_for
from .service import Batches, Own
from .shapes import FileFields, FileObject, not_found
from .steps import in_steps
from .stored_files import FileUpload

log = structlog.get_logger()

router = APIRouter(prefix="/v1/files", tags=["OpenAI"])

_PARTS = {"file": {"type": "string", "format": "binary"}, "purpose": {"enum": ["batch"]}}
_FORM = {"schema": {"type": "object", "properties": _PARTS, "required": [*_PARTS]}}
_HELD_BYTES = 4 * limits.FILE_PAGE_BYTES
"""What one upload takes of the allowance for bodies in flight."""


@router.post("", openapi_extra={"requestBody": {"content": {"multipart/form-data": _FORM}}})
async def create_file(request: Request, own: Own) -> Response:
    """Store a batch's requests, as JSON Lines."""
    form, upload = FileForm(request.headers.get("content-type", "")), own.files.begin(own.caller)
    allowance: Allowance = request.app.state.allowance
    allowance.take(_HELD_BYTES, is_small=False)
    try:
        return json_response(await _store(request, form, upload))
    except BaseException:
        await asyncio.to_thread(upload.discard)
        raise
    finally:
        allowance.give_back(_HELD_BYTES)


@router.get("")
async def list_files(
    request: Request,
    own: Own,
    after: str = "",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str = "",
) -> Response:
    """List the caller's files, by when their uploads or their batches began."""
    ids = []
    if purpose in ("", "batch"):
        ids += await asyncio.to_thread(own.files.ids, own.caller)
    if purpose in ("", "batch_output"):
        ids += [result_file_id(*pair) for pair in product(await own.ids(), ("output", "error"))]
    page = list_page(ids, lambda name: _find(own, name), after, limit, order == "desc")
    return await wait_for(request, page)


@router.get("/{file_id}")
async def retrieve_file(file_id: str, request: Request, own: Own) -> Response:
    """Describe a file."""
    if file := await wait_for(request, _find(own, file_id)):
        return json_response(file)
    raise not_found("file", file_id)


@router.get("/{file_id}/content", responses={200: {"content": {"application/octet-stream": {}}}})
async def file_content(file_id: str, request: Request, own: Own) -> Response:
    """Send a file's bytes."""
    if stored := await asyncio.to_thread(own.files.find, file_id, own.caller):
        pages = own.files.pages(stored)
    elif found := await wait_for(request, own.result_file(file_id)):
        pages = _result_pages(found[0], file_id)
        note_versions([found[0].job.status.get("model_version")])
    else:
        raise not_found("file", file_id)
    return _Download(own.in_turns(pages), request.app.state.drained)


@router.delete("/{file_id}")
async def delete_file(file_id: str, request: Request, own: Own) -> Response:
    """Delete a file. A batch that was made from it goes on."""
    if stored := await asyncio.to_thread(own.files.find, file_id, own.caller):
        await asyncio.to_thread(own.files.delete, stored)
    elif await wait_for(request, own.result_file(file_id)):
        await own.delete_result_file(file_id)
    else:
        raise not_found("file", file_id)
    return json_response({"id": file_id, "object": "file", "deleted": True})


async def _store(request: Request, form: FileForm, upload: FileUpload) -> FileObject:
    async def send() -> None:
        page = bytes(form.unsent[: limits.FILE_PAGE_BYTES])
        del form.unsent[: len(page)]
        await asyncio.to_thread(upload.add_page, page)

    async for chunk in timed_chunks(request):
        form.write(chunk)
        while len(form.unsent) >= limits.FILE_PAGE_BYTES:
            await send()
    expiry = FileFields.from_form(form.fields()).expires_after
    if form.unsent:
        await send()
    return await asyncio.to_thread(upload.finish, form.filename or "", expiry)


async def _find(own: Batches, file_id: str) -> FileObject | None:
    if stored := await asyncio.to_thread(own.files.find, file_id, own.caller):
        return stored.shown
    found = await own.result_file(file_id)
    return found[1] if found else None


def _result_pages(batch: Batch, file_id: str) -> Iterator[bytes]:
    for step in in_steps(batch.lines()):
        yield b"".join(line.text for line in step if file_id.endswith(line.kind))


class _Download(StreamingResponse):
    """If its pages fail, the answer gets no end, so that no client takes a part for the whole."""

    media_type = "application/octet-stream"

    def __init__(self, pages: AsyncGenerator[bytes, None], stop: asyncio.Event) -> None:
        super().__init__(pages)
        self._pages, self._stop = pages, stop

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(self._pages):
                with suppress(CutShort):
                    await while_connected(receive, self.stream_response(send), self._stop)
        except (JitneyError, ApiError) as error:
            log.warning("download_failed", code=explain(error).code)
