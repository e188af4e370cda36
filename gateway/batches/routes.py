"""The routes under /v1/batches, and the pages of a list."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Query, Request, Response

from ..access.record import current_request
from ..errors import ApiError
from ..http.responses import json_response, while_connected
from ..http.routing import UploadRoute, takes
from ..http.uploads import Upload
from .service import Batches, Own
from .shapes import BatchRequest
from .summaries import lifespan

T = TypeVar("T")

router = APIRouter(prefix="/v1/batches", tags=["OpenAI"], lifespan=lifespan)


async def create_batch(request: Upload) -> Response:
    """Run each line of an uploaded file. Once this has answered, the batch needs no gateway."""
    body, own = BatchRequest.read(await request.fields()), Batches(request)
    request.release()
    return json_response((await wait_for(request, own.create(body))).shown())


router.add_api_route(
    "",
    create_batch,
    methods=["POST"],
    dependencies=takes(BatchRequest),
    route_class_override=UploadRoute,
)


@router.get("")
async def list_batches(
    request: Request, own: Own, after: str = "", limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Response:
    """List the caller's batches, newest first."""

    async def show(name: str) -> object:
        batch = await own.find(name)
        return batch and batch.shown()

    return await wait_for(request, list_page(await own.ids(), show, after, limit))


@router.get("/{batch_id}")
async def retrieve_batch(batch_id: str, request: Request, own: Own) -> Response:
    """Tell where a batch stands."""
    return json_response((await wait_for(request, own.get(batch_id))).shown())


@router.post("/{batch_id}/cancel")
async def cancel_batch(batch_id: str, request: Request, own: Own) -> Response:
    """Cancel the requests that have not ended. The others keep their answers."""
    batch = await wait_for(request, own.get(batch_id))
    job = await batch.jobs.cancel(batch.job_id)
    if job.status["state"] == "done":
        message = "the batch has completed, so it cannot be cancelled"
        raise ApiError(409, "batch_completed", message, headers={"x-should-retry": "false"})
    return json_response((await wait_for(request, own.get(batch_id, patient=True))).shown())


async def wait_for(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Raises CutShort if the caller leaves first, or the gateway stops."""
    return await while_connected(request.receive, work, request.app.state.drained)


async def list_page(
    ids: Iterable[str],
    show: Callable[[str], Awaitable[object]],
    after: str,
    limit: int,
    newest_first: bool = True,
) -> Response:
    """`show` gives None for an id to leave out. Ids sort by time, so `after` may be gone by now."""
    shown: dict[str, object] = {}
    has_more = False
    for name in sorted(ids, reverse=newest_first):
        is_after = not after or (name < after if newest_first else name > after)
        if is_after and (one := await show(name)):
            if has_more := len(shown) == limit:
                break
            shown[name] = one
    current_request.get().queue, current_request.get().is_served = None, False  # It is of many.
    ends = {"first_id": next(iter(shown), None), "last_id": next(reversed(shown), None)}
    return json_response(
        {"object": "list", "data": [*shown.values()], **ends, "has_more": has_more}
    )
