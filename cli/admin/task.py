"""jitney task: show, list or cancel single tasks.

The JSON is plain ASCII, so that no id, tenant or output can be an escape sequence to a terminal.
"""

import base64
import json
import os
from collections.abc import Iterator
from itertools import chain, islice
from typing import Annotated, Any, Literal

import typer

from ...base.errors import JitneyError, TaskNotFound
from ...base.options import as_bytes
from ...base.values import codec
from ...broker.admin.unended import ListedTask, shown_options
from ...broker.celery.tasks import CeleryTask
from ...broker.results import Result
from ...client.core.session import Session
from ...client.core.tracked import TrackedTask
from ...client.drivers import block
from ..arguments import QueueName, RedisUrl
from ..inspected import Inspected, Tenant, inspected

app = typer.Typer(name="task", help="Show, list or cancel tasks.", no_args_is_help=True)

Status = Literal["waiting", "running", "delayed", "held"]
_ERROR_FIELDS = ("code", "error", "error_type", "traceback")


@app.command()
def show(
    queue: QueueName, id: Annotated[str, typer.Argument(metavar="ID")], redis_url: RedisUrl = None
) -> None:
    """Print a task's status as JSON, with its options and estimate, or with its result."""
    with inspected(queue, redis_url) as known:
        session, task = known.session(), TrackedTask(os.fsencode(id))
        try:
            status = block(session.status(task))
        except TaskNotFound:
            if not (message := next((one for one in _messages(known) if one.id == id), None)):
                raise
            asked = shown_options(message.options)
            _print({"id": id, "status": "waiting", "options": asked, "estimate": None})
            return
        options, estimate = known.tasks.options(task.id), block(session.estimate(task))
        shown: dict[str, Any] = {"status": status, "options": options, "estimate": estimate}
        if stage := block(session.stages.locate(task.id)):
            shown["stage"] = {"queue": stage.queue, "id": _text(stage.id)}
        if task.result:  # It may have ended since its status was read.
            shown["status"] = task.result[0]["status"]
            shown["result"] = _outcome(task.result) | task.details()
        _print({"id": task.name} | shown)


@app.command("list")
def list_tasks(
    queue: QueueName,
    status: Annotated[Status | None, typer.Option(help="Only tasks in this state.")] = None,
    tenant: Tenant = None,
    limit: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Print at most this many.")
    ] = None,
    inputs: Annotated[bool, typer.Option("--inputs", help="Show each task's input.")] = False,
    redis_url: RedisUrl = None,
) -> None:
    """Print the tasks that have not ended, and held results, as JSON Lines, oldest first."""
    with inspected(queue, redis_url) as known:
        encoded = None if tenant is None else os.fsencode(tenant)
        tasks = known.tasks.oldest_first(encoded, status or "", inputs)
        if status in (None, "waiting"):
            wanted = (one for one in _messages(known) if tenant in (None, one.options.tenant))
            tasks = chain(tasks, (_as_listed(one, inputs) for one in wanted))
        task = None
        for task in islice(tasks, limit):
            _print(_line(task))
        if tenant is not None and limit != 0 and not task:
            kind = status or "waiting, running, delayed or held"
            typer.echo(f"the queue {queue!r} has no {kind} task of the tenant {tenant!r}", err=True)


@app.command()
def cancel(
    queue: QueueName,
    ids: Annotated[list[str], typer.Argument(metavar="ID...")],
    redis_url: RedisUrl = None,
) -> None:
    """Cancel tasks, running ones too. An id that cannot be cancelled does not stop the others."""
    with inspected(queue, redis_url) as known:
        session = known.session()
        errors = {id_: _cancel(session, id_) for id_ in dict.fromkeys(ids)}
        missing = {id_ for id_, error in errors.items() if isinstance(error, TaskNotFound)}
        found = missing.intersection(one.id for one in _messages(known)) if missing else set()
        if found and (messages := known.celery_messages()):
            messages.cancel(lambda one: one.id in found)
        for id_ in found:  # A worker may have admitted it just before.
            error = _cancel(session, id_)
            errors[id_] = None if isinstance(error, TaskNotFound) else error
    for id_, error in errors.items():
        if error:
            typer.echo(f"error: {error}", err=True)
        else:
            _print({"id": id_, "status": "cancelled"})
    raise typer.Exit(int(any(errors.values())))


def _cancel(session: Session, task_id: str) -> JitneyError | None:
    task = TrackedTask(os.fsencode(task_id))
    try:
        if block(session.cancel(task)):
            return None
        return JitneyError(
            f"the task {task_id!r} had already ended as {block(session.status(task))}"
        )
    except TaskNotFound as error:
        return error


def _messages(known: Inspected) -> Iterator[CeleryTask]:
    if messages := known.celery_messages():
        yield from messages.tasks()


def _as_listed(message: CeleryTask, with_input: bool) -> ListedTask:
    options = message.options
    names = message.id.encode(), "waiting", as_bytes(options.tenant)
    payload = message.input if with_input else None
    return ListedTask(*names, options.priority, 0, None, options.codec, payload)


def _line(task: ListedTask) -> dict[str, Any]:
    """In the place of an input, a held result has its output, or nothing if the task has failed."""
    shown: dict[str, Any] = {"id": _text(task.id), "status": task.status}
    shown |= {"tenant": _text(task.tenant), "priority": task.priority, "age_s": task.age_s}
    if task.held_for:
        shown["held_for"] = task.held_for
    if task.input is not None and (task.codec or not task.held_for):
        shown |= _value("output" if task.held_for else "input", task.input, task.codec)
    return shown


def _outcome(result: Result) -> dict[str, Any]:
    fields, output = result
    if fields["status"] == "ok":
        return _value("output", output, fields["codec"])
    return {name: fields[name] for name in _ERROR_FIELDS if fields.get(name)}


def _value(name: str, payload: bytes, encoding: str) -> dict[str, Any]:
    """The payload under its name, or in base64 if it has no JSON form."""
    try:
        return {name: json.loads(codec.encode(codec.decode(payload, encoding), "json"))}
    except (codec.CodecError, KeyError, ValueError, RecursionError):
        return {f"{name}_base64": base64.b64encode(payload).decode()}


def _text(name: bytes) -> str:
    return name.decode(errors="replace")


def _print(shown: dict[str, Any]) -> None:
    print(json.dumps(shown), flush=True)
