"""The task routes: submit, fetch, cancel and follow. A task goes on when its caller leaves.

Once a task is admitted, the answer always carries its id, whatever fails after that.
"""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import lru_cache
from typing import Annotated, Any
from urllib.parse import parse_qsl, quote, unquote

import msgspec
from fastapi import APIRouter, Depends, Header, Query, Request, Response
from pydantic import TypeAdapter, ValidationError

from ..base import errors
from ..base.values import codec
from ..base.values.json_lines import to_json
from ..broker.producer import UNSTARTED
from ..broker.results import FINAL
from ..client import AsyncTask
from ..client.streaming import START, NotStreaming, Place
from . import limits, sending
from .auth.callers import Caller, CurrentCaller, caller_of
from .errors import RETRY_LATER, ApiError, explain, shorten
from .holds import Held
from .http.responses import (
    CutShort,
    EventStream,
    build,
    event,
    json_response,
    note_versions,
    while_connected,
)
from .http.routing import UploadRoute, takes
from .http.uploads import FORM_TYPE, RAW_TYPES, Upload
from .outputs import check_exists, chunks_of, output, output_bytes, statuses_of, wait_for_all
from .queues import KnownQueues, queues_of
from .task_shapes import NewTask, NewTasks, TaskState, TaskStates

router = APIRouter(prefix="/queues/{queue}", tags=["tasks"], route_class=UploadRoute)

_END = "end"
_TASK_ERRORS = (errors.TaskFailed, errors.TaskRejected, errors.TaskExpired, errors.TaskCancelled)
_ONE: dict[int | str, dict[str, Any]] = {
    200: {"model": TaskState, "description": "The task has ended."},
    202: {"model": TaskState, "description": "The task has not ended yet."},
}
_MANY: dict[int | str, dict[str, Any]] = {
    200: {"model": TaskStates, "description": "Every task has ended."},
    202: {"model": TaskStates, "description": "Some have not ended yet."},
    207: {"model": TaskStates, "description": "Some inputs were refused, and the others admitted."},
}
_FILE = {"schema": {"type": "string", "format": "binary"}}
_FORM = {
    "schema": {"type": "object", "properties": {"file": _FILE["schema"]}, "required": ["file"]}
}
_RAW_BODIES = {"requestBody": {"content": {**dict.fromkeys(RAW_TYPES, _FILE), FORM_TYPE: _FORM}}}
_EVENTS: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/event-stream": {}}, "description": "Each event's data is JSON."},
    204: {"description": "The caller has had the last event."},
}


async def _task(queue: str, id: str, queues: KnownQueues, caller: CurrentCaller) -> AsyncTask:
    return (await queues.get_for(caller, unquote(queue))).task(caller.prefix + unquote(id))


Task = Annotated[AsyncTask, Depends(_task)]
Wait = Annotated[float, Query(ge=0, le=3600, description="Seconds to wait for the result.")]
_WAIT = TypeAdapter[float](Wait)


def _describe_parameters(queue: str, wait: Wait = 0) -> None:
    """Puts the POST routes' parameters into the OpenAPI description. It is never called."""


_PARAMETERS = Depends(_describe_parameters)


@lru_cache(maxsize=32)
def _read_query(query: bytes) -> tuple[tuple[tuple[str, str], ...], float]:
    """Its names and values, and the seconds to wait. Most callers send the same each time."""
    items = tuple(parse_qsl(query.decode("latin-1"), keep_blank_values=True))
    try:
        return items, _WAIT.validate_python(dict(items).get("wait") or 0)
    except ValidationError as error:
        raise ApiError(
            400, "invalid_request", f"wait: {error.errors()[0]['msg']}", "wait"
        ) from None


def _refuse_query(request: Request, *applied: str) -> None:
    """Refuse a parameter in the query that the route would not act on.

    A request with no body may have others than ours, since browsers add some to get past a cache.
    """
    for name, _ in _read_query(request.scope["query_string"])[0]:
        if name in applied:
            continue
        is_field = name in NewTask.model_fields
        if is_field or name == "wait" or request.method == "POST":
            fix = "; put it in the JSON body" if is_field and request.method == "POST" else ""
            message = f"this route does not take {shorten(name)} in the query{fix}"
            raise ApiError(400, "unsupported_parameter", message, shorten(name))


