"""jitney submit."""

import sys
from typing import Annotated

import typer

from ..base import codec
from ..base.errors import JitneyError, TaskRejected
from ..base.json_lines import json_line
from ..client import Queue, Task
from ..client.diagnosis import log
from ..files.readers.columns import Columns
from ..files.readers.json_values import repeated_key
from .arguments import Notify, QueueName, RedisUrl, Then

app = typer.Typer()

_HINT_AFTER_S = 3.0


@app.command(context_settings={"ignore_unknown_options": True})  # As in -5.
def submit(
    queue: QueueName,
    json: Annotated[str, typer.Argument(metavar="JSON", help="The input; - reads standard input.")],
    redis_url: RedisUrl = None,
    timeout: Annotated[float | None, typer.Option(min=0, help="Seconds to wait.")] = None,
    id: str | None = None,
    priority: str | None = None,
    tenant: str | None = None,
    size: int | None = None,
    batch_key: str | None = None,
    instance: str | None = None,
    ttl: float | None = None,
    delay: float | None = None,
    traceparent: Annotated[str | None, typer.Option(help="A W3C trace context.")] = None,
    then: Then = None,
    notify: Notify = None,
) -> None:
    """Send one task, wait, and print its output as JSON."""
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig") if json == "-" else json
        value = codec.decode(text.encode(), "json")
    except ValueError as error:
        raise TaskRejected(
            f"""the input is not JSON ({error}); text needs its own quotes, as in '"hello"'"""
        ) from None
    if fault := repeated_key(text, value, Columns()):
        raise TaskRejected(f"the input cannot be sent: {fault}")
    with Queue(queue, redis_url) as client:
        task = client.submit(
            value,
            id=id,
            priority=priority,
            tenant=tenant,
            size=size,
            batch_key=batch_key,
            instance=instance,
            ttl=ttl,
            delay=delay,
            traceparent=traceparent,
            then=then,
            notify=notify,
        )
        log.disabled = True  # A TimeoutError gives the same reasons for a wait.
        output = _wait_with_hint(task) if timeout is None else task.result(timeout)
    try:
        typer.echo(json_line(output), nl=False)
    except codec.CodecError as error:
        raise JitneyError(f"the task's output cannot be shown as JSON: {error}") from None


def _wait_with_hint(task: Task) -> object:
    """Say once why the output is slow to come. After that, the client logs only new reasons."""
    try:
        return task.result(_HINT_AFTER_S)
    except TimeoutError as error:
        hint = f"{error}. It is {task.status()}; `jitney status` shows the workers"
    print(hint, file=sys.stderr)
    log.addFilter(lambda record: record.getMessage().partition(" since ")[2] not in hint)
    log.disabled = False
    return task.result()
