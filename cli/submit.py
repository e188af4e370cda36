"""jitney submit."""

import sys
from typing import Annotated, Any

import typer

from ..base.errors import JitneyError, TaskRejected
from ..base.options import GIVEN_TYPES, RULES
from ..base.values import codec
from ..base.values.json_lines import json_line
from ..client import Queue, Task
from ..client.core.diagnosis import log
from ..files.readers.columns import Columns
from ..files.readers.json_values import repeated_key
from .arguments import QueueName, RedisUrl
from .flags import adding

app = typer.Typer()

_HINT_AFTER_S = 3.0


def _flag(name: str, given_type: Any) -> Any:
    rule = RULES[name]
    about, metavar = rule.about, "|".join(rule.choices) or None
    if rule.max_items:
        about, metavar = f"{about} Give the flag once for each.", "VALUE"
    return Annotated[given_type, typer.Option(help=about, metavar=metavar)]


@app.command(context_settings={"ignore_unknown_options": True})  # As in -5.
@adding({name: _flag(name, given_type) for name, given_type in GIVEN_TYPES.items()})
def submit(
    queue: QueueName,
    json: Annotated[str, typer.Argument(metavar="JSON", help="The input; - reads standard input.")],
    redis_url: RedisUrl = None,
    timeout: Annotated[
        float | None,
        typer.Option(min=0, help="The seconds to wait for the output. Default: no limit."),
    ] = None,
    id: Annotated[
        str | None, typer.Option(help="The task's id. The same id and input run only once.")
    ] = None,
    **options: Any,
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
        task = client.submit(value, id=id, **options)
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