@router.post(
    "/tasks", responses=_ONE, openapi_extra=_RAW_BODIES, dependencies=[*takes(NewTask), _PARAMETERS]
)
async def submit(request: Upload) -> Response:
    """Submit one task. A file may be the body or a form's, with the task's fields in the query."""
    (query, wait), caller = _read_query(request.scope["query_string"]), caller_of(request)
    client = await queues_of(request).get_for(caller, unquote(request.path_params["queue"]))
    if request.is_raw:
        body = NewTask.of_query(query)
        body.input = await request.raw()
    elif request.media_type == FORM_TYPE:
        file, fields = await request.file_and_fields()
        if "wait" in fields:
            raise ApiError(400, "unsupported_parameter", "put wait in the query", "wait")
        body = NewTask.of_query([*query, *fields.items()])
        body.input = file
    else:
        body = NewTask.read(await request.fields("input"))
        _refuse_query(request, "wait")
    task = await sending.submit(
        client, body.input, await _options(body, request, caller), caller.prefix
    )
    request.release(body)
    (state,), headers = await _admitted_states(request, caller, [task], wait)
    location = f"{request.scope['path']}/{quote(state['id'], safe='')}"
    return json_response(state, _status([state]), {"Location": location, **headers})


@router.post("/batches", responses=_MANY, dependencies=[*takes(NewTasks), _PARAMETERS])
async def submit_many(request: Upload) -> Response:
    """Submit a task for each input. They share their options."""
    (_, wait), caller = _read_query(request.scope["query_string"]), caller_of(request)
    client = await queues_of(request).get_for(caller, unquote(request.path_params["queue"]))
    body = NewTasks.read(await request.fields("inputs"))
    _refuse_query(request, "wait")
    options = await _options(body, request, caller)
    outcomes = await sending.submit_all(client, body.inputs, options, caller.prefix)
    request.release(body)
    tasks = [outcome for outcome in outcomes if isinstance(outcome, AsyncTask)]
    refusals = [outcome for outcome in outcomes if not isinstance(outcome, AsyncTask)]
    if not tasks:
        raise refusals[0]
    admitted_states, headers = await _admitted_states(request, caller, tasks, wait)
    admitted = iter(admitted_states)
    states = [next(admitted) if isinstance(got, AsyncTask) else _refused(got) for got in outcomes]
    full = any(isinstance(refusal, errors.QueueFull) for refusal in refusals)
    status = 207 if refusals else _status(states)
    return json_response({"tasks": states}, status, headers or (RETRY_LATER if full else None))


@router.get("/tasks/{id}", responses=_ONE)
async def fetch(request: Request, task: Task, caller: CurrentCaller, wait: Wait = 0) -> Response:
    """Fetch a task's status, its place while it waits, and its result once it has one."""
    _refuse_query(request, "wait")
    held = await _wait(request, [task], wait)
    state = await _current_state(caller, task)
    if state["status"] in UNSTARTED:  # It may have started since, and then nothing is ahead.
        state |= await task.session.stages.estimate(task.tracked.id) or {"ahead": 0, "wait_s": 0.0}
    return json_response(state, _status([state]), _tell_of(held, [state]))


@router.delete("/tasks/{id}", responses={200: _ONE[200]})
async def cancel(request: Request, task: Task, caller: CurrentCaller) -> Response:
    """Cancel a task. One that had already ended keeps its result, which the answer shows."""
    _refuse_query(request)
    await task.cancel()
    return json_response(await _current_state(caller, task))


@router.get("/tasks/{id}/events", response_class=Response, responses=_EVENTS)
async def follow(
    request: Request,
    task: Task,
    caller: CurrentCaller,
    last_event_id: Annotated[str, Header(pattern=r"^([0-9]{1,9}-[0-9]{1,9}|end)?$")] = "",
) -> Response:
    """Follow a task as server-sent events: `chunk` and `restart`, then `result` or `error`."""
    _refuse_query(request)
    await check_exists(task)  # An unknown id must fail before the stream begins.
    if last_event_id == _END:
        return Response(status_code=204)  # This is what stops an EventSource from reconnecting.
    after = Place(*map(int, last_event_id.split("-"))) if last_event_id else START
    return EventStream(_events(caller, task, after), request.app.state.draining)


async def _options(body: NewTask | NewTasks, request: Request, caller: Caller) -> dict[str, object]:
    options = caller.confine(body.options())
    then, notify = options.get("then") or (), options.get("notify")
    if then or notify:
        await request.app.state.queues.check_destinations(caller, then, notify)
    return options


async def _events(caller: Caller, task: AsyncTask, after: Place) -> AsyncGenerator[bytes, None]:
    try:
        while True:
            try:
                async with aclosing(chunks_of(task, after)) as chunks:
                    async for chunk, (epoch, seq) in chunks:
                        yield event(_as_json(chunk), "chunk", f"{epoch}-{seq}")
                break
            except errors.StreamRestarted:
                after = START
                yield event(b"null", "restart", "0-0")
            except NotStreaming:
                await wait_for_all([task])
                break
        yield event(codec.encode(await _current_state(caller, task), "json"), "result", _END)
    except errors.JitneyError as error:
        yield event(explain(error).body(), "error")


async def _wait(request: Request, tasks: Sequence[AsyncTask], seconds: float) -> Held | None:
    """It ends early, and says why, if the queue's server will not take the tasks in that time."""
    if seconds:
        holds = await queues_of(request).hold_watch(tasks[0].session.keys.queue)
        work = wait_for_all(tasks, limits.MAX_ANSWER_BYTES)
        work = holds.unless_held(work, tasks[-1], seconds) if holds else work
        try:
            await while_connected(request.receive, work, request.app.state.draining, seconds)
        except CutShort:
            pass  # The answer tells how far the tasks have got.
        except Held as held:
            return held
    return None


def _tell_of(held: Held | None, states: Sequence[dict[str, Any]]) -> Mapping[str, str]:
    """Add the reason for a hold to the states of its tasks. Returns the headers for the answer."""
    if not held:
        return {}
    for state in states:
        if state["status"] in UNSTARTED:
            state["hold"] = held.detail
    return held.headers or {}


async def _admitted_states(
    request: Request,
    caller: Caller,
    tasks: Sequence[AsyncTask],
    wait_s: float,
) -> tuple[list[dict[str, Any]], Mapping[str, str]]:
    """Each task's state, and the headers for the answer."""
    statuses: Sequence[str | None] = [None] * len(tasks)
    held = None
    with suppress(errors.BrokerUnavailable):
        with suppress(errors.TaskNotFound):
            held = await _wait(request, tasks, wait_s)
        statuses = await statuses_of(tasks, limits.MAX_ANSWER_BYTES)
    pairs = zip(tasks, statuses, strict=True)
    states = await build(
        output_bytes(tasks), lambda: [_state(caller, task, got or "unknown") for task, got in pairs]
    )
    note_versions(state.get("model_version") for state in states)
    return states, _tell_of(held, states)


async def _current_state(caller: Caller, task: AsyncTask) -> dict[str, Any]:
    status = await task.status()
    note_versions([task.details.get("model_version")])
    return await build(output_bytes([task]), lambda: _state(caller, task, status))


def _state(caller: Caller, task: AsyncTask, status: str) -> dict[str, Any]:
    state: dict[str, Any] = {"id": task.id.removeprefix(caller.prefix), "status": status}
    if status not in FINAL:
        return state
    try:
        state["output"] = msgspec.Raw(_as_json(output(task)))
    except errors.TaskFailed as error:
        state |= {"status": "error", "error": error.message, "code": error.code}
        trace = {"error_type": error.error_type, "traceback": not caller.tenant and error.traceback}
        state |= {name: text for name, text in trace.items() if text}
    except _TASK_ERRORS as error:
        state |= {"error": str(error), "code": getattr(error, "code", status)}
    return state | task.details


def _as_json(value: object) -> bytes:
    try:
        return to_json(value)
    except codec.CodecError as error:
        raise errors.TaskFailed(f"the output has no JSON form: {error}", "invalid_output") from None


def _refused(error: errors.TaskRejected) -> dict[str, Any]:
    return {"id": None, "status": "rejected", "error": explain(error).detail, "code": error.code}


def _status(states: Sequence[dict[str, Any]]) -> int:
    return 200 if all(state["status"] in FINAL for state in states) else 202
